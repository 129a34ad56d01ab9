"""EAGLE-2's usual sizes: 8 requests, 10 nodes a level with 10 children each, and 64 kept of 611."""

import functools

import pytest
import torch

import specops

B, WIDTH, DEPTH, KEPT = 8, 10, 7, 64


@functools.cache
def levels(device):
    """tree_grow's arguments for the last level, and the candidates that it gives."""
    torch.manual_seed(0)
    zeros = torch.zeros(B, 1, dtype=torch.int32, device=device)
    tree = zeros.float(), zeros, zeros - 1, zeros, zeros + 1
    for _ in range(DEPTH):
        best = (3 * torch.randn(len(tree[4]), 999, device=device)).log_softmax(1).topk(WIDTH)
        arguments = *tree, best.indices, best.values, WIDTH
        tree = specops.tree_grow(*arguments)[:5]
    return arguments, tree[:3]


def select(scores, tokens, parents):
    """It may assume that scores fall along every path, and that every request fills its tree."""
    kept = scores.topk(KEPT).indices.sort().values
    above = parents.gather(1, kept)
    return tokens.gather(1, kept), torch.searchsorted(kept, above).where(above >= 0, -1)


def grow(scores, tokens, parents, read, seen, child_tokens, child_logprobs, width):
    """`seen` is the mask as booleans, `[B, W, E]`."""
    above, children = read[:, -WIDTH:].long(), child_tokens.view(B, -1)
    worth = (scores.gather(1, above)[..., None] + child_logprobs.view(B, WIDTH, -1)).flatten(1)
    chosen = worth.topk(width).indices
    origins = chosen // WIDTH
    own = torch.eye(width, dtype=torch.bool, device=seen.device).expand(B, -1, -1)
    old = scores, tokens, parents, read
    new = worth, children, above[..., None].expand(-1, -1, WIDTH).flatten(1), chosen + scores.shape[1]
    seen = torch.cat([seen.gather(1, origins[..., None].expand(-1, -1, seen.shape[2])), own], 2)
    return *(torch.cat(pair, 1) for pair in zip(old, new, strict=True)), seen, children.gather(1, chosen), origins


def owners(beams):
    """ReDrafter's way: for each beam and position, the first beam with the same prefix. It does not pack the tree."""
    return (beams[:, :, None] == beams[:, None]).int().cumprod(3).argmax(2)


@pytest.mark.parametrize("contender", ["specops", "topk, sort, searchsorted"])
def test_tree_select(race, device, contender):
    _, tree = levels(device)
    job = (lambda: specops.tree_select(*tree, KEPT)) if contender == "specops" else lambda: select(*tree)
    results = race("tree_select, 8 x 64 of 611", contender, job)
    assert torch.equal(results[1].view(B, KEPT).long(), select(*tree)[1])


@pytest.mark.parametrize("contender", ["specops", "topk, gather, cat"])
def test_tree_grow(race, device, contender):
    arguments, tree = levels(device)
    seen = torch.zeros(B, WIDTH, arguments[3].shape[1], dtype=torch.bool, device=device)
    plain = functools.partial(grow, *arguments[:4], seen, *arguments[5:])
    job = (lambda: specops.tree_grow(*arguments)) if contender == "specops" else plain
    assert torch.equal(race("tree_grow, 8 x 10 of 100", contender, job)[0], tree[0])


@pytest.mark.parametrize("contender", ["specops", "all pairs"])
def test_tree_merge(race, device, contender):
    beams, roots = torch.randint(3, (B, 48, 5), device=device), torch.zeros(B, 1, dtype=torch.int32, device=device)
    ours = functools.partial(specops.tree_merge, roots.float(), roots, roots - 1, beams.float(), beams)
    race("tree_merge, 8 x 48 beams of 5", contender, ours if contender == "specops" else lambda: owners(beams))
    distinct = owners(beams) == torch.arange(48, device=device)[:, None]
    assert torch.equal((ours()[1] >= 0).sum(1), 1 + distinct.sum((1, 2)))
