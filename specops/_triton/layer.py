"""Launches the kernels of a fused layer. Only `runtime/fused.py` calls these, on dense tensors of its own making."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from specops._triton import layer_kernels as kernels
from specops._triton.launching import Chip, Launch, power_of_two
from specops._triton.projection_kernels import project, project_gated

GATES = 1024  # a program's: one load of 16 bytes a thread
STREAMING_ARCHS = (90,)  # where our products have been measured beside cuBLAS's
MOST_STREAMED_ROWS = 64
MOST_SPLITS = 8
TILES = dict(BLOCK_N=128, BLOCK_K=64, num_warps=4, num_stages=5, AHEAD=256, EARLY=False)
GATED_TILES = dict(BLOCK_N=128, BLOCK_K=64, num_warps=8, num_stages=3, AHEAD=128, EARLY=False)
PROGRAMS_PER_SM = 1


def _chained(chip: Chip) -> dict[str, bool]:
    return dict.fromkeys(("CHAINED", "launch_pdl"), chip.arch >= 90 and not chip.interpreted)


def can_stream(chip: Chip, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] = ()) -> bool:
    """Whether `plan_products` and `plan_gated` take these, and beat cuBLAS."""
    if chip.arch not in STREAMING_ARCHS or len(x) > MOST_STREAMED_ROWS or x.itemsize != 2 or x.shape[1] % 8:
        return False
    given = [*weights, *(bias for bias in biases if bias is not None)]
    is_plain = all(each.dtype == x.dtype and each.is_contiguous() and each.data_ptr() % 16 == 0 for each in given)
    return is_plain and len(given) in (len(weights), 2 * len(weights)) and not torch.is_autocast_enabled(x.device.type)


def _tiles(chip: Chip, x: Tensor, tiles: dict[str, Any]) -> dict[str, Any]:
    rows, depth = x.shape
    sizes = {"DEPTH": depth, "BLOCK_M": max(power_of_two(rows), 16), "AHEAD": min(tiles["AHEAD"], depth)}
    return tiles | sizes | _chained(chip)


def plan_products(
    chip: Chip, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] = (None,)
) -> tuple[tuple[Tensor, ...], list[Launch]]:
    """`linear(x, weight, bias)` for each weight, as float32 `[splits, T, N]`. No row's bits depend on the others."""
    options, widths = _tiles(chip, x, TILES), tuple(map(len, weights))
    tiles = sum(triton.cdiv(width, options["BLOCK_N"]) for width in widths)
    all_steps = triton.cdiv(x.shape[1], options["BLOCK_K"])
    steps = triton.cdiv(all_steps, min(max(PROGRAMS_PER_SM * chip.multiprocessors // tiles, 1), MOST_SPLITS))
    splits = triton.cdiv(all_steps, steps)
    outs = tuple(x.new_empty(splits, len(x), width, dtype=torch.float32) for width in widths)
    args = x, tuple(weights), None if biases[0] is None else tuple(biases), outs, len(x)
    return outs, [Launch(project, (splits, tiles), args, options | {"WIDTHS": widths, "STEPS": steps})]


def plan_gated(chip: Chip, x: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, list[Launch]]:
    """`silu(linear(x, gate)) * linear(x, up)`."""
    options, out = _tiles(chip, x, GATED_TILES) | {"WIDTH": len(gate)}, x.new_empty(len(x), len(gate))
    grid = (triton.cdiv(len(gate), options["BLOCK_N"]),)
    return out, [Launch(project_gated, grid, (x, gate, up, out, len(x)), options)]


def plan_norm(chip: Chip, x: Tensor, addend: Tensor | None, weight: Tensor, eps: float) -> tuple[Any, list[Launch]]:
    """`x + addend` and its RMS norm, each `[T, K]`; or with no `[splits, T, K]` addend, just the norm."""
    total, normed, block = x if addend is None else torch.empty_like(x), torch.empty_like(x), power_of_two(x.shape[1])
    options = {"WIDTH": x.shape[1], "BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}
    # The first of a pass waits for all before it, so that the others may read the plan and the gains early.
    options |= {"SPLITS": 0, "CHAINED": False} if addend is None else {"SPLITS": len(addend), **_chained(chip)}
    args = x, addend, weight, total, normed, float(eps)
    return normed if addend is None else (total, normed), [Launch(kernels.add_and_normalise, (len(x),), args, options)]


def plan_rotation(
    chip: Chip, q: Tensor, k: Tensor, v: Tensor, q_norm: Tensor | None, k_norm: Tensor | None, eps: float,
    cos: Tensor | None, sin: Tensor | None, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, prefix_lens: Tensor,
    cu_nodes: Tensor,
) -> tuple[tuple[Tensor, Tensor], list[Launch]]:  # fmt: skip
    """The rotated queries and keys, `[T, heads, D]`, from `[splits, T, heads, D]`.

    It also does `kv_append`'s work, on caches of one layout.
    """
    (splits, rows, kv_heads, dim), group = k.shape, q.shape[2] // k.shape[2]
    rotated = k_cache.new_empty(q.shape[1:]), k_cache.new_empty(k.shape[1:])
    tile = power_of_two(group), power_of_two(dim // 2)
    args = (
        q, k, v, q_norm, k_norm, cos, sin, *rotated, k_cache, v_cache, block_table, prefix_lens, cu_nodes,
        *k_cache.stride()[:3], block_table.stride(0), len(prefix_lens), float(eps),
    )  # fmt: skip
    options = {
        "KV_HEADS": kv_heads, "GROUP": group, "HALF": dim // 2, "PAGE_SIZE": k_cache.shape[1], "BLOCK_GROUP": tile[0],
        "BLOCK_HALF": tile[1], "num_warps": min(max(tile[0] * tile[1] // 256, 1), 8), "SPLITS": splits,
        **_chained(chip),
    }  # fmt: skip
    return rotated, [Launch(kernels.rotate_and_append, (rows, kv_heads), args, options)]


def plan_swiglu(chip: Chip, gate: Tensor, up: Tensor) -> tuple[Tensor, list[Launch]]:
    """`silu(gate) * up`."""
    out, (rows, width) = torch.empty_like(gate), gate.shape
    options = {"WIDTH": width, "BLOCK": GATES, "num_warps": 4}
    return out, [Launch(kernels.swiglu, (rows, triton.cdiv(width, GATES)), (gate, up, out), options)]
