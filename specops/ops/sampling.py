from torch import Tensor

from specops.ops._results import floats, int32s, int64s
from specops.ops._table import op_from_fake


@op_from_fake()
def draw_children(
    logits: Tensor,
    k: int,
    *,
    drawn: str = "fixed",
    temperature: Tensor | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
    nodes: Tensor | None = None,
    depths: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    allowed: Tensor | None = None,
    token_ids: Tensor | None = None,
    slots: Tensor | None = None,
    filter_order: str = "transformers",
) -> tuple[Tensor, Tensor, Tensor]:
    """Draws `k` children for each row of a drafter's logits.

    Args:
        logits: `[R, V]`, the drafter's after each node that is to get children.
        k: up to 256.
        drawn: as `verify` must then be told. "fixed" takes the best `k` under the noise that `verify` will give the
            target, so that a seed's text does not change; the others draw from the drafter's distribution.
        temperature: `[R]`, the drafter's own. None or 0 takes the likeliest `k`.
        seeds, positions: `[R]`, the request's seed and its root's position, as `verify` gets them.
        nodes, depths: `[R]`, each row's index in its tree (needed to draw) and its depth (needed for "fixed").
        top_k, top_p, min_p, allowed, filter_order: the drafter's own, as in `verify`.
        token_ids: `[V]`, the target's token for each column, or -1 for none. `allowed` has a bit for each of these.
        slots: `[R]`, where each row's request is in `temperature`, `seeds` and the filters. Negative for padding.

    Returns:
        `tokens`, int64 `[R, k]`, in the order in which they must stay; -1 where the distribution has no more.
        `logprobs`, `[R, k]`, under the drafter's distribution. `floors`, `[R]`, for `verify`'s `draft_floors`.
    """
    rows = logits.shape[0]
    return int64s(logits, rows, k), floats(logits, rows, k), floats(logits, rows)


@op_from_fake()
def token_logprobs(
    logits: Tensor,
    cu_nodes: Tensor,
    tokens: Tensor,
    path: Tensor,
    lengths: Tensor,
    n: int = 0,
    *,
    temperature: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    min_p: Tensor | None = None,
    allowed: Tensor | None = None,
    stop_tokens: Tensor | None = None,
    slots: Tensor | None = None,
    filter_order: str = "transformers",
    repetition_penalty: Tensor | None = None,
    presence_penalty: Tensor | None = None,
    frequency_penalty: Tensor | None = None,
    output_counts: Tensor | None = None,
    prompt_mask: Tensor | None = None,
    bias_tokens: Tensor | None = None,
    bias_values: Tensor | None = None,
    min_tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The log-probability and rank of each token that `verify` emitted, with the `n` likeliest at its place.

    Args:
        logits, cu_nodes: as `verify` got them.
        tokens, path, lengths: as `verify` gave them.
        n: up to 256.
        The others: as in `verify`. With none the results are raw; with all, they are of the sampled distribution.
            A request whose temperature is 0 is scored at temperature 1, without top-k, top-p and min-p.

    Returns:
        `logprobs` and `ranks` (1 is the likeliest), `[B, max_len]`, padded with 0. `top_tokens` and `top_logprobs`,
        `[B, max_len, n]`, padded with -1 and -inf.
    """
    shape = path.shape
    return floats(path, *shape), int32s(path, *shape), int64s(path, *shape, n), floats(path, *shape, n)
