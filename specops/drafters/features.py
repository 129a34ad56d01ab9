"""Reading with a network that drafts from the target's hidden states: it catches up, then goes level by level.

A row is a token and the feature before it: the target's where that has read the text, and else the network's own.
"""

import abc
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from specops._library import MAX_POSITIONS
from specops.drafters.levels import LevelReader
from specops.runtime.cache import Cache
from specops.runtime.plan import Plan


class Rows(NamedTuple):
    """The end of a text, as the network reads it."""

    first: int  # the position of the first, among the rows that the drafter keeps
    inputs: Tensor
    before: Tensor

    def last(self) -> "Rows":
        return Rows(self.first + len(self.inputs) - 1, self.inputs[-1:], self.before[-1:])

    def then(self, later: "Rows") -> "Rows":
        return Rows(self.first, torch.cat([self.inputs, later.inputs]), torch.cat([self.before, later.before]))


class FeatureReader(LevelReader, abc.ABC):
    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.unread: dict[int, Rows] = {}

    def inputs_of(self, tokens: Tensor) -> Tensor:
        return tokens

    @abc.abstractmethod
    def run(self, plan: Plan, inputs: Tensor, before: Tensor, replay: bool) -> tuple[Tensor, Tensor]:
        """For each row, what the head reads, and the feature that its children read."""

    def add(self, owner: int, rows: Rows) -> None:
        """Accepted draft tokens are among them: the cache holds the network's features there, not the target's."""
        self.unread[owner] = self.unread[owner].then(rows) if owner in self.unread else rows

    def release(self, owner: int) -> None:
        self.unread.pop(owner, None)
        self.cache.release(owner)

    def catch_up(self, unread: Mapping[int, Rows], replay: bool) -> tuple[Tensor, Tensor]:
        """`run`'s results for the last row of each."""
        firsts, inputs, before = zip(*unread.values(), strict=True)
        chains = {owner: ([0] * len(rows.inputs), [*range(-1, len(rows.inputs) - 1)]) for owner, rows in unread.items()}
        plan = Plan.of(self.cache, chains, firsts, MAX_POSITIONS)
        outputs, features = self.run(plan, torch.cat(inputs), torch.cat(before), replay)
        lasts = plan.cu_nodes[1:] - 1
        return outputs[lasts], features[lasts]

    def roots(self, texts: Mapping[int, list[int]], depth: int, slots: int, replay: bool = True) -> Tensor:
        unread = {owner: self.unread.pop(owner) for owner in texts}
        outputs, features = self.catch_up(unread, replay)
        self.plant(self.cache, {owner: rows.first + len(rows.inputs) - 1 for owner, rows in unread.items()}, slots)
        self.predicted = features[:, None]
        return outputs

    def rehearse(self, texts: Mapping[int, list[int]], depth: int, slots: int) -> Tensor:
        unread = {owner: self.unread[owner] for owner in texts}
        outputs = self.roots(texts, depth, slots, replay=False)
        self.unread |= {owner: rows.last() for owner, rows in unread.items()}
        return outputs

    def read(self, plan: Plan) -> Tensor:
        requests, stored, size = self.predicted.shape
        assert plan.mask is not None
        slots = torch.arange(stored, device=plan.mask.device)
        parents = ((plan.mask[:, slots // 32] >> slots % 32 & 1) * slots).amax(1)  # the last that each sees of those
        before = self.predicted.gather(1, parents.view(requests, -1, 1).expand(-1, -1, size)).flatten(0, 1)
        outputs, features = self.run(plan, self.inputs_of(plan.tokens), before, True)
        self.predicted = torch.cat([self.predicted, features.view(requests, -1, size)], 1)
        return outputs
