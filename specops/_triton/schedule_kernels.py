"""How attention shares out its work by the real lengths (stream-K), and merges the tiles that programs have shared.

A tile is BLOCK_M pairs of a node and a query head, and costs the keys that it reads. All tiles are laid end to end:
by KV head, then lane, then request. Each program works that line out for itself, and takes an equal stretch of it.
A request's tiles are dealt in turn to the lanes, so that in a batch of like requests the programs that need the same
keys read them at the same time, and the second-level cache serves all but one.

Costs are estimates, made without the mask. A wrong one spoils the balance and never a result.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from specops._triton.mask_kernels import own_windows
from specops._triton.shared_kernels import LOWEST, await_inputs, offset

CHUNK = tl.constexpr(128)  # lanes of requests that are looked at together
FRACTION = tl.constexpr(10)  # bits after the point, in the length of a stretch
MERGED_ROWS = tl.constexpr(16)  # by one block

# In keys.
GRAIN = tl.constexpr(16)  # pieces start at multiples of it, so that as many keys share the lookup of a page
START_COST = tl.constexpr(64)  # of reading a tile's queries and storing its results
LEAST_SHARE = tl.constexpr(128)
LEAST_CROWDED_SHARE = tl.constexpr(512)  # for programs that have a multiprocessor in common


class Batch(NamedTuple):
    cu_nodes: Any
    cu_stride: Any
    prefix_lens: Any
    prefix_stride: Any
    windows: Any
    windows_stride: Any
    rows: Any
    requests: Any
    capacity: Any
    window: Any  # `capacity` for none, and 0 beside `windows`
    keep_first: Any
    lane_bits: Any  # log2 of the lanes


class Lane(NamedTuple):
    """Some of a request's tiles. The rows after the last request's are one more request, of padding."""

    request: Any
    lane: Any
    begin: Any  # the request's first row
    nodes: Any
    prefix: Any  # negative for padding
    tiles: Any
    first_cost: Any
    most_cost: Any


class Share(NamedTuple):
    """A program's stretch of the line."""

    start: Any
    end: Any
    each: Any  # the length of every stretch, with FRACTION more bits
    head_cost: Any
    margin: Any  # so little of a tile is not worth a start, and is left to the neighbour


class Cursor(NamedTuple):
    at: Any  # a place on the line
    chunk: Any  # the first of CHUNK lanes
    before: Any  # the cost of a head's lanes before those
    cost: Any  # of the chunk
    ends: Any  # of its lanes, from its start


class Piece(NamedTuple):
    """What a program has of one tile."""

    request: Any
    head: Any
    begin: Any
    nodes: Any
    prefix: Any
    tile: Any
    is_mine: Any
    is_first: Any
    key_start: Any  # counted in the keys that the tile reads
    key_end: Any  # the last piece goes on to the real end
    first: Any  # of the programs that share the tile
    others: Any  # how many follow that one


@triton.jit
def _quotient(dividend, divisor):
    """`//` for results up to 2**20. A GPU has no integer division: one of 64 bits is a call of 80 instructions."""
    guess = (tl.cast(dividend, tl.float32) / tl.cast(divisor, tl.float32) + 0.5).to(tl.int32)
    return guess - (guess * divisor > dividend).to(tl.int32)


@triton.jit
def _open_lanes(batch, index, GROUP: tl.constexpr, BLOCK_M: tl.constexpr):
    lanes = 1 << batch.lane_bits
    lane = _quotient(index, batch.requests + 1)
    request = index - lane * (batch.requests + 1)
    is_real = request < batch.requests
    begin = tl.load(batch.cu_nodes + offset(request, batch.cu_stride))
    end = tl.load(batch.cu_nodes + offset(request + 1, batch.cu_stride), mask=is_real, other=batch.rows)
    prefix = tl.load(batch.prefix_lens + offset(request, batch.prefix_stride), mask=is_real, other=-1)
    begin = tl.minimum(tl.maximum(begin, 0), batch.rows).to(tl.int32)
    nodes = tl.minimum(tl.maximum(end, begin), batch.rows).to(tl.int32) - begin
    prefix = tl.minimum(tl.maximum(prefix, -1), batch.capacity).to(tl.int32)
    tiles = ((offset(nodes, GROUP) + (BLOCK_M - 1)) // BLOCK_M).to(tl.int32)
    tiles = tl.where(lane < lanes, (tiles + (lanes - 1 - lane)) >> batch.lane_bits, 0)

    window = batch.window
    if batch.windows is not None:  # the first row and the last stand for all
        first, last = tl.minimum(begin, batch.rows - 1), tl.maximum(begin + nodes - 1, 0)
        window = own_windows(batch.windows + offset(first, batch.windows_stride), batch.capacity)
        window = tl.maximum(window, own_windows(batch.windows + offset(last, batch.windows_stride), batch.capacity))
    seen = tl.minimum(nodes, batch.capacity - prefix)
    tile_nodes = tl.minimum(seen, (BLOCK_M + GROUP - 1) // GROUP)
    most = tl.minimum(prefix + seen - tile_nodes - batch.keep_first, window) + tile_nodes + batch.keep_first
    most = tl.where(prefix < 0, 0, most)
    least = tl.minimum(tl.maximum(prefix, 0) + tile_nodes * (lane + 1), most)
    return Lane(request, lane, begin, nodes, prefix, tiles, START_COST + least, START_COST + most)


@triton.jit
def _cost_of_first(tiles, lane, lane_bits, GROUP: tl.constexpr, BLOCK_M: tl.constexpr):
    """Each tile of a lane sees more nodes than the one before, until a window stops that."""
    rising = ((lane.most_cost - lane.first_cost) // ((BLOCK_M + GROUP - 1) // GROUP) >> lane_bits) + 1
    rising = tl.minimum(tiles, rising)
    rise = (offset(rising, tl.maximum(rising - 1, 0)) * (BLOCK_M // 2) << lane_bits) // GROUP
    return offset(rising, lane.first_cost) + rise + offset(tiles - rising, lane.most_cost)


@triton.jit
def _open_chunk(batch, chunk, GROUP: tl.constexpr, BLOCK_M: tl.constexpr):
    lanes = _open_lanes(batch, chunk + tl.arange(0, CHUNK), GROUP, BLOCK_M)
    return _cost_of_first(lanes.tiles, lanes, batch.lane_bits, GROUP, BLOCK_M), lanes.tiles


@triton.jit
def start_walk(batch, merges, multiprocessors, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_M: tl.constexpr):
    """The program's `Share`, and a `Cursor` at its start. The first chunk is read last, to be kept for that."""
    tl.store(merges + tl.program_id(0) * (2 + BLOCK_M) + 1, 0)  # nothing to merge yet
    costs, all_costs, counts = tl.zeros((CHUNK,), tl.int64), tl.zeros((CHUNK,), tl.int64), tl.zeros((CHUNK,), tl.int32)
    chunks = tl.cdiv((batch.requests + 1) << batch.lane_bits, CHUNK)
    for index in tl.range(chunks, num_stages=1):
        costs, tiles = _open_chunk(batch, (chunks - 1 - index) * CHUNK, GROUP, BLOCK_M)
        all_costs, counts = all_costs + costs, counts + tiles
    head_cost, tiles = tl.sum(all_costs), tl.minimum(tl.maximum(tl.sum(counts) * KV_HEADS, 1), 2**20)
    total, cost = head_cost * KV_HEADS, head_cost
    if chunks > 1:
        cost = tl.sum(costs)

    work = tl.minimum(total, 2**30).to(tl.int32)
    rounds = tl.maximum(_quotient(work // LEAST_CROWDED_SHARE, multiprocessors), 1)
    programs = tl.minimum(tl.minimum(tl.maximum(work // LEAST_SHARE, 1), tl.num_programs(0)), rounds * multiprocessors)
    # A few programs fewer may divide tiles of one length evenly, and leave less to merge.
    turns = _quotient(tiles + programs - 1, programs)
    even = tl.where(tiles <= programs, _quotient(programs, tiles) * tiles, _quotient(tiles + turns - 1, turns))
    programs = tl.where(even * 16 >= programs * 15, even, programs)
    # Rounded up, so that no more programs than these have work.
    each = (total.to(tl.float32) / programs.to(tl.float32) * (2**FRACTION * (1 + 2.0**-20))).to(tl.int64) + 1
    start, end = tl.program_id(0) * each >> FRACTION, tl.minimum((tl.program_id(0) + 1) * each >> FRACTION, total)
    margin = START_COST // 2 + tl.minimum(each >> (FRACTION + 5), 2**30).to(tl.int32)
    cursor = Cursor(start, tl.zeros((), tl.int32), tl.zeros((), tl.int64), cost, tl.cumsum(costs, 0))
    return Share(start, end, each, head_cost, margin), cursor


@triton.jit
def find_piece(batch, share, cursor, GROUP: tl.constexpr, BLOCK_M: tl.constexpr):
    """The piece at a cursor, and the next cursor."""
    at, chunk, before, cost, ends = cursor
    head = _quotient(at, share.head_cost)
    within = at - head * share.head_cost
    while (within < before) | (within >= before + cost):
        chunk, before = tl.where(within < before, 0, chunk + CHUNK), tl.where(within < before, 0, before + cost)
        costs, _ = _open_chunk(batch, chunk, GROUP, BLOCK_M)
        cost, ends = tl.sum(costs), tl.cumsum(costs, 0)
    # One reduction finds both how many lanes lie wholly before the cursor, and where they end.
    both = tl.max(tl.where(ends <= within - before, ends * CHUNK + (tl.arange(0, CHUNK) + 1), 0))
    passed, start = (both & (CHUNK - 1)).to(tl.int32), before + both // CHUNK

    lane = _open_lanes(batch, chunk + passed, GROUP, BLOCK_M)
    low, high = tl.zeros_like(lane.tiles), lane.tiles - 1
    while low < high:
        middle = (low + high + 1) // 2
        is_reached = _cost_of_first(middle, lane, batch.lane_bits, GROUP, BLOCK_M) <= within - start
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle - 1)
    start += at - within
    end = start + _cost_of_first(low + 1, lane, batch.lane_bits, GROUP, BLOCK_M)
    start += _cost_of_first(low, lane, batch.lane_bits, GROUP, BLOCK_M)

    margin = tl.minimum(share.margin, (end - start) // 2)
    first_at = start + margin
    last_at = tl.maximum(end - margin - 1, first_at)
    first = _quotient(((first_at + 1) << FRACTION) - 1, share.each)
    last = _quotient(((last_at + 1) << FRACTION) - 1, share.each)
    is_first, is_last, zero = tl.program_id(0) == first, tl.program_id(0) == last, start + START_COST // 2
    key_start = tl.where(is_first, 0, tl.minimum((share.start - zero) & -GRAIN, batch.capacity)).to(tl.int32)
    key_end = tl.where(is_last, batch.capacity, tl.minimum((share.end - zero) & -GRAIN, batch.capacity)).to(tl.int32)
    piece = Piece(
        lane.request, head, lane.begin, lane.nodes, lane.prefix, (low << batch.lane_bits) + lane.lane,
        (first <= tl.program_id(0)) & (tl.program_id(0) <= last), is_first, key_start, key_end, first, last - first,
    )  # fmt: skip
    # The chunk would hold registers all through the piece, so the cursor is left at an empty one just before it.
    return piece, Cursor(end, chunk - CHUNK, before, tl.zeros_like(cost), tl.zeros_like(ends))


@triton.jit
def store_piece(values, log_sums, results, live, piece, outputs, FIRST_V: tl.constexpr, VALUE_DIM: tl.constexpr):
    """A whole tile goes to its rows of the results. Only a program's first and last pieces can be less than that.

    `parts` is `[groups of rows, programs, 2, MERGED_ROWS, VALUE_DIM]`, so that most offsets are constants, here and in
    `merge`. The two are the piece that goes on with a tile, and the piece that begins one.
    """
    out, lse, parts, part_lse = outputs
    BLOCK_M: tl.constexpr = values.shape[0]
    rows, columns = tl.arange(0, BLOCK_M), FIRST_V + tl.arange(0, values.shape[1])[None, :]
    stored = live[:, None] & (columns < VALUE_DIM)
    if piece.others == 0:
        tl.store(out + results[:, None] * VALUE_DIM + columns, values, stored)
        tl.store(lse + results, log_sums, live)
    else:
        groups = 2 * (rows // MERGED_ROWS * tl.num_programs(0) + tl.program_id(0)) + piece.is_first.to(tl.int32)
        part_rows = groups * MERGED_ROWS + rows % MERGED_ROWS
        tl.store(parts + part_rows[:, None] * VALUE_DIM + columns, values, stored)
        tl.store(part_lse + part_rows, log_sums, live)


@triton.jit
def order_merge(merges, piece, results, live):
    """Tells `merge` of a tile that an earlier program has begun."""
    if not piece.is_first:
        record = merges + tl.program_id(0) * (2 + live.shape[0])
        tl.store(record, piece.first)
        tl.store(record + 1, piece.others)
        tl.store(record + 2 + tl.arange(0, live.shape[0]), tl.where(live, results, -1))


@triton.jit
def _merge_rows(outputs, record, first, others, VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr, ROWS: tl.constexpr):
    """Takes ROWS rows at a turn, and asks for enough parts at once to have 32 rows' loads in flight."""
    out, lse, parts, part_lse = outputs
    columns = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    for turn in tl.range(tl.program_id(0) - first - 1, MERGED_ROWS // ROWS, others, num_stages=1):
        row = tl.program_id(1) * MERGED_ROWS + turn * ROWS
        rows = row + tl.arange(0, ROWS)[:, None]
        results, count = tl.load(record + 2 + rows), tl.where(tl.load(record + 2 + row) < 0, 0, others + 1)
        total = tl.zeros((ROWS, BLOCK_V), tl.float32)
        top, weight_sum = tl.full((ROWS, 1), LOWEST, tl.float32), tl.zeros((ROWS, 1), tl.float32)
        for base in tl.range(0, count, 32 // ROWS, num_stages=1):
            at = 2 * (tl.program_id(1) * tl.num_programs(0) + first + base) * MERGED_ROWS + rows % MERGED_ROWS
            sums_at, values_at = part_lse + at, parts + at * VALUE_DIM + columns
            log_sums, part_values, new_top = (), (), top
            for step in tl.static_range(32 // ROWS):
                slot = (tl.where(base == 0, 1, 0) if step == 0 else 2 * step) * MERGED_ROWS
                exists = tl.where(base + step < count, results, -1) >= 0
                part_values += (tl.load(values_at + slot * VALUE_DIM, exists & (columns < VALUE_DIM), 0.0),)
                log_sums += (tl.load(sums_at + slot, exists, float("-inf")),)
                new_top = tl.maximum(new_top, log_sums[step])
            fade = tl.exp(top - new_top)
            total, top, weight_sum = total * fade, new_top, weight_sum * fade
            for step in tl.static_range(32 // ROWS):
                weights = tl.exp(log_sums[step] - top)
                total, weight_sum = total + part_values[step] * weights, weight_sum + weights
        total /= tl.where(weight_sum == 0, 1.0, weight_sum)
        tl.store(out + results * VALUE_DIM + columns, total, (results >= 0) & (columns < VALUE_DIM))
        tl.store(lse + results, top + tl.log(weight_sum), tl.where(tl.program_id(2) == 0, results, -1) >= 0)


@triton.jit(do_not_specialize=["block_m"])
def merge(
    out, lse, parts, part_lse, merges, block_m, VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr, PDL: tl.constexpr
):
    """Grid: the programs of the first launch, a tile's rows, and its columns.

    A program that went on with another's tile has left a row in `merges`: the tile's first program, how many others it
    had, and each row's place in the results or -1. Those others take turns at its rows, so the work here is even too.
    """
    await_inputs(PDL)
    record = merges + tl.program_id(0) * (2 + block_m)
    first, others = tl.load(record).to(tl.int32), tl.load(record + 1).to(tl.int32)
    if others >= 4:
        _merge_rows((out, lse, parts, part_lse), record, first, others, VALUE_DIM, BLOCK_V, 2)
    elif others > 0:
        _merge_rows((out, lse, parts, part_lse), record, first, others, VALUE_DIM, BLOCK_V, MERGED_ROWS)
