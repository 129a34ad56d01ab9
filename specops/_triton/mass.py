"""Chooses attention_mass's tiles and splits from the shapes alone, and launches it. Arguments arrive checked."""

import math
from collections.abc import Sequence

import triton
from torch import Tensor

from specops._triton import mass_kernels as kernels
from specops._triton.attention import mask_and_words
from specops._triton.launching import Chip, Launch, dot_type, overlapping, power_of_two, readable, result, stride_of

LEAST_SPLIT = 128  # keys
MAX_SPLITS = 64
WARPS_PER_SM = 8


def _tiles(pairs: int, width: int, exact: bool, aligned: bool) -> dict[str, int]:
    """Tile sizes that spill no register and fit in shared memory, for heads `width` values wide."""
    most_rows, keys = (16, 32) if exact or not aligned else (64, 64) if width <= 128 else (32, 32)
    if width > 256:
        most_rows = 16
    rows = min(max(pairs, 16), most_rows)
    warps = 8 if rows > 32 or not aligned or exact else 4
    stages = 1 if exact and width > 128 else 3 if width > 256 else 5
    return {"BLOCK_M": rows, "BLOCK_N": keys, "num_warps": warps, "num_stages": stages}


def _add_up(chip: Chip, sums: Tensor, mass: Tensor, parts: Tensor, entropy: Tensor, run: int) -> list[Launch]:
    """`mass` is sums over layers of `sums` and over runs of its columns, and `entropy` over the rows of `parts`."""
    lists, blocks, width, most = math.prod(mass.shape[:-1]), mass.shape[-1], sums.shape[-1], min(power_of_two(run), 32)
    tiles = triton.cdiv(blocks * most * kernels.HEADS.value, kernels.ADDED.value)
    entropy_tiles = triton.cdiv(entropy.numel() * kernels.SPLITS.value, kernels.ADDED.value)
    layers, programs = math.prod(sums.shape[:-1]) // max(lists, 1), entropy_tiles + lists * tiles
    args = sums, mass, parts, entropy, layers, width, min(run, width), blocks, tiles, *parts.shape, entropy_tiles
    return [Launch(kernels.add_up, (programs,), args, {"RUN": most, **overlapping(chip)})] if programs else []


def plan(
    chip: Chip,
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
    out: Sequence[Tensor] = (),
) -> tuple[tuple[Tensor, Tensor], list[Launch]]:
    rows, heads, key_dim = q.shape
    pages, page_size, kv_heads = k_cache.shape[:3]
    requests, group, positions = len(prefix_lens), heads // kv_heads, block_table.shape[1] * page_size
    blocks, capacity = triton.cdiv(positions, block), positions if pages else 0
    mass, entropy = result(out, 0, lse, requests, *[kv_heads] * by_head, blocks), result(out, 1, lse, rows, heads)
    mask, words = mask_and_words(mask, lse)

    exact, dot = dot_type(q, k_cache)
    key_main = max(power_of_two(key_dim + 1) // 2, 16)
    key_rest = max(power_of_two(key_dim - key_main), 16) if key_dim > key_main else 0
    layout = [number for tensor in (q, k_cache) for number in (tensor.data_ptr(), *tensor.stride()[:-1])]
    aligned = not any(number % 16 for number in (*layout, key_dim))
    pairs = triton.cdiv(rows, max(requests, 1)) * group
    tiles = _tiles(power_of_two(pairs), key_main + key_rest, exact, aligned)
    tiles = chip.settings(
        "weigh", tiles | {"programs_per_sm": WARPS_PER_SM // tiles["num_warps"]},
        types=(q.dtype, k_cache.dtype), dim=key_dim, aligned=aligned, pairs=power_of_two(pairs),
        heads=power_of_two(requests * kv_heads),
    )  # fmt: skip
    if exact and key_dim > 128:
        key_main, key_rest = 0, 0  # by slices

    spare = tiles.pop("programs_per_sm") * chip.multiprocessors // max(requests * kv_heads, 1)
    longest = min(capacity, keep_first + window + rows) if window else capacity
    splits = max(1, min(spare, longest // LEAST_SPLIT, MAX_SPLITS))
    teams = max(1, min(spare // splits, triton.cdiv(pairs, tiles["BLOCK_M"])))
    unit = math.gcd(block, tiles["BLOCK_N"])
    width = triton.cdiv(positions, tiles["BLOCK_N"]) * tiles["BLOCK_N"] // unit
    sums, parts = lse.new_empty(requests, kv_heads * teams, width), lse.new_empty(splits * (requests > 0), rows * heads)

    args = (
        q, readable(chip, k_cache), lse, block_table, prefix_lens, cu_nodes, mask, chain, windows, weights, sinks,
        k_scale, sums, parts, *q.stride()[:2], *k_cache.stride()[:3], *lse.stride(), *block_table.stride(),
        prefix_lens.stride(0), cu_nodes.stride(0), *mask.stride(),
        *map(stride_of, (chain, windows, weights, sinks, k_scale)),
        rows, pages, page_size, capacity, words, min(window or capacity, capacity) if windows is None else 0,
        min(keep_first, capacity), width, float(key_dim**-0.5 if scale is None else scale), float(softcap),
    )  # fmt: skip
    options = {
        "KV_HEADS": kv_heads, "GROUP": group, "PAGE_SIZE": page_size if page_size.bit_count() == 1 else 0,
        "KEY_DIM": key_dim, "KEY_MAIN": key_main, "KEY_REST": key_rest, "UNIT": unit,
        "HAS_SOFTCAP": softcap > 0, "DOT": dot, **tiles, "maxnreg": 255, **overlapping(chip),
    }  # fmt: skip
    launches = [Launch(kernels.weigh, (requests, kv_heads * teams, splits), args, options)] if requests else []
    return (mass, entropy), launches + _add_up(chip, sums, mass, parts, entropy, block // unit)
