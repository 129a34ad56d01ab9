"""The drafter that needs no second model. csrc/host predicts tokens; tree_size.py decides how many are worth a try."""

import time
from collections.abc import Sequence

from torch import Tensor

from specops import _host
from specops.decoding.drafter import Draft, Drafter
from specops.decoding.request import Request
from specops.decoding.tree_size import TreeSizer


class AutoDrafter(Drafter):
    def __init__(self) -> None:
        self.grower = _host.TreeGrower()
        self.sizer = TreeSizer()
        self.began = 0.0

    def start(self, requests: Sequence[Request]) -> None:
        self.grower.start()
        for request in requests:
            self.grower.add_sequence(request.tokens, request.prompt_length, request.sampling.temperature, request.seed)

    def propose(self, requests: Sequence[Request]) -> Sequence[Draft]:
        self.began = time.perf_counter()
        roots = len(requests)
        sequences, depths = [request.index for request in requests], [request.room - 1 for request in requests]
        chances = self.grower.grow(sequences, depths, self.sizer.most_rows(roots) - roots)
        return [Draft(tokens, parents) for tokens, parents in self.grower.keep(self.sizer.choose(roots, chances))]

    def observe(self, emitted: Sequence[Sequence[int]], logits: Tensor) -> None:
        best = logits.topk(min(_host.GUESSES, logits.shape[1]))
        self.grower.observe(emitted, best.indices.tolist(), best.values.float().softmax(-1).tolist())
        self.sizer.record(len(logits), time.perf_counter() - self.began)
