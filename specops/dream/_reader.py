"""The network at work in a paged cache: it catches up with the target's features, then reads a tree level by level."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specops._library import MAX_POSITIONS
from specops.drafters.levels import FeatureReader
from specops.dream._network import Network
from specops.runtime.architecture import AttentionLayer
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


class DreamReader(FeatureReader):
    def __init__(self, network: Network, embed: Any) -> None:
        self.network, self.embed, self.cache = network, embed, Cache(network.mean.device)
        self.unread: dict[int, Rows] = {}

    def expect(self, lengths: list[int]) -> None:
        if not self.cache.page_count:
            self.cache.reserve(lengths)

    def add(self, owner: int, rows: Rows) -> None:
        """Accepted draft tokens are among them: the cache holds the network's features there, not the target's."""
        self.unread[owner] = self.unread[owner].then(rows) if owner in self.unread else rows

    def release(self, owner: int) -> None:
        self.unread.pop(owner, None)
        self.cache.release(owner)

    def roots(self, texts: Mapping[int, list[int]], depth: int, slots: int, replay: bool = True) -> Tensor:
        unread = {owner: self.unread.pop(owner) for owner in texts}
        firsts, inputs, before = zip(*unread.values(), strict=True)
        chains = {
            owner: ([0] * len(rows), [*range(-1, len(rows) - 1)]) for owner, rows in zip(texts, inputs, strict=True)
        }
        plan = Plan.of(self.cache, chains, firsts, MAX_POSITIONS)
        features = self._run(plan, torch.cat(inputs), torch.cat(before))[plan.cu_nodes[1:] - 1]
        self.plant(self.cache, {owner: rows.first + len(rows.inputs) - 1 for owner, rows in unread.items()}, slots)
        self.features = features[:, None]
        return features

    def rehearse(self, texts: Mapping[int, list[int]], depth: int, slots: int) -> Tensor:
        unread = {owner: self.unread[owner] for owner in texts}
        features = self.roots(texts, depth, slots)
        self.unread |= {owner: rows.last() for owner, rows in unread.items()}
        return features

    def run(self, plan: Plan, before: Tensor) -> tuple[Tensor, Tensor]:
        features = self._run(plan, self.embed(plan.tokens).float(), before)
        return features, features

    def _run(self, plan: Plan, inputs: Tensor, before: Tensor) -> Tensor:
        def attend(q: Tensor, k: Tensor, v: Tensor, block: int) -> Tensor:
            return plan.attend(AttentionLayer("", block, block, self.network.config.window, 0), q, k, v)

        return self.network(inputs, before, plan.positions, attend)[0]
