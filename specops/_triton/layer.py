"""Launches the kernels of a fused layer. Only `runtime/fused.py` calls these, on dense tensors of its own making."""

import torch
import triton
from torch import Tensor

from specops._triton import layer_kernels as kernels
from specops._triton.launching import Chip, Launch, power_of_two

GATES = 1024  # a program's: one load of 16 bytes a thread


def plan_norm(
    chip: Chip, x: Tensor, addend: Tensor | None, weight: Tensor, eps: float
) -> tuple[tuple[Tensor, Tensor], list[Launch]]:
    """`x + addend`, and its RMS norm. Each is `[T, K]`."""
    total, normed, block = x if addend is None else torch.empty_like(x), torch.empty_like(x), power_of_two(x.shape[1])
    options = {"WIDTH": x.shape[1], "BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}
    args = x, addend, weight, total, normed, float(eps)
    return (total, normed), [Launch(kernels.add_and_normalise, (len(x),), args, options | chip.early_launch)]


def plan_rotation(
    chip: Chip, q: Tensor, k: Tensor, v: Tensor, q_norm: Tensor | None, k_norm: Tensor | None, eps: float,
    cos: Tensor | None, sin: Tensor | None, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, prefix_lens: Tensor,
    cu_nodes: Tensor,
) -> tuple[tuple[Tensor, Tensor], list[Launch]]:  # fmt: skip
    """The rotated queries and keys, `[T, heads, D]`. It also does `kv_append`'s work, on caches of one layout."""
    (rows, kv_heads, dim), group = k.shape, q.shape[1] // k.shape[1]
    rotated, tile = (torch.empty_like(q), torch.empty_like(k)), (power_of_two(group), power_of_two(dim // 2))
    args = (
        q, k, v, q_norm, k_norm, cos, sin, *rotated, k_cache, v_cache, block_table, prefix_lens, cu_nodes,
        *k_cache.stride()[:3], block_table.stride(0), len(prefix_lens), float(eps),
    )  # fmt: skip
    options = {
        "KV_HEADS": kv_heads, "GROUP": group, "HALF": dim // 2, "PAGE_SIZE": k_cache.shape[1], "BLOCK_GROUP": tile[0],
        "BLOCK_HALF": tile[1], "num_warps": min(max(tile[0] * tile[1] // 256, 1), 8),
    }  # fmt: skip
    return rotated, [Launch(kernels.rotate_and_append, (rows, kv_heads), args, options | chip.early_launch)]


def plan_swiglu(chip: Chip, gate: Tensor, up: Tensor) -> tuple[Tensor, list[Launch]]:
    """`silu(gate) * up`."""
    out, (rows, width) = torch.empty_like(gate), gate.shape
    options = {"WIDTH": width, "BLOCK": GATES, "num_warps": 4} | chip.early_launch
    return out, [Launch(kernels.swiglu, (rows, triton.cdiv(width, GATES)), (gate, up, out), options)]
