from torch import Tensor

from specops.ops._results import floats
from specops.ops._table import op_from_fake


@op_from_fake(triton="quantized.plan_quantize", writes=["planes"])
def kv_quantize(k_cache: Tensor, v_cache: Tensor, planes: Tensor, block_table: Tensor, targets: Tensor) -> None:
    """Quantises groups of 128 cached tokens into pages of two 4-bit planes.

    Args:
        k_cache, v_cache: both `[pages, page_size, Hkv, D]`, `D` a multiple of 16 up to 256.
        planes: int32 `[pages, Hkv, 66 * D + 256]`, as from `specops.quantized.empty_planes`.
        block_table: `[N, ceil(128 / page_size)]`: the pages of the caches that hold each group, from their first slot.
        targets: `[N]`: the page of `planes` that each group fills, no two alike. A negative one skips its group.
    """


@op_from_fake(triton="quantized.plan_attention")
def quantized_attention(
    q: Tensor,
    planes: Tensor,
    plane_table: Tensor,
    page_counts: Tensor,
    cu_nodes: Tensor,
    *,
    bits: int = 8,
    scale: float | None = None,
    softcap: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Attention in which a row sees every token of its request's first `page_counts[row]` quantised pages.

    Args:
        q: `[T, Hq, D]`. Query head `h` reads KV head `h // (Hq / Hkv)`.
        planes: as `kv_quantize` wrote them. At 4 bits, each head's first `34 * D + 256` words are enough.
        plane_table: `[B, max_pages]`: each request's pages of `planes`.
        page_counts: `[T]`. A row with 0 or less gives zeros, and an `lse` of -inf.
        cu_nodes: `[B + 1]`.
        bits: 4 reads the upper plane, and 8 both.
        scale, softcap: as in `tree_attention`.

    Returns:
        `out` and `lse`, as `tree_attention` gives them and `merge_attention` takes them.
    """
    return q.new_empty(q.shape), floats(q, *q.shape[:2])
