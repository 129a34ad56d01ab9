import functools

import pytest
import torch

import specops

V = 128_256
NODES, EMITTED = 32, 4


@functools.cache
def trees(requests, device, top_p=None):
    """Binary trees that hold the target's first three tokens. The logits are flat: top-p 0.9 keeps thousands."""
    torch.manual_seed(0)
    logits = (3 * torch.randn(requests * NODES, V, device=device)).bfloat16()
    ids = torch.arange(requests, device=device)
    parents = ((torch.arange(NODES, device=device) - 1) // 2).repeat(requests)
    controls = {}
    if top_p:
        ones = torch.ones(requests, device=device)
        controls = dict(temperature=ones, top_p=ones * top_p, seeds=ids, positions=ids + 100)
    tokens = torch.randint(V, (requests * NODES,), device=device)
    cu_nodes = torch.arange(requests + 1, device=device) * NODES
    call = functools.partial(specops.verify, logits, tokens, parents, cu_nodes, 8, **controls)
    path = torch.tensor([0, 2, 5, 12], device=device)
    for depth in range(EMITTED - 1):
        tokens[ids * NODES + path[depth + 1]] = call()[0][:, depth]
    return call, logits, (ids[:, None] * NODES + path).flatten()


def first_at_maximum(rows):
    return (rows == rows.amax(-1, keepdim=True)).view(torch.uint8).argmax(-1)


ARGMAXES = {
    "argmax": lambda rows: rows.argmax(-1),
    "max": lambda rows: rows.max(-1).indices,
    "float32 max": lambda rows: rows.float().max(-1).indices,
    "amax, then find": first_at_maximum,
}


# PyTorch is told the path beforehand, and reads its rows in one batch.
@pytest.mark.parametrize("contender", ["specops", *ARGMAXES])
@pytest.mark.parametrize("requests", [1, 8])
def test_greedy(race, device, requests, contender):
    call, logits, rows = trees(requests, device)
    job = call if contender == "specops" else lambda: ARGMAXES[contender](logits.index_select(0, rows))
    result = race(f"verify, greedy, {requests} x 32 nodes", contender, job, 3 if requests == 8 else None)
    tokens = result[0][:, :EMITTED] if contender == "specops" else result
    assert torch.equal(tokens.flatten(), logits[rows].argmax(-1))


def invert_cdf(cdf, total):
    return torch.searchsorted(cdf, torch.rand_like(total) * total).clamp(max=cdf.shape[-1] - 1)


def top_p_by_sorting(rows):
    ordered, ids = rows.sort(descending=True)
    cdf = ordered.softmax(-1, dtype=torch.float32).cumsum(-1)
    edge = torch.searchsorted(cdf, torch.full_like(cdf[:, :1], 0.9))
    return ids.gather(1, invert_cdf(cdf, cdf.gather(1, edge)))


def top_p_by_retrying(rows):
    probabilities = rows.softmax(-1, dtype=torch.float32)
    tokens = torch.empty(len(rows), 1, dtype=torch.int64, device=rows.device)
    left = torch.arange(len(rows), device=rows.device)
    while len(left):
        cdf = probabilities.cumsum(-1)
        tokens[left] = drawn = invert_cdf(cdf, cdf[:, -1:])
        outside = (probabilities * (probabilities > probabilities.gather(1, drawn))).sum(-1) >= 0.9
        left, probabilities = left[outside], probabilities[outside]
    return tokens


# Engines sort. Retrying is the trick that our kernel uses, written in PyTorch; it waits for the device at every try.
@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("method", ["sorting", "retrying"])
def test_top_p(race, device, method, ours):
    call, logits, rows = trees(8, device, 0.9)
    sample, target = (top_p_by_sorting, 50) if method == "sorting" else (top_p_by_retrying, None)
    job = call if ours else lambda: sample(logits.index_select(0, rows))
    case = f"verify, top-p 0.9, 8 x 32 nodes, against {method}"
    result = race(case, "specops" if ours else method, job, target, capturable=ours or method == "sorting")
    assert (result[2] == EMITTED).all() if ours else len(result) == len(rows)


@functools.cache
def drawn_chains(device, chains=32, drafts=4):
    """The drafter's logits are the target's plus noise, so that about 3 drafts in 4 are accepted."""
    torch.manual_seed(0)
    logits = (3 * torch.randn(chains, drafts + 1, V, device=device)).bfloat16()
    draft_probs = (logits + 0.6 * torch.randn_like(logits)).softmax(-1)
    drawn = torch.multinomial(draft_probs[:, :drafts].flatten(0, 1).float(), 1).view(chains, drafts)
    return logits, draft_probs, drawn


def ratio_test(logits, draft_probs, drawn):
    chains, drafts = drawn.shape
    p = logits.softmax(-1, dtype=torch.float32)
    p_drawn, q_drawn = (rows[:, :drafts].gather(2, drawn[..., None])[..., 0] for rows in (p, draft_probs))
    accepted = (torch.rand_like(p_drawn) * q_drawn < p_drawn).cumprod(1).sum(1)
    last = torch.arange(chains, device=p.device), accepted
    cdf = (p[last] - draft_probs[last] * (accepted < drafts)[:, None]).clamp_(min=0).cumsum(-1)
    return invert_cdf(cdf, cdf[:, -1:]), None, accepted + 1


@pytest.mark.parametrize("contender", ["specops", "ratio test"])
def test_drawn_chains(race, device, contender):
    logits, draft_probs, drawn = drawn_chains(device)
    ids = torch.arange(len(drawn), device=device)
    ours = functools.partial(
        specops.verify, logits.flatten(0, 1), torch.nn.functional.pad(drawn, (1, 0)).flatten(),
        torch.arange(-1, 4, device=device).repeat(len(ids)), torch.arange(len(ids) + 1, device=device) * 5, 5,
        temperature=torch.ones(len(ids), device=device), seeds=ids, positions=ids,
        drawn="with_replacement", draft_probs=draft_probs.flatten(0, 1),
    )  # fmt: skip
    job = ours if contender == "specops" else lambda: ratio_test(logits, draft_probs, drawn)
    lengths = race("verify, 32 drawn chains of 4", contender, job, 10)[2]
    assert 2 < lengths.float().mean() < 4.3
