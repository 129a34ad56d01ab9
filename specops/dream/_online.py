"""Online speculative decoding: the training step, on the logits that verification has already computed."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from specops.dream._fitting import Example, Fitter
from specops.dream._reader import Rows

CONTEXT = 128  # rows that a step reads before the first that it learns from


class Learner:
    def __init__(self, fitter: Fitter, rate: float, every: int) -> None:
        self.fitter, self.rate, self.every = fitter, rate, every
        self.ready: list[Example] = []  # from requests that have ended
        self.texts: dict[int, Rows] = {}
        self.lessons: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)  # the target's logits, by position

    def __deepcopy__(self, memo: dict[int, Any]) -> "Learner":
        """The weights and the optimiser's state, without the lessons that are waiting. The head is the target's."""
        with torch.inference_mode(False):
            return Learner(copy.deepcopy(self.fitter, {id(self.fitter.head): self.fitter.head}), self.rate, self.every)

    def start(self) -> None:
        for owner in [*self.texts]:
            self.end(owner)

    def end(self, owner: int) -> None:
        self._gather(owner)
        del self.texts[owner]

    def add(self, owner: int, rows: Rows, logits: Tensor | None) -> None:
        """A prompt's rows; or those that follow a root, with the logits of the accepted path."""
        if logits is not None:
            self.lessons[owner].update(enumerate(logits, rows.first - 1))
            rows = self.texts[owner].then(rows)
        needed = min(self.lessons[owner], default=rows.first + len(rows.inputs) - 1)
        dropped = max(needed - CONTEXT - rows.first, 0)
        self.texts[owner] = Rows(rows.first + dropped, rows.inputs[dropped:], rows.before[dropped:])

    def learn(self, vocab: Tensor | None) -> None:
        if sum(map(len, self.lessons.values())) + sum(len(each.rows) for each in self.ready) < self.every:
            return
        for owner in [*self.lessons]:
            self._gather(owner)
        examples, self.ready = self.ready, []
        # What the loop made in inference mode cannot be saved for a gradient, but what the step makes of it can.
        with torch.inference_mode(False), torch.enable_grad():
            self.fitter.step(examples, None if vocab is None else vocab.clone(), self.rate)

    def _gather(self, owner: int) -> None:
        if lessons := self.lessons.pop(owner, None):
            first, inputs, before = self.texts[owner]
            rows, logits = torch.tensor([*lessons], device=inputs.device), torch.stack([*lessons.values()])
            self.ready.append(Example(inputs[:-1], before[1:], rows - first, logits=logits))
