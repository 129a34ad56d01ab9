"""Plans the launches of kv_quantize and quantized_attention from the shapes alone. Arguments arrive checked."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from specops._triton import quantized_kernels as kernels
from specops._triton.attention import MAX_SPLITS, WARPS_PER_SM
from specops._triton.launching import Chip, Launch, dot_type, power_of_two, result


def plan_quantize(
    chip: Chip, k_cache: Tensor, v_cache: Tensor, planes: Tensor, block_table: Tensor, targets: Tensor
) -> tuple[None, list[Launch]]:
    pages, page_size, heads, dim = k_cache.shape
    if not (pages and len(targets) and len(planes)):
        return None, []
    args = (
        k_cache, v_cache, planes, block_table, targets, *k_cache.stride()[:3], *v_cache.stride()[:3],
        *planes.stride()[:2], *block_table.stride(), targets.stride(0), pages, len(planes),
    )  # fmt: skip
    tokens = kernels.TOKENS.value
    options = {
        "PAGE_SIZE": min(page_size, tokens), "DIM": dim, "BLOCK_D": power_of_two(dim),
        "enable_fp_fusion": False,  # so that the codes are the CPU's
    }  # fmt: skip
    return None, [Launch(kernels.quantize, (len(targets), heads, (dim + tokens) // kernels.BAND.value), args, options)]


def _join_splits(values: Tensor, lse: Tensor, splits: int, block_v: int) -> tuple[tuple[Tensor, Tensor], list[Launch]]:
    """Where the splits store their results, and the launch that joins them, if there are several."""
    if splits == 1:
        return (values, lse), []
    parts = lse.new_empty(splits, *values.shape), lse.new_empty(splits, *lse.shape)
    value_dim, width = values.shape[2], min(block_v, 128)
    options = {"VALUE_DIM": value_dim, "BLOCK_V": width, "MAX_SPLITS": 8 if splits <= 8 else MAX_SPLITS}
    grid = lse.numel(), triton.cdiv(value_dim, width)
    return parts, [Launch(kernels.merge_splits, grid, (*parts, values, lse, splits), options)]


def plan_attention(
    chip: Chip,
    q: Tensor,
    planes: Tensor,
    plane_table: Tensor,
    page_counts: Tensor,
    cu_nodes: Tensor,
    *,
    bits: int = 8,
    scale: float | None = None,
    softcap: float = 0.0,
    out: Sequence[Tensor] = (),
) -> tuple[tuple[Tensor, Tensor], list[Launch]]:
    (rows, heads, dim), (pages, kv_heads, _), requests = q.shape, planes.shape, len(plane_table)
    results = result(out, 0, q, *q.shape), result(out, 1, q, rows, heads, dtype=torch.float32)
    if rows == 0:
        return results, []
    group, block_d, (exact, dot) = heads // kv_heads, power_of_two(dim), dot_type(q)
    is_heavy = exact or block_d > 128
    pairs = power_of_two(triton.cdiv(rows, max(requests, 1)) * group)
    block_m = min(max(pairs, 16), 16 if is_heavy else 64 if chip.arch in (90, 100) else 32)  # more would spill
    block_n = 128 if chip.interpreted else 16 if exact and block_d > 64 else 32 if is_heavy else 64
    warps = 8 if block_m > 32 or (exact and block_d > 128) else 4
    tiles = {"BLOCK_M": block_m, "BLOCK_N": block_n, "num_warps": warps, "num_stages": 5}
    tiles = chip.settings(
        "attend_planes", tiles | {"programs_per_sm": WARPS_PER_SM // warps},
        dtype=q.dtype, dim=dim, bits=bits, pairs=pairs, heads=power_of_two(requests * kv_heads),
    )  # fmt: skip
    columns = plane_table.shape[1] if pages else 0
    busy = max(triton.cdiv(rows * group, tiles["BLOCK_M"]), min(requests, rows)) * kv_heads
    splits = max(1, min(tiles.pop("programs_per_sm") * chip.multiprocessors // busy, columns, MAX_SPLITS))
    parts, merges = _join_splits(*results, splits, block_d)
    args = (
        q, planes, plane_table, page_counts, cu_nodes, *parts, *q.stride()[:2], *planes.stride()[:2],
        *plane_table.stride(), page_counts.stride(0), cu_nodes.stride(0), rows, requests, pages, columns,
        float(dim**-0.5 if scale is None else scale), float(softcap),
    )  # fmt: skip
    options = {
        "KV_HEADS": kv_heads, "GROUP": group, "DIM": dim, "BITS": bits, "BLOCK_D": block_d, "HAS_SOFTCAP": softcap > 0,
        "DOT": dot, "maxnreg": 255, "enable_fp_fusion": False, **tiles,  # for attention.plan's reasons
    }  # fmt: skip
    grid = rows * group // tiles["BLOCK_M"] + requests + 1, kv_heads, splits
    return results, [Launch(kernels.attend_planes, grid, args, options), *merges]
