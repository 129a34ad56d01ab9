"""One file of results for each kind of hardware. A run replaces only the rows that it measured."""

import json
import platform
import re
from pathlib import Path

import torch

from specops import _library

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "results"
VERSION = 1
OURS, ONE_THREAD = "specops", "specops, one thread"
MACHINE = "the machine"  # the short run's row with the rates


def hardware(device):
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    facts = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
    name = facts.get("model name", platform.machine())
    if "cpu family" in facts:  # a virtual machine may give no more of a name than "AMD EPYC"
        name += f" family {facts['cpu family']} model {facts['model']}"
    return f"{name}, {_library.active_isa()}, {torch.get_num_threads()} threads"


def load(path):
    try:
        results = json.loads(path.read_text("utf-8-sig"))
        version = results["version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a results file: {error}") from None
    if version != VERSION:
        raise ValueError(f"{path} has format version {version}, and this specops reads version {VERSION}")
    return results


def open_for(device, folder, name=None):
    """The file's path, and what it holds so far."""
    name = name or hardware(device)
    path = folder / f"{'-'.join(re.findall(r'[a-z0-9]+', name.lower()))}.json"
    return path, load(path) if path.exists() else {"version": VERSION, "hardware": name}


def save(device, folder, sections, name=None):
    path, results = open_for(device, folder, name)
    results["torch"] = torch.__version__
    for section, rows in sections.items():
        results.setdefault(section, {}).update(rows)
    # A line for each row, with four significant digits, so that a commit shows what changed.
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
    entries = []
    for key, value in rounded.items():
        rows = isinstance(value, dict) and [f"{json.dumps(name)}: {json.dumps(row)}" for name, row in value.items()]
        entries.append(f'"{key}": ' + ("{\n" + ",\n".join(rows) + "\n}" if rows else json.dumps(value)))
    folder.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text("{\n" + ",\n".join(entries) + "\n}\n")
    partial.replace(path)
    return path
