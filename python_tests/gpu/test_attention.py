"""What the launcher and the compiler make of tree_attention."""

import pytest

from python_tests.gpu import attention_cases
from python_tests.gpu.tritons import SHARED_KB, TENSOR_MEMORY, needs_triton


@pytest.mark.parametrize("arch", SHARED_KB)
def test_the_attention_kernels_fit(triton, arch):
    names = [name for name in attention_cases.COMPILED if arch != 89 or "float8" in name]
    for name, kernels in triton.compile(attention_cases, arch, names).items():
        assert not [k for k in kernels if k["stack"] or k["shared"] > SHARED_KB[arch] * 1024], name
        assert all(k["tensor memory"] <= TENSOR_MEMORY for k in kernels), name
        assert kernels[0]["tensor cores"] and kernels[0]["rounds scores"], name
        assert kernels[0]["asynchronous loads"] or name in ("unaligned", "float32, mla"), name


@needs_triton
@pytest.mark.parametrize(
    ("shape", "grids"),
    [
        (dict(nodes=4), [(3, 8, 32), (128, 1)]),  # one request is split over the chip
        (dict(nodes=4, prefix=100), [(3, 8, 1)]),
        (dict(nodes=4, prefix=2**20, window=256), [(3, 8, 2), (128, 1)]),
        (dict(nodes=4, prefix=2**20, window=256, keep_first=512), [(3, 8, 6), (128, 1)]),
        (dict(requests=70_000, nodes=1, prefix=16), [(87_501, 8, 1)]),  # only the first axis may pass 65,535
    ],
)
def test_triton_grids(shape, grids):
    assert [launch.grid for launch in attention_cases.launches(90, **shape)] == grids
