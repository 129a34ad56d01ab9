import contextlib

import pytest

from python_tests.gpu.tritons import OLDEST, Triton


@pytest.fixture(scope="session")
def oldest_triton():
    pytest.importorskip("triton")
    if not OLDEST.exists():
        pytest.skip("the oldest Triton is not installed: `make test` installs it")
    with contextlib.closing(Triton(OLDEST)) as triton:
        yield triton


@pytest.fixture(scope="session")
def newest_triton():
    pytest.importorskip("triton")
    with contextlib.closing(Triton()) as triton:
        yield triton


@pytest.fixture(params=["oldest", "newest"])
def triton(request):
    return request.getfixturevalue(f"{request.param}_triton")
