from collections.abc import Sequence

import torch
from torch import Tensor

from specops.reference._shared import checked, is_set, live_requests, per_head, slots


@checked
def kv_append(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    block_table: Tensor,
    prefix_lens: Tensor,
    cu_nodes: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    for request, prefix, rows in live_requests(cu_nodes, prefix_lens, len(k)):
        where = slots(block_table[request], prefix + torch.arange(len(rows), device=k.device), k_cache.shape[1])
        for source, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
            if source is None or cache is None:
                continue
            stored = source[rows.start : rows.stop].float() / per_head(scale)
            if cache.dtype == torch.float8_e4m3fn:
                stored = stored.clamp(-448, 448)
            cache[where] = stored.to(cache.dtype)


@checked
def kv_compact(
    caches: Sequence[Tensor],
    block_table: Tensor,
    prefix_lens: Tensor,
    path: Tensor,
    lengths: Tensor,
    *,
    chain: Tensor | None = None,
) -> None:
    page_size = caches[0].shape[1]
    for request, (prefix, length) in enumerate(zip(prefix_lens.tolist(), lengths.tolist(), strict=True)):
        if prefix < 0 or is_set(chain, request):
            continue
        source = slots(block_table[request], prefix + path[request, :length].long(), page_size)
        target = slots(block_table[request], prefix + torch.arange(length, device=path.device), page_size)
        for cache in caches:
            cache[target] = cache[source]
