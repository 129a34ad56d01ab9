"""The network at work in a paged cache."""

from typing import Any

from torch import Tensor

from specops.drafters.features import FeatureReader
from specops.dream._network import Network
from specops.runtime.architecture import AttentionLayer
from specops.runtime.cache import Cache
from specops.runtime.plan import Plan


class DreamReader(FeatureReader):
    def __init__(self, network: Network, embed: Any) -> None:
        super().__init__(Cache(network.mean.device))
        self.network, self.embed = network, embed

    def expect(self, lengths: list[int]) -> None:
        if not self.cache.page_count:
            self.cache.reserve(lengths)

    def inputs_of(self, tokens: Tensor) -> Tensor:
        return self.embed(tokens).float()

    def run(self, plan: Plan, inputs: Tensor, before: Tensor, replay: bool) -> tuple[Tensor, Tensor]:
        def attend(q: Tensor, k: Tensor, v: Tensor, block: int) -> Tensor:
            return plan.attend(AttentionLayer("", block, block, self.network.config.window, 0, 0), q, k, v)

        features = self.network(inputs, before, plan.positions, attend)[0]
        return features, features
