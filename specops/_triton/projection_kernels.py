"""A layer's matrix products for a few rows, whose time is that of reading the weights."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def _prefetch(starts, BYTES: tl.constexpr):
    """Into the second-level cache."""
    code: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(code, "=r,l,r", [starts.to(tl.int64), tl.full((), BYTES, tl.int32)], tl.int32, False, 1)


@triton.jit
def _products(x, rows, weights, outputs, first, steps, DEPTH, BLOCK_M, BLOCK_K, AHEAD, CHAINED, EARLY):
    """For each weight, `[outputs, rows]` over the inputs from `first` on. A weight is the tensor cores' tall operand."""
    row, inputs = tl.arange(0, BLOCK_M)[None, :], first + tl.arange(0, BLOCK_K)
    starts = outputs.to(tl.int64) * DEPTH
    if CHAINED:
        if EARLY:
            gdc_launch_dependents()
        for index in tl.static_range(len(weights) if AHEAD else 0):
            _prefetch(weights[index] + starts + tl.minimum(first, DEPTH - AHEAD), 2 * AHEAD)
        gdc_wait()
    totals = (tl.zeros((outputs.shape[0], BLOCK_M), tl.float32),) * len(weights)
    for step in range(steps):
        at = inputs + step * BLOCK_K
        inside = (at < DEPTH) | (DEPTH % BLOCK_K == 0)
        values, sums = tl.load(x + row * DEPTH + at[:, None], (row < rows) & inside[:, None], 0.0), ()
        for index in tl.static_range(len(weights)):
            tile = tl.load(weights[index] + starts[:, None] + at[None, :], inside[None, :], 0.0)
            sums += (tl.dot(tile, values, totals[index]),)
        totals = sums
    if CHAINED and not EARLY:
        gdc_launch_dependents()
    return totals


@triton.jit(do_not_specialize=["rows"])
def project(
    x, weights, biases, outs, rows, WIDTHS: tl.constexpr, DEPTH: tl.constexpr, STEPS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, AHEAD: tl.constexpr, CHAINED: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """Grid: splits of the inputs; the tiles of each weight in turn. The next kernel adds the splits up."""
    split, tile = tl.program_id(0), tl.program_id(1)
    weight, out, width = weights[0], outs[0], tl.full((), WIDTHS[0], tl.int32)
    bias = None if biases is None else biases[0]
    for index in tl.static_range(1, len(weights)):
        if tile * BLOCK_N >= width:
            tile -= tl.cdiv(width, BLOCK_N)
            weight, out, width = weights[index], outs[index], tl.full((), WIDTHS[index], tl.int32)
            if biases is not None:
                bias = biases[index]
    outputs, row = tile * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_M)[None, :]
    steps, read = tl.minimum(STEPS, tl.cdiv(DEPTH, BLOCK_K) - split * STEPS), tl.minimum(outputs, width - 1)
    first = split * (STEPS * BLOCK_K)
    total = _products(x, rows, (weight,), read, first, steps, DEPTH, BLOCK_M, BLOCK_K, AHEAD, CHAINED, EARLY)[0]
    if biases is not None:
        total += tl.where(split == 0, tl.load(bias + read).to(tl.float32), 0.0)[:, None]
    tl.store(out + (split * rows + row) * width + outputs[:, None], total, (row < rows) & (outputs < width)[:, None])


@triton.jit(do_not_specialize=["rows"])
def project_gated(
    x, gate, up, out, rows, WIDTH: tl.constexpr, DEPTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, AHEAD: tl.constexpr, CHAINED: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Grid: tiles of the outputs."""
    outputs, row = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_M)[None, :]
    steps, read = tl.cdiv(DEPTH, BLOCK_K), tl.minimum(outputs, WIDTH - 1)
    gates, ups = _products(x, rows, (gate, up), read, 0, steps, DEPTH, BLOCK_M, BLOCK_K, AHEAD, CHAINED, EARLY)
    stored = (row < rows) & (outputs < WIDTH)[:, None]
    tl.store(out + row * WIDTH + outputs[:, None], gates * tl.sigmoid(gates) * ups, stored)
