from typing import Any

import torch
from torch import Tensor

from specops._library import ops


def verify(
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor,
    cu_nodes: Tensor,
    max_len: int,
    *,
    temperature: Tensor | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    allowed: Tensor | None = None,
    stop_tokens: Tensor | None = None,
    max_tokens: Tensor | None = None,
    drawn: str = "fixed",
    rule: str = "token",
    draft_probs: Tensor | None = None,
    draft_rows: Tensor | None = None,
    draft_columns: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Walks each request's tree, emitting tokens with exactly the law of sampling the target one at a time.

    Args:
        logits: `[T, V]`, the target's raw logits after each node.
        tokens, parents: `[T]`, the nodes. Node 0 of a request is its root.
        cu_nodes: `[B + 1]`.
        max_len: the most tokens to emit for a request.
        temperature: `[B]`. None or 0 is greedy; otherwise `seeds` and `positions` (the root's) are required.
        top_k, top_p, min_p: `[B]`, applied in that order after the temperature.
        allowed: int32 `[T, ceil(V / 32)]`, a bit for each token that may follow the node.
        stop_tokens: `[B, S]`, padded with -1.
        max_tokens: `[B]`, what each request may still emit.
        drawn: how each node's children were chosen: "fixed" (any way at all), or "with_replacement" or
            "without_replacement" from `draft_probs`. A tree that was pruned, sorted or merged is "fixed".
        rule: "token", the ratio test sibling by sibling.
        draft_probs: `[R, Vd]`, the weights that the children were really drawn with.
        draft_rows: `[T]`, the row that each node's children came from (default: its own); -1 if they are fixed.
        draft_columns: `[V]`, each target token's column (default: its id); -1 if it has none.

    Returns:
        `tokens` (int64) and `path`, `[B, max_len]` padded with -1: `path[b, k]` is the node whose logits gave
        `tokens[b, k]`. `lengths`, `[B]`. `status`, `[B]`: 0 go on, 1 stop token, 2 `max_tokens` reached, -1 the next
        row holds a NaN or allows no token, -2 malformed tree.
    """
    return ops.verify.default(
        logits, tokens, parents, cu_nodes, max_len,
        temperature=temperature, seeds=seeds, positions=positions, top_k=top_k, top_p=top_p, min_p=min_p,
        allowed=allowed, stop_tokens=stop_tokens, max_tokens=max_tokens,
        drawn=drawn, rule=rule, draft_probs=draft_probs, draft_rows=draft_rows, draft_columns=draft_columns,
    )  # fmt: skip


@torch.library.register_fake("specops::verify")
def _verify_fake(
    logits: Tensor, tokens: Tensor, parents: Tensor, cu_nodes: Tensor, max_len: int, **options: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    requests = cu_nodes.shape[0] - 1
    return (
        logits.new_empty((requests, max_len), dtype=torch.int64),
        logits.new_empty((requests, max_len), dtype=torch.int32),
        logits.new_empty((requests,), dtype=torch.int32),
        logits.new_empty((requests,), dtype=torch.int32),
    )
