"""The matrix form's first kernel: all that a tile of nodes needs and that does not depend on the state.

A pair is an ancestor's key times a node's query or key, over the latter's norm. A solver gives what a tile's nodes
write under the delta rule. A head's one decay is left out of the pairs, so that the heads of a group can share them.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from specops._triton.node_tile_kernels import (
    COARSE,
    OF_KEY,
    OF_QUERY,
    column_logs,
    decay_places,
    dot,
    factor_places,
    faded,
    log_decays,
    node_places,
    open_tile,
    pair_places,
    solver_places,
    sums_of,
    vectors,
)
from specops._triton.recurrence_kernels import beta_of, inverse_norm, squares
from specops._triton.state_kernels import VARYING, bit, highest_bit, is_elsewhere, mask_word, open_request


@triton.jit
def _has(bits, FORM: tl.constexpr):
    """[ancestors, nodes]"""
    return (bits[None, :] & bit(tl.arange(0, FORM.nodes))[:, None]) != 0


@triton.jit
def _count(bits):
    bits -= (bits >> 1) & 0x55555555
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return ((((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _climb(above, fades, queries, keys, decays, bits, FORM: tl.constexpr):
    """A decay for each column does not factor over a tree, so all nodes climb, an ancestor at a time.

    `decays` is what each node has met so far, and comes back with these ancestors' `fades` applied.
    """
    by_query = tl.zeros((FORM.nodes, FORM.nodes), tl.float32)
    by_key = by_query
    for _ in tl.range(tl.max(_count(bits)), num_stages=1, disable_licm=True):
        climbing, nearest = bits != 0, highest_bit(bits)
        chosen = tl.broadcast_to(tl.maximum(nearest, 0)[:, None], decays.shape)
        decayed = tl.gather(above, chosen, 0).to(tl.float32) * decays
        reached = tl.arange(0, FORM.nodes)[:, None] == nearest[None, :]
        by_query = tl.where(reached, tl.sum(queries.to(tl.float32) * decayed, 1)[None, :], by_query)
        by_key = tl.where(reached, tl.sum(keys.to(tl.float32) * decayed, 1)[None, :], by_key)
        decays = tl.where(climbing[:, None], decays * tl.gather(fades, chosen, 0), decays)
        bits = tl.where(climbing, bits ^ bit(nearest), bits)
    return by_query, by_key, decays


@triton.jit
def _pairs(tile, other, IS_OWN: tl.constexpr, bits, head, layer, inputs, outputs, work, width, FORM: tl.constexpr):
    """A tile's pairs with the `other`, and its queries' and keys' squared norms. Whole rows of those would spill.

    KDA's tile meets its own nodes and then each earlier tile, and keeps its decays so far in the workspace.
    """
    row, exists, live, asked = tile
    PIECE: tl.constexpr = min(FORM.block_columns, 32 if FORM.decay == "head" else 64)
    by_query, query_squares = tl.zeros((FORM.nodes, FORM.nodes), tl.float32), tl.zeros((FORM.nodes,), tl.float32)
    by_key, key_squares = by_query, query_squares
    for first in tl.range(0, width, PIECE, num_stages=4 if FORM.decay == "head" else 1):
        columns = first + tl.arange(0, PIECE)
        queries = vectors(outputs.queries, row, asked, head, columns, FORM)
        keys = vectors(inputs.keys, row, live, head, columns, FORM)
        above = keys if IS_OWN else vectors(inputs.keys, other[0], other[2], head, columns, FORM)
        if FORM.decay == "head":
            by_query = dot(above, tl.trans(queries), by_query, FORM)
            if FORM.delta:
                by_key = dot(above, tl.trans(keys), by_key, FORM)
        else:
            fades = tl.exp(column_logs(inputs.gates, other[0], other[2], head, columns, layer, FORM))
            places = decay_places(work, row, head, columns, FORM)
            decays = tl.full(fades.shape, 1, tl.float32) if IS_OWN else tl.load(places, exists[:, None], 0.0)
            for_query, for_key, decays = _climb(above, fades, queries, keys, decays, bits, FORM)
            by_query, by_key = by_query + for_query, by_key + for_key
            tl.store(places, decays, exists[:, None])
        if FORM.l2norm and IS_OWN:
            query_squares, key_squares = query_squares + squares(queries, 1), key_squares + squares(keys, 1)
    related = _has(bits, FORM)
    return tl.where(related, by_query, 0.0), tl.where(related, by_key, 0.0), query_squares, key_squares


@triton.jit
def _invert(pairs, distance, levels, FORM: tl.constexpr):
    """The inverse of I + pairs, from its strictly upper part, by blocks of depths that double.

    That is as stable as substitution. A series of powers is not: equal keys make its terms huge.
    """
    inverse = tl.where(distance == 1, -pairs, (distance == 0).to(tl.float32))
    for level in tl.range(1, levels, num_stages=1):
        corners = dot(dot(inverse, pairs, None, FORM), inverse, None, FORM)
        inverse = tl.where(distance >> level == 1, -corners, inverse)
    return inverse


@triton.jit
def _store_solvers(by_key, key_scale, tile, bits, head, betas, work, HEADS: tl.constexpr, FORM: tl.constexpr):
    row, exists, live, _ = tile
    depth = _count(bits) - 1
    distance = tl.where(_has(bits, FORM), depth[:, None] ^ depth[None, :], -1)
    levels = highest_bit(tl.maximum(tl.max(depth), 1)) + 1
    for index in tl.range(HEADS, num_stages=1):
        given = tl.load(node_places(betas, row, head + index, FORM), live, 0.0)
        strengths = tl.where(live, beta_of(given, FORM) * key_scale, 0.0)
        pairs = by_key
        if FORM.decay == "head":  # both parts in one load: ptxas would wait for each of `fades_of`'s in turn
            places = factor_places(work, row, head + index, FORM)[:, None] + COARSE + tl.arange(0, 2)[None, :]
            coarse, fine = tl.split(tl.load(places, exists[:, None], 0.0))
            pairs = faded(pairs, tl.exp((coarse[None, :] - coarse[:, None]) + (fine[None, :] - fine[:, None])))
        solver = strengths[:, None] * _invert(pairs * strengths[None, :], distance, levels, FORM)
        tl.store(solver_places(work, row, head + index, FORM), solver, exists[None, :])


@triton.jit
def _add_paths(coarse, fine, bits, logs, FORM: tl.constexpr):
    on_path = (bits[:, None] & bit(tl.arange(0, FORM.nodes))[None, :]) != 0
    rounded = tl.floor(logs * 64 + 0.5) / 64
    return sums_of(on_path, rounded, coarse, FORM), sums_of(on_path, logs - rounded, fine, FORM)


@triton.jit
def _store_factors(scales, tile, bits, start, head, mask, tree, gates, layer, work, FORM: tl.constexpr):
    """For a group's heads, side by side."""
    row, exists, live, _ = tile
    HEADS: tl.constexpr = 16 if FORM.group_size <= 16 else 64
    for first in tl.range(0, FORM.group_size, HEADS, num_stages=1):
        heads = head + tl.minimum(first + tl.arange(0, HEADS), FORM.group_size - 1)[None, :]
        places = node_places(gates, row, 0, FORM)[:, None] + heads * gates[2]
        steps, logs = log_decays(places, live[:, None], heads, 0, layer, FORM)
        coarse, fine = _add_paths(None, None, bits, logs, FORM)
        if FORM.earlier_tiles:
            for word in tl.range(start // 32, num_stages=1):
                other = open_tile(mask, tree, word * 32, FORM)[0]
                above = log_decays(places + (other[0] - row) * gates[1], other[2][:, None], heads, 0, layer, FORM)
                above_bits = mask_word(mask, row + tl.arange(0, FORM.nodes), word, live)
                coarse, fine = _add_paths(coarse, fine, above_bits, above[1], FORM)
        decays = tl.exp(coarse + fine)
        of_query, of_key = decays * scales[0][:, None], decays * scales[1][:, None] if FORM.delta else steps
        factors = tl.reshape(tl.join(tl.join(coarse, of_query), tl.join(fine, of_key)), (FORM.nodes, 4 * HEADS))
        each = (4 * first + tl.arange(0, 4 * HEADS))[None, :]
        kept = exists[:, None] & (each < 4 * FORM.group_size)
        tl.store(factor_places(work, row, head, FORM)[:, None] + each, factors, kept)


@triton.jit
def _relate_tile(start, mask, words, tree, layer, inputs, outputs, work, width, FORM: tl.constexpr):
    HEADS: tl.constexpr = FORM.group_size if FORM.decay == "head" else 1
    head, order = tl.program_id(1).to(tl.int64) * HEADS, tl.arange(0, FORM.nodes)
    tile, bits = open_tile(mask, tree, start, FORM)
    if not FORM.earlier_tiles:  # which leave no registers to keep it in
        bits = tl.gather(bits, order, 0)  # or Triton loads and unpacks the mask again for each layout
    row, exists, live, _ = tile
    own = _pairs(tile, tile, True, bits, head, layer, inputs, outputs, work, width, FORM)
    query_scale, key_scale = inverse_norm(own[2], FORM) * outputs.scale, inverse_norm(own[3], FORM)
    tl.store(pair_places(work.by_query, row, head, start, words, FORM), own[0] * query_scale[None, :], exists[None, :])
    if FORM.decay == "head":
        _store_factors((query_scale, key_scale), tile, bits, start, head, mask, tree, inputs.gates, layer, work, FORM)
    else:
        tl.store(factor_places(work, row, head, FORM) + OF_QUERY, query_scale, exists)
        tl.store(factor_places(work, row, head, FORM) + OF_KEY, key_scale, exists)
    if FORM.delta:
        tl.debug_barrier()  # other threads read the factors back
        _store_solvers(own[1] * key_scale[None, :], key_scale, tile, bits, head, inputs.betas, work, HEADS, FORM)
    if FORM.earlier_tiles:
        for back in tl.range(start // 32, num_stages=1, disable_licm=True):
            if FORM.decay == "column":
                tl.debug_barrier()  # other threads read the decays back
            first = start - 32 - back * 32
            other, above = open_tile(mask, tree, first, FORM)[0], mask_word(mask, row + order, first // 32, live)
            pairs = _pairs(tile, other, False, above, head, layer, inputs, outputs, work, width, FORM)
            places = pair_places(work.by_query, row, head, first, words, FORM)
            tl.store(places, pairs[0] * query_scale[None, :], exists[None, :])
            if FORM.delta:
                places = pair_places(work.by_key, row, head, first, words, FORM)
                tl.store(places, pairs[1] * key_scale[None, :], exists[None, :])


@triton.jit(do_not_specialize=VARYING)
def relate(
    layer, inputs, outputs, work, width,
    slots, is_fresh, is_chain, cu_nodes, mask_words, slot_stride, fresh_stride, chain_stride, cu_stride, mask_stride,
    word_stride, rows, requests, slot_count, words, newest, FORM: tl.constexpr,
):  # fmt: skip
    """Grid: requests; groups, or heads if each column decays; and programs that share a request's tiles.

    `width` is FORM.columns. As a constant it would have its loop unrolled, which spills.
    """
    if FORM.overlaps:
        gdc_launch_dependents()  # `multiply` may start on the state at once
    mask = None if mask_words is None else (mask_words, mask_stride, word_stride)
    if is_chain is not None and is_elsewhere(is_chain, chain_stride, requests, mask):
        return
    _, _, tree = open_request(
        slots, None, cu_nodes, mask, slot_stride, fresh_stride, cu_stride, rows, requests, slot_count, words, newest
    )
    first = tl.program_id(2) * FORM.nodes
    if mask is None:
        for start in tl.range(first, tree[2], tl.num_programs(2) * FORM.nodes, num_stages=1, disable_licm=True):
            _relate_tile(start, mask, words, tree, layer, inputs, outputs, work, width, FORM)
    elif first < tree[2]:  # a tree's tiles have a program each, which then keeps no registers for a loop
        _relate_tile(first, mask, words, tree, layer, inputs, outputs, work, width, FORM)
