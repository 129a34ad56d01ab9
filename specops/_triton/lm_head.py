"""Chooses lm_head_topk's tiles and splits from the shapes alone, and launches it. Arguments arrive checked."""

from typing import Any

import torch
import triton
from torch import Tensor

from specops._triton import lm_head_kernels as kernels
from specops._triton.launching import Chip, Launch, dot_type, find_chip, power_of_two, readable, run, stride_of

PROGRAMS_PER_SM = 2
SHARED_BYTES = 96 << 10  # one program fits on any chip, and two on an H100


def _tiles(chip: Chip, queries: int, candidates: int, hidden: Tensor, weight: Tensor, exact: bool) -> dict[str, int]:
    # Triton specialises on multiples of 16, and on nothing smaller. Otherwise each value is loaded by itself.
    layout = hidden.data_ptr(), weight.data_ptr(), hidden.stride(0), weight.stride(0), hidden.shape[1]
    aligned = not any(number % 16 for number in layout)
    block_m = min(max(power_of_two(queries), 16), 64 if aligned and not exact else 32)
    # Larger tiles read the queries less often; smaller ones fill the chip from a small subset.
    block_n = 128 if candidates >= 128 * chip.multiprocessors and aligned and not exact else 64
    block_k = 32 if exact or not aligned else 128 if block_m <= 32 else 64
    stage_bytes = block_k * (block_n * weight.itemsize + block_m * hidden.itemsize)
    if 3 * stage_bytes > SHARED_BYTES:
        block_k, stage_bytes = block_k // 2, stage_bytes // 2
    stages = min(5, SHARED_BYTES // stage_bytes)
    warps = 8 if block_m * block_n > 2048 or not aligned else 4
    return {"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k, "num_stages": stages, "num_warps": warps}


def plan(
    chip: Chip,
    hidden: Tensor,
    weight: Tensor,
    k: int,
    *,
    rows: Tensor | None = None,
    token_ids: Tensor | None = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    allowed: Tensor | None = None,
    temperature: Tensor | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
    entropy: Tensor | None = None,
    noise: Tensor | None = None,
) -> tuple[tuple[Tensor, Tensor, Tensor], list[Launch]]:
    """The results, still empty, and the launches that fill them."""
    queries, depth = hidden.shape
    tokens, logprobs = (hidden.new_empty(queries, k, dtype=dtype) for dtype in (torch.int64, torch.float32))
    lse = logprobs.new_empty(queries)
    if queries == 0:
        return (tokens, logprobs, lse), []

    by_query = rows is not None and rows.dim() == 2
    candidates = len(weight) if rows is None else rows.shape[-1]
    exact, dot = dot_type(chip, hidden, weight)
    tiles = _tiles(chip, 1 if by_query else queries, candidates, hidden, weight, exact)
    together = 1 if by_query else tiles["BLOCK_M"]
    blocks, row_tiles = triton.cdiv(queries, together), triton.cdiv(candidates, tiles["BLOCK_N"])
    # The lists grow with the chip and with the results, and never with the vocabulary.
    most_splits = max(1, PROGRAMS_PER_SM * chip.multiprocessors // blocks)
    splits = triton.cdiv(row_tiles, triton.cdiv(row_tiles, most_splits))
    lists, sums = tokens.new_empty(queries, splits, k), lse.new_empty(queries, splits, 3)

    lookup = stride_of(rows) if by_query else 0, stride_of(rows, -1), stride_of(token_ids)
    keys, best = (temperature, seeds, positions), max(power_of_two(k), 16)
    args = (
        hidden, readable(chip, weight), rows, token_ids, bias, scale, allowed, *keys, lists, sums,
        hidden.stride(0), weight.stride(0), *lookup, stride_of(bias), stride_of(scale), stride_of(allowed),
        stride_of(allowed, 1), *map(stride_of, keys),
        queries, candidates, len(weight), 0 if allowed is None else 32 * allowed.shape[1], k,
    )  # fmt: skip
    options = {"DEPTH": depth, "QUERIES": together, "BEST": best, "DOT": dot, **tiles, "maxnreg": 255}
    merge_args = (
        lists, sums, rows, token_ids, *keys, tokens, logprobs, lse, entropy, noise,
        *lookup, *map(stride_of, keys), stride_of(entropy), stride_of(noise), stride_of(noise, 1),
        splits, len(weight), k,
    )  # fmt: skip
    # One warp, so that a turn of the merge needs no barrier.
    merge_options = {"SPLITS": max(power_of_two(splits), 32), "BEST": best, "num_warps": 1}
    return (tokens, logprobs, lse), [
        Launch(kernels.summarise, (blocks, splits), args, options),
        Launch(kernels.merge, (queries,), merge_args, merge_options),
    ]


def launch(hidden: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
    results, launches = plan(find_chip(hidden.device), hidden, *args, **kwargs)
    run(launches, hidden.device)
    return results
