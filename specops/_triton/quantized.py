"""Plans the launches of kv_quantize and quantized_attention from the shapes alone. Arguments arrive checked."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from specops._triton import quantized_kernels as kernels
from specops._triton.attention import MAX_SPLITS
from specops._triton.launching import Chip, Launch, power_of_two, result
from specops._triton.plane_kernels import PAIR, WARPS

PIECES = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}  # the bfloat16s that hold a type's precision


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


def _tiles(arch: int, pairs: int, dim: int, bits: int, pieces: int) -> dict[str, int]:
    """Sizes that spill no register, and fit in the chip's shared memory."""
    rows = min(max(pairs, 8), 8 if dim > 128 or pieces > 2 else 32 if arch == 90 and pieces == 1 else 16)
    is_light = rows == 8 and bits == 4 and dim <= 128 and pieces == 1
    return {"block_rows": rows, "stages": 2 if dim > 128 and bits == 8 else 3, "warps_per_sm": 16 if is_light else 8}


def _join_splits(values: Tensor, lse: Tensor, splits: int) -> tuple[tuple[Tensor, Tensor], list[Launch]]:
    """Where the splits store their results, and the launch that joins them, if there are several."""
    if splits == 1:
        return (values, lse), []
    parts = lse.new_empty(splits, *values.shape), lse.new_empty(splits, *lse.shape)
    value_dim, (most, width) = values.shape[2], (8, 128) if splits <= 8 else (MAX_SPLITS, 32)
    options = {"VALUE_DIM": value_dim, "BLOCK_V": width, "MAX_SPLITS": most}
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
    group, pieces = heads // kv_heads, PIECES[q.dtype]
    pairs = power_of_two(triton.cdiv(rows, max(requests, 1)) * group)
    tiles = chip.settings(
        "attend_planes", _tiles(chip.arch, pairs, dim, bits, pieces),
        dtype=q.dtype, dim=dim, bits=bits, pairs=pairs, heads=power_of_two(requests * kv_heads),
    )  # fmt: skip
    block_m, columns = tiles["block_rows"], plane_table.shape[1] if pages else 0
    busy = max(triton.cdiv(rows * group, block_m), min(requests, rows)) * kv_heads
    splits = max(1, min(tiles["warps_per_sm"] // WARPS.value * chip.multiprocessors // busy, columns, MAX_SPLITS))
    parts, merges = _join_splits(*results, splits)
    args = (
        q, planes, plane_table, page_counts, cu_nodes, *parts, *q.stride()[:2], *planes.stride()[:2],
        *plane_table.stride(), page_counts.stride(0), cu_nodes.stride(0), rows, requests, pages, columns, splits,
        float(dim**-0.5 if scale is None else scale), float(softcap), PAIR,
    )  # fmt: skip
    # Unaligned words change threads in shared memory, which leaves no room to copy ahead.
    stages = 1 if any(number % 16 for number in (planes.data_ptr(), *planes.stride()[:2])) else tiles["stages"]
    options = {
        "KV_HEADS": kv_heads, "GROUP": group, "DIM": dim, "BITS": bits, "BLOCK_D": max(power_of_two(dim), 64),
        "BLOCK_M": block_m, "PIECES": pieces, "STAGES": stages, "HAS_SOFTCAP": softcap > 0,
        "num_warps": WARPS.value, "maxnreg": min(256 // tiles["warps_per_sm"] * 8, 255),
        "enable_fp_fusion": False,  # so that the top score less itself is 0
    }  # fmt: skip
    programs = (rows * group // block_m + requests + 1) * splits * kv_heads
    return results, [Launch(kernels.attend_planes, (programs,), args, options), *merges]
