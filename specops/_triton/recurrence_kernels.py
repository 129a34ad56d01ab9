"""The recurrence of csrc/recurrent/recurrent.h in Triton, a node at a time: the fused commit, and Mamba-1's tree walk.

A program holds a block of rows of one head's state. `block` is its head, its rows, and the head's rates and biases.
"""

import triton
import triton.language as tl

from specops._triton.state_kernels import (
    VARYING,
    bit,
    clamp,
    clear_unreached,
    entry,
    highest_bit,
    is_elsewhere,
    mask_word,
    open_request,
)


@triton.jit
def step_of(gates, biases, layer, FORM: tl.constexpr):
    step = gates.to(tl.float32) + biases
    if FORM.softplus:
        # log(1 + e) is 2 atanh(e / (2 + e)), whose series keeps a small step's relative accuracy.
        e = tl.exp(-tl.abs(step))
        s = e / (2 + e)
        t = s * s
        series = 2 + t * (2 / 3 + t * (2 / 5 + t * (2 / 7 + t * (2 / 9 + t * (2 / 11 + t * (2 / 13))))))
        step = tl.maximum(step, 0.0) + s * series
    if layer.limits is not None:
        step = tl.where(
            step < layer.limits[0], layer.limits[0], tl.where(step > layer.limits[1], layer.limits[1], step)
        )
    return step


@triton.jit
def beta_of(betas, FORM: tl.constexpr):
    return tl.sigmoid(betas.to(tl.float32)) if FORM.beta_sigmoid else betas.to(tl.float32)


@triton.jit
def squares(vectors, axis: tl.constexpr):
    wide = vectors.to(tl.float32)
    return tl.sum(wide * wide, axis)


@triton.jit
def inverse_norm(summed_squares, FORM: tl.constexpr):
    return tl.rsqrt(summed_squares + 1e-6) if FORM.l2norm else tl.full(summed_squares.shape, 1, tl.float32)


@triton.jit
def all_columns(FORM: tl.constexpr):
    return tl.arange(0, FORM.block_columns).to(tl.int64)


@triton.jit
def rates_of(layer, heads, FORM: tl.constexpr):
    """What multiplies a step to give its log-decay, where each head has one."""
    rates = tl.full((), 1, tl.float32)
    if layer.rates is not None:
        rates = tl.load(layer.rates[0] + heads * layer.rates[1]).to(tl.float32)
        if FORM.delta:
            rates = -tl.exp(rates)
    return rates


@triton.jit
def _load_rows(starts, stride, is_read, FORM: tl.constexpr):
    """Loaded in halves, a row is spread over half as many threads, and a sum along it takes far fewer shuffles."""
    HALF: tl.constexpr = FORM.block_columns // 2
    columns = tl.arange(0, HALF).to(tl.int64)[None, :]
    entries = starts[:, None] + columns * stride
    left = tl.load(entries, is_read[:, None] & (columns < FORM.columns), 0.0)
    right = tl.load(entries + tl.cast(stride, tl.int64) * HALF, is_read[:, None] & (columns + HALF < FORM.columns), 0.0)
    return tl.reshape(tl.permute(tl.join(left, right), 0, 2, 1), (FORM.block_rows, FORM.block_columns))


@triton.jit
def open_block(layer, head, part, FORM: tl.constexpr):
    head, rows = head.to(tl.int64), tl.cast(part, tl.int64) * FORM.block_rows + tl.arange(0, FORM.block_rows)
    A, bias = layer.rates, layer.biases
    biases = tl.full((), 0, tl.float32)
    if FORM.decay == "entry":  # as the state is, or each step would shuffle every decay to its entry's thread
        rates = _load_rows(A[0] + head * A[1] + rows * A[2], A[3], rows < FORM.rows, FORM).to(tl.float32)
    else:
        rates = rates_of(layer, head, FORM)
    if bias is not None:
        biases = _by_gate(bias[0] + head * bias[1], bias[2], rows, FORM)
    return head, rows, rates, biases


@triton.jit
def _by_gate(start, stride, rows, FORM: tl.constexpr):
    """One value for each of a node's gates in this block."""
    if FORM.decay == "head":
        values = tl.load(start)
    elif FORM.decay == "column":
        values = tl.load(start + all_columns(FORM) * stride, all_columns(FORM) < FORM.columns, 0.0)
    else:
        values = tl.load(start + rows * stride, rows < FORM.rows, 0.0)
    return values.to(tl.float32)


@triton.jit
def _vector(view, node, head, FORM: tl.constexpr):
    columns = all_columns(FORM)
    start = view[0] + node * view[1] + head // FORM.group_size * view[2]
    return tl.load(start + columns, columns < FORM.columns, 0.0).to(tl.float32)


@triton.jit
def _values(view, node, head, rows, FORM: tl.constexpr):
    return tl.load(view[0] + node * view[1] + head * view[2] + rows, rows < FORM.rows, 0.0).to(tl.float32)


@triton.jit
def _advance(h, inputs, node, layer, block, FORM: tl.constexpr):
    head, rows, rates, biases = block
    key, value = _vector(inputs.keys, node, head, FORM), _values(inputs.value_rows, node, head, rows, FORM)
    gates, betas = inputs.gates, inputs.betas
    step = step_of(_by_gate(gates[0] + node * gates[1] + head * gates[2], gates[3], rows, FORM), biases, layer, FORM)
    key *= inverse_norm(squares(key, 0), FORM)
    if FORM.decay == "head":
        h *= tl.exp(rates * step)
    elif FORM.decay == "column":
        h *= tl.exp(rates * step)[None, :]
    else:
        h *= tl.exp(rates * step[:, None])
    if FORM.delta:
        beta = beta_of(tl.load(betas[0] + node * betas[1] + head * betas[2]), FORM)
        written = beta * (value - tl.sum(h * key[None, :], 1))
    else:
        written = step * value
    return h + written[:, None] * key[None, :]


@triton.jit
def open_state(state, slot, fresh, last_inputs, run, was_chain, was_stride, layer, block, FORM: tl.constexpr):
    """A block of the state, once the `run`, if there is one, is committed to it."""
    head, rows, _, _ = block
    row_starts = state[0] + slot * state[1] + head * state[2] + rows * state[3]
    h = _load_rows(row_starts, state[4], rows < tl.where(fresh, 0, FORM.rows), FORM)
    if FORM.commits:
        starts, path, lengths, start_stride, path_stride, length_stride, path_step, max_len, last_rows = run
        request = tl.program_id(0).to(tl.int64)
        start = clamp(entry(starts, start_stride, request), 0, last_rows)
        room = last_rows - start
        follows = True if was_chain is None else entry(was_chain, was_stride, request) == 0
        most = room if path is None else tl.where(follows, tl.where(room > 0, max_len, 0), room)
        length = clamp(entry(lengths, length_stride, request), 0, most)
        wide = h.to(tl.float32)
        for index in tl.range(length.to(tl.int32), num_stages=1):
            node = tl.cast(index, tl.int64)
            if path is not None:
                chosen = tl.load(path + request * path_stride + node * path_step, follows, 0)
                node = tl.where(follows, clamp(chosen, 0, room - 1), node)
            wide = _advance(wide, last_inputs, start + node, layer, block, FORM)
        h = wide.to(h.dtype)  # the scan sees what is stored
        changed = (rows < tl.where(fresh | (length > 0), FORM.rows, 0))[:, None]
        HALF: tl.constexpr = FORM.block_columns // 2
        columns = tl.arange(0, HALF).to(tl.int64)[None, :]
        entries = row_starts[:, None] + columns * state[4]
        left, right = tl.split(tl.permute(tl.reshape(h, (FORM.block_rows, 2, HALF)), 0, 2, 1))
        tl.store(entries, left, changed & (columns < FORM.columns))
        tl.store(entries + tl.cast(state[4], tl.int64) * HALF, right, changed & (columns + HALF < FORM.columns))
    return h


@triton.jit
def skips_of(skips, block, FORM: tl.constexpr):
    return _by_gate(skips[0] + block[0] * skips[1], skips[2], block[1], FORM)


@triton.jit
def _output(h, inputs, outputs, node, block, FORM: tl.constexpr):
    head, rows, _, _ = block
    query = _vector(outputs.queries, node, head, FORM)
    y = tl.sum(h * query[None, :], 1) * outputs.scale * inverse_norm(squares(query, 0), FORM)
    if outputs.skips is not None:
        y += skips_of(outputs.skips, block, FORM) * _values(inputs.value_rows, node, head, rows, FORM)
    if outputs.z is not None:
        z = _values(outputs.z, node, head, rows, FORM)
        y *= z * tl.sigmoid(z)
    return y


@triton.jit
def _is_above(mask, row, node):
    return (mask_word(mask, row, node >> 5, node >= 0) & bit(node)) != 0


@triton.jit
def _descend(h, reached, node, mask, begin, inputs, layer, block, FORM: tl.constexpr):
    """Takes the state after `reached` through the ancestors of `node` that lie between the two."""
    for word in tl.range((reached + 1) >> 5, (node >> 5) + 1, num_stages=1):
        bits = mask_word(mask, begin + node, word, node >= 0)
        bits = tl.where(word == node >> 5, bits & (bit(node) - 1), bits)
        bits = tl.where(word == reached >> 5, bits ^ (bits & (bit(reached) * 2 - 1)), bits)
        while bits != 0:
            rest = bits & (bits - 1)
            reached = word * 32 + highest_bit(bits ^ rest)
            h = _advance(h, inputs, begin + reached, layer, block, FORM)
            bits = rest
    return h, reached


@triton.jit(do_not_specialize=VARYING)
def walk(
    state, layer, inputs, outputs, last_inputs,
    slots, is_fresh, is_chain, cu_nodes, mask_words, slot_stride, fresh_stride, chain_stride, cu_stride, mask_stride,
    word_stride, rows, requests, slot_count, words, newest,
    starts, path, lengths, was_chain, start_stride, path_stride, length_stride, was_stride, path_step, max_len,
    last_rows, FORM: tl.constexpr,
):  # fmt: skip
    """Grid: requests, blocks, parts of a tree.

    Registers cannot hold a stack, so it keeps the states of the last node and its parent. That serves a child and a
    sibling in one step. Any other node replays its path from the stored state.
    """
    mask = None if mask_words is None else (mask_words, mask_stride, word_stride)
    if is_chain is not None and is_elsewhere(is_chain, chain_stride, requests, mask):
        return
    slot, fresh, tree = open_request(
        slots, is_fresh, cu_nodes, mask, slot_stride, fresh_stride, cu_stride, rows, requests, slot_count, words, newest
    )
    run = starts, path, lengths, start_stride, path_stride, length_stride, path_step, max_len, last_rows
    begin, _, reach, wanted, origin = tree
    BLOCKS = tl.cdiv(FORM.rows, FORM.block_rows)
    block = open_block(layer, tl.program_id(1) // BLOCKS, tl.program_id(1) % BLOCKS, FORM)
    out, inside = outputs.out + block[0] * FORM.rows + block[1], block[1] < FORM.rows
    clear_unreached(out, FORM.heads * FORM.rows, inside, tree)
    if slot < 0:
        return
    stored = open_state(state, slot, fresh, last_inputs, run, was_chain, was_stride, layer, block, FORM).to(tl.float32)
    if mask is None:
        for node in tl.range(reach, num_stages=1):
            stored = _advance(stored, inputs, begin + node, layer, block, FORM)
            if node >= wanted:
                y = _output(stored, inputs, outputs, begin + node, block, FORM)
                tl.store(out + (origin + node) * (FORM.heads * FORM.rows), y, inside)
    else:
        base, base_node, last, last_node = stored, reach * 0 - 1, stored, reach * 0 - 1
        each = tl.cdiv(tl.maximum(reach - tl.maximum(wanted, 0), 0), tl.num_programs(2))
        first = tl.maximum(wanted, 0) + tl.program_id(2) * each
        for index in tl.range(first, tl.minimum(first + each, reach), num_stages=1):
            node, y = tl.cast(index, tl.int32), tl.zeros((FORM.block_rows,), tl.float32)
            if _is_above(mask, begin + node, node):
                if _is_above(mask, begin + node, last_node):
                    base, base_node = last, last_node
                elif not _is_above(mask, begin + node, base_node):
                    base, base_node = stored, node * 0 - 1
                base, base_node = _descend(base, base_node, node, mask, begin, inputs, layer, block, FORM)
                last, last_node = _advance(base, inputs, begin + node, layer, block, FORM), node
                y = _output(last, inputs, outputs, begin + node, block, FORM)
            tl.store(out + (origin + node) * (FORM.heads * FORM.rows), y, inside)
