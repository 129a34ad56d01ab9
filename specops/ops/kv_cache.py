from collections.abc import Sequence
from typing import Any

from torch import Tensor

from specops.ops._table import op_from_fake


def _by_cache(given: dict[str, Any]) -> list[dict[str, Any]]:
    if given["v"] is None or given["v_cache"] is None:
        return [given]
    keys = given | {"v": None, "v_cache": None, "v_scale": None}
    return [keys, keys | {"k": given["v"], "k_cache": given["v_cache"], "k_scale": given["v_scale"]}]


@op_from_fake(writes=["k_cache", "v_cache"], split=_by_cache)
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
    """Writes row `i` of request `b` at position `prefix_lens[b] + i` of the paged caches.

    Args:
        k, v: `[T, Hkv, D]` and `[T, Hkv, Dv]`. MLA passes no `v` and no `v_cache`.
        k_cache, v_cache: `[pages, page_size, Hkv, D or Dv]`, of any float type or float8_e4m3fn, which saturates.
        block_table: `[B, max_pages]`. Position `n` is `cache[block_table[b, n // page_size], n % page_size]`.
        prefix_lens: `[B]`. Nothing is written for a request where it is negative.
        cu_nodes: `[B + 1]`.
        k_scale, v_scale: one value, or `[Hkv]`. What is stored is the value divided by its scale.
    """


@op_from_fake(writes=["caches"])
def kv_compact(
    caches: Sequence[Tensor],
    block_table: Tensor,
    prefix_lens: Tensor,
    path: Tensor,
    lengths: Tensor,
    *,
    chain: Tensor | None = None,
) -> None:
    """Keeps the accepted path: for `k < lengths[b]`, position `prefix + k` gets what `prefix + path[b, k]` held.

    Args:
        caches: each `[pages, page_size, ...]`, of any type, trailing shape and strides; moved bit for bit, in place.
            No two may share an element.
        block_table: `[B, max_pages]`.
        prefix_lens: `[B]`, as they were for `kv_append`.
        path, lengths: `[B, max_len]` and `[B]`, from `verify`.
        chain: `[B]`, bool or integers. Where it is set, the request is a prefill chunk, and all its rows stay.
    """
