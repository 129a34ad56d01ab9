import pytest

from specops.decoding import cache, runner


@pytest.fixture(autouse=True)
def small_pages_and_chunks(monkeypatch):
    monkeypatch.setattr(cache, "PAGE_SIZE", 4)
    monkeypatch.setattr("specops.decoding.request.LIKELY_TOKENS", 0)  # so that the cache must grow
    monkeypatch.setattr(runner, "PREFILL_ROWS", {"cpu": 16, "cuda": 16})
