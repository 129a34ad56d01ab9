"""The two-plane cache in Triton. csrc/quantized/quantized.h describes a head's record."""

import triton
import triton.language as tl

from specops._triton.plane_kernels import WARPS, by_column, fold_scales, multiply, word_offsets
from specops._triton.shared_kernels import LOG2_E, LOWEST
from specops._triton.tile_kernels import tanh

TOKENS = tl.constexpr(128)
BAND = tl.constexpr(16)  # rows that one program quantises
ROUNDER = tl.constexpr(12582912.0)  # a sum with it is rounded to an integer, ties to even
SMALLEST = tl.constexpr(2.0**-126)


@triton.jit
def _token_rows(head, page_stride, slot_stride, table_row, table_stride, tokens, pages, page_size):
    page = tl.load(table_row + (tokens // page_size).to(tl.int64) * table_stride)
    page = tl.minimum(tl.maximum(page, 0), pages - 1).to(tl.int64)
    return head + page * page_stride + (tokens % page_size).to(tl.int64) * slot_stride


@triton.jit
def _packed(codes):
    shifts = 4 * tl.arange(0, 8)[None, :, None]
    return tl.sum(tl.reshape(codes.to(tl.int32), (BAND // 8, 8, codes.shape[1])) << shifts, 1)


@triton.jit
def _write_band(x, scales, upper, first, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """`x` is a matrix's rows from `first` on. Its spare columns repeat real ones."""
    nan_or_zero = tl.sum(x - x, 1)
    zero = tl.min(x, 1) + nan_or_zero
    scale = tl.div_rn(tl.max(x, 1) + nan_or_zero - zero, 15.0)
    scales += first + tl.arange(0, BAND)
    tl.store(scales, scale.to(tl.int32, bitcast=True))
    tl.store(scales + ROWS, zero.to(tl.int32, bitcast=True))
    level = (x - zero[:, None]) * tl.where(scale >= SMALLEST, tl.div_rn(1.0, scale), 0.0)[:, None]
    coarse = level + ROUNDER
    fine = tl.minimum((level - (coarse - ROUNDER)) * 16 + (ROUNDER + 8), ROUNDER + 15)
    columns = tl.arange(0, x.shape[1])[None, :]
    words = upper + (first // 8 + tl.arange(0, BAND // 8))[:, None] * COLUMNS + columns
    tl.store(words, _packed(coarse.to(tl.int32, bitcast=True) & 15), columns < COLUMNS)
    tl.store(words + ROWS * COLUMNS // 4, _packed(fine.to(tl.int32, bitcast=True) & 15), columns < COLUMNS)


@triton.jit(
    do_not_specialize=["table_row_stride", "table_stride", "target_stride", "pages", "plane_pages"],
    do_not_specialize_on_alignment=["block_table", "targets"],
)
def quantize(
    k_cache, v_cache, planes, block_table, targets,
    k_page_stride, k_slot_stride, k_head_stride, v_page_stride, v_slot_stride, v_head_stride, page_stride, head_stride,
    table_row_stride, table_stride, target_stride, pages, plane_pages,
    PAGE_SIZE: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Grid: groups, KV heads, and bands: first of the keys' channels, then of the values' tokens."""
    group, head, first = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2) * BAND
    target = tl.load(targets + group * target_stride).to(tl.int64)
    if (target < 0) | (target >= plane_pages):
        return
    record, table_row = planes + target * page_stride + head * head_stride, block_table + group * table_row_stride
    if first < DIM:
        k_rows = _token_rows(
            k_cache + head * k_head_stride, k_page_stride, k_slot_stride, table_row, table_stride,
            tl.arange(0, TOKENS), pages, PAGE_SIZE,
        )  # fmt: skip
        keys = tl.load(k_rows[None, :] + (first + tl.arange(0, BAND))[:, None]).to(tl.float32)
        _write_band(keys, record, record + 2 * (DIM + TOKENS), first, DIM, TOKENS)
    else:
        v_rows = _token_rows(
            v_cache + head * v_head_stride, v_page_stride, v_slot_stride, table_row, table_stride,
            first - DIM + tl.arange(0, BAND), pages, PAGE_SIZE,
        )  # fmt: skip
        values = tl.load(v_rows[:, None] + (tl.arange(0, BLOCK_D) % DIM)[None, :]).to(tl.float32)
        _write_band(values, record + 2 * DIM, record + 2 * (DIM + TOKENS) + 16 * DIM, first - DIM, TOKENS, DIM)


@triton.jit
def _sum_in_lanes(x):
    """The part of a sum over a page's tokens that needs no other thread."""
    return tl.sum(tl.reshape(x, (WARPS, 8, 4, x.shape[1])), 2)


@triton.jit
def _find_request(cu_nodes, cu_stride, requests, rows, tile, GROUP: tl.constexpr, BLOCK_M: tl.constexpr):
    """Request b's tiles start at cu_nodes[b] * GROUP // BLOCK_M + b. The padding is one more request, the last."""
    low, high = requests * 0, requests
    while low < high:
        middle = (low + high + 1) // 2
        reached = tl.load(cu_nodes + middle.to(tl.int64) * cu_stride).to(tl.int64) * GROUP // BLOCK_M + middle <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle - 1)
    request = low.to(tl.int64)
    begin = tl.load(cu_nodes + request * cu_stride).to(tl.int64)
    end = tl.load(cu_nodes + (request + 1) * cu_stride, mask=request < requests, other=rows).to(tl.int64)
    begin = tl.minimum(tl.maximum(begin, 0), rows)
    end = tl.minimum(tl.maximum(end, begin), rows)
    return request, begin, end - begin, tile - (begin * GROUP // BLOCK_M + request)


SIZES = ["rows", "requests", "pages", "columns", "splits"]


@triton.jit(
    do_not_specialize=["table_row_stride", "count_stride", "cu_stride", *SIZES],
    do_not_specialize_on_alignment=["plane_table", "page_counts", "cu_nodes"],
)
def attend_planes(
    q, planes, plane_table, page_counts, cu_nodes, out, lse,
    q_row_stride, q_head_stride, page_stride, head_stride, table_row_stride, table_stride, count_stride, cu_stride,
    rows, requests, pages, columns, splits, scale, softcap, pair,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BITS: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr, PIECES: tl.constexpr, STAGES: tl.constexpr, HAS_SOFTCAP: tl.constexpr,
):  # fmt: skip
    """A program has a tile of (node, query head of the group) pairs, a KV head, and a split: every n-th page.

    Tiles change slowest, so that the spare ones come last. The pairs are the products' columns, of which 8 are enough.
    `out` is `[splits, T, Hq, D]` and `lse` `[splits, T, Hq]`; each split is normalised by itself.
    """
    head, place = (tl.program_id(0) % KV_HEADS).to(tl.int64), tl.program_id(0) // KV_HEADS
    request, begin, count, tile = _find_request(cu_nodes, cu_stride, requests, rows, place // splits, GROUP, BLOCK_M)
    if (tile < 0) | (tile * BLOCK_M >= count * GROUP):
        return
    split, pairs = place % splits, tile * BLOCK_M + tl.arange(0, BLOCK_M)
    live, is_padding, table_row = pairs < count * GROUP, request >= requests, plane_table + request * table_row_stride
    page = tl.load(table_row + split.to(tl.int64) * table_stride, (split < columns) & (request < requests), 0)
    own_rows, q_heads = begin + pairs // GROUP, head * GROUP + pairs % GROUP
    counts = tl.load(page_counts + own_rows * count_stride, pairs < tl.where(is_padding, 0, count * GROUP), 0)
    counts = tl.minimum(tl.maximum(counts, 0), columns).to(tl.int32)

    # Spare channels repeat real ones, and meet zeros in the queries.
    channels = tl.arange(0, BLOCK_D)[None, :]
    q_rows = q + own_rows * q_row_stride + q_heads * q_head_stride
    queries = tl.load(q_rows[:, None] + channels, live[:, None] & (channels < DIM), 0.0)
    queries = tl.trans(queries).to(tl.float32) * (scale / softcap if HAS_SOFTCAP else scale * LOG2_E)
    k_words = 2 * (DIM + TOKENS) + word_offsets(DIM, TOKENS, BLOCK_D, TOKENS)
    v_words = 2 * (DIM + TOKENS) + 16 * DIM + word_offsets(TOKENS, DIM, TOKENS, BLOCK_D)

    total, top = tl.zeros((WARPS, BLOCK_D // WARPS, BLOCK_M), tl.float32), tl.full((BLOCK_M,), LOWEST, tl.float32)
    weight_sums, term_sums = tl.zeros((WARPS, 8, BLOCK_M), tl.float32), tl.zeros((WARPS, 8, BLOCK_M), tl.float32)
    end = tl.max(counts)
    for column in tl.range(split, end, splits, num_stages=STAGES, disable_licm=True):
        record = planes + (tl.minimum(tl.maximum(page, 0), pages - 1).to(tl.int64) * page_stride + head * head_stride)
        page = tl.load(table_row + (column + splits).to(tl.int64) * table_stride, column + splits < end, 0)
        scaled, terms = fold_scales(queries, record, DIM, BITS, PIECES)
        scores = multiply(record + k_words, scaled, pair, DIM, BITS, TOKENS, PIECES) + tl.sum(terms, 0)[None, None, :]
        if HAS_SOFTCAP:
            scores = tanh(scores) * (softcap * LOG2_E)
        scores = tl.where((column < counts)[None, None, :], scores, float("-inf"))
        higher = tl.maximum(top, tl.max(tl.max(scores, 1), 0))
        weights, fade = by_column(tl.exp2(scores - higher[None, None, :])), tl.exp2(top - higher)[None, None, :]
        scaled, terms = fold_scales(weights, record + 2 * DIM, TOKENS, BITS, PIECES)
        top, weight_sums = higher, tl.fma(weight_sums, fade, _sum_in_lanes(weights))
        term_sums = tl.fma(term_sums, fade, _sum_in_lanes(terms))
        total = multiply(record + v_words, scaled, pair, DIM, BITS, BLOCK_D, PIECES) + total * fade

    weight_sum = tl.sum(tl.sum(weight_sums, 1), 0)
    total += tl.sum(tl.sum(term_sums, 1), 0)[None, None, :]
    total *= (1 / tl.where(weight_sum == 0, 1.0, weight_sum))[None, None, :]
    # The indices are made anew, or they would hold registers throughout the loop.
    pairs = (tile * BLOCK_M).to(tl.uint32) + tl.arange(0, BLOCK_M)
    live, nodes = pairs < count * GROUP, split.to(tl.int64) * rows + begin + pairs // GROUP
    results = (nodes * KV_HEADS + head) * GROUP + pairs % GROUP
    tl.store(out + results[:, None] * DIM + channels, tl.trans(by_column(total)), live[:, None] & (channels < DIM))
    tl.store(lse + results, tl.where(is_padding & (split == 0), 0.0, (top + tl.log2(weight_sum)) / LOG2_E), live)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts, part_lse, out, lse, splits, VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr, MAX_SPLITS: tl.constexpr
):
    """Joins the splits of one (row, head). The values of a split whose lse is -inf may be NaN."""
    result, results = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    columns = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    indices = tl.arange(0, MAX_SPLITS)
    at = indices.to(tl.int64) * results + result
    log_sums = tl.load(part_lse + at, mask=indices < splits, other=float("-inf"))
    stored = (indices < splits)[:, None] & (columns < VALUE_DIM)[None, :]
    values = tl.load(parts + at[:, None] * VALUE_DIM + columns[None, :], mask=stored, other=0.0)
    values = tl.where((log_sums != float("-inf"))[:, None], values, 0.0)
    top = tl.maximum(tl.max(log_sums), LOWEST)
    weights = tl.exp(log_sums - top)
    weight_sum = tl.sum(weights)
    divisor = tl.where(weight_sum == 0, 1.0, weight_sum)
    tl.store(out + result * VALUE_DIM + columns, tl.sum(values * weights[:, None], 0) / divisor, columns < VALUE_DIM)
    tl.store(lse + result, tl.where(weight_sum == 0, float("-inf"), top + tl.log(divisor)), tl.program_id(1) == 0)
