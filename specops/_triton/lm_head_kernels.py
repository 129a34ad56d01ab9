"""The fused LM head in Triton. Its arithmetic is that of csrc/lm_head/cpu_summary.h.

A rank packs a score and a candidate into one int64, whose maximum is the best score and then the earliest candidate.
"""

import triton
import triton.language as tl

from specops._triton.shared_kernels import await_inputs, fixed_key, gumbel, widen

INF = tl.constexpr(float("inf"))
NO_RANK = tl.constexpr(-(2**63))
STEP_LEVELS = tl.constexpr(10)
STEP = tl.constexpr(1 << STEP_LEVELS.value)  # ranks that `select` takes at once


@triton.jit
def _rank(scores, candidates):
    bits = scores.to(tl.int32, bitcast=True)
    order = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return (order.to(tl.int64) << 32) | (0x7FFFFFFF - candidates).to(tl.int64)


@triton.jit
def _unrank(ranks):
    order = (ranks >> 32).to(tl.int32)
    size = tl.abs(order).to(tl.float32, bitcast=True)
    return tl.where(order < 0, -size, size), 0x7FFFFFFF - (ranks & 0x7FFFFFFF)


@triton.jit
def _tempering(temperature, stride, queries):
    """Whether each query samples, and 1 / temperature as a factor of at most 1 and a factor of at least 1."""
    if temperature is None:
        given = tl.zeros(queries.shape, tl.float32)
    else:
        given = tl.load(temperature + queries * stride).to(tl.float32)
    inverse = 1 / tl.minimum(tl.maximum(tl.where(given > 0, given, 1.0), 1e-37), 1e37)
    return given > 0, tl.minimum(inverse, 1.0), tl.maximum(inverse, 1.0)


@triton.jit
def _log_weight(scores, top, stretch):
    """Written so that scores of +inf share the mass, a weight of 0 meets a finite logarithm, and a NaN stays."""
    return tl.where(scores >= top, 0.0, tl.maximum((scores - top) * stretch, -1e30, tl.PropagateNan.ALL))


@triton.jit
def _look_up(rows, row_stride, token_ids, id_stride, candidates, live, all_rows):
    """Each candidate's row and token. The token is negative for padding, and for a row outside the weight."""
    row = candidates.to(tl.int64)
    if rows is not None:
        row = tl.load(rows + row * row_stride, mask=live, other=-1).to(tl.int64)
    live &= (row >= 0) & (row < all_rows)
    if token_ids is None:
        token = tl.where(live, row, -1)
    else:
        token = tl.load(token_ids + row * id_stride, mask=live, other=-1).to(tl.int64)
    return row, token


@triton.jit
def _products(hidden_rows, live, weight_rows, needed, DEPTH: tl.constexpr, BLOCK_K: tl.constexpr, DOT: tl.constexpr):
    """Queries are the rows, so that a thread holds the running sums of few of them."""
    inputs = tl.arange(0, BLOCK_K)
    total = tl.zeros((hidden_rows.shape[0], weight_rows.shape[0]), tl.float32)
    for first in range(0, DEPTH, BLOCK_K):
        at, inside = (first + inputs)[None, :], ((inputs < DEPTH - first) | (DEPTH % BLOCK_K == 0))[None, :]
        queries = tl.load(hidden_rows[:, None] + at, mask=live[:, None] & inside, other=0.0)
        weights = tl.load(weight_rows[:, None] + at, needed[:, None] & inside, 0.0, eviction_policy="evict_first")
        total = tl.dot(queries.to(DOT), tl.trans(widen(weights, DOT)), total, input_precision="tf32x3")
    return total


@triton.jit
def _parts(work, query, width, candidates, BLOCK_N: tl.constexpr):
    """A query's share of the workspace: its scores, the best score of each tile, and three sums for each split."""
    tiles, scores = tl.cdiv(candidates, BLOCK_N), work + query * width
    return scores, scores + tiles * BLOCK_N, scores + tiles * (BLOCK_N + 1)


@triton.jit
def _ranks_at(scores, places, end):
    values = tl.load(scores + places, mask=(places >= 0) & (places < end), other=-INF)
    return tl.where(values > -INF, _rank(values, places), NO_RANK)


@triton.jit
def _sort_bitonic(ranks, falling, LEVELS: tl.constexpr):
    """Sorts each run of `2 ** LEVELS` ranks, of which one half falls and the other rises, or any rotation of that."""
    for level in tl.static_range(LEVELS - 1, -1, -1):
        pairs = tl.reshape(ranks, (ranks.shape[0] >> (level + 1), 2, 1 << level))
        others = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, ranks.shape)  # compiles to a shuffle
        is_first = (tl.arange(0, ranks.shape[0]) & (1 << level)) == 0
        ranks = tl.where((ranks < others) == (is_first == falling), others, ranks)
    return ranks


@triton.jit
def _keep_best(best, ranks, LEVELS: tl.constexpr):
    """Bitonic top-k: of a falling run and a rising one, the higher rank at each place gives the better half."""
    for level in tl.static_range(1, LEVELS):
        ranks = _sort_bitonic(ranks, (tl.arange(0, STEP) & (1 << level)) == 0, level)
    for _ in tl.static_range(LEVELS, STEP_LEVELS):
        ranks = _sort_bitonic(ranks, tl.arange(0, ranks.shape[0]) < ranks.shape[0] // 2, LEVELS)
        ranks = tl.max(tl.reshape(ranks, (2, ranks.shape[0] // 2)), 0)
    return _sort_bitonic(tl.maximum(best, _sort_bitonic(ranks, False, LEVELS)), True, LEVELS)


@triton.jit
def _find_best(scores, bests, candidates, BLOCK_N: tl.constexpr, LEVELS: tl.constexpr):
    """The best `2 ** LEVELS` ranks, falling. They are in that many best tiles, so it reads no others."""
    none, tiles = tl.full((1 << LEVELS,), NO_RANK, tl.int64), tl.cdiv(candidates, BLOCK_N)
    best = none
    for first in tl.range(0, tiles, STEP, num_stages=1):
        best = _keep_best(best, _ranks_at(bests, first + tl.arange(0, STEP), tiles), LEVELS)
    starts, best = tl.where(best > NO_RANK, _unrank(best)[1], -1).to(tl.int32) * BLOCK_N, none
    for first in tl.range(0, BLOCK_N, STEP >> LEVELS, num_stages=1):
        columns = first + tl.arange(0, STEP >> LEVELS)[None, :]
        places = tl.reshape(tl.where(columns < BLOCK_N, starts[:, None] + columns, -1), (STEP,))
        best = _keep_best(best, _ranks_at(scores, places, candidates), LEVELS)
    return best


SIZES = ["done", "queries", "candidates", "all_rows", "allowed_tokens", "list_stride", "allowed_stride"]
BOTH_READ = ["rows", "token_ids", "temperature", "seeds", "positions"]
QUERY_STRIDES = ["temperature_stride", "seed_stride", "position_stride"]  # 0 for one query
RESULT_STRIDES = ["entropy_stride", "noise_stride", "noise_step"]


@triton.jit(
    do_not_specialize=[*SIZES, *QUERY_STRIDES], do_not_specialize_on_alignment=[*BOTH_READ, "bias", "scale", "allowed"]
)
def summarise(
    hidden, weight, rows, token_ids, bias, scale, allowed, temperature, seeds, positions, work,
    hidden_stride, weight_stride, list_stride, row_stride, id_stride, bias_stride, scale_stride, allowed_stride,
    word_stride, temperature_stride, seed_stride, position_stride,
    width, done, queries, candidates, all_rows, allowed_tokens,
    DEPTH: tl.constexpr, QUERIES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    DOT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Grid: blocks of QUERIES queries, splits. A split takes every n-th tile, so that all get some of each group.

    It selects nothing, and fills the workspace for the queries from `done` on. A split's sums are its top score, the
    sum of its weights (NaN after a NaN score), and the sum of each weight times its logarithm.
    """
    await_inputs(PDL)
    split, splits = tl.program_id(1), tl.num_programs(1)
    first_query = done + tl.program_id(0).to(tl.int64) * QUERIES
    live = (tl.arange(0, BLOCK_M) < QUERIES) & (first_query + tl.arange(0, BLOCK_M) < queries)
    query = tl.where(live, first_query + tl.arange(0, BLOCK_M), first_query)
    if rows is not None:
        rows += first_query * list_stride
    noisy, shrink, stretch = _tempering(temperature, temperature_stride, query)
    if seeds is not None:
        key = fixed_key(tl.load(seeds + query * seed_stride), tl.load(positions + query * position_stride))

    all_scores, bests, sums = _parts(work, query - done, width, candidates, BLOCK_N)
    top = tl.full((BLOCK_M,), -INF, tl.float32)
    mass, weighted_logs = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for first in tl.range(split * BLOCK_N, candidates, splits * BLOCK_N, num_stages=1, disable_licm=True):
        candidate = first + tl.arange(0, BLOCK_N)
        row, token = _look_up(rows, row_stride, token_ids, id_stride, candidate, candidate < candidates, all_rows)
        needed = token >= 0
        scored = needed[None, :]
        if allowed is not None:
            bit = tl.where(needed & (token < allowed_tokens), token, -1).to(tl.int32)[None, :]
            words = (allowed + query * allowed_stride)[:, None] + (bit >> 5).to(tl.int64) * word_stride
            scored = ((tl.load(words, mask=live[:, None] & (bit >= 0), other=0) >> (bit & 31)) & 1) != 0
            needed = tl.max(scored.to(tl.int32), 0) > 0
        best = tl.full((BLOCK_M,), -INF, tl.float32)
        if tl.max(needed.to(tl.int32)) > 0:
            scores = _products(
                hidden + query * hidden_stride, live, weight + row * weight_stride, needed, DEPTH, BLOCK_K, DOT
            )
            if scale is not None:
                scores *= tl.load(scale + row * scale_stride, mask=needed, other=0.0).to(tl.float32)[None, :]
            if bias is not None:
                scores += tl.load(bias + row * bias_stride, mask=needed, other=0.0).to(tl.float32)[None, :]
            scores = tl.where(scored, scores * shrink[:, None], -INF)

            best = tl.max(tl.where(scores > -INF, scores, -INF), 1)
            new_top = tl.maximum(top, best)
            shift = _log_weight(top, new_top, stretch)
            logs = _log_weight(scores, new_top[:, None], stretch[:, None])
            weights = tl.where(scores == -INF, 0.0, tl.exp(logs))
            fade = tl.exp(shift)
            weighted_logs = weighted_logs * fade + mass * (shift * fade) + tl.sum(weights * logs, 1)
            top, mass = new_top, mass * fade + tl.sum(weights, 1)

            if seeds is not None:
                scores += gumbel(key[:, None], token[None, :]) * tl.where(noisy, 1 / stretch, 0.0)[:, None]
                best = tl.max(scores, 1)
            tl.store(all_scores[:, None] + candidate[None, :], scores, mask=live[:, None])
        tl.store(bests + first // BLOCK_N, best, mask=live)

    tl.store(sums + split * 3, top, mask=live)
    tl.store(sums + split * 3 + 1, mass, mask=live)
    tl.store(sums + split * 3 + 2, weighted_logs, mask=live)


@triton.jit(
    do_not_specialize=["done", "candidates", "splits", "all_rows", "k", "list_stride", *QUERY_STRIDES, *RESULT_STRIDES],
    do_not_specialize_on_alignment=[*BOTH_READ, "entropy", "noise", "work"],  # a thread's ranks must be far apart
)
def select(
    work, rows, token_ids, temperature, seeds, positions, tokens, logprobs, lse, entropy, noise,
    list_stride, row_stride, id_stride, temperature_stride, seed_stride, position_stride, entropy_stride,
    noise_stride, noise_step, width, done, candidates, splits, all_rows, k,
    BLOCK_N: tl.constexpr, SPLITS: tl.constexpr, LEVELS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Grid: the queries from `done` on."""
    await_inputs(PDL)
    query = done + tl.program_id(0).to(tl.int64)
    all_scores, bests, sums = _parts(work, query - done, width, candidates, BLOCK_N)
    part, is_part = tl.arange(0, SPLITS), tl.arange(0, SPLITS) < splits
    noisy, _, stretch = _tempering(temperature, temperature_stride, query)
    tops = tl.load(sums + part * 3, mask=is_part, other=-INF)
    masses = tl.load(sums + part * 3 + 1, mask=is_part, other=0.0)
    weighted = tl.load(sums + part * 3 + 2, mask=is_part, other=0.0)
    best, places = _find_best(all_scores, bests, candidates, BLOCK_N, LEVELS), tl.arange(0, 1 << LEVELS)

    top = tl.max(tops)
    shifts = _log_weight(tops, top, stretch)
    fades = tl.exp(shifts)
    mass = tl.sum(masses * fades)
    mass = tl.where(mass == 0, 1.0, mass)
    log_mass = tl.log(mass)
    tl.store(lse + query, top * stretch + log_mass)
    if entropy is not None:
        tl.store(
            entropy + query * entropy_stride, log_mass - tl.sum(weighted * fades + masses * (shifts * fades)) / mass
        )

    # After a NaN nothing is listed, and beside a score of +inf nothing finite.
    scores, candidate = _unrank(best)
    listed = (best > NO_RANK) & (scores >= tl.where(mass != mass, float("nan"), tl.where(top < INF, -INF, INF)))
    if rows is not None:
        rows += query * list_stride
    _, token = _look_up(rows, row_stride, token_ids, id_stride, candidate, listed, all_rows)
    drawn = tl.zeros(best.shape, tl.float32)
    if seeds is not None:
        key = fixed_key(tl.load(seeds + query * seed_stride), tl.load(positions + query * position_stride))
        drawn = tl.where(listed, tl.where(noisy, gumbel(key, token), 0.0), 0.0)
    # Taking the noise off again costs a last place at most, and saves carrying the scores beside the ranks.
    log_weights = _log_weight(scores - drawn * (1 / stretch), top, stretch)
    tl.store(tokens + query * k + places, tl.where(listed, token, -1), mask=places < k)
    tl.store(logprobs + query * k + places, tl.where(listed, log_weights - log_mass, -INF), mask=places < k)
    if noise is not None:
        tl.store(noise + query * noise_stride + places.to(tl.int64) * noise_step, drawn, mask=places < k)
