"""The two-plane cache in Triton. csrc/quantized/quantized.h describes a head's record."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from specops._triton.plane_kernels import TOKENS, column_order, in_row_order, load_levels, row_order, word_offsets
from specops._triton.shared_kernels import LOG2_E, LOWEST
from specops._triton.tile_kernels import tanh

ROUNDER = tl.constexpr(12582912.0)  # a sum with it is rounded to an integer, ties to even
SMALLEST = tl.constexpr(2.0**-126)


@triton.jit
def _token_rows(head, page_stride, slot_stride, table_row, table_stride, tokens, pages, page_size):
    page = tl.load(table_row + (tokens // page_size).to(tl.int64) * table_stride)
    page = tl.minimum(tl.maximum(page, 0), pages - 1).to(tl.int64)
    return head + page * page_stride + (tokens % page_size).to(tl.int64) * slot_stride


@triton.jit
def _packed(codes):
    return tl.sum((codes.to(tl.int32, bitcast=True) & 15) << (4 * tl.arange(0, 8)[:, None, None]), 0)


@triton.jit
def _write_band(x, first, scales, upper, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """`x` is `[8, words, columns]`: a matrix's rows from `first` on. Its spare rows and columns repeat real ones."""
    least, most = tl.min(x, 2), tl.max(tl.where(x == x, x, float("inf")), 2)
    nan_or_zero = (least - least) + (most - most)
    zero = least + nan_or_zero
    scale = tl.div_rn(most + nan_or_zero - zero, 15.0)
    rows = first + tl.arange(0, 8)[:, None] + 8 * tl.arange(0, x.shape[1])[None, :]
    tl.store(scales + rows, scale.to(tl.int32, bitcast=True), rows < ROWS)
    tl.store(scales + ROWS + rows, zero.to(tl.int32, bitcast=True), rows < ROWS)
    level = (x - zero[:, :, None]) * tl.where(scale >= SMALLEST, tl.div_rn(1.0, scale), 0.0)[:, :, None]
    coarse = level + ROUNDER
    fine = tl.minimum(tl.fma(level - (coarse - ROUNDER), 16.0, ROUNDER + 8), ROUNDER + 15)
    words, columns = first // 8 + tl.arange(0, x.shape[1])[:, None], tl.arange(0, x.shape[2])[None, :]
    inside = (words < ROWS // 8) & (columns < COLUMNS)
    tl.store(upper + words * COLUMNS + columns, _packed(coarse), inside)
    tl.store(upper + ROWS * COLUMNS // 4 + words * COLUMNS + columns, _packed(fine), inside)


@triton.jit(
    do_not_specialize=["table_row_stride", "table_stride", "target_stride", "pages", "plane_pages"],
    do_not_specialize_on_alignment=["block_table", "targets"],
)
def quantize(
    k_cache, v_cache, planes, block_table, targets,
    k_page_stride, k_slot_stride, k_head_stride, v_page_stride, v_slot_stride, v_head_stride, page_stride, head_stride,
    table_row_stride, table_stride, target_stride, pages, plane_pages,
    PAGE_SIZE: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, CHANNELS: tl.constexpr, BAND: tl.constexpr,
):  # fmt: skip
    """Grid: groups, KV heads, and bands: first of CHANNELS of the keys' channels, then of BAND of the values' tokens.

    A thread holds whole words, and many of a row's entries, so that little passes between threads.
    """
    group, head, band = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2)
    target = tl.load(targets + group * target_stride).to(tl.int64)
    if (target < 0) | (target >= plane_pages):
        return
    record, table_row = planes + target * page_stride + head * head_stride, block_table + group * table_row_stride
    if band * CHANNELS < DIM:
        k_rows = _token_rows(
            k_cache + head * k_head_stride, k_page_stride, k_slot_stride, table_row, table_stride,
            tl.arange(0, TOKENS), pages, PAGE_SIZE,
        )  # fmt: skip
        keys = tl.load(k_rows[:, None] + ((band * CHANNELS + tl.arange(0, CHANNELS)) % DIM)[None, :]).to(tl.float32)
        keys = tl.permute(tl.reshape(keys, (TOKENS, CHANNELS // 8, 8)), (2, 1, 0))
        _write_band(keys, band * CHANNELS, record, record + 2 * (DIM + TOKENS), DIM, TOKENS)
    else:
        first, index = (band - tl.cdiv(DIM, CHANNELS)) * BAND, tl.arange(0, BAND)
        v_rows = _token_rows(
            v_cache + head * v_head_stride, v_page_stride, v_slot_stride, table_row, table_stride,
            first + index % (BAND // 8) * 8 + index // (BAND // 8), pages, PAGE_SIZE,
        )  # fmt: skip
        values = tl.load(v_rows[:, None] + (tl.arange(0, BLOCK_D) % DIM)[None, :]).to(tl.float32)
        values = tl.reshape(values, (8, BAND // 8, BLOCK_D))
        _write_band(values, first, record + 2 * DIM, record + 2 * (DIM + TOKENS) + 16 * DIM, TOKENS, DIM)


@triton.jit
def _fold(x, scales, AXIS: tl.constexpr, ROWS: tl.constexpr, BITS: tl.constexpr):
    """`x` times each row's scale, and times the value of its level 0."""
    scale = tl.expand_dims(tl.load(scales).to(tl.float32, bitcast=True), 1 - AXIS)
    zero = tl.expand_dims(tl.load(scales + ROWS).to(tl.float32, bitcast=True), 1 - AXIS)
    return x * scale, x * tl.fma(scale, 8.0 if BITS == 4 else 7.5, zero)


@triton.jit
def _multiply(levels, x, total, PIECES: tl.constexpr):
    """Each bfloat16 piece of `x` holds 8 more of its bits."""
    for _ in tl.static_range(PIECES):
        piece = x.to(tl.bfloat16)
        total, x = tl.dot(levels, piece, total), x - piece.to(tl.float32)
    return total


@triton.jit
def _sum_blocks(x, WARPS: tl.constexpr):
    """The part of a sum over the tokens that stays inside a thread."""
    return tl.sum(tl.reshape(x, (TOKENS // (16 * WARPS), 16 * WARPS, x.shape[1])), 0)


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
    do_not_specialize=[
        "table_row_stride", "count_stride", "cu_stride", "rows", "requests", "pages", "columns", "splits",
    ],
    do_not_specialize_on_alignment=["plane_table", "page_counts", "cu_nodes"],
)  # fmt: skip
def attend_planes(
    q, planes, plane_table, page_counts, cu_nodes, out, lse,
    q_row_stride, q_head_stride, page_stride, head_stride, table_row_stride, table_stride, count_stride, cu_stride,
    rows, requests, pages, columns, splits, scale, softcap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BITS: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr, WARPS: tl.constexpr, WIDTH: tl.constexpr, PIECES: tl.constexpr, STAGES: tl.constexpr,
    HAS_SOFTCAP: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """A program is a tile of (node, query head of the group) pairs, a split and a KV head. Splits take turns at pages.

    `out` is `[splits, T, Hq, D]` and `lse` `[splits, T, Hq]`; each split is normalised by itself.
    """
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()
    head, place = (tl.program_id(0) % KV_HEADS).to(tl.int64), tl.program_id(0) // KV_HEADS
    request, begin, count, tile = _find_request(cu_nodes, cu_stride, requests, rows, place // splits, GROUP, BLOCK_M)
    if (tile < 0) | (tile * BLOCK_M >= count * GROUP):
        return
    split, pairs = place % splits, tile * BLOCK_M + tl.arange(0, BLOCK_M)
    live, is_padding, table_row = pairs < count * GROUP, request >= requests, plane_table + request * table_row_stride
    page = tl.load(table_row + split.to(tl.int64) * table_stride, (split < columns) & ~is_padding, 0)
    own_rows, q_heads = begin + pairs // GROUP, head * GROUP + pairs % GROUP
    counts = tl.load(page_counts + own_rows * count_stride, pairs < tl.where(is_padding, 0, count * GROUP), 0)
    counts = tl.minimum(tl.maximum(counts, 0), columns).to(tl.int32)

    RUN: tl.constexpr = min(min(BLOCK_D, TOKENS) // (8 * WARPS), 4)
    # Spare channels repeat real ones, and meet zeros in the queries.
    channels, tokens, nothing = row_order(BLOCK_D, WIDTH), column_order(TOKENS, WARPS, RUN), pages >> 31
    q_rows = q + own_rows * q_row_stride + q_heads * q_head_stride
    queries = tl.load(q_rows[:, None] + channels[None, :], live[:, None] & (channels < DIM)[None, :], 0.0)
    queries = queries.to(tl.float32) * (scale / softcap if HAS_SOFTCAP else scale * LOG2_E)
    k_words = 2 * (DIM + TOKENS) + word_offsets(DIM, TOKENS, BLOCK_D, TOKENS, RUN)
    v_words = 2 * (DIM + TOKENS) + 16 * DIM + word_offsets(TOKENS, DIM, TOKENS, BLOCK_D, RUN)

    total, top = tl.zeros((BLOCK_D, BLOCK_M), tl.float32), tl.full((BLOCK_M,), LOWEST, tl.float32)
    weight_sums, shared = tl.zeros((16 * WARPS, BLOCK_M), tl.float32), tl.zeros((16 * WARPS, BLOCK_M), tl.float32)
    end = tl.max(counts)
    for column in tl.range(split, end, splits, num_stages=STAGES):
        record = planes + (tl.minimum(tl.maximum(page, 0), pages - 1).to(tl.int64) * page_stride + head * head_stride)
        page = tl.load(table_row + (column + splits).to(tl.int64) * table_stride, column + splits < end, 0)
        scaled, offsets = _fold(queries, record + channels % DIM, 1, DIM, BITS)
        scores = tl.broadcast_to(tl.sum(offsets, 1)[None, :], (TOKENS, BLOCK_M))
        levels = load_levels(record + k_words, nothing, DIM, BITS, TOKENS, WARPS, RUN, WIDTH)
        scores = _multiply(levels, tl.trans(scaled), scores, PIECES)
        if HAS_SOFTCAP:
            scores = tanh(scores) * (softcap * LOG2_E)
        scores = tl.where((column < counts)[None, :], scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 0))
        weights, fade = tl.exp2(scores - higher[None, :]), tl.exp2(top - higher)[None, :]
        scaled, offsets = _fold(weights, record + 2 * DIM + tokens, 0, TOKENS, BITS)
        top, weight_sums = higher, tl.fma(weight_sums, fade, _sum_blocks(weights, WARPS))
        shared = tl.fma(shared, fade, _sum_blocks(offsets, WARPS))  # by all the channels
        levels = load_levels(record + v_words, nothing, DIM, BITS, BLOCK_D, WARPS, RUN, WIDTH)
        total = _multiply(levels, in_row_order(scaled, WARPS, RUN, WIDTH), total * fade, PIECES)

    weight_sum, channels = tl.sum(weight_sums, 0), column_order(BLOCK_D, WARPS, RUN)
    total = (total + tl.sum(shared, 0)[None, :]) * (1 / tl.where(weight_sum == 0, 1.0, weight_sum))[None, :]
    results = (split.to(tl.int64) * rows + own_rows) * (KV_HEADS * GROUP) + q_heads
    tl.store(out + results[None, :] * DIM + channels[:, None], total, live[None, :] & (channels < DIM)[:, None])
    tl.store(lse + results, tl.where(is_padding & (split == 0), 0.0, (top + tl.log2(weight_sum)) / LOG2_E), live)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts, part_lse, out, lse, splits,
    VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr, MAX_SPLITS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Joins the splits of one (row, head)."""
    result, results = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    columns = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    indices = tl.arange(0, MAX_SPLITS)
    at = indices.to(tl.int64) * results + result
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()
    log_sums = tl.load(part_lse + at, mask=indices < splits, other=float("-inf"))
    stored = (indices < splits)[:, None] & (columns < VALUE_DIM)[None, :]
    values = tl.load(parts + at[:, None] * VALUE_DIM + columns[None, :], mask=stored, other=0.0)
    top = tl.maximum(tl.max(log_sums), LOWEST)
    weights = tl.exp(log_sums - top)
    weight_sum = tl.sum(weights)
    divisor = tl.where(weight_sum == 0, 1.0, weight_sum)
    tl.store(
        out + result * VALUE_DIM + columns,
        tl.sum(tl.where(weights[:, None] == 0, 0.0, values * weights[:, None]), 0) / divisor,
        columns < VALUE_DIM,
    )
    tl.store(lse + result, tl.where(weight_sum == 0, float("-inf"), top + tl.log(divisor)), tl.program_id(1) == 0)
