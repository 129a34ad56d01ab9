import random

import pytest
import torch

from python_tests.ops import cases
from python_tests.ops.cases import FLOATS, NAN
from specops import reference

pytestmark = [pytest.mark.family("expert_linear"), pytest.mark.native]


def call(rng, tokens, choices, count, inputs, outputs, transposed, dtype=torch.bfloat16):
    """Experts may repeat within a token. Those that nobody chose are NaN."""
    experts = torch.randint(count, (tokens, choices), dtype=rng.choice([torch.int32, torch.int64]))
    weight = (torch.randn(count, outputs, inputs) / max(inputs, 1) ** 0.5).to(dtype)
    weight[~torch.isin(torch.arange(count), experts)] = NAN
    weight = cases.padded_rows(weight.mT, rng).mT if transposed else cases.padded_rows(weight, rng)
    bias = rng.choice([None, cases.spread(torch.randn(count, outputs).to(rng.choice(FLOATS)), rng)])
    x = torch.randn(tokens, *rng.choice([[], [choices]]), inputs)
    return cases.padded_rows(x, rng), weight, cases.spread(experts, rng), bias


def check(backend, arguments):
    expected = reference.expert_linear(*arguments)
    torch.testing.assert_close(backend.expert_linear(*arguments), expected, atol=2e-5, rtol=1e-5)


def test_the_reference_is_a_product_for_each_choice():
    x, weight, bias = torch.randn(3, 2, 5), torch.randn(4, 6, 5), torch.randn(4, 6)
    experts = torch.tensor([[3, 0], [1, 1], [0, 3]])
    expected = torch.einsum("tck,tcnk->tcn", x, weight[experts]) + bias[experts]
    torch.testing.assert_close(reference.expert_linear(x, weight, experts, bias), expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_small_and_empty_sizes_match_the_reference(backend, transposed):
    rng = random.Random(0)
    for _ in range(40):
        sizes = (rng.choice(each) for each in ([0, 1, 2, 9, 30], [0, 1, 2, 3], [1, 2, 7], [0, 1, 45], [0, 1, 5, 70]))
        check(backend, call(rng, *sizes, transposed, rng.choice(FLOATS)))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("sizes", [(1, 1, 2, 500, 301), (5, 3, 8, 130, 201), (150, 2, 3, 40, 130)], ids=str)
def test_sizes_that_take_threads_and_cut_an_expert(backend, sizes, transposed):
    check(backend, call(random.Random(sizes[0]), *sizes, transposed))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_tokens_bits_depend_on_no_other_token(backend, transposed):
    x, weight, experts, bias = call(random.Random(1), 120, 2, 3, 70, 130, transposed)
    x[1] = NAN
    whole = backend.expert_linear(x, weight, experts, bias)
    for rows in (slice(0, 1), slice(2, 9), slice(60, 120)):
        assert torch.equal(backend.expert_linear(x[rows], weight, experts[rows], bias), whole[rows])
