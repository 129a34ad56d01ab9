from torch import Tensor

from specops.ops._results import floats
from specops.ops._table import op_from_fake


@op_from_fake(triton="mass.plan")
def attention_mass(
    q: Tensor,
    k_cache: Tensor,
    lse: Tensor,
    block_table: Tensor,
    prefix_lens: Tensor,
    cu_nodes: Tensor,
    mask: Tensor | None = None,
    *,
    block: int = 1,
    weights: Tensor | None = None,
    by_head: bool = False,
    scale: float | None = None,
    window: int = 0,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    chain: Tensor | None = None,
    keep_first: int = 0,
    windows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Where `tree_attention`'s weights went, and each row's entropy: a second pass over the keys, with no score matrix.

    Args:
        lse: float32 `[T, Hq]`, as `tree_attention` gave it. A key's weight is `exp(score - lse)`, and at most 1.
        block: mass is summed over runs of this many positions: 1 gives each key's, the page size each page's.
        weights: `[T]`, multiplies each row's mass. A row where it is 0 is skipped, and its entropy is 0.
        by_head: gives each KV head its own sums.
        The others: as `tree_attention` got them.

    Returns:
        `mass`, float32 `[B, N]` or `[B, Hkv, N]` with `N = ceil(max_pages * page_size / block)`, summed over a
        request's rows and query heads; a sink's share is in no block. `entropy`, float32 `[T, Hq]` in nats, over the
        keys and the sink.
    """
    heads = [k_cache.shape[2]] if by_head else []
    blocks = (block_table.shape[1] * k_cache.shape[1] + block - 1) // block
    return floats(q, block_table.shape[0], *heads, blocks), floats(q, *q.shape[:2])
