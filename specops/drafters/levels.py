"""Reading a draft tree level by level, after catching up with each text."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from specops.runtime.cache import Cache
from specops.runtime.graphs import Graphs
from specops.runtime.plan import Plan
from specops.runtime.recurrent import LevelScans
from specops.runtime.runner import Runner
from specops.runtime.session import Session


def readable(tokens: list[int], vocabulary: int, runner: Runner) -> list[int]:
    """A copy of a text, for a sister model: they often pad their vocabularies to different sizes."""
    most = runner.architecture.vocabulary - 1
    return tokens.copy() if vocabulary <= most + 1 or max(tokens) <= most else [min(token, most) for token in tokens]


class LevelReader:
    """A draft model, in a session of its own."""

    def __init__(self, session: Session, graphs: Graphs) -> None:
        self.session, self.graphs = session, graphs
        self.options: dict[str, Any] = {"head": False}  # of its passes

    def expect(self, lengths: list[int]) -> None:
        """The likely lengths of all its texts, whenever there are new ones."""
        fitting = [min(length, self.session.runner.positions) for length in lengths]
        self.session.use_graphs(self.graphs, fitting, max(lengths))

    def roots(self, texts: Mapping[int, list[int]], depth: int, slots: int, replay: bool = True) -> Tensor:
        """The hidden state after each text, with room for a tree of that depth and that many nodes read.

        Accepted tokens are read again: beside the root they cost next to nothing, and nothing has to be compacted.
        """
        session = self.session
        fitting = {index: text[self._window_start(len(text), depth) :] for index, text in texts.items()}
        is_prefill = not fitting.keys() <= session.tokens.keys()
        hidden = session.sync(fitting, replay=replay and not is_prefill, **self.options).logits
        self.plant(
            session.cache,
            {index: len(text) - 1 for index, text in fitting.items()},
            slots,
            session.architecture.is_recurrent,
        )
        return hidden

    def rehearse(self, texts: Mapping[int, list[int]], depth: int, slots: int) -> Tensor:
        """As `roots`, which may then be called for the same texts."""
        return self.roots(texts, depth, slots, replay=False)

    def plant(self, cache: Cache, prefixes: dict[int, int], slots: int, is_recurrent: bool = False) -> None:
        """Makes room for a tree after each prefix. Its root is to be stored first."""
        room = dict.fromkeys(prefixes, ([0] * slots, [*range(-1, slots - 1)]))
        plan = Plan.of(cache, room, [*prefixes.values()], 0, is_recurrent)
        self.plan = dataclasses.replace(plan, scans=plan.scans and LevelScans(plan.scans.slots))
        self.stored, self.depth = 1, 0

    def level(self, tokens: Tensor, mask: Tensor, depths: Tensor | None = None) -> Tensor:
        """The hidden states after the next level's nodes, of which each request has as many. Nothing waits here.

        `depths` are each node's own, if they are not all one further down.
        """
        self.depth += 1
        hidden = self.read(self.plan.level(tokens, mask, self.stored, self.depth if depths is None else depths))
        self.stored += len(tokens) // len(self.plan.sequences)
        return hidden

    def read(self, plan: Plan) -> Tensor:
        positions = plan.positions.clamp(max=self.session.runner.positions - 1)
        plan = dataclasses.replace(plan, positions=positions)
        return self.session.forward(plan, replay=self.graphs.are_used, **self.options).logits

    def release(self, index: int) -> None:
        self.session.release(index)

    def _window_start(self, length: int, depth: int) -> int:
        """Past the model's last position, the text's beginning is dropped: in long hops, as each empties the cache."""
        positions = self.session.runner.positions
        excess, hop = length + depth - 1 - positions, max(positions // 2, 1)
        return min(max(-(-excess // hop), 0) * hop, length - 1)


class FeatureReader(LevelReader, abc.ABC):
    """A network that reads each node's token with a feature that it gave the node's parent."""

    features: Tensor  # [requests, stored, size]. At first, the roots'

    @abc.abstractmethod
    def run(self, plan: Plan, before: Tensor) -> tuple[Tensor, Tensor]:
        """For each node, what the head reads, and its feature."""

    def read(self, plan: Plan) -> Tensor:
        requests, stored, size = self.features.shape
        assert plan.mask is not None
        slots = torch.arange(stored, device=plan.mask.device)
        parents = ((plan.mask[:, slots // 32] >> slots % 32 & 1) * slots).amax(1)  # the last that each sees of those
        before = self.features.gather(1, parents.view(requests, -1, 1).expand(-1, -1, size)).flatten(0, 1)
        outputs, features = self.run(plan, before)
        self.features = torch.cat([self.features, features.view(requests, -1, size)], 1)
        return outputs


class BlankReader:
    """Gives one hidden state for every node, so that a shape can be rehearsed."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden

    def level(self, tokens: Tensor, *unused: Any) -> Tensor:
        return self.hidden.repeat(len(tokens), 1)


class TargetReader(LevelReader):
    """The target, in its own session. Nodes are stored where its next pass will overwrite them."""

    def expect(self, lengths: list[int]) -> None:
        pass

    def roots(self, texts: Mapping[int, list[int]], depth: int, slots: int, replay: bool = True) -> Tensor:
        self.plant(self.session.cache, {index: len(text) - 1 for index, text in texts.items()}, slots)
        roots = self.session.tensor([text[-1] for text in texts.values()])
        return self.read(self.plan.level(roots, roots.new_ones(len(roots), 1).int(), 0, 0))
