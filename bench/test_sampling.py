import functools

import pytest
import torch

import specops

V = 128_256


@functools.cache
def logits_of(rows, device):
    torch.manual_seed(0)
    return (3 * torch.randn(rows, V, device=device)).bfloat16()


def gumbel_top_k(logits, k):
    """Gives the dense probabilities too, as a verifier in PyTorch would need them."""
    probabilities = (logits.float() / 0.8).softmax(-1)
    return (probabilities / torch.empty_like(probabilities).exponential_()).topk(k).indices, probabilities


@pytest.mark.parametrize("contender", ["specops", "Gumbel top-k", "multinomial"])
def test_draw_children(race, device, contender):
    logits, ids = logits_of(32, device), torch.arange(32, device=device)
    keys = dict(temperature=torch.full((32,), 0.8, device=device), seeds=ids, positions=ids, nodes=ids)
    jobs = {
        "specops": lambda: specops.draw_children(logits, 4, drawn="without_replacement", **keys),
        "Gumbel top-k": lambda: gumbel_top_k(logits, 4),
        "multinomial": lambda: [torch.multinomial((logits.float() / 0.8).softmax(-1), 4)],
    }
    tokens = race(
        "draw_children, 4 for each of 32 rows", contender, jobs[contender], capturable=contender != "multinomial"
    )[0]
    assert logits.gather(1, tokens).float().mean() > 9


def paths(device):
    """8 trees of 32, with 4 nodes accepted in each; then their rows."""
    cu_nodes, path = torch.arange(9, device=device) * 32, torch.tensor([[0, 2, 5, 12]] * 8, device=device)
    return cu_nodes, path, torch.full((8,), 4, device=device), (cu_nodes[:-1, None] + path).flatten()


def by_log_softmax(rows, tokens):
    logprobs = rows.log_softmax(-1, dtype=torch.float32)
    own = logprobs.gather(1, tokens.view(-1, 1))
    return own, (logprobs >= own).sum(-1, dtype=torch.int32), logprobs.topk(5)


@pytest.mark.parametrize("contender", ["specops", "log_softmax"])
def test_token_logprobs(race, device, contender):
    logits, (cu_nodes, path, lengths, rows) = logits_of(256, device), paths(device)
    tokens = torch.multinomial(logits[rows].float().softmax(-1), 1).view(path.shape)
    jobs = {
        "specops": lambda: specops.token_logprobs(logits, cu_nodes, tokens, path, lengths, 5),
        "log_softmax": lambda: by_log_softmax(logits.index_select(0, rows), tokens),
    }
    logprobs = race("token_logprobs, top 5 of 32 tokens", contender, jobs[contender])[0]
    torch.testing.assert_close(logprobs.view(-1, 1), by_log_softmax(logits[rows], tokens)[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("contender", ["specops", "index, then mask"])
def test_gather_path(race, device, contender):
    hidden, (cu_nodes, path, lengths, rows) = torch.randn(256, 3 * 4096, device=device).bfloat16(), paths(device)

    def by_indexing():
        gathered = hidden.index_select(0, (cu_nodes[:-1, None] + path.clamp(min=0)).flatten())
        return gathered.masked_fill_((path < 0).view(-1, 1), 0)

    job = (lambda: specops.gather_path(hidden, cu_nodes, path, lengths)) if contender == "specops" else by_indexing
    assert torch.equal(race("gather_path, 32 rows of 12,288", contender, job).view(32, -1), hidden[rows])
