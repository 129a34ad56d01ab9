"""attention_mass in Triton. A tile has its keys down and its rows across, so a key's sum stays inside a warp."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from specops._triton.mask_kernels import find_reach, own_windows, seen_bits
from specops._triton.shared_kernels import LOG2_E, LOWEST, offset
from specops._triton.tile_kernels import load_heads, scores_by_slices, tanh

VANISHES = tl.constexpr(-200.0)  # 2 to this power is 0, and 0 times it is not NaN
ADDED = tl.constexpr(1024)  # entries that a program of add_up reads at once
HEADS, SPLITS = tl.constexpr(16), tl.constexpr(64)  # and how many layers they span


@triton.jit
def _log_weights(scores, log_sums):
    return tl.clamp(scores - log_sums, VANISHES, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _own_tiles(tiles):
    """How many of the first `tiles` are this program's. Splits take turns, which shares out any window evenly."""
    return (tiles + tl.num_programs(2) - 1 - tl.program_id(2)) // tl.num_programs(2)


@triton.jit
def _clear(first, runs, stride, LENGTH: tl.constexpr):
    for start in tl.range(0, runs * LENGTH, 256, num_stages=1):
        index = start + tl.arange(0, 256)
        tl.store(first + offset(index // LENGTH, stride) + index % LENGTH, 0.0, index < runs * LENGTH)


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
    HAS_SOFTCAP: tl.constexpr, DOT: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Grid: requests, (KV head, team) pairs, splits. Teams take turns at tiles of rows, and splits at those of keys.

    `mass` is `[B, Hkv * teams, width]`, a sum for each UNIT keys, and `entropy` is `[splits, T, Hq]`. Each entry
    belongs to one program, which writes it even if no row or key reaches it.
    """
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()
    request, split, teams = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(1) // KV_HEADS
    head = (tl.program_id(1) // teams).to(tl.int64)
    prefix = tl.load(prefix_lens + request * prefix_stride)
    begin = tl.minimum(tl.maximum(tl.load(cu_nodes + request * cu_stride).to(tl.int64), 0), rows)
    count = tl.minimum(tl.maximum(tl.load(cu_nodes + (request + 1) * cu_stride).to(tl.int64), begin), rows) - begin
    UNITS: tl.constexpr = BLOCK_N // UNIT
    sums = mass + (request * tl.num_programs(1) + tl.program_id(1)) * width
    entropy += split.to(tl.int64) * rows * (KV_HEADS * GROUP) + head * GROUP
    _clear(sums + split * UNITS, _own_tiles(width // UNITS), tl.num_programs(2) * UNITS, UNITS)
    if tl.program_id(1) % teams == 0:  # the rows of a skipped request, and the padding after the last
        unread = tl.where(prefix < 0, begin, begin + count)
        end = tl.where(request == tl.num_programs(0) - 1, rows, begin + count)
        _clear(entropy + unread * (KV_HEADS * GROUP), end - unread, KV_HEADS * GROUP, GROUP)
    if prefix < 0:
        return
    prefix = tl.minimum(prefix, capacity).to(tl.int32)
    is_masked = words >= 0
    if chain is not None:
        is_masked &= tl.load(chain + request * chain_stride) == 0
    score_scale = scale / softcap if HAS_SOFTCAP else scale * LOG2_E
    if k_scale is not None:
        score_scale *= tl.load(k_scale + head * k_scale_stride).to(tl.float32)
    page_size = tl.cast(PAGE_SIZE if PAGE_SIZE > 0 else any_page_size, tl.uint32)
    last_column = (capacity - 1).to(tl.uint32) // page_size
    table_row, k_head = block_table + request * table_row_stride, k_cache + head * k_head_stride
    keys, units = tl.arange(0, BLOCK_N), tl.arange(0, UNITS)

    for tile in tl.range(tl.program_id(1) % teams, tl.cdiv(count * GROUP, BLOCK_M), teams, num_stages=1):
        tl.debug_barrier()  # this tile of rows follows what other threads have stored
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
            positions = (base | keys).to(tl.uint32)
            page = tl.load(table_row + offset(tl.minimum(positions // page_size, last_column), table_stride))
            page = tl.minimum(tl.maximum(page, 0), pages - 1)
            k_rows = k_head + (offset(page, k_page_stride) + offset(positions % page_size, k_slot_stride))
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
            total = tl.sum(tl.reshape(tl.sum(shares * weight[None, :], 1), (UNITS, UNIT)), 1)
            earlier = tl.load(sums + base // UNIT + units, mask=units < tl.where(tile < teams, 0, BLOCK_N), other=0.0)
            tl.store(sums + base // UNIT + units, earlier + total)

        in_bits = tl.sum(surprise, 0)
        if sinks is not None:
            sink = _log_weights(tl.load(sinks + q_heads * sink_stride).to(tl.float32) * LOG2_E, log_sums)
            in_bits -= tl.where(split == 0, tl.exp2(sink) * sink, 0.0)
        in_nats = tl.where(live, in_bits / LOG2_E, 0.0)
        tl.store(entropy + own * (KV_HEADS * GROUP) + pairs % GROUP, in_nats, pairs < count * GROUP)


@triton.jit
def _add_layers(parts, out, tile, layers, width, run, count, LAYERS: tl.constexpr, RUN: tl.constexpr):
    """`out[i]`, for a tile of the `i` below `count`, is the sum of `parts[:layers, i * run : (i + 1) * run]`."""
    BLOCK: tl.constexpr = ADDED // (LAYERS * RUN)
    columns = tile * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((LAYERS, BLOCK, RUN), tl.float32)
    for start in range(0, run, RUN):
        steps = start + tl.arange(0, RUN)[None, None, :]
        at = columns[None, :, None] * run + steps
        for first in range(0, layers, LAYERS):
            layer = first + tl.arange(0, LAYERS)[:, None, None]
            total += tl.load(
                parts + layer.to(tl.int64) * width + at, (layer < layers) & (steps < run) & (at < width), 0.0
            )
    tl.store(out + columns, tl.sum(tl.sum(total, 2), 0), columns < count)


@triton.jit(
    do_not_specialize=["layers", "width", "run", "blocks", "tiles", "splits", "count", "entropy_tiles"],
    do_not_specialize_on_alignment=["sums", "mass", "parts", "entropy"],
)
def add_up(
    sums, mass, parts, entropy, layers, width, run, blocks, tiles, splits, count, entropy_tiles,
    RUN: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Grid: the tiles of `entropy`, and then those of each row of `mass`."""
    if OVERLAPS:
        gdc_wait()
        gdc_launch_dependents()
    program = tl.program_id(0) - entropy_tiles
    if program < 0:
        _add_layers(parts, entropy, tl.program_id(0).to(tl.int64), splits, count, 1, count, SPLITS, 1)
    else:
        row, tile = (program // tiles).to(tl.int64), (program % tiles).to(tl.int64)
        _add_layers(sums + row * layers * width, mass + row * blocks, tile, layers, width, run, blocks, HEADS, RUN)
