"""The short convolution over trees, in Triton."""

import triton
import triton.language as tl

from specops._triton.state_kernels import (
    VARYING,
    bit,
    clear_unreached,
    highest_bit,
    is_elsewhere,
    mask_word,
    open_request,
)


@triton.jit
def _step_up(mask, rows, above, word, bits, WIDE: tl.constexpr):
    """The next ancestor, from what is left of a word of the node's mask. From -1 on, it counts back into the state."""
    if mask is None:
        above -= 1
    else:
        if WIDE:
            while tl.max(tl.where(bits == 0, word, 0)) > 0:
                searching = (bits == 0) & (word > 0)
                word -= searching.to(tl.int32)
                bits |= mask_word(mask, rows, word, searching)
        nearest = highest_bit(bits)
        above = tl.where(bits != 0, word * 32 + nearest, tl.minimum(above - 1, -1))
        bits ^= bits & bit(nearest)
    return above, word, bits


@triton.jit(do_not_specialize=VARYING)
def convolve(
    state, x, weight, bias, out,
    slots, is_fresh, is_chain, cu_nodes, mask_words, slot_stride, fresh_stride, chain_stride, cu_stride, mask_stride,
    word_stride, rows, requests, slot_count, words, newest,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr, NODES: tl.constexpr, BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
):  # fmt: skip
    """Grid: requests, blocks of channels, parts of a long request. WIDE is a mask of several words."""
    mask = None if mask_words is None else (mask_words, mask_stride, word_stride)
    if is_chain is not None and is_elsewhere(is_chain, chain_stride, requests, mask):
        return
    slot, fresh, tree = open_request(
        slots, is_fresh, cu_nodes, mask, slot_stride, fresh_stride, cu_stride, rows, requests, slot_count, words, newest
    )
    begin, _, reach, wanted, origin = tree
    channels = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    if tl.program_id(2) == 0:
        clear_unreached(out + channels, CHANNELS, inside, tree)
    if slot < 0:
        return
    taps, history = (), ()  # both newest first
    for back in tl.static_range(TAPS):
        tap = tl.cast(TAPS - 1 - back, tl.int64)
        taps += (tl.load(weight[0] + channels * weight[1] + tap * weight[2], inside, 0.0),)
        if back > 0:
            old = state[0] + slot * state[1] + channels * state[2] + tap * state[3]
            history += (tl.load(old, channels < tl.where(fresh, 0, CHANNELS), 0.0),)
    biases = tl.zeros((BLOCK,), tl.float32) if bias is None else tl.load(bias[0] + channels * bias[1], inside, 0.0)
    first = tl.maximum(wanted, 0) + tl.program_id(2) * NODES
    for start in tl.range(first, reach, tl.num_programs(2) * NODES, num_stages=1):
        nodes = start + tl.arange(0, NODES)
        live, word, bits = nodes < reach, nodes >> 5, nodes
        if mask is not None:
            bits = mask_word(mask, begin + nodes, word, live)
            live = (bits & bit(nodes)) != 0
            word, bits = tl.where(live, word, 0), bits & (bit(nodes) - 1)
        sums, above = tl.broadcast_to(biases.to(tl.float32)[None, :], (NODES, BLOCK)), nodes
        for back in tl.static_range(TAPS):
            if back > 0:
                above, word, bits = _step_up(mask, begin + nodes, above, word, bits, WIDE)
            own = x[0] + (begin + above[:, None]) * x[1] + channels[None, :]
            inputs = tl.load(own, ((nodes < reach) & (above >= 0))[:, None] & inside[None, :], 0.0).to(tl.float32)
            for older in tl.static_range(back):
                inputs = tl.where(above[:, None] == -1 - older, history[older].to(tl.float32)[None, :], inputs)
            sums += inputs * taps[back].to(tl.float32)[None, :]
        if SILU:
            sums *= tl.sigmoid(sums)
        targets = out + (origin + nodes[:, None]) * CHANNELS + channels[None, :]
        tl.store(targets, tl.where(live[:, None], sums, 0.0), (nodes < reach)[:, None] & inside[None, :])
