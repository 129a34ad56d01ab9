"""Drafters that read a token with the feature before it, and so draft a level a pass.

The feature is made of the target's hidden states where that has read the text. Within a tree it is the drafter's own.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from specops._checks import whole_number
from specops._library import MAX_POSITIONS
from specops.controllers._limits import MAX_DEPTH
from specops.drafters.head import Head
from specops.drafters.levels import FeatureReader
from specops.drafters.published.base import PublishedDrafter
from specops.drafters.published.checkpoint import Checkpoint
from specops.drafters.shapes import MOST_CHILDREN, DynamicShape, Grown, PlannedShape
from specops.ops.candidates import block_tree
from specops.runtime.architecture import AttentionLayer
from specops.runtime.cache import Cache
from specops.runtime.plan import Plan
from specops.runtime.request import Request
from specops.runtime.session import PREFILL_ROWS

DEPTHS, WIDTHS = {"cpu": 3, "cuda": 5}, {"cpu": 2, "cuda": 4}
MOST_UNREAD = 64  # rows that wait for the next draft. More are read at once, as a prefill
RANK_CHANCES = (0.65, 0.12, 0.05, 0.03, 0.02, 0.01)  # of a node's n-th sampled child. They only shape the tree

Step = Callable[[Plan, Tensor], tuple[Tensor, Tensor]]


class SerialDrafter(PublishedDrafter):
    """A subclass sets `observed_layers` and `head`, and writes `step`.

    Args:
        depth: the most levels of a tree, each of which costs a pass.
        width: the nodes of each level that get children, unless the tree is a chain or is sampled.
    """

    head: Head

    def __init__(
        self, checkpoint: Checkpoint, *, depth: int | None = None, width: int | None = None, **options: Any
    ) -> None:
        super().__init__(checkpoint, **options)
        self.depth = whole_number("depth", DEPTHS[self.device.type] if depth is None else depth, 1, MAX_DEPTH)
        self.width = whole_number("width", WIDTHS[self.device.type] if width is None else width, 1, MOST_CHILDREN)

    @abc.abstractmethod
    def step(self, plan: Plan, before: Tensor) -> tuple[Tensor, Tensor]:
        """For each of the plan's tokens, what the head reads, and the feature that its children read."""

    def first_step(self, plan: Plan, states: Tensor) -> tuple[Tensor, Tensor]:
        """As `step`, from the target's hidden states."""
        return self.step(plan, states)

    @property
    def cache(self) -> Cache:
        return self.passes.cache

    def note_unread(self, requests: Sequence[Request], states: Sequence[Tensor]) -> None:
        super().note_unread(requests, states)
        for request in requests:
            first, rows = self._unread[request.index]
            if len(rows) > MOST_UNREAD and request.room:
                self._prefill(request, first, rows[:-1].flatten(1))
                self._unread[request.index] = first + len(rows) - 1, rows[-1:].clone()

    def _prefill(self, request: Request, first: int, states: Tensor) -> None:
        for rows in states.split(PREFILL_ROWS[self.device.type]):
            chain = request.tokens[first + 1 : first + 1 + len(rows)], [*range(-1, len(rows) - 1)]
            self.first_step(Plan.of(self.cache, {request.index: chain}, [first], MAX_POSITIONS), rows)
            first += len(rows)

    def candidates(self, requests: Sequence[Request], depth: int, nodes: int) -> Grown:
        self.head.aim_at(requests, True, False)
        plan, states = self.take_unread(requests, self.cache)
        outputs, features = (rows[plan.cu_nodes[1:] - 1] for rows in self.passes.run(self.first_step, plan, states))
        shape, reader = self._shape(depth, nodes), _Reader(functools.partial(self.passes.run, self.step), features)
        reader.plant(self.cache, {request.index: len(request.tokens) - 2 for request in requests}, shape.slots)
        return shape.grow(reader, self.head, outputs, depth, None)

    def _shape(self, depth: int, nodes: int) -> DynamicShape | PlannedShape:
        if self.tree == "chain":
            return _static_shape(self.depth + 1, self.depth, False, self.device)
        if self.tree == "sampled" and self.head.controls:
            return _static_shape(nodes, self.depth, True, self.device)
        return DynamicShape(nodes, depth, min(self.width, nodes - 1))


class _Reader(FeatureReader):
    def __init__(self, step: Step, roots: Tensor) -> None:
        self.step, self.features = step, roots[:, None]

    def run(self, plan: Plan, before: Tensor) -> tuple[Tensor, Tensor]:
        return self.step(plan, before)


@functools.lru_cache(64)
def _static_shape(nodes: int, depth: int, drawn: bool, device: torch.device) -> PlannedShape:
    """A chain; or for drawn children, whose places must be settled beforehand, the best tree for usual chances."""
    chances = torch.tensor(RANK_CHANCES if drawn else [1.0], device="cpu").expand(1, depth, -1)
    ranks = torch.arange(chances.shape[2], device="cpu").expand_as(chances)
    _, parents, cu_nodes, *_ = block_tree(ranks[:, 0, 0], ranks, chances.log(), nodes)
    return PlannedShape(parents[: cu_nodes[1]].tolist(), drawn, device)


def attention_layers(config: Any, modules: Sequence[str]) -> list[AttentionLayer]:
    """For those modules, in their order, each with the window that the config gives its layer."""
    kinds = getattr(config, "layer_types", None) or [None] * len(modules)
    window = getattr(config, "sliding_window", None) or 0
    return [
        AttentionLayer(module, index, index, window if kinds[index] == "sliding_attention" else 0, 0)
        for index, module in enumerate(modules)
    ]
