"""Multiplies by a matrix of the two-plane cache, whose codes go from each thread's words into the tensor cores.

The matrix is the left operand, transposed: `[WARPS, columns / WARPS, rows]`. A product with a batch for each warp is
mma.sync on every chip, where lane `4 g + t` holds every eighth column from `g` on, and every fourth run of four rows
from `t` on. The orders here give each lane whole words of those. With another layout, only speed would be lost.
"""

import triton
import triton.language as tl

WARPS = tl.constexpr(4)
PAIR = 0x000F000F  # a word's codes 0 and 4, each at the foot of a bfloat16


@triton.jit
def word_offsets(ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    """A plane's words, in the order in which the lanes load them. Spare rows and columns repeat real ones."""
    RUN: tl.constexpr = min(BLOCK_C // (8 * WARPS), 4)  # adjacent words in one load
    index = tl.arange(0, BLOCK_R // 8 * BLOCK_C)
    word, column = index // (4 * BLOCK_C) * 4 + index // RUN % 4, index // (4 * RUN) % (BLOCK_C // RUN) * RUN
    offsets = word % (ROWS // 8) * COLUMNS + column % COLUMNS + index % RUN
    return tl.max_contiguous(tl.multiple_of(offsets, RUN), RUN)


@triton.jit
def _decode(words, pair, BASE: tl.constexpr, BLOCK_C: tl.constexpr):
    """Two codes at a time go into the mantissas of BASE, which is two bfloat16."""
    RUN: tl.constexpr = min(BLOCK_C // (8 * WARPS), 4)
    BLOCK_R: tl.constexpr = words.shape[0] * 8 // BLOCK_C
    even = tl.join((words & pair) | BASE, ((words >> 8) & pair) | BASE)
    odd = tl.join(((words >> 4) & pair) | BASE, ((words >> 12) & pair) | BASE)
    pairs = tl.join(even, odd)
    codes = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)
    digits = tl.reshape(codes, (BLOCK_R // 32, BLOCK_C // (8 * WARPS * RUN), WARPS, 8, 4, RUN, 2, 4))
    return tl.reshape(tl.permute(digits, (2, 1, 5, 3, 0, 6, 4, 7)), (WARPS, BLOCK_C // WARPS, BLOCK_R))


@triton.jit
def _right_operand(x):
    """`[rows, n]` for each warp, with the rows in `_decode`'s order."""
    digits = tl.permute(tl.reshape(x.to(tl.bfloat16), (x.shape[0] // 32, 4, 2, 2, 2, x.shape[1])), (0, 3, 1, 4, 2, 5))
    return tl.broadcast_to(tl.reshape(digits, (1, x.shape[0], x.shape[1])), (WARPS, x.shape[0], x.shape[1]))


@triton.jit
def by_column(product):
    """`[columns, n]`, in the matrix's own order."""
    RUN: tl.constexpr = min(product.shape[1] // 8, 4)
    digits = tl.reshape(product, (WARPS, product.shape[1] // (8 * RUN), RUN, 8, product.shape[2]))
    return tl.reshape(tl.permute(digits, (1, 0, 3, 2, 4)), (WARPS * product.shape[1], product.shape[2]))


@triton.jit
def _rounded(x):
    """To bfloat16's precision, with integers: a GPU converts single values at a fraction of their rate.

    A GPU's NaN wraps to 0, so each caller also uses `x` itself.
    """
    return ((x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def fold_scales(x, scales, ROWS: tl.constexpr, BITS: tl.constexpr, PIECES: tl.constexpr):
    """`x` times each row's scale, for `multiply`; and terms whose sum completes every column of that product."""
    scales += tl.arange(0, x.shape[0]) % ROWS
    scale, zero = tl.load(scales).to(tl.float32, bitcast=True), tl.load(scales + ROWS).to(tl.float32, bitcast=True)
    scaled, middle = x * scale[:, None], tl.fma(scale, 8.0 if BITS == 4 else 7.5, zero)  # the value of level 0
    if PIECES == 1:
        # A value near 0 is the difference of a level and the middle, so as much as can cancel gets the same rounding.
        root, scaled = tl.rsqrt(tl.maximum(scale, 2.0**-126)), _rounded(scaled)
        levels = tl.minimum(tl.maximum(middle * root * root, -8.0), 8.0)
        terms = tl.fma(scaled, levels[:, None], x * tl.fma(-levels, scale, middle)[:, None])
    else:
        terms = x * middle[:, None]
    return scaled, terms


@triton.jit
def multiply(words, x, pair, DIM: tl.constexpr, BITS: tl.constexpr, BLOCK_C: tl.constexpr, PIECES: tl.constexpr):
    """Sums the rows' levels times `x`. A level is `U - 8`, or `U + L / 16 - 7.5`, and so is exact in bfloat16.

    `pair` is PAIR, unknown to the compiler: an instruction that masks and sets bits can hold only one constant.
    """
    levels = _decode(tl.load(words), pair, 0x43004300, BLOCK_C)  # 128 + U
    levels -= tl.full((), 136 if BITS == 4 else 144, tl.bfloat16)
    if BITS == 8:
        levels += _decode(tl.load(words + 32 * DIM), pair, 0x41004100, BLOCK_C)  # 8.5 + L / 16
    total = tl.zeros((WARPS, BLOCK_C // WARPS, x.shape[1]), tl.float32)
    for _ in tl.static_range(PIECES - 1):  # each holds 8 more bits of x
        piece = _rounded(x)
        total, x = tl.dot(levels, _right_operand(piece), total), x - piece
    return tl.dot(levels, _right_operand(x), total)
