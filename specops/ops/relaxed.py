from torch import Tensor

from specops.ops._results import floats, int32s, verify_results
from specops.ops._table import op_from_fake


@op_from_fake()
def token_stats(
    logits: Tensor,
    tokens: Tensor | None = None,
    parents: Tensor | None = None,
    cu_nodes: Tensor | None = None,
    *,
    neighbours: Tensor | None = None,
    rows: Tensor | None = None,
    temperature: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    allowed: Tensor | None = None,
    slots: Tensor | None = None,
    filter_order: str = "transformers",
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Scores each node's token under its parent's row of logits. Siblings share one pass, and no leaf's row is read.

    Args:
        logits: `[T, V]`, after each node: the target's for p, or a drafter's for q. With `rows`, `[R, V]`.
        tokens, parents, cu_nodes: the trees, of any size. Without `parents`, node `i` is scored under its own row.
            Without `cu_nodes` too, each node is a request. Without `tokens`, each is -1.
        neighbours: `[T, K]`, more tokens to score for each node; padded with -1.
        rows: `[T]`, each node's row of `logits`, as `verify`'s `draft_rows`; -1 if it has none.
        temperature: `[B]`. None or 0 scores at temperature 1, without top-k, top-p and min-p.
        top_k, top_p, min_p, slots, filter_order: as in `verify`.
        allowed: as in `verify`, for each row of `logits`.

    Returns:
        `logprobs`, `ranks` (int32; 1 is the likeliest), and the row's `top_logprobs` and `entropies` (nats), all `[T]`.
        `neighbour_logprobs`, `[T, K]`. A token that cannot be drawn gets -inf and rank 0. Under a row that holds a
        NaN or allows no token, or with a bad parent, row or slot, the floats are NaN. A root, padding, and a node whose
        parent has no row get zeros.
    """
    nodes = (logits if rows is None else rows).shape[0]
    of_neighbours = floats(logits, nodes, 0 if neighbours is None else neighbours.shape[1])
    return floats(logits, nodes), int32s(logits, nodes), floats(logits, nodes), floats(logits, nodes), of_neighbours


@op_from_fake()
def verify_relaxed(
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor,
    cu_nodes: Tensor,
    max_len: int,
    accept: Tensor,
    *,
    rule: str = "longest",
    scores: Tensor | None = None,
    excluded: Tensor | None = None,
    temperature: Tensor | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    allowed: Tensor | None = None,
    stop_tokens: Tensor | None = None,
    max_tokens: Tensor | None = None,
    draft_probs: Tensor | None = None,
    draft_rows: Tensor | None = None,
    draft_columns: Tensor | None = None,
    draft_tokens: Tensor | None = None,
    draft_logits: Tensor | None = None,
    draft_temperature: Tensor | None = None,
    draft_floors: Tensor | None = None,
    draft_allowed: Tensor | None = None,
    slots: Tensor | None = None,
    filter_order: str = "transformers",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Emits a path of the nodes that `accept` passes, then one token more. **This changes the distribution.**

    The last token comes from the row of the path's last node, the only row that is read. It is the argmax for a greedy
    request, and otherwise a draw from p. If that node has children, which then all failed, and a draft row q, it is a
    draw from `norm (p - q)+`. If nothing is left there, or after `excluded`, it is a draw from p again.

    Args:
        logits, tokens, parents, cu_nodes, max_len: as in `verify`, but a request may have any number of nodes.
        accept: `[T]`. Bool; or floats, each node's chance of passing, which need `seeds` and `positions`. The root's
            is not read. NaN fails, as does a token that is outside the vocabulary or not `allowed`.
        rule: "longest" takes the longest path of passing nodes. "first" follows each node's first passing child, so
            that a sibling's `accept` is its chance once those before it have failed.
        scores: `[T]`. Of equally long paths, that with the largest sum wins; then that with the earliest last node.
        excluded: `[T, K]`, padded with -1. The tokens that the last node's children list are taken out of the draw.
        The others: as in `verify`.

    Returns:
        `tokens`, `path`, `lengths` and `status`, as `verify` does.
    """
    return verify_results(cu_nodes, max_len)
