"""Triton functions that belong to no one op: waiting, offsets, float8, and the randomness of csrc/common/random.h."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.0e38)  # not -inf, so that a row that has seen nothing yet subtracts a number


@triton.jit
def await_inputs(PDL: tl.constexpr):
    """The first line of a kernel that may be launched before the one ahead has ended (programmatic dependent launch).

    It lets the next be launched only after its own wait, so no kernel ever overlaps any but its neighbour. In a
    kernel that is launched as usual, that is all that it does.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def offset(index, stride):
    """The 64-bit product of two numbers that are not negative. Told that, the compiler needs one instruction for it."""
    stride = stride + 0
    if stride.dtype == tl.int32:
        stride = stride.to(tl.uint32)
    return index.to(tl.uint32).to(tl.int64) * stride.to(tl.int64)


@triton.jit
def widen(values, DOT: tl.constexpr):
    if values.dtype == tl.uint8:
        # float8 on a chip without it. Shifted into a float16, a code is off only by the two formats' biases.
        code = values.to(tl.uint16)
        bits = tl.where((code & 0x7F) == 0x7F, 0x7E00, ((code & 0x80) << 8) | ((code & 0x7F) << 7))
        values = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    return values.to(DOT)


@triton.jit
def _absorb(state, word):
    x = (state ^ word) + 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def fixed_key(seeds, positions):
    """The key of the token at a position, whatever the tree."""
    zero = tl.zeros(seeds.shape, tl.uint64)
    seeds, positions = seeds.to(tl.int64), positions.to(tl.int64)
    return _absorb(
        _absorb(_absorb(zero, seeds.to(tl.uint64, bitcast=True)), positions.to(tl.uint64, bitcast=True)), zero
    )


@triton.jit
def gumbel(key, tokens):
    x = (tokens.to(tl.uint32) ^ key.to(tl.uint32)) * 0x9E3779B1
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = ((x ^ (x >> 13)) + (key >> 32).to(tl.uint32)) * 0xC2B2AE35
    x = (x ^ (x >> 16)) * 0x27D4EB2F
    tail = tl.minimum((x.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log1p(-tail). The series keeps all 32 bits in the upper tail, where rare tokens win.
    series = tail * (1 + tail * (1 / 2 + tail * (1 / 3 + tail * (1 / 4 + tail * (1 / 5 + tail * (1 / 6))))))
    return -tl.log(tl.where(tail < 1 / 16, series, -tl.log(1 - tail)))
