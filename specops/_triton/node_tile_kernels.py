"""What the two kernels of the matrix form share: products on tensor cores, a tile of nodes, and their workspace.

Everything is transposed, so that the state is the products' tall operand: a tile of values is [rows, nodes], and a tile
of pairs [ancestors, nodes].
"""

import triton
import triton.language as tl

from specops._triton.recurrence_kernels import rates_of, step_of
from specops._triton.state_kernels import bit, mask_word

LEAST_LOG = tl.constexpr(-256.0)  # its exponential is 0, and unlike -inf it can be multiplied by 0

# A node's four factors for a head. The log-decay of its path is a coarse part, whose sums are exact, plus a fine one:
# the difference of two plain sums would cancel under strong decay. The others scale the state's product with its query,
# and that with its key or, in Mamba-2, what it writes.
COARSE, FINE, OF_QUERY, OF_KEY = map(tl.constexpr, range(4))


@triton.jit
def _split(x):
    """Two bfloat16 values that add up to the first 16 bits of x."""
    wide = x.to(tl.float32)
    high = (wide.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), (wide - high).to(tl.bfloat16)


@triton.jit
def dot(a, b, total, FORM: tl.constexpr):
    """total + a @ b. Beside 16-bit activations no operand is rounded to 16 bits: it is split, and keeps its range."""
    if total is None:
        total = tl.zeros((a.shape[0], b.shape[1]), tl.float32)
    if FORM.exact:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="tf32x3")
    elif a.dtype == tl.float16 and b.dtype == tl.float16:
        total = tl.dot(a, b, total)
    else:
        a_high, a_low = (a, None) if a.dtype == tl.bfloat16 else _split(a)
        b_high, b_low = (b, None) if b.dtype == tl.bfloat16 else _split(b)
        if a.dtype != tl.bfloat16:
            total = tl.dot(a_low, b_high, total)
        if b.dtype != tl.bfloat16:
            total = tl.dot(a_high, b_low, total)
        total = tl.dot(a_high, b_high, total)
    return total


@triton.jit
def scaled(total, factors):
    """A loop's sum times a factor for each node, in a form that may be subtracted.

    Triton 3.6 subtracts a plain product by negating the sum with a xor, for which ptxas 12.8 reads its first value.
    """
    return tl.fma(total, factors[None, :], 0.0)


@triton.jit
def sums_of(chosen, terms, total, FORM: tl.constexpr):
    """total + chosen @ terms, for a matrix of booleans."""
    ones = chosen.to(tl.float32)
    return dot(ones if FORM.exact else ones.to(tl.bfloat16), terms, total, FORM)


@triton.jit
def open_tile(mask, tree, start, FORM: tl.constexpr):
    """The tile at node `start`, and each node's ancestors within it.

    A tile is its first row, and which of its nodes exist, are live, and have an output.
    """
    begin, _, reach, wanted, _ = tree
    order = tl.arange(0, FORM.nodes)
    nodes, bits = start + order, bit(order) * 2 - 1
    if mask is not None:
        bits &= mask_word(mask, begin + nodes, start // 32, nodes < reach)
    live = (nodes < reach) & ((bits & bit(order)) != 0)
    return (begin + start, nodes < reach, live, live & (nodes >= wanted)), tl.where(live, bits, bits * 0)


@triton.jit
def node_places(view, row, head, FORM: tl.constexpr):
    return view[0] + (row * view[1] + head * view[2]) + tl.arange(0, FORM.nodes).to(tl.int64) * view[1]


@triton.jit
def vectors(view, row, live, head, columns, FORM: tl.constexpr):
    """Keys or queries: [nodes, columns]."""
    starts = node_places(view, row, head // FORM.group_size, FORM)
    return tl.load(starts[:, None] + columns[None, :], live[:, None] & (columns < FORM.columns)[None, :], 0.0)


@triton.jit
def tile_values(view, row, live, block, FORM: tl.constexpr):
    rows = block[1][:, None]
    return tl.load(node_places(view, row, block[0], FORM)[None, :] + rows, live[None, :] & (rows < FORM.rows), 0.0)


@triton.jit
def state_piece(state, slot, fresh, block, columns, FORM: tl.constexpr):
    head, rows, _, _ = block
    starts = state[0] + slot * state[1] + head * state[2] + rows * state[3]
    inside = (rows < tl.where(fresh, 0, FORM.rows))[:, None] & (columns < FORM.columns)[None, :]
    return tl.load(starts[:, None] + columns[None, :].to(tl.int64) * state[4], inside, 0.0)


@triton.jit
def log_decays(places, live, heads, columns, layer, FORM: tl.constexpr):
    """The steps and the log-decays of the gates at `places`. Both are 0 where `live` is off."""
    biases = 0.0
    if layer.biases is not None:
        biases = tl.load(layer.biases[0] + heads * layer.biases[1] + columns * layer.biases[2]).to(tl.float32)
    steps = tl.where(live, step_of(tl.load(places, live, 0.0), biases, layer, FORM), 0.0)
    logs = rates_of(layer, heads, FORM) * steps
    return steps, tl.where(logs < LEAST_LOG, LEAST_LOG, logs)


@triton.jit
def column_logs(gates, row, live, head, columns, layer, FORM: tl.constexpr):
    """KDA's log-decays: [nodes, columns]."""
    inside, columns = (columns < FORM.columns)[None, :], columns.to(tl.int64)[None, :]
    places = node_places(gates, row, head, FORM)[:, None] + columns * gates[3]
    return log_decays(places, live[:, None] & inside, head, tl.where(inside, columns, 0), layer, FORM)[1]


@triton.jit
def records(space, row, head, heads, width, FORM: tl.constexpr):
    """Where a tile's nodes start in a dense tensor of [rows, heads, width]."""
    return space + (row * heads + head) * width + tl.arange(0, FORM.nodes) * (heads * width)


@triton.jit
def pair_places(pairs, row, head, first, words, FORM: tl.constexpr):
    """Where a tile's pairs with the tile at node `first` are kept. Heads share them, unless each column decays."""
    SHARING: tl.constexpr = FORM.group_size if FORM.decay == "head" else 1
    width = FORM.nodes
    if FORM.earlier_tiles:
        pairs, width = pairs + first // 32 * 32, 32 * words
    starts = records(pairs, row, head // SHARING, FORM.heads // SHARING, width, FORM)
    return starts[None, :] + tl.arange(0, FORM.nodes)[:, None]


@triton.jit
def solver_places(work, row, head, FORM: tl.constexpr):
    return records(work.solvers, row, head, FORM.heads, FORM.nodes, FORM)[None, :] + tl.arange(0, FORM.nodes)[:, None]


@triton.jit
def factor_places(work, row, head, FORM: tl.constexpr):
    return records(work.factors, row, head, FORM.heads, 4, FORM)


@triton.jit
def decay_places(work, row, head, columns, FORM: tl.constexpr):
    return records(work.decays, row, head, FORM.heads, FORM.block_columns, FORM)[:, None] + columns[None, :]


@triton.jit
def factor(work, tile, head, WHICH: tl.constexpr, FORM: tl.constexpr):
    return tl.load(factor_places(work, tile[0], head, FORM) + WHICH, tile[1], 0.0)


@triton.jit
def fades_of(work, above, tile, head, FORM: tl.constexpr):
    """What a head's pairs between two tiles still lack: the decay between them, and Mamba-2's step."""
    fades = tl.full((FORM.nodes, FORM.nodes), 1, tl.float32)
    if FORM.decay == "head":
        coarse = factor(work, tile, head, COARSE, FORM)[None, :] - factor(work, above, head, COARSE, FORM)[:, None]
        fine = factor(work, tile, head, FINE, FORM)[None, :] - factor(work, above, head, FINE, FORM)[:, None]
        fades = tl.exp(coarse + fine)
    if not FORM.delta:
        fades *= factor(work, above, head, OF_KEY, FORM)[:, None]
    return fades


@triton.jit
def faded(pairs, fades):
    """Between nodes that are not related, the pair is 0 and the fade may be infinite."""
    return tl.where(pairs == 0, 0.0, pairs * fades)
