"""What the launcher and the compiler make of lm_head_topk."""

import pytest

from python_tests.gpu import head_cases
from python_tests.gpu.tritons import SHARED_KB, TENSOR_MEMORY, needs_triton


@pytest.mark.parametrize("arch", SHARED_KB)
def test_the_head_kernels_fit(triton, arch):
    names = [name for name in head_cases.COMPILED if arch != 89 or "float8" in name]
    for name, kernels in triton.compile(head_cases, arch, names).items():
        assert not [k for k in kernels if k["stack"] or k["shared"] > SHARED_KB[arch] * 1024], name
        assert all(k["tensor memory"] <= TENSOR_MEMORY for k in kernels), name
        assert kernels[0]["tensor cores"], name
        assert kernels[0]["asynchronous loads"] or name in ("head, unaligned",), name


@needs_triton
@pytest.mark.parametrize(
    ("shape", "grid"),
    [
        (dict(queries=1), (1, 256)),
        (dict(queries=64, candidates=128_256), (1, 126)),  # one block of queries, so each weight is read once
        (dict(queries=10, candidates=8192), (1, 128)),
        (dict(queries=8, by_query=True), (8, 32)),
        (dict(queries=70_000, depth=16), (1094, 1)),
    ],
)
def test_the_head_takes_two_launches_and_a_bounded_workspace(shape, grid):
    summarise, merge = head_cases.launches(90, **shape)
    assert (summarise.grid, merge.grid) == (grid, (shape["queries"],))
    assert merge.args[0].numel() <= 10 * max(2 * 132 * 64, shape["queries"])
