from collections.abc import Sequence

from torch import Tensor

from specops.ops._results import floats
from specops.ops._table import op_from_fake


@op_from_fake(triton="attention.plan")
def tree_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    prefix_lens: Tensor,
    cu_nodes: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float | None = None,
    window: int = 0,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    chain: Tensor | None = None,
    keep_first: int = 0,
    windows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Paged attention in which a row sees its request's prefix, and position `prefix + j` for each bit `j` of its mask.

    Args:
        q: `[T, Hq, D]`, `D` up to 576. Query head `h` reads KV head `h // (Hq / Hkv)`.
        k_cache, v_cache: `[pages, page_size, Hkv, D]` and `[pages, page_size, Hkv, Dv]`, `Dv` up to 512.
        block_table: `[B, max_pages]`.
        prefix_lens: `[B]`. A request where it is negative gives zeros.
        cu_nodes: `[B + 1]`.
        mask: int32 `[T, words]`, any bit pattern. None is a causal chain of any length, as in a prefill.
        scale: multiplies the scores; `D ** -0.5` by default.
        window: if above 0, a row keeps only the last `window` of the keys that it would see.
        softcap: if above 0, a scaled score `s` becomes `softcap * tanh(s / softcap)`.
        sinks: `[Hq]`, one more logit in each head's denominator.
        k_scale, v_scale: one value, or `[Hkv]`. A cached value is what is stored times its scale.
        chain: `[B]`, bool or integers. Where it is set, the request is a causal chain of any length, whatever its mask.
        keep_first: under a window, a row also keeps the first `keep_first` of the keys that it would see. Pages that
            no row then sees are neither read nor checked.
        windows: `[T]`, each row's own window (0: none), in the place of `window`.

    Returns:
        `out`, `[T, Hq, Dv]` in `q`'s type, and `lse`, float32 `[T, Hq]`: the natural log of the denominator.
    """
    return q.new_empty((*q.shape[:2], v_cache.shape[3])), floats(q, *q.shape[:2])


@op_from_fake()
def _invariant_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, prefix_lens: Tensor, cu_nodes: Tensor,
    mask: Tensor | None = None, *, scale: float | None = None, window: int = 0, softcap: float = 0.0,
    sinks: Tensor | None = None, k_scale: Tensor | None = None, v_scale: Tensor | None = None,
    chain: Tensor | None = None, keep_first: int = 0, windows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`tree_attention` on the CPU, with a row's bits the same in any tree or batch that shows it the same keys."""
    return q.new_empty((*q.shape[:2], v_cache.shape[3])), floats(q, *q.shape[:2])


@op_from_fake()
def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Joins attention over separate sets of keys into attention over all of them.

    Args:
        outs: up to 64 tensors of one shape, `[T, H, D]`, and one type.
        lses: for each, float32 `[T, H]`: the natural log of its denominator. Where it is -inf, the part is not read.

    Returns:
        `out` and `lse`, as `tree_attention` gives them.
    """
    return outs[0].new_empty(outs[0].shape), floats(lses[0], *lses[0].shape)
