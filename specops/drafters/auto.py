"""The drafter that needs no second model. csrc/host predicts tokens; tree_size.py decides how many are worth a try."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from specops import _host
from specops._library import MAX_POSITIONS
from specops.drafters.base import depths_for
from specops.drafters.recycling import Recycling
from specops.drafters.tree_size import HORIZON, TreeSizer
from specops.runtime.draft import Draft
from specops.runtime.request import Request
from specops.runtime.session import Session

LONGEST_PAUSE = 8  # steps
# Chances are discounted, as a node that would barely pay gains nothing on average and makes some answers slower.
CAUTION = 0.8


class AutoDrafter(Recycling):
    def __init__(self, corpus: _host.CorpusIndex | None = None) -> None:
        self.grower = _host.TreeGrower(corpus)
        self.sizer = TreeSizer()
        self.began = 0.0
        self.idle: list[int] = []  # the sequences of a step in which it pauses
        self.shared_rows = self.shared_steps = 0  # on a GPU, a lone request's first trees keep to one CUDA graph

    def attach(self, session: Session) -> None:
        self.sizer.expect(session.device.type, session.architecture.weights_read)
        self.shared_rows, self.shared_steps = session.graphs.sharing(session.architecture) if session.graphs else (0, 0)

    def start(self, requests: Sequence[Request]) -> None:
        self.grower.start()
        self.sequences: dict[int, int] = {}  # the grower's number for each request
        self.join(requests)

    def join(self, requests: Sequence[Request]) -> None:
        self.pause = self.pause_left = 0
        for request in requests:
            group, temperature = _host.SHARED if request.group is None else request.group, request.sampling.temperature
            self.sequences[request.index] = self.grower.add_sequence(
                request.tokens, request.prompt_length, temperature, request.seed, group
            )
        if any(request.group is not None for request in requests):
            self.sizer.forget_rate()

    def observe_rollback(self, requests: Sequence[Request], kept: Sequence[int]) -> None:
        for request, length in zip(requests, kept, strict=True):
            self.grower.rewind(self.sequences[request.index], length, request.tokens[length:])

    def observe_end(self, request: Request) -> None:
        self.grower.end_sequence(self.sequences.pop(request.index))

    def propose(self, requests: Sequence[Request]) -> Sequence[Draft]:
        self.began = time.perf_counter()
        roots, limits = len(requests), self.limits
        sequences = [self.sequences[each.index] for each in requests]
        self.pause_left = self.pause_left - 1 if roots == self.sizer.roots else -1
        self.idle = sequences if self.pause_left >= 0 else []
        if self.idle:
            return [Draft()] * roots
        depths = depths_for(requests, limits)
        budget = min(self.sizer.most_rows(roots) - roots, limits.budget)
        if roots == 1 and self.shared_steps > 0:
            budget, self.shared_steps = min(budget, self.shared_rows - 1), self.shared_steps - 1
        worths = self.worths(requests, map(self.grower.best_chance, sequences))
        chances = self.grower.grow(sequences, depths, budget, limits.nodes, worths)
        count = self.sizer.choose(roots, [CAUTION * chance for chance in chances])
        # Where a batch leaves no row that pays, even looking costs a small model over 1%. So it looks ever less often.
        is_full = roots > 1 and not count and (chances or self.pause)
        self.pause = self.pause_left = min(2 * self.pause + 1, LONGEST_PAUSE) if is_full else 0
        return [Draft(tokens, parents) for tokens, parents in self.grower.keep(count)]

    def worths(self, requests: Sequence[Request], best_chances: Iterable[float]) -> list[float]:
        """Of each request's tokens, which are alike while others may join. It also tells the sizer of a short job."""
        rooms, is_last_wave = [request.room for request in requests], len(requests) > 1 and requests[0].is_last_wave
        self.sizer.is_short_job = is_last_wave and max(rooms) < HORIZON
        return self.sizer.worths(rooms, [*best_chances]) if is_last_wave else [1.0] * len(requests)

    def likeliest_tree(self, request: Request, count: int, depth: int | None = None) -> Draft:
        """Of up to that many tokens, with their chances, whatever they cost. It is not to be observed."""
        chances = self.grower.grow([self.sequences[request.index]], [request.room if depth is None else depth], count)
        ((tokens, parents),) = self.grower.keep(count)
        return Draft(tokens, parents, values=chances)

    def follow(
        self, requests: Sequence[Request], emitted: Sequence[Sequence[int]], rows: Sequence[Sequence[tuple[Any, Any]]]
    ) -> None:
        """Learns from a step on another's trees. `rows` have the likeliest tokens and their shares along each path."""
        for request, run, path in zip(requests, emitted, rows, strict=True):
            sequence = self.sequences[request.index]
            for token, (tokens, shares) in zip(run, path, strict=False):
                self.grower.grow([sequence], [0], 0)
                self.grower.observe([[token]], [tokens], [shares])
            if rest := [*run[len(path) :]]:
                self.grower.rewind(sequence, len(request.tokens) - len(rest), rest)

    def prefetch(self, logits: Tensor) -> None:
        if not self.idle:
            super().prefetch(logits)

    def observe(self, emitted: Sequence[Sequence[int]], logits: Tensor, is_timed: bool = True) -> None:
        tokens, shares = ([], []) if self.idle else self.likeliest(logits)
        self.learn(emitted, tokens, shares, is_timed)

    def learn(
        self,
        emitted: Sequence[Sequence[int]],
        tokens: list[list[int]],
        shares: list[list[float]],
        is_timed: bool = True,
    ) -> None:
        """From each node's likeliest tokens, and their shares of those tokens' probability."""
        if self.idle:
            for sequence, run in zip(self.idle, emitted, strict=True):
                self.grower.rewind(sequence, MAX_POSITIONS, [*run])
        else:
            self.grower.observe(emitted, tokens, shares)
        if is_timed:
            self.sizer.record(len(self.idle or tokens), time.perf_counter() - self.began)
        self.idle = []
