import random

import pytest
import torch

from python_tests.ops import cases
from python_tests.ops.cases import FLOATS, INF, NAN
from specops import reference

pytestmark = [pytest.mark.family("linear"), pytest.mark.native]


def check(backend, rows, inputs, outputs, dtype, transposed, rng):
    weight = (torch.randn(outputs, inputs) / max(inputs, 1) ** 0.5).to(dtype)
    weight = cases.padded_rows(weight.T, rng).T if transposed else cases.padded_rows(weight, rng)
    bias = rng.choice([None, cases.spread(torch.randn(outputs).to(rng.choice(FLOATS)), rng)])
    arguments = cases.padded_rows(torch.randn(rows, inputs), rng), weight, bias
    torch.testing.assert_close(backend.linear(*arguments), reference.linear(*arguments), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_tile_shape_matches_the_reference(backend, dtype, transposed):
    rng = random.Random(0)
    for rows in [*range(27), 40, 65]:
        check(backend, rows, rng.choice([0, 1, 7, 32, 45, 130]), rng.choice([0, 1, 5, 31, 97]), dtype, transposed, rng)
        check(backend, rows, rng.randint(33, 100), rng.randint(20, 140), dtype, transposed, rng)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 960, 1001), (9, 1100, 801), (15, 2501, 59), (11, 4201, 59), (49, 1100, 70), (33, 2100, 130), (530, 40, 70)],
)
def test_sizes_that_take_threads_and_several_blocks(backend, rows, inputs, outputs, transposed):
    check(backend, rows, inputs, outputs, torch.bfloat16, transposed, random.Random(rows))


def test_leading_dimensions_with_any_strides(backend):
    weight = torch.randn(5, 8).bfloat16()
    for x in (torch.randn(8), torch.randn(2, 3, 4, 8).permute(2, 0, 1, 3), torch.randn(8).expand(3, 8)):
        torch.testing.assert_close(backend.linear(x, weight), reference.linear(x, weight))


@pytest.mark.parametrize("rows", [3, 30])
def test_a_nan_or_an_infinity_stays_in_its_row_or_column(backend, rows):
    x, weight = torch.ones(rows, 37), torch.ones(9, 37).bfloat16()
    x[1, 36], weight[8, 35] = NAN, INF
    torch.testing.assert_close(backend.linear(x, weight), reference.linear(x, weight), equal_nan=True)
