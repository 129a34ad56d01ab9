from torch import Tensor

from specops.ops._results import floats
from specops.ops._table import op_from_fake


@op_from_fake(triton="quantized.plan_quantize", writes=["planes"])
def kv_quantize(k_cache: Tensor, v_cache: Tensor, planes: Tensor, block_table: Tensor, targets: Tensor) -> None:
    """Quantises groups of 128 cached tokens into pages of two 4-bit planes, in place.

    Args:
        k_cache: `[pages, page_size, Hkv, D]`, the keys, of any float type but float8. `D` is a multiple of 16, up to
            256.
        v_cache: `[pages, page_size, Hkv, D]`, the values, with the shape of `k_cache` and any float type but float8.
        planes: int32 `[plane_pages, Hkv, 66 * D + 256]`, the quantised cache that is written, as from
            `specops.quantized.empty_planes`. Each of its pages holds one group.
        block_table: `[N, ceil(128 / page_size)]`. Row `i` lists the pages of the caches that hold group `i`, which
            starts at the first slot of the first.
        targets: `[N]`, the page of `planes` that receives each group. A negative target skips its group, and no two
            groups may have the same page.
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
    """Computes attention over the pages of a quantised KV cache, read at 4 or 8 bits.

    A row sees every token of its request's first `page_counts[row]` pages, with no mask. Use `tree_attention` for the
    newer tokens and the tree, and join the two results with `merge_attention`.

    Args:
        q: `[T, Hq, D]`, the queries. Query head `h` reads KV head `h // (Hq / Hkv)` (GQA).
        planes: int32 `[plane_pages, Hkv, 66 * D + 256]`, as `kv_quantize` wrote them. With `bits=4`, the last dimension
            may be cut to its first `34 * D + 256` words.
        plane_table: `[B, max_pages]`, each request's pages of `planes`.
        page_counts: `[T]`, how many pages each row sees. A row with 0 or less gives 0, with an `lse` of -inf.
        cu_nodes: `[B + 1]`, the requests' row offsets.
        bits: 4 reads only the upper plane, and 8 reads both.
        scale: Multiplies the scores. The default is `D ** -0.5`.
        softcap: If above 0, a scaled score `s` becomes `softcap * tanh(s / softcap)`.

    Returns:
        out: `[T, Hq, D]`, in the type of `q`.
        lse: float32 `[T, Hq]`, the natural log of the softmax denominator.
    """
    return q.new_empty(q.shape), floats(q, *q.shape[:2])
