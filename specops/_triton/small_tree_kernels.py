"""Trees of up to 32 nodes, in one kernel with no workspace: a program relates its nodes while its state is on its way.

A program has PARTS blocks of a head's rows. Tiles are transposed as in node_tile_kernels.py.
"""

import triton
import triton.language as tl

from specops._triton.node_tile_kernels import (
    LEAST_LOG,
    column_logs,
    dot,
    node_places,
    open_tile,
    scaled,
    state_piece,
    tile_values,
    vectors,
)
from specops._triton.pair_kernels import climb, count_bits, invert, related_of
from specops._triton.recurrence_kernels import (
    all_columns,
    beta_of,
    inverse_norm,
    open_block,
    open_state,
    prefetch,
    prefetch_run,
    skips_of,
    squares,
    step_of,
)
from specops._triton.shared_kernels import LOG2_E
from specops._triton.state_kernels import VARYING, bit, clear_unreached, highest_bit, is_elsewhere, open_request


@triton.jit
def _once(values):
    """The same 32 values. Triton would otherwise load and compute them again in every layout that uses them."""
    return tl.gather(values, tl.arange(0, 32), 0)


@triton.jit
def _parents(bits):
    return highest_bit(bits & (bit(tl.arange(0, 32)) - 1))


@triton.jit
def _present(tree):
    """The nodes that exist, and those that have an output. Loads under these do not wait for the mask."""
    order = tl.arange(0, 32)
    return order < tree[2], (order < tree[2]) & (order >= tree[3])


@triton.jit
def _prefetch_nodes(view, tree, head, first, end, stride, WIDTH: tl.constexpr, FORM: tl.constexpr):
    some = (first + tl.arange(0, 4) * WIDTH // 4).to(tl.int64)[:, None]
    places = node_places(view, tree[0], head, FORM)[None, :] + some * stride
    prefetch(places, _present(tree)[0][None, :] & (some < end), FORM)


@triton.jit
def _prefetch(state, slot, fresh, tree, inputs, outputs, ROWS: tl.constexpr, FORM: tl.constexpr):
    """Nearly all that the program will load, so that it waits for memory once."""
    LINES: tl.constexpr = max(FORM.block_columns // 32, 1)  # in a row of float32
    head, first, lines = tl.program_id(1).to(tl.int64), tl.program_id(2) * ROWS, tl.arange(0, ROWS * LINES)
    _prefetch_nodes(inputs.keys, tree, head // FORM.group_size, 0, FORM.columns, 1, FORM.columns, FORM)
    _prefetch_nodes(outputs.queries, tree, head // FORM.group_size, 0, FORM.columns, 1, FORM.columns, FORM)
    if FORM.decay == "column":
        _prefetch_nodes(inputs.gates, tree, head, 0, FORM.columns, inputs.gates[3], FORM.columns, FORM)
    elif FORM.decay == "entry":
        _prefetch_nodes(inputs.gates, tree, head, first, FORM.rows, inputs.gates[3], ROWS, FORM)
    rows, columns = (first + lines // LINES).to(tl.int64), (lines % LINES * 32).to(tl.int64)
    places = state[0] + slot * state[1] + head * state[2] + rows * state[3] + columns * state[4]
    prefetch(places, (rows < tl.where(fresh, 0, FORM.rows)) & (columns < FORM.columns), FORM)
    _prefetch_nodes(inputs.value_rows, tree, head, first, FORM.rows, 1, ROWS, FORM)


@triton.jit
def _request(tree, block, inputs, outputs, FORM: tl.constexpr):
    """A block's values and output gates."""
    exists, asked = _present(tree)
    values = tile_values(inputs.value_rows, tree[0], exists, block, FORM)
    return values, values if outputs.z is None else tile_values(outputs.z, tree[0], asked, block, FORM)


@triton.jit
def _store(y, z, bits, tree, block, outputs, FORM: tl.constexpr):
    if outputs.z is not None:
        y *= z.to(tl.float32) * tl.sigmoid(z.to(tl.float32))
    starts = outputs.out + (tree[4] * FORM.heads + block[0]) * FORM.rows + tl.arange(0, 32) * (FORM.heads * FORM.rows)
    kept = _present(tree)[1][None, :] & (block[1] < FORM.rows)[:, None]
    tl.store(starts[None, :] + block[1][:, None], tl.where((bits != 0)[None, :], y, 0.0), kept)


@triton.jit
def _by_column(view, row, live, head, columns, FORM: tl.constexpr):
    """`vectors`, transposed. Triton 3.6 would transpose those through registers."""
    starts = node_places(view, row, head // FORM.group_size, FORM)
    return tl.load(starts[None, :] + columns[:, None], live[None, :] & (columns < FORM.columns)[:, None], 0.0)


@triton.jit
def _climbed_pairs(tree, bits, head, layer, inputs, outputs, FORM: tl.constexpr):
    by_query, by_key = tl.zeros((32, 32), tl.float32), tl.zeros((32, 32), tl.float32)
    for first in tl.range(0, FORM.columns, 32, num_stages=1):
        columns = first + tl.arange(0, 32)
        queries = vectors(outputs.queries, tree[0], _present(tree)[1], head, columns, FORM)
        keys = vectors(inputs.keys, tree[0], bits != 0, head, columns, FORM)
        fades = tl.exp(column_logs(inputs.gates, tree[0], bits != 0, head, columns, layer, FORM))
        more = climb(keys, fades, queries, keys, tl.full((32, 32), 1, tl.float32), bits, FORM)
        by_query, by_key = by_query + more[0], by_key + more[1]
    return by_query, by_key


@triton.jit
def _stream(
    state, slot, fresh, block, tree, bits, layer, inputs, outputs, RELATES: tl.constexpr, MEETS: tl.constexpr,
    FORM: tl.constexpr,
):  # fmt: skip
    """One pass over the columns, which may relate the nodes to each other, and may have them meet a block of the state.

    Gives three pairs, for the queries and the keys: their products with the state and with the keys, and inverse norms.
    """
    PIECE: tl.constexpr = min(FORM.block_columns, 32)
    exists, asked = _present(tree)
    y, known = tl.zeros((FORM.block_rows, 32), tl.float32), tl.zeros((FORM.block_rows, 32), tl.float32)
    by_query, query_squares = tl.zeros((32, 32), tl.float32), tl.zeros((32,), tl.float32)
    by_key, key_squares, strongest = by_query, query_squares, tl.zeros((PIECE, 32), tl.float32)
    for first in tl.range(0, FORM.columns, PIECE, num_stages=3):
        columns = first + tl.arange(0, PIECE)
        queries = _by_column(outputs.queries, tree[0], asked, block[0], columns, FORM)
        keys = _by_column(inputs.keys, tree[0], exists, block[0], columns, FORM)
        if RELATES and FORM.l2norm:
            query_squares, key_squares = query_squares + squares(queries, 0), key_squares + squares(keys, 0)
        if FORM.decay == "head":
            above = vectors(inputs.keys, tree[0], exists, block[0], columns, FORM)
        else:
            ones = related_of(bits, FORM).to(tl.float32)
            logs = tl.trans(column_logs(inputs.gates, tree[0], bits != 0, block[0], columns, layer, FORM))
            paths = dot(logs, ones if FORM.exact else ones.to(tl.bfloat16), None, FORM) * LOG2_E
            strongest, decays = tl.maximum(strongest, tl.abs(paths)), tl.exp2(paths)
            above = tl.trans(keys.to(tl.float32) * tl.exp2(-paths))
            queries, keys = queries.to(tl.float32) * decays, keys.to(tl.float32) * decays
        if RELATES:
            by_query = dot(above, queries, by_query, FORM)
            if FORM.delta:
                by_key = dot(above, keys, by_key, FORM)
        if MEETS:
            piece = state_piece(state, slot, fresh, block, columns, FORM)
            y = dot(piece, queries, y, FORM)
            if FORM.delta:
                known = dot(piece, keys, known, FORM)
    # KDA's pairs took the ratio of two paths' decays. Where those are too strong for its precision, the nodes climb.
    if RELATES and FORM.decay == "column" and tl.max(strongest) > (12 if FORM.exact else 72):
        by_query, by_key = _climbed_pairs(tree, bits, block[0], layer, inputs, outputs, FORM)
    norms = inverse_norm(query_squares, FORM), inverse_norm(key_squares, FORM)
    return (y, known), (by_query, by_key), (_once(norms[0]), _once(norms[1])) if FORM.l2norm else norms


@triton.jit
def _path_sums(logs, bits):
    """A coarse part, which is exact, and a fine one. Each round doubles the ancestors that a node has summed."""
    above, coarse = _parents(bits), tl.floor(logs * 64 + 0.5) / 64
    fine = logs - coarse
    for _ in tl.static_range(5):
        index = tl.maximum(above, 0)
        coarse += tl.where(above < 0, 0.0, tl.gather(coarse, index, 0))
        fine += tl.where(above < 0, 0.0, tl.gather(fine, index, 0))
        above = tl.where(above < 0, above, tl.gather(above, index, 0))
    return _once(coarse), _once(fine)


@triton.jit
def _weigh(pairs, key_norms, gates, betas, bits, block, layer, outputs, FORM: tl.constexpr):
    """What takes the nodes' values, less what the state knows of them, to their outputs; and each path's decay."""
    order, related, live = tl.arange(0, 32), related_of(bits, FORM), bits != 0
    fades, decays = 1.0, tl.full((32,), 1, tl.float32)
    if FORM.decay == "head":
        steps = tl.where(live, step_of(gates, block[3], layer, FORM), 0.0)
        logs = block[2] * steps * LOG2_E
        coarse, fine = _path_sums(tl.where(logs < LEAST_LOG, LEAST_LOG, logs), bits)
        fades = tl.exp2((coarse[None, :] - coarse[:, None]) + (fine[None, :] - fine[:, None]))
        decays = tl.exp2(coarse + fine)
    if FORM.delta:
        strengths, depth = _once(tl.where(live, beta_of(betas, FORM) * key_norms, 0.0)), _once(count_bits(bits) - 1)
        by_key = tl.where(related, pairs[1] * fades * (key_norms * strengths)[None, :], 0.0)
        inverse = invert(by_key, related, depth, FORM)
        weights = strengths[:, None] * dot(inverse, tl.where(related, pairs[0] * fades, 0.0), None, FORM)
    else:
        weights = tl.where(related, pairs[0] * fades * _once(steps)[:, None], 0.0)
        if outputs.skips is not None:
            weights += tl.where(order[:, None] == order[None, :], skips_of(outputs.skips, block, FORM), 0.0)
    return weights, decays


@triton.jit
def _scan_by_products(state, slot, fresh, tree, bits, layer, inputs, outputs, PARTS: tl.constexpr, FORM: tl.constexpr):
    block = open_block(layer, tl.program_id(1), tl.program_id(2), FORM)
    gates, betas = tl.zeros((32,), tl.float32), tl.zeros((32,), tl.float32)
    if FORM.decay == "head":
        gates = tl.load(node_places(inputs.gates, tree[0], block[0], FORM), _present(tree)[0], 0.0)
    if FORM.delta:
        betas = tl.load(node_places(inputs.betas, tree[0], block[0], FORM), _present(tree)[0], 0.0)
    requested, bits = _request(tree, block, inputs, outputs, FORM), _once(bits)
    met, pairs, norms = _stream(state, slot, fresh, block, tree, bits, layer, inputs, outputs, True, PARTS == 1, FORM)
    weights, decays = _weigh(pairs, norms[1], gates, betas, bits, block, layer, outputs, FORM)
    for part in tl.range(PARTS, num_stages=1):
        own = open_block(layer, block[0], tl.program_id(2) * PARTS + part, FORM)
        if PARTS == 1:
            y, known = met
            written, z = requested
        else:
            written, z = _request(tree, own, inputs, outputs, FORM)
            y, known = _stream(state, slot, fresh, own, tree, bits, layer, inputs, outputs, False, True, FORM)[0]
        if FORM.delta:
            written = written.to(tl.float32) - scaled(known, decays * norms[1])
        written = tl.where((bits != 0)[None, :], written, 0.0).to(written.dtype)
        y = dot(written, weights, y * decays[None, :], FORM)
        if FORM.delta:
            y *= (norms[0] * outputs.scale)[None, :]
        _store(y, z, bits, tree, own, outputs, FORM)


@triton.jit
def _of_ancestors(entries, ancestors):
    return tl.gather(entries, tl.broadcast_to(ancestors[:, None, None] & 31, entries.shape), 0)


@triton.jit
def _scan_by_doubling(state, slot, fresh, tree, bits, layer, inputs, outputs, PARTS: tl.constexpr, FORM: tl.constexpr):
    """Mamba-1, whose entries each decay. A lane holds a node's state, and each round doubles the ancestors in it."""
    head, columns, parents = tl.program_id(1).to(tl.int64), all_columns(FORM), _parents(bits)
    exists, asked = _present(tree)
    keys = vectors(inputs.keys, tree[0], exists, head, columns, FORM)
    queries = vectors(outputs.queries, tree[0], asked, head, columns, FORM)
    is_root, rounds = parents[:, None, None] < 0, highest_bit(tl.maximum(tl.max(count_bits(bits)) - 1, 1))
    for part in tl.range(PARTS, num_stages=1):
        block = open_block(layer, head, tl.program_id(2) * PARTS + part, FORM)
        values, z = _request(tree, block, inputs, outputs, FORM)
        places = node_places(inputs.gates, tree[0], head, FORM)[:, None] + block[1][None, :] * inputs.gates[3]
        gates = tl.load(places, exists[:, None] & (block[1] < FORM.rows)[None, :], 0.0)
        stored = state_piece(state, slot, fresh, block, columns, FORM).to(tl.float32)
        steps, values = step_of(gates, block[3], layer, FORM), tl.trans(values).to(tl.float32)
        # A gather, even in place, keeps the lanes along the nodes in all that is made from it.
        steps = _of_ancestors(steps[:, :, None], tl.arange(0, 32))
        fades = tl.exp2(steps * LOG2_E * block[2][None, :, :])
        h = steps * values[:, :, None] * keys.to(tl.float32)[:, None, :]
        h, fades = tl.where(is_root, tl.fma(fades, stored[None, :, :], h), h), tl.where(is_root, 0.0, fades)
        above = tl.where(parents < 0, tl.arange(0, 32), parents)
        h = tl.fma(fades, _of_ancestors(h, above), h)
        for _ in tl.range(rounds, num_stages=1):
            fades *= _of_ancestors(fades, above)
            above = tl.gather(above, above, 0)
            h = tl.fma(fades, _of_ancestors(h, above), h)
        y = tl.sum(h * queries.to(tl.float32)[:, None, :], 2)
        if outputs.skips is not None:
            y += skips_of(outputs.skips, block, FORM)[None, :] * values
        _store(tl.trans(y), z, bits, tree, block, outputs, FORM)


@triton.jit(do_not_specialize=VARYING)
def scan_small(
    state, layer, inputs, outputs, last_inputs,
    slots, is_fresh, is_chain, cu_nodes, mask_words, slot_stride, fresh_stride, chain_stride, cu_stride, mask_stride,
    word_stride, rows, requests, slot_count, words, newest,
    starts, path, lengths, was_chain, start_stride, path_stride, length_stride, was_stride, path_step, max_len,
    last_rows, PARTS: tl.constexpr, FORM: tl.constexpr,
):  # fmt: skip
    """Grid: requests, heads, and programs that share a head's rows."""
    ROWS: tl.constexpr = PARTS * FORM.block_rows
    mask = mask_words, mask_stride, word_stride
    if is_chain is not None and is_elsewhere(is_chain, chain_stride, requests, mask):
        return
    slot, fresh, tree = open_request(
        slots, is_fresh, cu_nodes, mask, slot_stride, fresh_stride, cu_stride, rows, requests, slot_count, words, newest
    )
    if tree[3] < 0 or tree[2] < tree[1]:
        own = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
        clear_unreached(outputs.out + tl.program_id(1) * FORM.rows + own, FORM.heads * FORM.rows, own < FORM.rows, tree)
    if slot < 0:
        return
    bits = open_tile(mask, tree, 0, FORM)[1]
    _prefetch(state, slot, fresh, tree, inputs, outputs, ROWS, FORM)
    if FORM.commits:
        run = starts, path, lengths, start_stride, path_stride, length_stride, path_step, max_len, last_rows
        prefetch_run(last_inputs, run, ROWS, FORM)
        for part in tl.range(PARTS, num_stages=1):
            block = open_block(layer, tl.program_id(1), tl.program_id(2) * PARTS + part, FORM)
            open_state(state, slot, fresh, last_inputs, run, was_chain, was_stride, layer, block, FORM)
        tl.debug_barrier()  # other threads read the committed state back, from the second-level cache
    zero = False if FORM.commits else fresh
    if FORM.decay == "entry":
        _scan_by_doubling(state, slot, zero, tree, bits, layer, inputs, outputs, PARTS, FORM)
    else:
        _scan_by_products(state, slot, zero, tree, bits, layer, inputs, outputs, PARTS, FORM)
