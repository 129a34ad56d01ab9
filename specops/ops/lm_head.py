from torch import Tensor

from specops.ops._results import floats, int64s
from specops.ops._table import op_from_fake


@op_from_fake(triton="lm_head.plan", fills=["entropy", "noise"])
def lm_head_topk(
    hidden: Tensor,
    weight: Tensor,
    k: int,
    *,
    rows: Tensor | None = None,
    token_ids: Tensor | None = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    allowed: Tensor | None = None,
    temperature: Tensor | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
    entropy: Tensor | None = None,
    noise: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The best `k` tokens of an LM head, or of some of its rows, in one pass that stores no logits.

    Args:
        hidden: `[M, H]`.
        weight: `[R, H]`, of any float type, float8_e4m3fn or int8. On the CPU, also a result of `quantize_weight`.
        k: up to 64.
        rows: the rows to score, read in place: `[S]` for all queries, or `[M, S]` padded with -1.
        token_ids: `[R]`, each row's token, for a head that is already reduced. A row with -1 is not scored.
        bias, scale: `[R]`. A score is `scale * (hidden @ row) + bias`. An 8-bit `[R, H]` needs `scale`.
        allowed: int32 `[M, words]`, a bit a token. A query scores only its own.
        temperature: `[M]`, divides the scores. 0 counts as 1, with no noise.
        seeds, positions: `[M]`. With them, tokens are ranked under the noise that `verify` gives that position.
        entropy: float32 `[M]`, is filled with each query's entropy in nats.
        noise: float32 `[M, k]`, is filled with each token's noise.

    Returns:
        `tokens[M, k]`, best first; their float32 `logprobs[M, k]` over the scored rows; and the normaliser, `lse[M]`.
        Tokens are -1 where fewer than `k` are possible, and throughout for a query with a NaN score.
    """
    queries = hidden.shape[0]
    return int64s(hidden, queries, k), floats(hidden, queries, k), floats(hidden, queries)
