"""`pytest bench`: collects a run's rows, prints them, and writes them to this hardware's results file."""

from collections import defaultdict
from pathlib import Path

import pytest
import torch

from bench import results, tables

SECTIONS = defaultdict(dict)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"])
    parser.addoption("--results", type=Path, metavar="FOLDER", help="keep the results in this folder")


def pytest_configure(config):
    config.device = torch.device(config.getoption("--device"))
    if config.device.type == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda: torch sees no GPU")
    if folder := config.getoption("--results"):
        try:
            results.open_for(config.device, folder)  # before the run, and not after it
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None


@pytest.fixture
def device(pytestconfig):
    with torch.inference_mode():
        yield pytestconfig.device


@pytest.fixture
def sections(pytestconfig):
    """Saved after each test, so that a run that is stopped keeps its rows."""
    yield SECTIONS
    if any(timed_rows().values()) and (folder := pytestconfig.getoption("--results")):
        results.save(pytestconfig.device, folder, timed_rows())


def timed_rows():
    return {
        section: {name: row for name, row in rows.items() if results.OURS in row["seconds"]}
        for section, rows in SECTIONS.items()
    }


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section(f"medians: {results.hardware(config.device)}")
    terminalreporter.write_line(tables.all_tables(timed_rows()))
