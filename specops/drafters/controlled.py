"""A drafter under controllers is one more drafter, so the loop itself knows nothing of them."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from specops.controllers._base import Controller, Outcome, Step
from specops.controllers._limits import UNLIMITED, Limits
from specops.drafters.base import Drafter, Wrapper, propose_under
from specops.runtime.draft import Draft
from specops.runtime.request import Request


class Controlled(Wrapper):
    def __init__(self, drafter: Drafter, controller: Any) -> None:
        super().__init__(drafter)
        self.own = tuple(controller) if isinstance(controller, list | tuple) else (controller,)
        for each in self.own:
            if not isinstance(each, Controller):
                raise TypeError(f"controller must be a specops.controllers.Controller or a list of them, got {each!r}")
            drafter.check_controller(each)
        self.reads_target = any(each.reads_target for each in self.own)
        self.observed_layers = [*drafter.observed_layers, *[-1] * self.reads_target]

    def start(self, requests: Sequence[Request]) -> None:
        self.first = True
        self.hidden: dict[int, Tensor] = {}
        self.drafter.start(requests)

    def join(self, requests: Sequence[Request]) -> None:
        self.first = True
        self.drafter.join(requests)

    def observe_end(self, request: Request) -> None:
        self.hidden.pop(request.index, None)
        self.drafter.observe_end(request)

    def propose(self, requests: Sequence[Request]) -> Sequence[Draft]:
        hidden = torch.stack([self.hidden[request.index] for request in requests]) if self.reads_target else None
        self.step, self.first, limits = Step(requests, self.first, hidden), False, UNLIMITED
        for each in self.own:
            if each.limits:
                if not isinstance(own := each.limits(self.step), Limits):
                    raise TypeError(f"{each.name}'s limits must give a specops.controllers.Limits, got {own!r:.80}")
                limits &= own
        self.began = perf_counter()
        self.drafts = propose_under(self.drafter, requests, limits, self.own)
        self.drafted = perf_counter()
        return self.drafts

    def observe(self, emitted: Sequence[Sequence[int]], logits: Tensor) -> None:
        self.drafter.observe(emitted, logits)
        outcome = Outcome(self.step, self.drafts, emitted, self.drafted - self.began, perf_counter() - self.drafted)
        for each in self.own:
            if each.observe:
                each.observe(outcome)

    def observe_hidden(self, requests: Sequence[Request], states: Sequence[Tensor]) -> None:
        if self.reads_target:
            pairs = zip(requests, states, strict=True)
            self.hidden |= {request.index: rows[-1, -1] for request, rows in pairs if request.room}
        if own := len(self.drafter.observed_layers):
            self.drafter.observe_hidden(requests, [rows[:, :own] for rows in states])
