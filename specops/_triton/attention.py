"""Chooses tree_attention's tiles from the shapes alone, and launches it. Arguments arrive checked."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from specops._library import MAX_POSITIONS
from specops._triton import attention_kernels as kernels
from specops._triton import schedule_kernels as schedule
from specops._triton.launching import Chip, Launch, dot_type, power_of_two, readable, result, stride_of

MAX_SPLITS = 64  # of attention_mass and quantized_attention, which split by the shapes alone
MOST_LANES = 4  # with that many tiles on the same keys, memory is no longer what limits them
WARPS_PER_SM = 8  # at up to 255 registers a thread
LATENT_TILES = {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 8, "programs_per_sm": 1}


def _tiles(
    arch: int, pairs: int, width: int, exact: bool, decoded: bool, v_is_k: bool, aligned: bool
) -> dict[str, int]:
    """Tiles for heads `width` values wide, in which no two warps compute the same scores."""
    # With few pairs the time goes to reading keys, so a third size would only be one more compilation.
    keys = 64 if width <= 128 else 32
    if exact or not aligned or width > 256:  # three products for float32, or a pointer for each unaligned value
        rows, keys = 16, 32
    elif arch == 90 or (arch == 100 and width <= 128):  # their tensor instructions take 64 rows
        rows = 128 if pairs > 64 else 64
    elif pairs > 64 and width <= 128 and not decoded:
        rows, keys = 128, 32
    else:
        rows = 32
    # Looking up the page takes half of the stages: 5 keep two tiles of keys in flight, and 3 keep one.
    stages = 1 if exact and width > 128 else 3 if width > 256 and not v_is_k else 5
    return {"BLOCK_M": rows, "BLOCK_N": keys, "num_warps": max(rows // 16, 4), "num_stages": stages}


def _memory(cache: Tensor) -> tuple[Any, ...]:
    return cache.data_ptr(), cache.stride(), cache.dtype


def _strides(cache: Tensor) -> tuple[tuple[int, int], int]:
    """A page's and a slot's in bytes, and a head's."""
    return (cache.stride(0) * cache.itemsize, cache.stride(1) * cache.itemsize), cache.stride(2)


def mask_and_words(mask: Tensor | None, like: Tensor) -> tuple[Tensor, int]:
    """A call without a mask runs the same compiled kernel, with one that it never reads."""
    return (like.new_empty(1, 1, dtype=torch.int32), -1) if mask is None else (mask, mask.shape[1])


def plan(
    chip: Chip,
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
    out: Sequence[Tensor] = (),
) -> tuple[tuple[Tensor, Tensor], list[Launch]]:
    rows, heads, key_dim = q.shape
    pages, page_size, kv_heads, value_dim = v_cache.shape
    requests, group = len(prefix_lens), heads // kv_heads
    values, lse = result(out, 0, q, rows, heads, value_dim), result(out, 1, q, rows, heads, dtype=torch.float32)
    if rows == 0:
        return (values, lse), []

    exact, dot = dot_type(q, k_cache, v_cache)
    # A head is cut into two powers of two, so that 576 costs 512 + 64 and not 1,024.
    key_main = max(power_of_two(key_dim + 1) // 2, 16)
    key_rest = max(power_of_two(key_dim - key_main), 16) if key_dim > key_main else 0
    block_v = max(power_of_two(value_dim), 16)
    width = max(key_main + key_rest, block_v)
    if exact and width > 128:
        key_main, key_rest, block_v = 0, 0, min(block_v, 256)  # keys by slices, and a launch for each 256 values
    v_is_k = _memory(k_cache) == _memory(v_cache) and value_dim <= key_dim and block_v == key_main
    # Triton specialises on multiples of 16, and on nothing smaller.
    layout = [number for tensor in (q, k_cache, v_cache) for number in (tensor.data_ptr(), *tensor.stride()[:-1])]
    aligned = not any(number % 16 for number in (*layout, key_dim, value_dim))
    pairs = power_of_two(triton.cdiv(rows, max(requests, 1)) * group)
    shape = {"pairs": pairs, "heads": power_of_two(requests * kv_heads)}
    types, dims = (q.dtype, k_cache.dtype, v_cache.dtype), (key_dim, value_dim)
    decoded = chip.arch < 89 and torch.float8_e4m3fn in types  # from bytes, which takes registers
    tiles, is_latent = _tiles(chip.arch, pairs, width, exact, decoded, v_is_k, aligned), False
    if width > 256 and v_is_k and k_cache.itemsize == 1 and not exact:
        tiles["num_warps"] = 8  # two share each score, but four would spill the widened keys in every step
    tiles["programs_per_sm"] = WARPS_PER_SM // tiles["num_warps"]
    if chip.arch == 90 and v_is_k and aligned and dims == (576, 512):
        is_latent = chip.settings("attend_latent", {"enabled": 1}, types=types, **shape)["enabled"] == 1
        tiles = dict(LATENT_TILES) if is_latent else tiles
    else:
        tiles = chip.settings("attend", tiles, types=types, dims=dims, v_is_k=v_is_k, aligned=aligned, **shape)
    block_m = tiles["BLOCK_M"]

    capacity = min(block_table.shape[1] * page_size, MAX_POSITIONS) if pages else 0
    most_tiles = (rows * group // block_m + min(requests + 1, rows)) * kv_heads
    most_programs = triton.cdiv(most_tiles * (capacity + schedule.START_COST.value), schedule.LEAST_SHARE.value)
    programs = min(tiles.pop("programs_per_sm") * chip.multiprocessors, most_programs)
    lanes = min(max(pairs // block_m, 1), MOST_LANES)
    outputs = (
        values, lse, lse.new_empty(2 * programs * block_m, value_dim), lse.new_empty(2 * programs * block_m),
        lse.new_empty(programs, 2 + block_m, dtype=torch.int64),
    )  # fmt: skip
    mask, words = mask_and_words(mask, lse)
    args = (
        *outputs, q, readable(chip, k_cache), readable(chip, v_cache), block_table, prefix_lens, cu_nodes, mask, chain,
        windows, sinks, k_scale, v_scale, *q.stride()[:2], *_strides(k_cache), *_strides(v_cache),
        *block_table.stride(), prefix_lens.stride(0), cu_nodes.stride(0), *mask.stride(),
        *map(stride_of, (chain, windows, sinks, k_scale, v_scale)),
        rows, requests, pages, page_size, capacity, words, min(window or capacity, capacity) if windows is None else 0,
        min(keep_first, capacity), lanes.bit_length() - 1, chip.multiprocessors,
        float(key_dim**-0.5 if scale is None else scale), float(softcap),
    )  # fmt: skip
    options = {
        "KV_HEADS": kv_heads, "GROUP": group, "PAGE_SIZE": page_size if page_size.bit_count() == 1 else 0,
        "KEY_DIM": key_dim, "VALUE_DIM": value_dim, "HAS_SOFTCAP": softcap > 0, "DOT": dot, **tiles,
        "KEY_MAIN": key_main, "KEY_REST": key_rest, "BLOCK_V": block_v, "V_IS_K": v_is_k, "IS_LATENT": is_latent,
        **chip.early_launch, "launch_pdl": False,  # on a chip still partly in use, busy programs would crowd together
        "maxnreg": 255,  # or ptxas spills to reach an occupancy that shared memory rules out anyway
        "enable_fp_fusion": False,  # a score must be rounded before its maximum is taken off, or a huge one overflows
    }  # fmt: skip
    firsts = range(0, value_dim, block_v)
    launches = [Launch(kernels.attend, (programs,), args, options | {"FIRST_V": first}) for first in firsts]
    merged = min(block_v, 128)
    grid = programs, block_m // schedule.MERGED_ROWS.value, triton.cdiv(value_dim, merged)
    merging = {"VALUE_DIM": value_dim, "BLOCK_V": merged, "maxnreg": 128, **chip.early_launch}  # or ptxas spills
    launches.append(Launch(schedule.merge, grid, (*outputs, block_m), merging))
    return (values, lse), launches
