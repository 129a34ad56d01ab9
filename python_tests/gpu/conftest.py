import pytest

from python_tests.gpu.tritons import OLDEST, Triton


@pytest.fixture(params=["oldest", "newest"])
def triton(request):
    pytest.importorskip("triton")
    if request.param == "oldest" and not OLDEST.exists():
        pytest.skip("the oldest Triton is not installed: `make test` installs it")
    return Triton(OLDEST if request.param == "oldest" else None)
