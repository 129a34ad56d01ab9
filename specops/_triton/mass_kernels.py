"""attention_mass in Triton. A tile has its keys down and its rows across, so a key's sum stays inside a warp."""

import triton
import triton.language as tl

from specops._triton.mask_kernels import find_reach, own_windows, seen_bits
from specops._triton.shared_kernels import LOG2_E, LOWEST
from specops._triton.tile_kernels import load_heads, scores_by_slices, tanh

VANISHES = tl.constexpr(-200.0)  # 2 to this power is 0, and 0 times it is not NaN


@triton.jit
def _log_weights(scores, log_sums):
    return tl.clamp(scores - log_sums, VANISHES, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _own_tiles(tiles):
    """How many of the first `tiles` are this program's. Splits take turns, which shares out any window evenly."""
    return (tiles + tl.num_programs(2) - 1 - tl.program_id(2)) // tl.num_programs(2)


@triton.jit(
    do_not_specialize=[
        "rows", "pages", "capacity", "words", "window", "keep_first", "width", "table_row_stride", "prefix_stride",
        "cu_stride", "mask_row_stride", "word_stride", "chain_stride", "windows_stride", "weight_stride",
        "lse_row_stride",
    ],
    do_not_specialize_on_alignment=[
        "lse", "block_table", "prefix_lens", "cu_nodes", "mask", "chain", "windows", "weights", "sinks", "k_scale",
        "entropy",
    ],
)  # fmt: skip
def weigh(
    q, k_cache, lse, block_table, prefix_lens, cu_nodes, mask, chain, windows, weights, sinks, k_scale, mass, entropy,
    q_row_stride, q_head_stride, k_page_stride, k_slot_stride, k_head_stride, lse_row_stride, lse_head_stride,
    table_row_stride, table_stride, prefix_stride, cu_stride, mask_row_stride, word_stride, chain_stride,
    windows_stride, weight_stride, sink_stride, k_scale_stride,
    rows, pages, any_page_size, capacity, words, window, keep_first, width, scale, softcap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE_SIZE: tl.constexpr, KEY_DIM: tl.constexpr,
    KEY_MAIN: tl.constexpr, KEY_REST: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, UNIT: tl.constexpr,
    HAS_SOFTCAP: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Grid: requests, (KV head, team) pairs, splits. Teams take turns at tiles of rows, and splits at those of keys.

    `mass` is `[B, Hkv * teams, width]`, a sum for each UNIT keys, and `entropy` is `[splits, T, Hq]`. Both come as
    zeros, and each entry belongs to one program.
    """
    request, split, teams = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(1) // KV_HEADS
    head = (tl.program_id(1) // teams).to(tl.int64)
    prefix = tl.load(prefix_lens + request * prefix_stride)
    begin = tl.minimum(tl.maximum(tl.load(cu_nodes + request * cu_stride).to(tl.int64), 0), rows)
    count = tl.minimum(tl.maximum(tl.load(cu_nodes + (request + 1) * cu_stride).to(tl.int64), begin), rows) - begin
    if prefix < 0:
        return
    prefix = tl.minimum(prefix, capacity).to(tl.int32)
    is_masked = words >= 0
    if chain is not None:
        is_masked &= tl.load(chain + request * chain_stride) == 0
    score_scale = scale / softcap if HAS_SOFTCAP else scale * LOG2_E
    if k_scale is not None:
        score_scale *= tl.load(k_scale + head * k_scale_stride).to(tl.float32)
    page_size = PAGE_SIZE if PAGE_SIZE > 0 else any_page_size
    table_row, k_head = block_table + request * table_row_stride, k_cache + head * k_head_stride
    sums = mass + (request * tl.num_programs(1) + tl.program_id(1)) * width
    keys, units = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_N // UNIT)

    for tile in tl.range(tl.program_id(1) % teams, tl.cdiv(count * GROUP, BLOCK_M), teams, num_stages=1):
        pairs = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        nodes = tl.minimum(pairs // GROUP, count - 1)  # spare rows repeat the last node, with no weight
        own, q_heads = begin + nodes, head * GROUP + pairs % GROUP
        weight = (pairs < count * GROUP).to(tl.float32)
        if weights is not None:
            weight = tl.where(weight != 0, tl.load(weights + own * weight_stride).to(tl.float32), 0.0)
        live = weight != 0

        row_window = window if windows is None else own_windows(windows + own * windows_stride, capacity)
        reach = find_reach(
            nodes.to(tl.int32), prefix, capacity, window < capacity, row_window, keep_first, is_masked,
            mask + own * mask_row_stride, word_stride, words,
        )  # fmt: skip
        kept, first, ends = reach.kept, reach.first, tl.where(live, reach.ends, 0)
        shared_first, shared_end = tl.max(first), tl.where(is_masked, prefix, tl.min(reach.ends))
        last_tile = _own_tiles(tl.cdiv(tl.max(ends), BLOCK_N))
        first_tile = tl.minimum(_own_tiles(tl.min(first) // BLOCK_N), last_tile)
        kept_tiles = tl.minimum(_own_tiles(tl.cdiv(tl.max(kept), BLOCK_N)), first_tile)

        q_rows = q + own * q_row_stride + q_heads * q_head_stride
        q_main = load_heads(q_rows, live, 0, KEY_MAIN, KEY_DIM, DOT) if KEY_MAIN > 0 else None
        q_rest = load_heads(q_rows, live, KEY_MAIN, KEY_REST, KEY_DIM, DOT) if KEY_REST > 0 else None
        log_sums = tl.load(lse + own * lse_row_stride + q_heads * lse_head_stride, mask=live, other=-LOWEST)
        log_sums = tl.where(log_sums == float("-inf"), LOWEST, log_sums * LOG2_E)
        surprise = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)

        for index in range(kept_tiles + last_tile - first_tile):
            turn = tl.where(index < kept_tiles, index, index - kept_tiles + first_tile)
            base = (turn * tl.num_programs(2) + split) * BLOCK_N
            # Any page will do for a key that no row sees: a NaN there stays in that key's scores, which are replaced.
            positions = tl.minimum(base + keys, capacity - 1)
            page = tl.load(table_row + (positions // page_size).to(tl.int64) * table_stride)
            page = tl.minimum(tl.maximum(page, 0), pages - 1).to(tl.int64)
            k_rows = k_head + page * k_page_stride + (positions % page_size).to(tl.int64) * k_slot_stride
            if KEY_MAIN == 0:
                scores = scores_by_slices(k_rows, q_rows, live, KEY_DIM)
            else:
                stored = load_heads(k_rows, None, 0, KEY_MAIN, KEY_DIM, DOT)
                scores = tl.dot(stored, tl.trans(q_main), input_precision="tf32x3")
            if KEY_REST > 0:
                stored = load_heads(k_rows, None, KEY_MAIN, KEY_REST, KEY_DIM, DOT)
                scores = tl.dot(stored, tl.trans(q_rest), scores, input_precision="tf32x3")
            scores *= score_scale
            if HAS_SOFTCAP:
                scores = tanh(scores) * (softcap * LOG2_E)
            logs = tl.where(live[None, :], _log_weights(scores, log_sums[None, :]), VANISHES)  # 0 * inf is NaN
            if (base < shared_first) | (base + BLOCK_N > shared_end):
                for word in tl.static_range((BLOCK_N + 31) // 32):
                    bits = seen_bits(reach, base + 32 * word)
                    hidden = ((bits[None, :] >> (keys % 32)[:, None]) & 1) == 0
                    logs = tl.where(hidden & (keys // 32 == word)[:, None], VANISHES, logs)
            shares = tl.exp2(logs)
            surprise -= shares * logs
            total = tl.sum(tl.reshape(tl.sum(shares * weight[None, :], 1), (BLOCK_N // UNIT, UNIT)), 1)
            earlier = tl.load(sums + base // UNIT + units, mask=units < tl.where(tile < teams, 0, BLOCK_N), other=0.0)
            tl.store(sums + base // UNIT + units, earlier + total)

        in_bits = tl.sum(surprise, 0)
        if sinks is not None:
            sink = _log_weights(tl.load(sinks + q_heads * sink_stride).to(tl.float32) * LOG2_E, log_sums)
            in_bits -= tl.where(split == 0, tl.exp2(sink) * sink, 0.0)
        tl.store(entropy + (split.to(tl.int64) * rows + own) * (KV_HEADS * GROUP) + q_heads, in_bits / LOG2_E, live)
        tl.debug_barrier()  # the next tile of rows adds to what other threads have stored


@triton.jit(do_not_specialize=["layers", "width", "run", "count"], do_not_specialize_on_alignment=["parts", "out"])
def add_up(parts, out, layers, width, run, count, BLOCK: tl.constexpr, RUN: tl.constexpr):
    """`out[list, i]`, for `i` below `count`, is the sum of `parts[list, :layers, i * run : (i + 1) * run]`."""
    tiles, program = tl.cdiv(count, BLOCK), tl.program_id(0).to(tl.int64)
    columns = program % tiles * BLOCK + tl.arange(0, BLOCK)
    parts += program // tiles * layers * width
    total = tl.zeros((BLOCK, RUN), tl.float32)
    for start in range(0, run, RUN):
        steps = start + tl.arange(0, RUN)[None, :]
        at = columns[:, None] * run + steps
        for layer in range(layers):
            total += tl.load(parts + tl.cast(layer, tl.int64) * width + at, (steps < run) & (at < width), other=0.0)
    tl.store(out + program // tiles * count + columns, tl.sum(total, 1), columns < count)
