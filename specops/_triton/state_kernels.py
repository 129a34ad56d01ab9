"""What the Triton scans share: finding a request's nodes and outputs, and reading tree_mask's bits.

A tensor arrives as a view: the tuple of its pointer and its strides.
"""

import triton
import triton.language as tl

# What changes from step to step must not cause a new compilation. Triton specialises on every member of a tuple, so
# these arrive one by one.
VARYING = [
    "slots", "is_fresh", "is_chain", "cu_nodes", "mask_words",
    "slot_stride", "fresh_stride", "chain_stride", "cu_stride", "mask_stride",
    "rows", "requests", "slot_count", "words", "newest",
    "starts", "path", "lengths", "was_chain",
    "start_stride", "path_stride", "length_stride", "was_stride", "max_len", "last_rows",
]  # fmt: skip


@triton.jit
def entry(values, stride, index):
    return tl.load(values + index * stride).to(tl.int64)


@triton.jit
def clamp(value, least, most):
    return tl.minimum(tl.maximum(value, least), most)


@triton.jit
def is_elsewhere(is_chain, chain_stride, requests, mask):
    """Whether the call's other launch has this request. The one with a mask has the trees and the padding."""
    request = tl.program_id(0).to(tl.int64)
    flagged = tl.load(is_chain + request * chain_stride, request < requests, 0) != 0
    return not flagged if mask is None else flagged


@triton.jit
def open_request(
    slots, is_fresh, cu_nodes, mask, slot_stride, fresh_stride, cu_stride, rows, requests, slot_count, words, newest
):
    """This program's slot (-1 for padding), whether it is fresh, and its nodes.

    Those are: the first one's row, their count, the end of the live ones, the first one whose output is wanted
    (negative if there are fewer than `newest`), and the output row of node 0. The padding is one more request.
    """
    request = tl.program_id(0).to(tl.int64)
    is_real = request < requests  # a mask, not a branch, so that the loads are in flight together
    begin = clamp(entry(cu_nodes, cu_stride, request), 0, rows)
    end = tl.load(cu_nodes + (request + 1) * cu_stride, is_real, 0).to(tl.int64)
    slot = tl.load(slots + request * slot_stride, is_real, 0).to(tl.int64)
    fresh = begin * 0 if is_fresh is None else tl.load(is_fresh + request * fresh_stride, is_real, 0)
    end, slot = tl.where(is_real, clamp(end, begin, rows), rows), tl.where(is_real & (slot < slot_count), slot, -1)
    count = (end - begin).to(tl.int32)
    reach = tl.where(slot < 0, 0, count if mask is None else tl.minimum(count, 32 * words))
    wanted = tl.where(newest > 0, count - newest, 0)
    return slot, fresh != 0, (begin, count, reach, wanted, tl.where(newest > 0, request * newest - wanted, begin))


@triton.jit
def _clear(out, out_stride, inside, origin, first, end):
    for start in tl.range(first, end, 8, num_stages=1):
        nodes = start + tl.arange(0, 8)
        tl.store(out[None, :] + (origin + nodes[:, None]) * out_stride, 0.0, (nodes < end)[:, None] & inside[None, :])


@triton.jit
def clear_unreached(out, out_stride, inside, tree):
    """Zeroes this program's columns of the outputs before node 0, and from the end of the live nodes on."""
    _, count, reach, wanted, origin = tree
    _clear(out, out_stride, inside, origin, wanted, 0)
    _clear(out, out_stride, inside, origin, tl.maximum(wanted, reach), count)


@triton.jit
def mask_word(mask, rows, word, active):
    return tl.load(mask[0] + rows * mask[1] + tl.cast(word, tl.int64) * mask[2], active, 0).to(tl.uint32, bitcast=True)


@triton.jit
def bit(index):
    return tl.full((), 1, tl.uint32) << (index & 31).to(tl.uint32)


@triton.jit
def highest_bit(bits):
    # A float's exponent. With no two neighbouring bits set, rounding cannot carry into it.
    return ((bits ^ (bits & (bits >> 1))).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
