import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def on_a_cpu():
    if torch.cuda.is_available():
        pytest.skip("the engines' kernels run under Triton's interpreter here: `make peers` hides the GPU")
