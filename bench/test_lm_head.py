import functools

import pytest
import torch

import specops

V, SUBSET, H, K = 128_256, 32_768, 4096, 10


@functools.cache
def head(device):
    """Llama-3 8B's head, a quarter of its rows in an order of frequency, and those rows sliced out."""
    torch.manual_seed(0)
    weight = torch.empty(V, H, dtype=torch.bfloat16, device=device).normal_(std=0.03)
    rows = torch.randperm(V, device=device)[:SUBSET]
    return weight, rows, weight[rows]


def unfused(hidden, sliced, rows):
    best = torch.nn.functional.linear(hidden, sliced).log_softmax(-1, dtype=torch.float32).topk(K)
    return rows[best.indices], best.values


@pytest.mark.parametrize("contender", ["specops", "sliced head"])
@pytest.mark.parametrize("queries", [1, 10, 64])
def test_lm_head_topk(race, device, queries, contender):
    (weight, rows, sliced), hidden = head(device), torch.randn(queries, H, device=device).bfloat16()
    jobs = {
        "specops": lambda: specops.lm_head_topk(hidden, weight, K, rows=rows),
        "sliced head": lambda: unfused(hidden, sliced, rows),
    }
    case = f"lm_head_topk, 32,768 x 4,096, {queries} queries"
    logprobs = race(case, contender, jobs[contender], {1: 1.2, 10: 3.5}.get(queries))[1]
    torch.testing.assert_close(logprobs, unfused(hidden.float(), sliced.float(), rows)[1], atol=0.05, rtol=0)


@pytest.mark.parametrize("contender", ["specops", "our whole head"])
def test_a_quarter_of_the_rows(race, device, contender):
    (weight, rows, _), hidden = head(device), torch.randn(10, H, device=device).bfloat16()
    job = functools.partial(specops.lm_head_topk, hidden, weight, K, rows=rows if contender == "specops" else None)
    tokens = race("lm_head_topk, 32,768 of 128,256 rows, 10 queries", contender, job)[0]
    assert torch.isin(tokens, rows).all() == (contender == "specops")


@pytest.mark.parametrize("contender", ["specops", "bfloat16 sliced head"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_8_bit_head(race, device, dtype, contender):
    (_, rows, sliced), hidden = head(device), torch.randn(1, H, device=device).bfloat16()
    scale = sliced.abs().amax(1).float() / 127
    stored = (sliced / scale[:, None]).round().to(dtype)
    ours = functools.partial(specops.lm_head_topk, hidden, stored, K, token_ids=rows, scale=scale)
    job = ours if contender == "specops" else lambda: unfused(hidden, sliced, rows)
    logprobs = race(f"lm_head_topk, {str(dtype)[6:]}, 1 query", contender, job)[1]
    torch.testing.assert_close(logprobs, unfused(hidden, sliced, rows)[1], atol=0.3, rtol=0)
