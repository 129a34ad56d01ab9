"""Launches the state-space and delta-rule scans, with tiles chosen from the shapes alone. Arguments arrive checked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from specops._triton.launching import Chip, Launch, power_of_two
from specops._triton.matrix_form_kernels import multiply
from specops._triton.pair_kernels import relate
from specops._triton.recurrence_kernels import walk
from specops._triton.states import Trees, View, flat, view

PROGRAMS_PER_SM = 9  # that share out the tiles of chains, to make their pairs
WALKING_WARPS = 16  # that a multiprocessor holds
MOST_WORDS = 8  # of the mask, in the matrix form: a tree's pairs grow with the square of its nodes

Plan = tuple[Tensor, list[Launch]]
Readout = tuple[Tensor, Tensor | None, Tensor | None, float]  # the queries, D, z and the scale


@dataclass(frozen=True)
class Form(dict[str, Any]):
    """What a kernel is compiled for. The names are those of csrc/recurrent/recurrent.h.

    It is also an empty dict, because a JIT hook, such as vLLM's, makes Triton write every constant as JSON.
    """

    decay: str
    delta: bool
    heads: int
    group_size: int
    rows: int
    columns: int
    exact: bool  # float32 activations
    overlaps: bool  # `multiply` starts before `relate` ends, by programmatic dependent launch
    commits: bool
    earlier_tiles: bool  # a tree may have several
    block_rows: int
    block_columns: int
    nodes: int
    piece: int  # the columns of a tree's state that `multiply` takes at a time
    softplus: bool
    l2norm: bool = False
    beta_sigmoid: bool = False

    def __post_init__(self) -> None:
        for name in (
            "heads",
            "rows",
            "block_rows",
            "block_columns",
            "nodes",
        ):  # Triton 3.6 cannot put a plain int in a tuple
            object.__setattr__(self, name, tl.constexpr(getattr(self, name)))


# Each tuple of views ends in a constant. Triton 3.6 types a tuple anew whenever it fills in a direct member, constants
# last, and would otherwise keep the type of a view whose stride of 1 is not yet filled in.
class Layer(NamedTuple):
    rates: View
    biases: View
    limits: tuple[float, float] | None
    end: None = None


class Inputs(NamedTuple):
    keys: View
    value_rows: View  # Triton's tuples keep the name "values" for themselves
    gates: View
    betas: View
    end: None = None


class Outputs(NamedTuple):
    queries: View
    skips: View
    z: View
    scale: float
    out: Tensor
    end: None = None


class Work(NamedTuple):
    """What `relate` leaves for `multiply`, for each node. node_tile_kernels.py has the layouts."""

    by_query: Tensor
    by_key: Tensor | None
    solvers: Tensor | None
    factors: Tensor
    decays: Tensor | None  # KDA's, from the state to the node
    writes: View  # the delta rule's, which `multiply` keeps for a tree's later tiles
    end: None = None


def _inputs(keys: Tensor, values: Tensor, gates: Tensor, betas: Tensor | None = None) -> Inputs:
    return Inputs(view(keys), view(values), view(gates, 3), view(betas))


class Tiles(NamedTuple):
    block_rows: int
    block_columns: int
    nodes: int  # 1 is a walk
    warps: int
    piece: int = 16


def _tiles(decay: str, rows: int, columns: int, words: int, nodes_each: float, is_light: bool) -> Tiles:
    chains = words == 0
    if decay == "entry" or words > MOST_WORDS or (chains and nodes_each <= 2):  # a lone root has no use for pairs
        block_columns = max(power_of_two(columns), 2)
        # A tree's walk keeps four states, Mamba-1's in one warp where it can.
        entries = 512 if decay == "entry" else 4096 if chains else 2048
        block_rows = min(max(entries // block_columns, 8), power_of_two(rows))
        return Tiles(block_rows, block_columns, 1, min(max(block_rows * block_columns // 512, 1), 4))
    if decay == "column" and is_light and words == 1 and rows > 64 and columns > 16:
        # KDA decays its keys and queries for each block, and waits for each product, so it has fewer of both.
        return Tiles(128, power_of_two(columns), 32, 8, piece=32)
    return Tiles(min(max(power_of_two(rows), 16), 64), max(power_of_two(columns), 16), 16 if chains else 32, 4)


def _work(form: Form, tiles: Tiles, words: int, values: Tensor) -> Work:
    heads, by_column = values.shape[1], form.decay == "column"
    pairs = heads if by_column else heads // form.group_size, tiles.nodes * max(words, 1)

    def floats(*shape: int) -> Tensor:
        return values.new_empty(len(values), *shape, dtype=torch.float32)

    looks_back = form.delta and form.earlier_tiles
    return Work(
        floats(*pairs), floats(*pairs) if looks_back else None, floats(heads, tiles.nodes) if form.delta else None,
        floats(heads, 4), floats(heads, tiles.block_columns) if by_column else None,
        view(floats(*values.shape[1:])) if looks_back else None,
    )  # fmt: skip


def _plan(
    chip: Chip, trees: Trees, out: Sequence[Tensor], layer: Layer, now: tuple[Tensor, ...], last: tuple[Any, ...],
    readout: Readout, **rule: bool,
) -> Plan:  # fmt: skip
    """`now` is the keys, values, gates and betas. `last` is empty, or the same and the starts, path, lengths, flags."""
    y = trees.outputs(now[1], out)
    if len(y) == 0 and not (last and len(trees.slots)):
        return y, []
    parts = [_launches(chip, part, y, layer, now, last, readout, **rule) for part in trees.by_launch()]
    return y, [launch for part in parts for launch in part]


def _launches(
    chip: Chip, trees: Trees, out: Tensor, layer: Layer, now: tuple[Tensor, ...], last: tuple[Any, ...],
    readout: Readout, **rule: bool,
) -> list[Launch]:  # fmt: skip
    (keys, values, gates), (queries, skips, z, scale) = now[:3], readout
    (_, heads, rows, columns), delta = trees.state.shape, len(now) == 4
    decay = "head" if gates.dim() == 2 else "column" if delta else "entry"
    exact = values.dtype == torch.float32
    is_light = trees.words > 0 and not exact and chip.arch in (90, 100)  # other chips' products need more registers
    nodes_each = len(values) / trees.busy
    tiles = _tiles(decay, rows, columns, trees.words, nodes_each, is_light)
    kernel = walk if tiles.nodes == 1 else multiply
    settings = chip.settings(
        kernel.__name__, {"block_rows": tiles.block_rows, "num_warps": tiles.warps, "programs_per_sm": PROGRAMS_PER_SM},
        types=(values.dtype, trees.state.dtype), decay=decay, delta=delta, commits=bool(last),
        state=(heads, rows, columns), **trees.shape(len(values)),
    )  # fmt: skip
    is_tree = kernel is multiply and trees.mask is not None
    overlaps = is_tree and decay == "head" and chip.arch >= 90
    form = Form(
        decay, delta, heads, heads // keys.shape[1], rows, columns, exact,
        overlaps, bool(last), is_tree and trees.words > 1,
        settings["block_rows"], tiles.block_columns, tiles.nodes, tiles.piece, **rule,
    )  # fmt: skip
    inputs, outputs = _inputs(*now), Outputs(view(queries), view(skips, 2), view(z), scale, out)
    nodes, (starts, path, lengths, last_chain) = last[:-4], last[-4:] or (None,) * 4
    tensors = view(trees.state), layer, inputs, outputs, _inputs(*nodes) if last else None
    indices = (
        *trees.arguments(len(values)), *flat(starts, path, lengths, last_chain),
        *((0, 0) if path is None else (path.stride(1), path.shape[1])), len(nodes[0]) if last else 0,
    )  # fmt: skip
    blocks, options = triton.cdiv(rows, settings["block_rows"]), {"FORM": form, "num_warps": settings["num_warps"]}
    if kernel is walk:
        # Programs share a tree's nodes while the chip has room, unless they would race to commit the state.
        room = WALKING_WARPS * chip.multiprocessors // (trees.busy * heads * blocks * settings["num_warps"])
        parts = max(min(room, int(nodes_each) // 4), 1) if trees.words and not last else 1
        return [Launch(walk, (trees.programs, heads * blocks, parts), (*tensors, *indices), options)]

    work = _work(form, tiles, trees.words, values)
    groups = work.by_query.shape[1]
    filling = triton.cdiv(settings["programs_per_sm"] * chip.multiprocessors, trees.busy * groups)
    sharing = trees.words or min(len(values) // tiles.nodes + 1, filling)
    # At 128 registers a quarter of the warps are resident, and at 192 `relate` leaves room for those that overlap it.
    is_narrow = decay == "head" and form.group_size <= 16  # or a program makes the decays of 64 heads or columns
    relating = {"FORM": form, "num_warps": 2 if is_narrow else 4}
    relating |= {"maxnreg": 192 if is_light and is_narrow and overlaps and trees.words == 1 else 255}
    options |= {"launch_pdl": overlaps, "maxnreg": 255 if not is_light else 128 if trees.words == 1 else 168}
    relate_args = layer, inputs, outputs, work, columns, *trees.arguments(len(values))
    return [
        Launch(relate, (trees.programs, groups, sharing), relate_args, relating),
        Launch(multiply, (trees.programs, heads, blocks), (*tensors, work, *indices), options),
    ]


def plan_ssm(
    chip: Chip, state: Tensor, slots: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, cu_nodes: Tensor,
    mask: Tensor | None = None, *last: Any, D: Tensor | None = None, z: Tensor | None = None,
    dt_bias: Tensor | None = None, dt_softplus: bool = False, dt_min: float | None = None, dt_max: float | None = None,
    fresh: Tensor | None = None, newest: int = 0, chain: Tensor | None = None, last_chain: Tensor | None = None,
    out: Sequence[Tensor] = (),
) -> Plan:  # fmt: skip
    limits = float(-math.inf if dt_min is None else dt_min), float(math.inf if dt_max is None else dt_max)
    layer = Layer(view(A), view(dt_bias, 2), None if dt_min is None and dt_max is None else limits)
    last = last and (last[2], *last[:2], *last[3:], last_chain)  # B first
    trees = Trees(state, slots, cu_nodes, mask, fresh, newest, chain)
    return _plan(chip, trees, out, layer, (B, x, dt), last, (C, D, z, 1.0), softplus=dt_softplus)


def plan_delta(
    chip: Chip, state: Tensor, slots: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    cu_nodes: Tensor, mask: Tensor | None = None, *last: Any, scale: float | None = None, qk_l2norm: bool = False,
    A_log: Tensor | None = None, dt_bias: Tensor | None = None, beta_sigmoid: bool = False,
    fresh: Tensor | None = None, newest: int = 0, chain: Tensor | None = None, last_chain: Tensor | None = None,
    out: Sequence[Tensor] = (),
) -> Plan:  # fmt: skip
    trees, layer = Trees(state, slots, cu_nodes, mask, fresh, newest, chain), Layer(view(A_log), view(dt_bias, 2), None)
    scale = float(k.shape[2] ** -0.5 if scale is None else scale)
    return _plan(
        chip, trees, out, layer, (k, v, g, beta), last and (*last, last_chain), (q, None, None, scale),
        softplus=A_log is not None, l2norm=qk_l2norm, beta_sigmoid=beta_sigmoid,
    )  # fmt: skip
