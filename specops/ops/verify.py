from torch import Tensor

from specops.ops._results import verify_results
from specops.ops._table import op_from_fake


@op_from_fake()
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
    draft_tokens: Tensor | None = None,
    draft_logits: Tensor | None = None,
    draft_temperature: Tensor | None = None,
    draft_floors: Tensor | None = None,
    draft_allowed: Tensor | None = None,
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
    chain: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Walks each request's tree, emitting tokens with exactly the distribution of sampling the target one at a time.

    Args:
        logits: `[T, V]`, the target's raw logits after each node.
        tokens, parents: `[T]`, the nodes. Node 0 of a request is its root.
        cu_nodes: `[B + 1]`.
        max_len: the most tokens to emit for a request.
        temperature: `[B]`. None or 0 is greedy; otherwise `seeds` and `positions` (the root's) are required.
        top_k, top_p, min_p: `[B]`, applied after the temperature, in the order of `filter_order`.
        allowed: int32 `[T, ceil(V / 32)]`, a bit for each token that may follow the node.
        stop_tokens: `[B, S]`, padded with -1.
        max_tokens: `[B]`, what each request may still emit.
        drawn: how each node's children were chosen: "fixed" (any way at all), or "with_replacement" or
            "without_replacement" from the draft rows. A tree that was pruned, sorted or merged is "fixed".
        rule: for drawn children: "token", "traversal" (block verification on a chain) or "kseq".
        draft_probs: `[R, Vd]`, the weights that the children were really drawn with; or `[B, R, Vd]`, by request.
        draft_rows: `[T]`, the row that each node's children came from (default: its own); -1 if they are fixed.
        draft_columns: `[V]`, each target token's column (default: its id); -1 if it has none.
        draft_tokens: the token of each entry of `draft_probs`, which makes its rows sparse; padded with -1.
        draft_logits: in place of `draft_probs`, with `draft_temperature` (`[B]`; default: `temperature`), and for each
            row `draft_floors` (from `draw_children`) and `draft_allowed` (the drafter's grammar).
        slots: `[B]`, where each request is in the tensors above and below that have a row a request, but for
            `positions`, `max_tokens` and `min_tokens`. A negative slot is padding.
        filter_order: "transformers", "vllm" or "sglang".
        repetition_penalty, presence_penalty, frequency_penalty: `[B]`. They count the node and its ancestors, plus
            `output_counts` (`[B, V]`, the root included). The first also counts `prompt_mask` (bits, as `allowed`).
        bias_tokens, bias_values: `[B, K]`, added to the logits; padded with token -1.
        min_tokens: `[B]`, how many more tokens must come before a stop token may.
        chain: `[B]`, bool or integers. Where it is set, the request is a prefill chunk of any length, and emits one
            token, from its last row. Its other logits, its tokens and its parents are not read, and `positions` has
            its first row's. Give `kv_compact` the same flags.

    Returns:
        `tokens` (int64) and `path`, `[B, max_len]` padded with -1: `path[b, k]` is the node whose logits gave
        `tokens[b, k]`. `lengths`, `[B]`. `status`, `[B]`: 0 go on, 1 stop token, 2 `max_tokens` reached, -1 the next
        row holds a NaN or allows no token, -2 malformed tree.
    """
    return verify_results(cu_nodes, max_len)
