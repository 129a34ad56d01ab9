"""Merges a drafter's candidates with lookups, and verifies as many of them as have paid on this machine."""

import math
import statistics
from collections.abc import Sequence
from itertools import accumulate, zip_longest
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from specops.controllers._base import Controller
from specops.drafters.auto import AutoDrafter
from specops.drafters.base import Drafter, Wrapper, check_running, depths_for, propose_under
from specops.drafters.published.base import within
from specops.ops.candidates import tree_merge, tree_select
from specops.runtime import graphs
from specops.runtime.draft import DeviceDrafts, Draft
from specops.runtime.request import Request
from specops.runtime.session import Session
from specops.runtime.transfer import send, start_receiving

MOST_SIZED_NODES = 64
TRIAL_STEPS = 8
RESTS = (0, 12, 64, 256)  # in steps, by the trials in a row in which the network has lost time
DEAR_ROW = 0.5  # in tokens. Few nodes are likelier than that, so the network starts with a rest

Candidates = tuple[Tensor, Tensor, Tensor]  # scores, tokens and parents


class Rest:
    """Rests a network that takes more time than it saves, as in a large batch on a CPU, or while a text is copied."""

    def __init__(self) -> None:
        self.trial: list[tuple[float, float]] = []
        self.losses = self.steps_left = self.roots = 0

    def start(self, roots: int, row_price: float) -> None:
        """A short job could not win back what a trial loses."""
        if row_price > DEAR_ROW:
            self.losses, self.steps_left, self.roots = 2, RESTS[2], roots

    def record(self, roots: int, saved: float, taken: float) -> None:
        self.trial.append((saved, taken))
        if len(self.trial) == TRIAL_STEPS:
            savings, costs = zip(*self.trial, strict=True)
            has_lost = statistics.fmean(savings) < statistics.median(costs)  # its first step catches up with the text
            self.losses = min(self.losses + 1, len(RESTS) - 1) if has_lost else 0
            self.trial, self.steps_left, self.roots = [], RESTS[self.losses], roots

    def goes_on(self, roots: int) -> bool:
        """Called once a step. In a batch of half the size, the network may pay again."""
        self.steps_left -= 1
        return self.steps_left >= 0 and 2 * roots > self.roots


class WithLookups(Wrapper):
    """The drafter has a `depth` and `candidates`, as a `PublishedDrafter` does. `nodes` fixes each tree's size."""

    drafter: Any
    _is_resting = False  # in this step, which is then the lookups' alone

    def __init__(self, drafter: Drafter, nodes: int | None = None) -> None:
        super().__init__(drafter)
        self.nodes, self.lookups = nodes, AutoDrafter()
        self.sizer = self.lookups.sizer

    def check_controller(self, controller: Controller) -> None:
        Drafter.check_controller(self, controller)

    def attach(self, session: Session) -> None:
        super().attach(session)
        self.lookups.attach(session)
        self.device = session.device

    def start(self, requests: Sequence[Request]) -> None:
        super().start(requests)
        self.lookups.start(requests)
        self._logits: Tensor | None = None
        self._last_scores: Tensor | None = None  # on their way from a GPU
        self._running = {request.index: request for request in requests}
        self._rest: Rest | None = None  # until the first step
        self._drafts: Sequence[Draft] = ()

    def join(self, requests: Sequence[Request]) -> None:
        super().join(requests)
        self.lookups.join(requests)
        # Ended texts must not show in their speed. Running ones do anyway, as they share each step.
        if not self._running and any(request.group is not None for request in requests):
            self._rest = None
        self._running |= {request.index: request for request in requests}

    def observe_end(self, request: Request) -> None:
        super().observe_end(request)
        self.lookups.observe_end(request)
        self._running.pop(request.index, None)

    def propose(self, requests: Sequence[Request]) -> Sequence[Draft]:
        check_running(self._running, requests)
        self._requests, self._began, roots = requests, perf_counter(), len(requests)
        if self._rest is None:
            self._rest, self._is_resting = Rest(), False
            if self.nodes is None and self.device.type not in graphs.DEVICES:
                self._rest.start(roots, self.sizer.cost(2 * roots) / self.sizer.cost(roots) - 1)
        is_too_late = self._is_resting and max(request.room for request in requests) <= TRIAL_STEPS  # to catch up
        self._is_resting = self._rest.goes_on(roots) or is_too_late
        if self._is_resting:
            return propose_under(self.lookups, requests, self.limits, ())
        most, depths = self.sizer.most_rows(roots), depths_for(requests, self.limits)
        nodes = min(self.nodes or min(most - roots + 1, 4 * most // roots, MOST_SIZED_NODES), self.limits.nodes)
        found = [
            self.lookups.likeliest_tree(request, nodes - 1, depth)
            for request, depth in zip(requests, depths, strict=True)
        ]
        merged, asked = _as_candidates(found, self.device), perf_counter()
        if depth := min(self.drafter.depth, nodes - 1, max(depths)):
            grown = self.drafter.candidates(requests, depth, nodes)
            merged = _merge((within(grown, depths, depth), grown.tokens, grown.parents), merged)
        budget, self._rows = self.limits.budget, 0
        if self.nodes is None and self.device.type in graphs.DEVICES:
            nodes = min(nodes, self._nodes_by_last_step(merged[0], most))
            self._rows = roots * nodes  # on a GPU, smaller trees are padded
        elif self.nodes is None:
            best_chances = (math.exp(max(row[1:], default=-math.inf)) for row in merged[0].tolist())
            worths = self.lookups.worths(requests, best_chances)
            merged = merged[0] + torch.tensor(worths).log()[:, None], *merged[1:]
            chances, drafted = _chances(merged[0])[: min(most - roots, budget)], perf_counter()
            budget, self._began = self.sizer.choose(roots, chances, drafted - self._began), drafted
            if depth and self.sizer.rate:
                alone = [
                    worth * each for worth, draft in zip(worths, found, strict=True) for each in draft.values or ()
                ]
                self._rest.record(roots, self._seconds_saved(roots, alone, chances[:budget]), drafted - asked)
        self._drafts = (
            DeviceDrafts(*tree_select(*merged, nodes, batch_budget=budget)[:3]) if budget else [Draft()] * roots
        )
        return self._drafts

    def _nodes_by_last_step(self, scores: Tensor, most: int) -> int:
        """The host must not wait for this step's scores."""
        last, self._last_scores, roots = self._last_scores, start_receiving([scores])[0], len(scores)
        count = most - roots if last is None else self.sizer.choose(roots, _chances(last)[: most - roots])
        return 1 + count // roots

    def _seconds_saved(self, roots: int, alone: Sequence[float], chosen: Sequence[float]) -> float:
        """What the network's nodes are worth, beyond the lookups' and their rows."""
        sizer = self.sizer
        row_seconds = (sizer.cost(roots + len(chosen)) - sizer.cost(roots)) / max(len(chosen), 1)
        row_price = sizer.rate * row_seconds  # in tokens
        alone = sorted(alone, reverse=True)[: len(chosen)]
        gain = sum(chance - max(other, row_price) for chance, other in zip_longest(chosen, alone, fillvalue=0.0))
        return gain / sizer.rate

    def prefetch(self, logits: Tensor) -> None:
        self._logits = logits
        self.lookups.prefetch(logits)

    def observe_paths(self, paths: Sequence[Sequence[int]]) -> None:
        self._paths = paths

    def observe(self, emitted: Sequence[Sequence[int]], logits: Tensor) -> None:
        shown, self._logits = logits if self._logits is None else self._logits, None
        if self._is_resting:
            return self.lookups.observe(emitted, logits)
        tokens, shares = self.lookups.likeliest(shown)
        firsts = [*accumulate((1 + len(draft.tokens) for draft in self._drafts), initial=0)]
        rows = [[first + node for node in path] for first, path in zip(firsts, self._paths, strict=False)]
        self.lookups.follow(self._requests, emitted, [[(tokens[row], shares[row]) for row in own] for own in rows])
        if self.nodes is None:
            self.sizer.record(self._rows or firsts[-1], perf_counter() - self._began)


def _as_candidates(drafts: Sequence[Draft], device: torch.device) -> Candidates:
    width = max(len(draft.tokens) for draft in drafts)
    scores, nodes = [], []
    for draft in drafts:
        missing = width - len(draft.tokens)
        scores.append([0, *map(math.log, draft.values or ()), *[-math.inf] * missing])
        parents = [parent + 1 for parent in draft.parents or ()]
        nodes.append([[0, *draft.tokens, *[-1] * missing], [-1, *parents, *[-1] * missing]])
    tokens, above = send(nodes, device).unbind(1)
    return send(scores, device, torch.float32), tokens, above


def _merge(one: Candidates, other: Candidates) -> Candidates:
    scores, tokens, parents, _ = tree_merge(*one, *other)
    return scores, tokens, parents


def _chances(scores: Tensor) -> list[float]:
    """Of all nodes but the roots, falling."""
    return sorted((math.exp(score) for row in scores.tolist() for score in row[1:] if score > -math.inf), reverse=True)
