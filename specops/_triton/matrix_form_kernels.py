"""The matrix form's second kernel: Mamba-2, Gated DeltaNet and KDA stream their state past tiles of nodes.

It reads the pairs, solvers and factors that `relate` has left. Keys and queries stay as they were stored: their norms
are in those.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from specops._triton.node_tile_kernels import (
    COARSE,
    FINE,
    OF_KEY,
    OF_QUERY,
    column_logs,
    decay_places,
    dot,
    factor,
    faded,
    fades_of,
    node_places,
    open_tile,
    pair_places,
    records,
    solver_places,
    sums_of,
    vectors,
)
from specops._triton.recurrence_kernels import all_columns, open_block, open_state, skips_of
from specops._triton.state_kernels import VARYING, clear_unreached, is_elsewhere, open_request


@triton.jit
def _values(view, row, live, block, FORM: tl.constexpr):
    rows = block[1][:, None]
    return tl.load(node_places(view, row, block[0], FORM)[None, :] + rows, live[None, :] & (rows < FORM.rows), 0.0)


@triton.jit
def _store(space, row, values, kept, head, FORM: tl.constexpr):
    rows = tl.program_id(2) * FORM.block_rows + tl.arange(0, FORM.block_rows)[:, None]
    places = records(space, row, head, FORM.heads, FORM.rows, FORM)[None, :] + rows
    tl.store(places, values, kept[None, :] & (rows < FORM.rows))


@triton.jit
def _weights(pairs, first, above, tile, head, words, work, FORM: tl.constexpr):
    """A tile's pairs with the one `above`, at node `first`, as they are for this head."""
    stored = tl.load(pair_places(pairs, tile[0], head, first, words, FORM), tile[1][None, :], 0.0)
    return faded(stored, fades_of(work, above, tile, head, FORM))


@triton.jit
def _meet(h, columns, y, known, tile, head, inputs, outputs, work, FORM: tl.constexpr):
    """Adds these columns of the state times a tile's queries to `y`, and times its keys to `known`."""
    row, exists, live, asked = tile
    queries = vectors(outputs.queries, row, asked, head, columns, FORM)
    keys = vectors(inputs.keys, row, live, head, columns, FORM)
    if FORM.decay == "column":
        inside = exists[:, None] & (columns < FORM.columns)[None, :]
        decays = tl.load(decay_places(work, row, head, columns, FORM), inside, 0.0)
        queries, keys = queries.to(tl.float32) * decays, keys.to(tl.float32) * decays
    return dot(h, tl.trans(queries), y, FORM), dot(h, tl.trans(keys), known, FORM) if FORM.delta else known


@triton.jit
def _meet_stored(state, slot, fresh, tile, block, inputs, outputs, work, FORM: tl.constexpr):
    """The state streams through shared memory in pieces, most of which are requested at once."""
    head, rows, _, _ = block
    starts = state[0] + slot * state[1] + head * state[2] + rows * state[3]
    inside = rows < tl.where(fresh, 0, FORM.rows)
    y = tl.zeros((FORM.block_rows, FORM.nodes), tl.float32)
    known = y
    # 96 columns are in flight. Wide pieces leave no registers for what would be hoisted.
    for first in tl.range(0, FORM.columns, FORM.piece, num_stages=96 // FORM.piece + 1, disable_licm=FORM.piece > 16):
        columns = first + tl.arange(0, FORM.piece)
        places = starts[:, None] + columns[None, :].to(tl.int64) * state[4]
        piece = tl.load(places, inside[:, None] & (columns < FORM.columns)[None, :], 0.0)
        y, known = _meet(piece, columns, y, known, tile, head, inputs, outputs, work, FORM)
    return y, known


@triton.jit
def _request(tile, block, inputs, outputs, FORM: tl.constexpr):
    """A tile's values and output gates, which then arrive while the state does."""
    values = _values(inputs.value_rows, tile[0], tile[2], block, FORM)
    return values, values if outputs.z is None else _values(outputs.z, tile[0], tile[3], block, FORM)


@triton.jit
def _scan_tile(met, requested, start, tile, mask, words, tree, block, inputs, outputs, work, FORM: tl.constexpr):
    """Stores a tile's outputs for a block of rows. Gives what its nodes write, for their keys as they are stored."""
    _, _, _, wanted, origin = tree
    row, exists, live, _ = tile
    written, z = requested
    head = block[0]
    y, known = met[0] * factor(work, tile, head, OF_QUERY, FORM)[None, :], met[1]
    if FORM.delta:
        # The sum is never negated: Triton 3.6 does that with a xor, for which ptxas 12.8 reads its first value, 0.
        known = tl.fma(known, factor(work, tile, head, OF_KEY, FORM)[None, :], 0.0)
    if FORM.earlier_tiles:
        for first in tl.range(0, start, 32, num_stages=1, disable_licm=True):
            above = open_tile(mask, tree, first, FORM)[0]
            earlier = _values(work.writes if FORM.delta else inputs.value_rows, above[0], above[2], block, FORM)
            y = dot(earlier, _weights(work.by_query, first, above, tile, head, words, work, FORM), y, FORM)
            if FORM.delta:
                known = dot(earlier, _weights(work.by_key, first, above, tile, head, words, work, FORM), known, FORM)
    if FORM.delta:
        solver = tl.load(solver_places(work, row, head, FORM), exists[None, :], 0.0)
        written = dot(written.to(tl.float32) - known, solver, None, FORM)
        if FORM.earlier_tiles:
            _store(work.writes[0], row, written, exists, head, FORM)
            tl.debug_barrier()  # other threads read it back
    weights = _weights(work.by_query, start, tile, tile, head, words, work, FORM)
    if outputs.skips is not None:
        order = tl.arange(0, FORM.nodes)
        weights += tl.where(order[:, None] == order[None, :], skips_of(outputs.skips, block, FORM), 0.0)
    y = dot(written, weights, y, FORM)
    if outputs.z is not None:
        y *= z.to(tl.float32) * tl.sigmoid(z.to(tl.float32))
    kept = exists & (start + tl.arange(0, FORM.nodes) >= wanted)
    _store(outputs.out, origin + start, tl.where(live[None, :], y, 0.0), kept, head, FORM)
    return written


@triton.jit
def _fold(h, written, tile, block, layer, inputs, work, FORM: tl.constexpr):
    """Takes the state to the end of a whole tile of a chain."""
    head, order = block[0], tl.arange(0, FORM.nodes)
    keys = vectors(inputs.keys, tile[0], tile[1], head, all_columns(FORM), FORM)
    if FORM.decay == "head":
        last = work.factors + ((tile[0] + FORM.nodes - 1) * FORM.heads + head) * 4
        coarse, fine = tl.load(last + COARSE), tl.load(last + FINE)
        weights = coarse - factor(work, tile, head, COARSE, FORM)
        weights = tl.exp(weights + (fine - factor(work, tile, head, FINE, FORM)))
        if not FORM.delta:
            weights *= factor(work, tile, head, OF_KEY, FORM)
        written, h = written.to(tl.float32) * weights[None, :], h * tl.exp(coarse + fine)
    else:
        logs = column_logs(inputs.gates, tile[0], tile[1], head, all_columns(FORM), layer, FORM)
        keys = keys.to(tl.float32) * tl.exp(sums_of(order[:, None] < order[None, :], logs, None, FORM))
        h *= tl.exp(tl.sum(logs, 0))[None, :]
    return dot(written, keys, h, FORM)


@triton.jit
def _scan_chain(h, tree, block, layer, inputs, outputs, work, FORM: tl.constexpr):
    for start in tl.range(0, tree[2], FORM.nodes, num_stages=1, disable_licm=True):
        tile = open_tile(None, tree, start, FORM)[0]
        requested = _request(tile, block, inputs, outputs, FORM)
        zeros = tl.zeros((FORM.block_rows, FORM.nodes), tl.float32)
        met = _meet(h, all_columns(FORM), zeros, zeros, tile, block[0], inputs, outputs, work, FORM)
        written = _scan_tile(met, requested, start, tile, None, 0, tree, block, inputs, outputs, work, FORM)
        if tree[2] - start > FORM.nodes:
            h = _fold(h, written, tile, block, layer, inputs, work, FORM)


@triton.jit
def _scan_tree(state, slot, fresh, mask, words, tree, block, inputs, outputs, work, FORM: tl.constexpr):
    # Only the delta rule's later nodes need what the earlier ones computed.
    first = tl.maximum(tree[3], 0) // 32 * 32 if FORM.earlier_tiles and not FORM.delta else 0
    for start in tl.range(first, tree[2] if FORM.earlier_tiles else 1, 32, num_stages=1, disable_licm=True):
        tile = open_tile(mask, tree, start, FORM)[0]
        if FORM.decay == "head":
            requested = _request(tile, block, inputs, outputs, FORM)
        met = _meet_stored(state, slot, fresh, tile, block, inputs, outputs, work, FORM)
        if FORM.decay == "column":  # KDA has no registers to hold these while the state streams
            requested = _request(tile, block, inputs, outputs, FORM)
        if FORM.overlaps:
            gdc_wait()  # for `relate` to end; nothing of its work is read before
        _scan_tile(met, requested, start, tile, mask, words, tree, block, inputs, outputs, work, FORM)


@triton.jit(do_not_specialize=VARYING)
def multiply(
    state, layer, inputs, outputs, last_inputs, work,
    slots, is_fresh, is_chain, cu_nodes, mask_words, slot_stride, fresh_stride, chain_stride, cu_stride, mask_stride,
    word_stride, rows, requests, slot_count, words, newest,
    starts, path, lengths, was_chain, start_stride, path_stride, length_stride, was_stride, path_step, max_len,
    last_rows, FORM: tl.constexpr,
):  # fmt: skip
    """Grid: requests, heads, blocks of rows.

    Nothing is hoisted out of the loops, where it would hold registers throughout.
    """
    mask = None if mask_words is None else (mask_words, mask_stride, word_stride)
    if is_chain is not None and is_elsewhere(is_chain, chain_stride, requests, mask):
        if FORM.overlaps:
            gdc_wait()
        return
    slot, fresh, tree = open_request(
        slots, is_fresh, cu_nodes, mask, slot_stride, fresh_stride, cu_stride, rows, requests, slot_count, words, newest
    )
    run = starts, path, lengths, start_stride, path_stride, length_stride, path_step, max_len, last_rows
    block = open_block(layer, tl.program_id(1), tl.program_id(2), FORM)
    out, inside = outputs.out + block[0] * FORM.rows + block[1], block[1] < FORM.rows
    clear_unreached(out, FORM.heads * FORM.rows, inside, tree)
    if slot >= 0:
        if mask is None or FORM.commits:
            h = open_state(state, slot, fresh, last_inputs, run, was_chain, was_stride, layer, block, FORM)
        if mask is None:
            _scan_chain(h.to(tl.float32), tree, block, layer, inputs, outputs, work, FORM)
        else:
            if FORM.commits:
                tl.debug_barrier()  # other threads read the committed state back, from the second-level cache
            zero = False if FORM.commits else fresh
            _scan_tree(state, slot, zero, mask, words, tree, block, inputs, outputs, work, FORM)
    if FORM.overlaps:
        gdc_wait()  # in every program, so that this kernel never ends before `relate`
