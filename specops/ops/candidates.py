"""Ops on candidates: `[B, M]` path log-probabilities, tokens and parents, with each request's root first."""

import torch
from torch import Tensor

from specops.ops._results import floats, int32s, int64s
from specops.ops._table import op_from_fake


@op_from_fake()
def tree_select(
    scores: Tensor, tokens: Tensor, parents: Tensor, max_nodes: int, *, batch_budget: int = 0
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Keeps each root and the best other candidates, in their order. Verify the result with `drawn="fixed"`.

    Args:
        scores, tokens, parents: `[B, M]`. A node ranks by the lowest score on its path; NaN and -inf are never kept.
        max_nodes: the most to keep in a request, with its root.
        batch_budget: if above 0, the most to keep in the whole batch, without the roots.

    Returns:
        The packed `tokens`, `parents` and `cu_nodes`, and `source`: each row's index among its request's candidates.
        There are `B * max_nodes` rows, which are 0 from `cu_nodes[B]` on.
    """
    requests, rows = scores.shape[0], scores.shape[0] * max_nodes
    return int64s(scores, rows), int32s(scores, rows), int32s(scores, requests + 1), int32s(scores, rows)


@op_from_fake()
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
    """Adds a level of children to the candidates, and chooses the best `width` of them for the drafter to read next.

    Args:
        scores, tokens, parents: `[B, M]`.
        read: `[B, E]`, the candidate in each slot of the drafter's cache after the prefix, or -1. At first `[[0]]`.
        mask: int32 `[B * W, ceil(E / 32)]`, the slots that each of the last `W` saw. At first `[[1]]`.
        child_tokens, child_logprobs: `[B * W, k]`, as `lm_head_topk` gave them for those `W`.
        width: 0 for the last level.

    Returns:
        The first five arguments of the next call; then, for the `B * width` rows of the drafter's next pass,
        `level_tokens`, and `origins`: the row of this level that each one follows.
    """
    requests, slots, rows = scores.shape[0], read.shape[1] + width, scores.shape[0] * width
    children = child_tokens.shape[0] // torch.sym_max(requests, 1) * child_tokens.shape[1]
    level = int32s(mask, rows, (slots + 31) // 32), int64s(mask, rows), int32s(mask, rows)
    return *_candidates(scores, scores.shape[1] + children), int32s(read, requests, slots), *level


@op_from_fake()
def tree_merge(
    scores: Tensor,
    tokens: Tensor,
    parents: Tensor,
    other_scores: Tensor,
    other_tokens: Tensor,
    other_parents: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Joins two sets of candidates. Nodes whose paths spell the same tokens become one, with the highest score.

    Args:
        scores, tokens, parents: `[B, M]`.
        other_scores, other_tokens, other_parents: `[B, N]`, a second tree with its own root. Without `other_parents`,
            `[B, S, L]` sequences that follow the root, each ended early by a token of -1.

    Returns:
        `scores`, `tokens` and `parents`, `[B, M + N]`, in order of first appearance and padded with -inf, -1 and -1;
        and `places`: where each input node went, or -1.
    """
    count = scores.shape[1] + other_scores.shape[1] * (other_scores.shape[2] if other_parents is None else 1)
    return *_candidates(scores, count), int32s(scores, scores.shape[0], count)


@op_from_fake()
def block_tree(
    roots: Tensor,
    tokens: Tensor,
    logprobs: Tensor,
    max_nodes: int,
    *,
    batch_budget: int = 0,
    max_children: int = 0,
    predecessors: Tensor | None = None,
    successors: Tensor | None = None,
    gates: Tensor | None = None,
    temperature: Tensor | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
    drawn: str = "fixed",
    packed: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The best draft trees, or sampled ones, from the candidates that a block drafter gives for each position.

    Args:
        roots: `[B]`, each request's last token; negative for a padding request.
        tokens, logprobs: `[B, L, K]`, as `lm_head_topk` gave them for each depth, under the same `temperature`.
        max_nodes: the most to keep in a request, with its root.
        batch_budget: if above 0, the most to keep in the whole batch, without the roots.
        max_children: if above 0, the most that a node may have; 1 gives a chain.
        predecessors, successors: `[V, R]`. After token `t`, candidate `c` gains the product of rows `t` and `c`.
        gates: `[B, L, R]`, which multiply the predecessor's row.
        temperature, seeds, positions: `[B]`, as `verify` gets them. None, or a temperature of 0, is greedy.
        drawn: "fixed" ranks candidates under the target's own noise, so a seed keeps its text. "without_replacement"
            settles the shape first, and then samples each node's children.
        packed: if false, every request has `max_nodes` rows, padded with -1, -1 and -inf.

    Returns:
        `tokens`, `parents` and `cu_nodes`, with `B * max_nodes` rows; `scores`, the paths' log-probabilities, best
        first in each request; and `verify`'s `draft_tokens` and `draft_probs`, with `K` columns, or none if "fixed".
    """
    requests, rows = roots.shape[0], roots.shape[0] * max_nodes
    drafts = rows, 0 if drawn == "fixed" else tokens.shape[2]
    trees = int64s(roots, rows), int32s(roots, rows), int32s(roots, requests + 1), floats(roots, rows)
    return *trees, int64s(roots, *drafts), floats(roots, *drafts)


def _candidates(like: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    shape = like.shape[0], count
    return floats(like, *shape), int64s(like, *shape), int32s(like, *shape)
