"""EAGLE-3, MTP heads and Gemma 4's assistant."""

import pytest

from python_tests.published.serial_models import SHAPE, assert_drafts_as, eagle3, gemma4, mtp
from specops.drafters.published.loader import load_drafter

FORMATS = {
    "eagle3": eagle3,
    "qwen3.5": lambda folder: mtp(folder, "qwen3_5_text"),
    "qwen3.5 moe": lambda folder: mtp(folder, "qwen3_5_moe_text"),
    "qwen3next": lambda folder: mtp(folder, "qwen3_next"),
    "deepseek-v3": lambda folder: mtp(folder, "deepseek_v3"),
    "glm": lambda folder: mtp(folder, "glm4_moe"),
    "glm lite": lambda folder: mtp(folder, "glm4_moe_lite"),
    "gemma4": gemma4,
    "gemma4 unified": lambda folder: gemma4(folder, "gemma4_unified", clustered=False, num_kv_shared_layers=0),
}


@pytest.fixture(autouse=True)
def short_prefills(monkeypatch):
    monkeypatch.setattr("specops.drafters.published.serial.MOST_UNREAD", 8)
    monkeypatch.setattr("specops.drafters.published.serial.PREFILL_ROWS", {"cpu": 16, "cuda": 16})


@pytest.mark.parametrize("name", FORMATS)
def test_it_gives_the_states_and_the_trees_of_its_reference(name, tmp_path):
    target, source, reference = FORMATS[name](tmp_path)
    assert_drafts_as(reference, target, load_drafter(source, target, **SHAPE))
