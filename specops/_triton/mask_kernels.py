"""Which keys each row of a tile sees, under a tree mask or as a chain, and through its window."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Reach(NamedTuple):
    """A row sees nothing from `kept` to `first`, nor from `ends` on. Its mask, if it has one, may hide more nodes."""

    kept: Any
    first: Any
    ends: Any
    prefix: Any
    is_masked: Any
    mask_rows: Any
    word_stride: Any
    words: Any


@triton.jit
def _popcount(bits):
    bits = bits - ((bits >> 1) & 0x55555555)
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return ((((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def low_bits(count):
    return ((tl.full((), 1, tl.int64) << tl.minimum(tl.maximum(count, 0), 32)) - 1).to(tl.int32)


@triton.jit
def own_windows(pointers, capacity):
    """Each row's entry of `windows`. A window of every position stands for none."""
    window = tl.load(pointers)
    return tl.where((window > 0) & (window < capacity), window, capacity).to(tl.int32)


@triton.jit
def _unsigned_word(mask_rows, word_stride, index):
    return tl.load(mask_rows + tl.cast(index, tl.int64) * word_stride).to(tl.uint32, bitcast=True)


@triton.jit
def _masked_nodes(mask_rows, word_stride, words):
    """How many nodes reach to each row's highest bit, or one more. A float's exponent finds the bit."""
    nodes = tl.zeros(mask_rows.shape, tl.int32)
    for index in tl.range(words, num_stages=1):
        bits = _unsigned_word(mask_rows, word_stride, index)
        nodes = tl.where(bits != 0, index * 32 + (bits.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 126, nodes)
    return nodes


@triton.jit
def _masked_first(mask_rows, word_stride, words, prefix, window):
    """The position of the first of each row's last `window` keys."""
    first = tl.zeros(mask_rows.shape, tl.int32)
    room = first + window
    for step in tl.range(words, num_stages=1):
        index = words - 1 - step
        bits = _unsigned_word(mask_rows, word_stride, index)
        bit = tl.zeros(mask_rows.shape, tl.int32)  # the highest that has `room` set bits at or above it
        for power in tl.static_range(4, -1, -1):
            higher = bit + (1 << power)
            bit = tl.where(_popcount(bits >> higher.to(tl.uint32)) >= room, higher, bit)
        count = _popcount(bits)
        first = tl.where((room > 0) & (count >= room), prefix + index * 32 + bit, first)
        room -= count
    return tl.where(room > 0, tl.maximum(prefix - room, 0), first)


@triton.jit
def _masked_kept(mask_rows, word_stride, words, prefix, keep_first):
    """The end of each row's first `keep_first` keys. After a shorter prefix, its first nodes make up the number."""
    kept = tl.zeros(mask_rows.shape, tl.int32) + keep_first
    room = kept - prefix
    for index in tl.range(tl.where(keep_first > prefix, words, 0), num_stages=1):
        bits = _unsigned_word(mask_rows, word_stride, index)
        bit = tl.zeros(mask_rows.shape, tl.int32)  # the highest that has fewer than `room` set bits below it
        for power in tl.static_range(4, -1, -1):
            higher = bit + (1 << power)
            bit = tl.where(_popcount(bits << (32 - higher).to(tl.uint32)) < room, higher, bit)
        kept = tl.where(room > 0, prefix + index * 32 + bit + 1, kept)
        room -= _popcount(bits)
    return kept


@triton.jit
def find_reach(nodes, prefix, capacity, has_window, window, keep_first, is_masked, mask_rows, word_stride, words):
    """`nodes` are the rows' places in their request. `window` is one number, or one for each row."""
    ends = prefix + tl.minimum(nodes + 1, capacity - prefix)
    kept, first = tl.zeros_like(ends), tl.zeros_like(ends)
    if is_masked:
        ends = tl.minimum(prefix + _masked_nodes(mask_rows, word_stride, words), capacity)
    if has_window:
        if is_masked:
            first = _masked_first(mask_rows, word_stride, words, prefix, window)
            kept = _masked_kept(mask_rows, word_stride, words, prefix, keep_first)
        else:
            kept, first = kept + keep_first, tl.maximum(ends - window, 0)
    return Reach(kept, first, ends, prefix, is_masked, mask_rows, word_stride, words)


@triton.jit
def _mask_word(reach, index):
    """Each row's word `index`. The prefix counts as words of ones before the first."""
    indices = tl.zeros(reach.mask_rows.shape, tl.int64) + index
    exists = (indices >= 0) & (indices < reach.words)
    word = tl.load(reach.mask_rows + indices * reach.word_stride, mask=exists, other=0)
    return tl.where(indices < 0, -1, word).to(tl.int64)


@triton.jit
def seen_bits(reach, base):
    """What each row sees of the 32 positions from `base` on."""
    bits = (low_bits(reach.kept - base) | ~low_bits(reach.first - base)) & low_bits(reach.ends - base)
    node = base - reach.prefix
    if reach.is_masked & (node > -32):
        low, high = _mask_word(reach, node >> 5) & 0xFFFFFFFF, _mask_word(reach, (node >> 5) + 1)
        bits &= (((high << 32) | low) >> (node & 31)).to(tl.int32)
    return bits
