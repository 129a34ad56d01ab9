"""Launches conv_tree_scan. Arguments arrive checked."""

from collections.abc import Sequence

import triton
from torch import Tensor

from specops._triton import conv_kernels as kernels
from specops._triton.launching import Chip, Launch, power_of_two
from specops._triton.states import Trees, view

PROGRAMS_PER_SM = 8


def _launch(chip: Chip, trees: Trees, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, y: Tensor) -> Launch:
    (channels, taps), each = weight.shape, triton.cdiv(len(y), trees.busy)
    nodes = 2 if each <= 2 or taps > 4 else 8  # with 2, a thread keeps the taps of half as many channels
    defaults = {"NODES": nodes, "BLOCK": min(power_of_two(channels), 256 if nodes == 2 else 128), "num_warps": 4}
    tiles = chip.settings(
        "convolve", defaults | {"programs_per_sm": PROGRAMS_PER_SM}, types=(x.dtype, trees.state.dtype),
        weight=(channels, taps), **trees.shape(len(y)),
    )  # fmt: skip
    blocks, programs = triton.cdiv(channels, tiles["BLOCK"]), tiles.pop("programs_per_sm") * chip.multiprocessors
    parts = min(triton.cdiv(each, tiles["NODES"]), triton.cdiv(programs, (trees.busy + (not trees.newest)) * blocks))
    args = view(trees.state), view(x), view(weight), view(bias), y, *trees.arguments(len(x))
    options = {"CHANNELS": channels, "TAPS": taps, "SILU": silu, "WIDE": trees.words > 1, **tiles}
    return Launch(kernels.convolve, (trees.programs, blocks, parts), args, options)


def plan(
    chip: Chip, state: Tensor, slots: Tensor, x: Tensor, weight: Tensor, cu_nodes: Tensor, mask: Tensor | None = None,
    *, bias: Tensor | None = None, silu: bool = False, fresh: Tensor | None = None, newest: int = 0,
    chain: Tensor | None = None, out: Sequence[Tensor] = (),
) -> tuple[Tensor, list[Launch]]:  # fmt: skip
    trees = Trees(state, slots, cu_nodes, mask, fresh, newest, chain)
    y = trees.outputs(x, out)
    return y, [_launch(chip, part, x, weight, bias, silu, y) for part in trees.by_launch() if len(y)]
