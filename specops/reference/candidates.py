import itertools
import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from specops._library import MAX_VOCABULARY
from specops.reference._shared import best, checked, pack_bits, unpack_bits


def _ranks(scores: list[float], parents: list[int]) -> dict[int, float]:
    """The lowest score on each node's path, for the nodes that may be kept."""
    ranks = {-1: math.inf}
    for node, (score, parent) in enumerate(zip(scores, parents, strict=True)):
        if scores[0] > -math.inf and score > -math.inf and parent in ranks:
            ranks[node] = min(score, ranks[parent])
    del ranks[-1]
    return ranks


@checked
def tree_select(
    scores: Tensor, tokens: Tensor, parents: Tensor, max_nodes: int, *, batch_budget: int = 0
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    roots, others = [], []
    for request, ranks in enumerate(map(_ranks, scores.tolist(), parents.tolist())):
        roots += [(request, 0)] * (0 in ranks)
        others += sorted((-rank, request, node) for node, rank in ranks.items() if node)[: max_nodes - 1]
    kept = sorted(roots + [(request, node) for _, request, node in sorted(others)[: batch_budget or None]])
    counts, places = [0] * len(scores), {}
    rows = torch.zeros(3, len(scores) * max_nodes, dtype=torch.int64, device=scores.device)
    for row, (request, node) in enumerate(kept):
        places[request, node] = counts[request]
        counts[request] += 1
        parent = places.get((request, int(parents[request, node])), -1)
        rows[:, row] = torch.tensor([tokens[request, node], parent, node])
    return rows[0], rows[1].int(), rows.new_tensor([0, *itertools.accumulate(counts)]).int(), rows[2].int()


@checked
def tree_grow(
    scores: Tensor,
    tokens: Tensor,
    parents: Tensor,
    read: Tensor,
    mask: Tensor,
    child_tokens: Tensor,
    child_logprobs: Tensor,
    width: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    (requests, count), slots, k = scores.shape, read.shape[1], child_tokens.shape[1]
    level = len(child_tokens) // max(requests, 1)
    above = read[:, slots - level :].long().repeat_interleave(k, 1)
    children = child_tokens.long().reshape(above.shape)
    worth = scores.float().gather(1, above.clamp(min=0)) + child_logprobs.float().reshape(above.shape)
    dead = (above < 0) | (children < 0) | ~(worth > -math.inf)
    worth = worth.masked_fill(dead, -math.inf)

    chosen = children.new_full((requests, width), -1)
    for request in range(requests):
        picks = sorted(best(worth[request], width))
        chosen[request, : len(picks)] = chosen.new_tensor(picks)
    live, chosen = chosen >= 0, chosen.clamp(min=0)
    origins = (torch.arange(requests, device=read.device)[:, None] * level + chosen // k).flatten()
    seen = unpack_bits(mask[origins]) & live.view(-1, 1)
    seen = pad(seen, (0, max(slots + width - seen.shape[1], 0)))
    seen[torch.arange(len(seen)), slots + torch.arange(width).repeat(requests)] = True
    is_valid = (parents >= -1) & (parents < torch.arange(count, device=parents.device))
    return (
        torch.cat([scores.float(), worth], 1),
        torch.cat([tokens.long(), children.masked_fill(dead, -1)], 1),
        torch.cat([parents.where(is_valid, -1), above.masked_fill(dead, -1)], 1).int(),
        torch.cat([read, (count + chosen).where(live, -1)], 1).int(),
        pack_bits(seen),
        children.gather(1, chosen).where(live, 0).flatten(),
        origins.int(),
    )


@checked
def tree_merge(
    scores: Tensor,
    tokens: Tensor,
    parents: Tensor,
    other_scores: Tensor,
    other_tokens: Tensor,
    other_parents: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    requests, count = scores.shape
    scores = torch.cat([scores.float(), other_scores.float().flatten(1)], 1)
    tokens = torch.cat([tokens.long(), other_tokens.long().flatten(1)], 1)
    if other_parents is None:
        nodes = torch.arange(scores.shape[1] - count, device=scores.device).expand(requests, -1)
        above = (count + nodes - 1).where(nodes % max(other_scores.shape[2], 1) > 0, 0)
    else:
        above = (count + other_parents.long()).where(other_parents >= 0, -1)
    parents = torch.cat([parents.long(), above], 1)
    scores = scores.masked_fill((tokens < 0) | (tokens >= MAX_VOCABULARY), -math.inf)

    new_scores = torch.full_like(scores, -math.inf)
    new_tokens, new_parents, places = (torch.full_like(tokens, -1) for _ in range(3))
    for request in range(requests):
        known: dict[tuple[int, int], int] = {}
        for node in _ranks(scores[request].tolist(), parents[request].tolist()):
            parent, token = int(parents[request, node]), int(tokens[request, node])
            parent = -1 if parent < 0 else int(places[request, parent])
            places[request, node] = place = known.setdefault((parent, token), len(known))
            new_scores[request, place] = new_scores[request, place].maximum(scores[request, node])
            new_tokens[request, place], new_parents[request, place] = token, parent
    return new_scores, new_tokens, new_parents.int(), places.int()
