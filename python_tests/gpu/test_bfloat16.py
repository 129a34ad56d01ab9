"""The tests' interpreter computes in bfloat16 as a GPU does."""

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from python_tests.backends import patching_once


@triton.jit
def compute(x, y, rounded, combined, product):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    left, right = tl.load(x + at).to(tl.bfloat16), tl.load(y + at)
    tl.store(rounded + at, left)
    tl.store(combined + at, tl.where(left < right, left * right, left + right))
    tl.store(product + at, tl.dot(left, right))


def test_conversions_sums_and_products_match_torch():
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        x, y = torch.randn(16, 16), torch.randn(16, 16).bfloat16()
        x[0, :3] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 2 - 2**-9])  # two ties, and a carry into the exponent
    rounded, combined, product = torch.empty_like(y), torch.empty_like(y), torch.empty_like(x)
    with patching_once():
        compute[(1,)](x, y, rounded, combined, product)
    left = x.bfloat16()
    assert torch.equal(rounded, left)
    assert torch.equal(combined, torch.where(left < y, left * y, left + y))
    torch.testing.assert_close(product, left.float() @ y.float())
