"""The two-plane cache in Triton. csrc/quantized/quantized.h describes a head's record."""

import triton
import triton.language as tl

from specops._triton.shared_kernels import LOG2_E, LOWEST
from specops._triton.tile_kernels import SLICE, tanh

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
def _level(fields, PLACE: tl.constexpr, BITS: tl.constexpr):
    """16 plus a code, built in a float's mantissa: a GPU converts integers at a fraction of its rate."""
    TO: tl.constexpr = 23 - BITS
    moved = fields << (TO - PLACE) if PLACE < TO else fields >> (PLACE - TO)
    return ((moved & (((1 << BITS) - 1) << TO)) | 0x41800000).to(tl.float32, bitcast=True)


@triton.jit
def _every_other(fields, FIRST: tl.constexpr, BITS: tl.constexpr):
    first, second = _level(fields, FIRST, BITS), _level(fields, FIRST + 8, BITS)
    third, fourth = _level(fields, FIRST + 16, BITS), _level(fields, FIRST + 24, BITS)
    return tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))


@triton.jit
def _read(words, scales, ROWS: tl.constexpr, DIM: tl.constexpr, BITS: tl.constexpr, DOT: tl.constexpr):
    """A tile `[columns, rows]` of a matrix, from pointers to its upper words and to its rows' scales."""
    upper = tl.load(words)
    scale, zero = tl.load(scales).to(tl.float32, bitcast=True), tl.load(scales + ROWS).to(tl.float32, bitcast=True)
    if BITS == 4:
        levels = tl.interleave(_every_other(upper, 0, 4), _every_other(upper, 4, 4))
    else:
        lower = tl.load(words + 32 * DIM)
        even = ((upper << 4) & ~0x0F0F0F0F) | (lower & 0x0F0F0F0F)
        odd = (upper & ~0x0F0F0F0F) | ((lower >> 4) & 0x0F0F0F0F)
        levels = tl.interleave(_every_other(even, 0, 8), _every_other(odd, 0, 8))
    return tl.fma(levels, scale[None, :], (zero - scale * (16.0 if BITS == 4 else 16.5))[None, :]).to(DOT)


@triton.jit
def _scores_by_slices(q_rows, needed, record, keys, DIM: tl.constexpr, BITS: tl.constexpr):
    """For float32 heads too wide for the registers: the queries are read again, a slice at a time."""
    scores = tl.zeros((q_rows.shape[0], keys.shape[0]), tl.float32)
    for first in tl.range(0, DIM, SLICE, num_stages=3):
        channels, words = first + tl.arange(0, SLICE), (first // 8 + tl.arange(0, SLICE // 8)) % (DIM // 8)
        queries = tl.load(q_rows[:, None] + channels[None, :], needed[:, None] & (channels < DIM)[None, :], 0.0)
        k_words = record + 2 * (DIM + TOKENS) + keys[:, None] + (words * TOKENS)[None, :]
        stored = _read(k_words, record + channels % DIM, DIM, DIM, BITS, tl.float32)
        scores = tl.dot(queries.to(tl.float32), tl.trans(stored), scores, input_precision="tf32x3")
    return scores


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


@triton.jit(
    do_not_specialize=["table_row_stride", "count_stride", "cu_stride", "rows", "requests", "pages", "columns"],
    do_not_specialize_on_alignment=["plane_table", "page_counts", "cu_nodes"],
)
def attend_planes(
    q, planes, plane_table, page_counts, cu_nodes, out, lse,
    q_row_stride, q_head_stride, page_stride, head_stride, table_row_stride, table_stride, count_stride, cu_stride,
    rows, requests, pages, columns, scale, softcap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BITS: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, HAS_SOFTCAP: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Grid: tiles of (node, query head of the group) pairs, KV heads, and splits, which take whole pages.

    `out` is `[splits, T, Hq, D]` and `lse` `[splits, T, Hq]`; each split is normalised by itself.
    """
    request, begin, count, tile = _find_request(cu_nodes, cu_stride, requests, rows, tl.program_id(0), GROUP, BLOCK_M)
    if (tile < 0) | (tile * BLOCK_M >= count * GROUP):
        return
    head, split, pairs = tl.program_id(1).to(tl.int64), tl.program_id(2), tile * BLOCK_M + tl.arange(0, BLOCK_M)
    live, is_padding = pairs < count * GROUP, request >= requests
    own_rows, q_heads = begin + pairs // GROUP, head * GROUP + pairs % GROUP
    counts = tl.load(page_counts + own_rows * count_stride, pairs < tl.where(is_padding, 0, count * GROUP), 0)
    counts = tl.minimum(tl.maximum(counts, 0), columns).to(tl.int32)
    most = tl.max(counts)
    length = tl.cdiv(most, tl.num_programs(2))
    start = split * length

    # Spare channels repeat real ones, and meet zeros in the queries.
    channels, keys = tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_N)
    q_rows = q + own_rows * q_row_stride + q_heads * q_head_stride
    queries = tl.load(q_rows[:, None] + channels[None, :], (counts > 0)[:, None] & (channels < DIM)[None, :], 0.0).to(
        DOT
    )
    k_words = 2 * (DIM + TOKENS) + keys[:, None] + (tl.arange(0, BLOCK_D // 8) % (DIM // 8) * TOKENS)[None, :]
    v_words = 2 * (DIM + TOKENS) + 16 * DIM + (channels % DIM)[:, None] + (tl.arange(0, BLOCK_N // 8) * DIM)[None, :]
    table_row = plane_table + request * table_row_stride

    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    top, weight_sum = tl.full((BLOCK_M,), LOWEST, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for index in range(tl.minimum(length, most - start) * (TOKENS // BLOCK_N)):
        position = start * TOKENS + index * BLOCK_N
        column, first = position // TOKENS, position % TOKENS
        page = tl.load(table_row + column.to(tl.int64) * table_stride)
        record = planes + tl.minimum(tl.maximum(page, 0), pages - 1).to(tl.int64) * page_stride + head * head_stride
        if queries.dtype == tl.float32 and DIM > 128:
            scores = _scores_by_slices(q_rows, counts > 0, record, first + keys, DIM, BITS)
        else:
            tile_keys = _read(record + first + k_words, record + channels % DIM, DIM, DIM, BITS, DOT)
            scores = tl.dot(queries, tl.trans(tile_keys), input_precision="tf32x3")
        scores = tanh(scores * (scale / softcap)) * (softcap * LOG2_E) if HAS_SOFTCAP else scores * (scale * LOG2_E)
        scores = tl.where((column < counts)[:, None], scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        values = _read(record + first // 8 * DIM + v_words, record + 2 * DIM + first + keys, TOKENS, DIM, BITS, DOT)
        total = tl.dot(weights.to(DOT), tl.trans(values), total * fade[:, None], input_precision="tf32x3")
        top, weight_sum = higher, weight_sum * fade + tl.sum(weights, 1)

    results = (split.to(tl.int64) * rows + own_rows) * (KV_HEADS * GROUP) + q_heads
    total /= tl.where(weight_sum == 0, 1.0, weight_sum)[:, None]
    tl.store(out + results[:, None] * DIM + channels[None, :], total, live[:, None] & (channels < DIM)[None, :])
    tl.store(lse + results, tl.where(is_padding & (split == 0), 0.0, (top + tl.log2(weight_sum)) / LOG2_E), live)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts, part_lse, out, lse, splits, VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr, MAX_SPLITS: tl.constexpr
):
    """Joins the splits of one (row, head). A split whose lse is -inf stored no values."""
    result, results = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    columns = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    indices = tl.arange(0, MAX_SPLITS)
    at = indices.to(tl.int64) * results + result
    log_sums = tl.load(part_lse + at, mask=indices < splits, other=float("-inf"))
    stored = (log_sums != float("-inf"))[:, None] & (columns < VALUE_DIM)[None, :]
    values = tl.load(parts + at[:, None] * VALUE_DIM + columns[None, :], mask=stored, other=0.0)
    top = tl.maximum(tl.max(log_sums), LOWEST)
    weights = tl.exp(log_sums - top)
    weight_sum = tl.sum(weights)
    divisor = tl.where(weight_sum == 0, 1.0, weight_sum)
    tl.store(out + result * VALUE_DIM + columns, tl.sum(values * weights[:, None], 0) / divisor, columns < VALUE_DIM)
    tl.store(lse + result, tl.where(weight_sum == 0, float("-inf"), top + tl.log(divisor)), tl.program_id(1) == 0)
