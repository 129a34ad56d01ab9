import math

import torch
from torch import Tensor

from specops.reference._shared import checked, request_rows

GROUP = 128


def _coded(matrix: Tensor) -> list[Tensor]:
    """Of float32 `[..., R, C]`, as words: the rows' scales and zeros, the upper plane, and the lower one."""
    nan_or_zero = (matrix - matrix).sum(-1, keepdim=True)
    zero = matrix.amin(-1, keepdim=True) + nan_or_zero
    # By a tensor: on a GPU, torch divides by a number through its reciprocal.
    scale = (matrix.amax(-1, keepdim=True) + nan_or_zero - zero) / zero.new_full((), 15)
    level = (matrix - zero) * torch.where(scale >= torch.finfo(torch.float32).tiny, 1 / scale, 0)
    upper = level.round()
    lower = (16 * (level - upper)).round().clamp(max=7) + 8
    shifts = torch.arange(0, 32, 4, device=matrix.device)[:, None]
    planes = ((codes.long().unflatten(-2, (-1, 8)) << shifts).sum(-2).int() for codes in (upper, lower))
    return [words.flatten(-2) for words in (torch.cat([scale, zero], -2).view(torch.int32), *planes)]


def quantize(keys: Tensor, values: Tensor) -> Tensor:
    """The pages `[N, Hkv, words]` that hold keys and values `[N, 128, Hkv, D]`."""
    sides = _coded(keys.float().permute(0, 2, 3, 1)), _coded(values.float().transpose(1, 2))
    return torch.cat([words for pair in zip(*sides, strict=True) for words in pair], -1)


def dequantize(planes: Tensor, dim: int, bits: int, dtype: torch.dtype = torch.float64) -> tuple[Tensor, Tensor]:
    """The keys and values `[N, 128, Hkv, D]` that pages `[N, Hkv, words]` stand for."""
    sizes = [2 * dim, 2 * GROUP] + [16 * dim] * (bits // 2)
    parts, matrices = planes[..., : sum(sizes)].split(sizes, -1), []
    shifts = torch.arange(0, 32, 4, device=planes.device, dtype=torch.int32)[:, None]
    for side, columns in enumerate((GROUP, dim)):
        scale, zero = parts[side].contiguous().view(torch.float32).to(dtype)[..., None].chunk(2, -2)
        upper, *lower = (
            (words.unflatten(-1, (-1, 1, columns)) >> shifts & 15).flatten(-3, -2) for words in parts[2 + side :: 2]
        )
        matrices.append(zero + scale * (upper + (lower[0] - 8) / 16 if lower else upper))
    return matrices[0].permute(0, 3, 1, 2), matrices[1].transpose(1, 2)


@checked
def kv_quantize(k_cache: Tensor, v_cache: Tensor, planes: Tensor, block_table: Tensor, targets: Tensor) -> None:
    live = targets >= 0
    keys, values = (cache[:, :GROUP][block_table[live].long()].flatten(1, 2) for cache in (k_cache, v_cache))
    planes[targets[live].long()] = quantize(keys[:, :GROUP], values[:, :GROUP])


@checked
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
    out, lse = q.new_zeros(q.shape), q.new_zeros(q.shape[:2], dtype=torch.float32)
    dim, counts = q.shape[2], page_counts.clamp(min=0).tolist()
    for request, rows in enumerate(request_rows(cu_nodes, len(q))):
        pages = plane_table[request, : max((counts[row] for row in rows or ()), default=0)].long()
        keys, values = (side.flatten(0, 1) for side in dequantize(planes[pages], dim, bits))
        for row in rows or ():
            seen, grouped = GROUP * counts[row], q[row].double().unflatten(0, (planes.shape[1], -1))
            scores = torch.einsum("gqd,kgd->gqk", grouped, keys[:seen]) * (dim**-0.5 if scale is None else scale)
            scores = softcap * torch.tanh(scores / softcap) if softcap else scores
            out[row] = torch.einsum("gqk,kgd->gqd", scores.softmax(-1), values[:seen]).flatten(0, 1)
            lse[row] = scores.logsumexp(-1).flatten() if seen else -math.inf
    return out, lse
