"""Decodes a matrix of the two-plane cache into a product's left operand, `[columns, rows]`, inside each thread.

On tensor cores each of WARPS warps takes 16 of the operand's rows at a time, a thread takes rows `g` and `g + 8` of
those, and four threads take turns at WIDTH entries each. Triton gives a thread RUN adjacent words of a load. The
orders here make the two agree, so that no code passes through shared memory. Where they do not, only speed is lost.
"""

import triton
import triton.language as tl

TOKENS = tl.constexpr(128)


@triton.jit
def word_offsets(
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr, RUN: tl.constexpr
):
    """Of a plane's words, in the order in which to load them. Spare rows and columns repeat real ones."""
    index = tl.arange(0, BLOCK_R // 8 * BLOCK_C)
    word, column = index // (4 * BLOCK_C) * 4 + index // RUN % 4, index // (4 * RUN) % (BLOCK_C // RUN) * RUN
    offsets = word % (ROWS // 8) * COLUMNS + column % COLUMNS + index % RUN
    return tl.max_contiguous(tl.multiple_of(offsets, RUN), RUN)


@triton.jit
def column_order(BLOCK_C: tl.constexpr, WARPS: tl.constexpr, RUN: tl.constexpr):
    """The matrix's column in each of the operand's rows."""
    index = tl.arange(0, BLOCK_C)
    run = index // (8 * WARPS * RUN) * (8 * WARPS) + index // 16 % WARPS * 8 + index % 8
    return run * RUN + index // (16 * WARPS) % (RUN // 2) * 2 + index // 8 % 2


@triton.jit
def row_order(BLOCK_R: tl.constexpr, WIDTH: tl.constexpr):
    """The matrix's row in each of the operand's columns. A word's codes `i` and `i + 4` are a pair."""
    index = tl.arange(0, BLOCK_R)
    pair = index % 32 // (4 * WIDTH) * (WIDTH // 2) + index % WIDTH // 2
    return index // 32 * 32 + index // WIDTH % 4 * 8 + index % 2 * 4 + pair


@triton.jit
def in_row_order(x, WARPS: tl.constexpr, RUN: tl.constexpr, WIDTH: tl.constexpr):
    """Takes `[TOKENS, n]` from the order of the keys' columns to that of the values' rows."""
    runs = tl.reshape(x, (TOKENS // (8 * WARPS * RUN), RUN // 2, WARPS, 2, 8, x.shape[1]))
    words = tl.reshape(tl.permute(runs, (0, 2, 4, 1, 3, 5)), (TOKENS // 32, 4, 2, 8 // WIDTH, WIDTH // 2, x.shape[1]))
    return tl.reshape(tl.permute(words, (0, 3, 1, 4, 2, 5)), x.shape)


@triton.jit
def _decode(words, base, BLOCK_C: tl.constexpr, WARPS: tl.constexpr, RUN: tl.constexpr, WIDTH: tl.constexpr):
    """Two codes at a time go into the mantissas of `base`, which is a pair of bfloat16."""
    BLOCK_R: tl.constexpr = words.shape[0] * 8 // BLOCK_C
    even = tl.join((words & 0xF000F) | base, ((words >> 8) & 0xF000F) | base)
    odd = tl.join(((words >> 4) & 0xF000F) | base, ((words >> 12) & 0xF000F) | base)
    pairs = tl.join(even, odd)
    codes = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)
    codes = tl.reshape(
        codes, (BLOCK_R // 32, BLOCK_C // (8 * WARPS * RUN), WARPS, 8, 4, RUN // 2, 2, 8 // WIDTH, WIDTH)
    )
    return tl.reshape(tl.permute(codes, (1, 5, 2, 6, 3, 0, 7, 4, 8)), (BLOCK_C, BLOCK_R))


@triton.jit
def load_levels(
    words, nothing, DIM: tl.constexpr, BITS: tl.constexpr, BLOCK_C: tl.constexpr, WARPS: tl.constexpr,
    RUN: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """`U - 8`, or with both planes `U + L / 16 - 7.5`: either is exact in bfloat16.

    The bases give `128 + U` and `8.5 + L / 16`. An instruction takes one constant, and that is the mask, so `nothing`
    is a 0 that the compiler cannot see, which keeps them in registers.
    """
    levels = _decode(tl.load(words), nothing + 0x43004300, BLOCK_C, WARPS, RUN, WIDTH)
    if BITS == 4:
        levels -= tl.full((), 136, tl.bfloat16)
    else:
        levels -= tl.full((), 144, tl.bfloat16)
        levels += _decode(tl.load(words + 32 * DIM), nothing + 0x41004100, BLOCK_C, WARPS, RUN, WIDTH)
    return levels
