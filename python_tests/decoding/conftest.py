import pytest

from specops.runtime import cache, session


@pytest.fixture(autouse=True)
def small_pages_and_chunks(monkeypatch):
    monkeypatch.setattr(cache, "PAGE_SIZE", 4)
    monkeypatch.setattr("specops.runtime.request.LIKELY_TOKENS", 0)  # so that the cache must grow
    monkeypatch.setattr(session, "PREFILL_ROWS", {"cpu": 16, "cuda": 16})
