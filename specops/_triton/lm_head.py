"""Chooses lm_head_topk's tiles and splits from the shapes alone, and launches it. Arguments arrive checked."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from specops._triton import lm_head_kernels as kernels
from specops._triton.launching import Chip, Launch, dot_type, power_of_two, readable, result, stride_of

SHARED_BYTES = 96 << 10  # one program fits on any chip, and two on an H100
WORKSPACE_BYTES = 64 << 20  # queries take turns in it; one block of them may need more


def _tiles(queries: int, hidden: Tensor, weight: Tensor, is_plain: bool, may_be_wide: bool) -> dict[str, int]:
    """Tile sizes that spill no register."""
    block_m = min(max(power_of_two(queries), 16), 64 if is_plain else 32)
    # A tile reads all its queries from the L2 cache. With 64 of them, that is as much again as 64 rows of weights.
    block_n = 128 if block_m == 64 and may_be_wide else 64
    block_k = 32 if not is_plain else 128 if block_m == 16 else 64
    stages = min(5, SHARED_BYTES // (block_k * (block_n * weight.itemsize + block_m * hidden.itemsize)))
    warps = 4 if is_plain and block_m < 64 else 8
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
    out: Sequence[Tensor] = (),
) -> tuple[tuple[Tensor, Tensor, Tensor], list[Launch]]:
    """The results, still empty, and the launches that fill them."""
    queries, depth = hidden.shape
    tokens = result(out, 0, hidden, queries, k, dtype=torch.int64)
    logprobs = result(out, 1, hidden, queries, k, dtype=torch.float32)
    lse = result(out, 2, logprobs, queries)
    if queries == 0:
        return (tokens, logprobs, lse), []

    by_query = rows is not None and rows.dim() == 2
    candidates = len(weight) if rows is None else rows.shape[-1]
    exact, dot = dot_type(hidden, weight)
    needs_registers = allowed is not None or (seeds is not None and (weight.itemsize == 1 or chip.arch >= 100))
    may_be_wide = not needs_registers and candidates >= 128 * chip.multiprocessors
    # Triton specialises on multiples of 16, and on nothing smaller. Otherwise each value is loaded by itself.
    layout = hidden.data_ptr(), weight.data_ptr(), hidden.stride(0), weight.stride(0), depth
    is_plain, best = not exact and not any(number % 16 for number in layout), max(power_of_two(k), 16)
    tiles = _tiles(1 if by_query else queries, hidden, weight, is_plain, may_be_wide)
    # Two wide programs share a multiprocessor if their registers allow, so that one loads while the other sums.
    is_light = tiles["BLOCK_N"] == 128 and chip.arch == 90 and all(each is None for each in (bias, scale, seeds))
    tiles["warps_per_sm"] = 16 if is_light else 8
    tiles = chip.settings(
        "summarise", tiles, types=(hidden.dtype, weight.dtype), plain=is_plain,
        wide=may_be_wide, by_query=by_query, best=best, queries=max(power_of_two(queries), 16),
        weight=(power_of_two(candidates), power_of_two(depth)),
    )  # fmt: skip
    together = 1 if by_query else tiles["BLOCK_M"]
    row_tiles = triton.cdiv(candidates, tiles["BLOCK_N"])
    programs = tiles.pop("warps_per_sm") // tiles["num_warps"] * chip.multiprocessors
    # A multiple of 16, so that its size compiles nothing new.
    width = 16 * triton.cdiv(row_tiles * (tiles["BLOCK_N"] + 1) + 3 * min(programs, row_tiles), 16)
    at_once = min(max(WORKSPACE_BYTES // (4 * width * together), 1) * together, queries)
    work = lse.new_empty(at_once, width)

    lookup = stride_of(rows) if by_query else 0, stride_of(rows, -1), stride_of(token_ids)
    keys = temperature, seeds, positions
    args = (
        hidden, readable(chip, weight), rows, token_ids, bias, scale, allowed, *keys, work,
        hidden.stride(0), weight.stride(0), *lookup, stride_of(bias), stride_of(scale), stride_of(allowed),
        stride_of(allowed, 1), *map(stride_of, keys), width,
    )  # fmt: skip
    sizes = candidates, len(weight), 0 if allowed is None else 32 * allowed.shape[1]
    # `select` starts early and waits. With more queries, its blocks would crowd into the first multiprocessors to end.
    overlaps = chip.early_launch["PDL"] and queries <= 16
    options = {"DEPTH": depth, "QUERIES": together, "DOT": dot, "PDL": overlaps, **tiles}
    options["maxnreg"] = 128 if is_light else 255
    select_args = (
        work, rows, token_ids, *keys, tokens, logprobs, lse, entropy, noise,
        *lookup, *map(stride_of, keys), stride_of(entropy), stride_of(noise), stride_of(noise, 1), width,
    )  # fmt: skip
    select_options = {
        "BLOCK_N": tiles["BLOCK_N"], "SPLITS": power_of_two(programs), "LEVELS": best.bit_length() - 1,
        "PDL": overlaps, "launch_pdl": overlaps, "num_warps": 8,
    }  # fmt: skip
    launches = []
    for done in range(0, queries, at_once):
        count = min(at_once, queries - done)
        blocks = triton.cdiv(count, together)
        splits = triton.cdiv(row_tiles, triton.cdiv(row_tiles, max(programs // blocks, 1)))
        launches += [
            Launch(kernels.summarise, (blocks, splits), (*args, done, queries, *sizes), options),
            Launch(kernels.select, (count,), (*select_args, done, candidates, splits, len(weight), k), select_options),
        ]
    return (tokens, logprobs, lse), launches
