import random

import pytest
import torch

from python_tests.ops import cases
from python_tests.ops.cases import bounds, ints

pytestmark = pytest.mark.family("gather_path")

LAYOUTS = {
    "rows": lambda x: x[:, 0, 0].contiguous(),
    "one value a node": lambda x: x[:, 1, 2, 3],
    "four dimensions": lambda x: x,
    "unaligned": lambda x: x[:, :, 0, 1:],
    "permuted": lambda x: x.permute(0, 3, 1, 2),
    "node last": lambda x: x[:, 0, 0].T.contiguous().T,
    "expanded": lambda x: x[:, :1].expand(-1, 3, -1, -1),
    "empty rows": lambda x: x[:, :, :0],
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, cases.FLOAT8, torch.int32])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_are_gathered_bit_for_bit(backend, layout, dtype):
    values = LAYOUTS[layout](torch.randint(256, (10, 2, 3, 48 * dtype.itemsize), dtype=torch.uint8).view(dtype))
    paths = bounds([4, 0, 5]), ints([[0, 1, 3], [-1, -1, -1], [0, 4, 99]]), ints([3, 0, 2])
    out = backend.gather_path(values, *(cases.scattered(tensor, random.Random(layout)) for tensor in paths))
    assert out.shape == (3, 3, *values.shape[1:])
    for entry, row in zip(out.flatten(0, 1), [0, 1, 3, None, None, None, 4, 8, None], strict=True):
        assert not cases.bits(entry).any() if row is None else cases.same_bits(entry, values[row])


@pytest.mark.large
def test_wide_rows_past_two_billion_elements(backend):
    values = cases.untouched(2**31 + 300_000, torch.bfloat16).as_strided((3, 300_000), (2**30, 1))
    values[2] = torch.randn(300_000)
    assert torch.equal(backend.gather_path(values, ints([0, 3]), ints([[0, 2]]), ints([2]))[0], values[[0, 2]])


def test_a_bad_path_raises_on_the_cpu_and_gives_zeros_on_a_gpu(backend):
    arguments = torch.ones(3, 4), ints([0, 2, 3]), ints([[0, 2], [-9, 10**9]]), ints([2, 7])
    if backend.is_gpu:
        assert backend.gather_path(*arguments).sum(-1).tolist() == [[4, 0], [0, 0]]
    else:
        with pytest.raises(ValueError, match=r"path\[0, 1\]"):
            backend.gather_path(*arguments)
