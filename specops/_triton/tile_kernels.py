"""What the attention kernels do alike to a tile of rows. Scores are kept in base 2 until they are stored."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from specops._triton.mask_kernels import find_reach, low_bits, own_windows, seen_bits
from specops._triton.schedule_kernels import GRAIN
from specops._triton.shared_kernels import LOG2_E, offset, widen

SLICE = tl.constexpr(64)  # columns of a wide float32 head


class Keys(NamedTuple):
    """The positions that a piece reads, in steps of BLOCK_N: some that `keep_first` keeps, and then the window's."""

    steps: Any
    kept_steps: Any
    kept_start: Any
    kept_end: Any
    start: Any
    end: Any
    common_kept: Any  # every row sees all before this, and all from `common_start` to `common_end`
    common_start: Any
    common_end: Any


class Step(NamedTuple):
    base: Any  # the first position
    end: Any  # of the piece's kept keys, or of its window
    is_edge: Any  # most steps lie where every row sees all, and do no mask work


@triton.jit
def tanh(x):
    size, square = tl.abs(x), x * x
    decay = tl.exp2(size * (-2 * LOG2_E))
    # The quotient cancels near 0, where the series is exact to float32.
    series = size + size * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    result = tl.where(size < 0.15, series, (1 - decay) / (1 + decay))
    return tl.where(x < 0, -result, result)


@triton.jit
def load_heads(rows, live, FIRST: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr, DOT: tl.constexpr):
    """WIDTH columns from FIRST on, of the heads at `rows`; zeros past DIM, and where `live`, if given, is off."""
    columns = FIRST + tl.arange(0, WIDTH)[None, :]
    pointers = rows[:, None] + columns
    if live is None and FIRST + WIDTH <= DIM:
        values = tl.load(pointers)
    elif live is None:
        values = tl.load(pointers, mask=columns < DIM, other=0.0)
    else:
        values = tl.load(pointers, mask=live[:, None] & (columns < DIM), other=0.0)
    return widen(values, DOT)


@triton.jit
def scores_by_slices(q_rows, k_rows, needed, KEY_DIM: tl.constexpr):
    """For float32 heads too wide for the registers: the queries are read again, a slice at a time."""
    WHOLE: tl.constexpr = KEY_DIM // SLICE * SLICE
    scores = tl.zeros((q_rows.shape[0], k_rows.shape[0]), tl.float32)
    for first in tl.range(0, WHOLE, SLICE, num_stages=1):
        queries = load_heads(q_rows + first, None, 0, SLICE, SLICE, tl.float32)
        keys = load_heads(k_rows + first, needed, 0, SLICE, SLICE, tl.float32)
        scores = tl.dot(queries, tl.trans(keys), scores, input_precision="tf32x3")
    if WHOLE < KEY_DIM:
        queries = load_heads(q_rows, None, WHOLE, SLICE, KEY_DIM, tl.float32)
        keys = load_heads(k_rows, needed, WHOLE, SLICE, KEY_DIM, tl.float32)
        scores = tl.dot(queries, tl.trans(keys), scores, input_precision="tf32x3")
    return scores


@triton.jit
def open_rows(piece, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_M: tl.constexpr):
    """Each row's node and query head, whether it is real, and its place in the results. Spare rows repeat a node."""
    first = offset(piece.tile, BLOCK_M)
    pairs = (first % GROUP).to(tl.int32) + tl.arange(0, BLOCK_M)
    nodes = (first // GROUP).to(tl.int32) + pairs // GROUP
    live, nodes, q_heads = nodes < piece.nodes, tl.minimum(nodes, piece.nodes - 1), piece.head * GROUP + pairs % GROUP
    return nodes, q_heads, live, offset(piece.begin + nodes, KV_HEADS * GROUP) + q_heads


@triton.jit
def open_keys(batch, piece, nodes, masks, GROUP: tl.constexpr, BLOCK_N: tl.constexpr):
    """The rows' `Reach`, and the piece's `Keys`."""
    mask, mask_row_stride, word_stride, words, chain, chain_stride = masks
    rows, prefix, is_real = piece.begin + nodes, tl.maximum(piece.prefix, 0), piece.prefix >= 0
    is_masked, has_window, window = is_real & (words >= 0), batch.window < batch.capacity, batch.window
    if chain is not None:
        is_masked &= tl.load(chain + offset(piece.request, chain_stride), mask=is_real, other=0) == 0
    if batch.windows is not None:
        window = own_windows(batch.windows + offset(rows, batch.windows_stride), batch.capacity)
    reach = find_reach(
        nodes, prefix, batch.capacity, has_window, window, batch.keep_first, is_masked,
        mask + offset(rows, mask_row_stride), word_stride, words,
    )  # fmt: skip
    end = tl.where(is_real, tl.max(reach.ends), 0)
    kept_end, start, common_start = tl.zeros_like(end), tl.zeros_like(end), tl.zeros_like(end)
    if has_window:
        start, common_start = tl.minimum(tl.min(reach.first), end) & -GRAIN, tl.max(reach.first)
        kept_end = tl.minimum((tl.max(reach.kept) + (GRAIN - 1)) & -GRAIN, start)
    chained = tl.where(is_masked, 0, piece.tile.to(tl.int64) * nodes.shape[0] // GROUP + 1)
    common_end = tl.minimum(prefix + chained, end).to(tl.int32)

    # Pieces count the kept keys and the window as if there were no gap between them.
    length = kept_end + end - start
    key_start, key_end = tl.minimum(piece.key_start, length), tl.minimum(piece.key_end, length)
    start, end = start + tl.maximum(key_start - kept_end, 0), start + tl.maximum(key_end - kept_end, 0)
    kept_start, kept_end = tl.minimum(key_start, kept_end), tl.minimum(key_end, kept_end)
    kept_steps = tl.cdiv(kept_end - kept_start, BLOCK_N)
    steps = kept_steps + tl.cdiv(end - start, BLOCK_N)
    return reach, Keys(steps, kept_steps, kept_start, kept_end, start, end, batch.keep_first, common_start, common_end)


@triton.jit
def _seen_words(reach, base, end, BLOCK_N: tl.constexpr):
    words = ()
    for first in tl.static_range(0, BLOCK_N, 32):
        words += (seen_bits(reach, base + first) & low_bits(end - (base + first)),)
    return words


@triton.jit
def _unpack(words, order):
    bits = words[0]
    for index in tl.static_range(1, len(words)):
        bits = tl.where(order >= 32 * index, words[index], bits)
    return ((bits >> (order % 32)) & 1) != 0  # masks made beforehand would each hold a register


@triton.jit
def open_step(index, keys, reach, BLOCK_N: tl.constexpr):
    """A step, and whether any row sees each of its keys. The others are not read: their slots may hold NaN."""
    is_kept = index < keys.kept_steps
    base = tl.where(is_kept, keys.kept_start, keys.start - keys.kept_steps * BLOCK_N) + index * BLOCK_N
    end = tl.where(is_kept, keys.kept_end, keys.end)
    is_common = (base >= keys.common_start) | (base + BLOCK_N <= keys.common_kept)
    is_edge = ~is_common | (base + BLOCK_N > tl.minimum(end, keys.common_end))
    words = (tl.full((), -1, tl.int32),) * ((BLOCK_N + 31) // 32)
    if is_edge:
        words = [tl.reduce_or(word, 0) for word in _seen_words(reach, base, end, BLOCK_N)]
    return Step(base, end, is_edge), _unpack(words, tl.arange(0, BLOCK_N))


@triton.jit
def find_pages(step, table_row, table_stride, pages, any_page_size, PAGE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr):
    """Each key's page and slot. One lookup serves a run of keys that is sure to lie in one page."""
    RUN: tl.constexpr = GRAIN if PAGE_SIZE > GRAIN else PAGE_SIZE if PAGE_SIZE > 0 else 1
    page_size = tl.cast(PAGE_SIZE if PAGE_SIZE > 0 else any_page_size, tl.uint32)
    positions = (tl.minimum(step.base + RUN * tl.arange(0, BLOCK_N // RUN), step.end - 1) & -RUN).to(tl.uint32)
    page = tl.load(table_row + offset(positions // page_size, table_stride))
    page, slot = tl.minimum(page.to(tl.uint32), tl.cast(pages - 1, tl.uint32)), positions % page_size
    page, slot = tl.broadcast(page[:, None], slot[:, None] + tl.arange(0, RUN)[None, :])
    return tl.reshape(page, (BLOCK_N,)), tl.reshape(slot, (BLOCK_N,))


@triton.jit
def key_rows(head, page, slot, byte_strides):
    """The address of each of a step's keys, or values. In bytes, a product and its sum are one instruction."""
    first = head.to(tl.pointer_type(tl.int8))
    return (first + offset(page, byte_strides[0]) + offset(slot, byte_strides[1])).to(head.dtype)


@triton.jit
def hide_unseen(scores, step, reach):
    if step.is_edge:
        words = [word[:, None] for word in _seen_words(reach, step.base, step.end, scores.shape[1])]
        scores = tl.where(_unpack(words, tl.arange(0, scores.shape[1])[None, :]), scores, float("-inf"))
    return scores


@triton.jit
def normalise(total, top, weight_sum, piece, q_heads, sinks, sink_stride, v_scale, v_scale_stride):
    """A piece's values and the logs of its denominators. The sink counts in a tile's first piece."""
    factor = tl.full(top.shape, 1.0, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + offset(q_heads, sink_stride)).to(tl.float32) * LOG2_E
        sink = tl.where(piece.is_first, sink, float("-inf"))
        factor = tl.exp2(top - tl.maximum(top, sink))
        top = tl.maximum(top, sink)
        weight_sum = weight_sum * factor + tl.exp2(sink - top)
    if v_scale is not None:
        factor *= tl.load(v_scale + offset(piece.head, v_scale_stride)).to(tl.float32)
    is_empty = (weight_sum == 0) | (piece.prefix < 0)
    values = tl.where(is_empty[:, None], 0.0, total * (factor / weight_sum)[:, None])
    return values, tl.where(piece.prefix < 0, 0.0, (top + tl.log2(weight_sum)) / LOG2_E)
