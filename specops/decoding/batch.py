"""The requests that are running. Others join as these end, while there is room."""

import time
from collections.abc import Iterable, Sequence

from torch import Tensor

from specops.drafters.base import Drafter, drafted_prefill, drafted_step
from specops.runtime.graphs import Graphs
from specops.runtime.request import Request
from specops.runtime.sampler import Sampler
from specops.runtime.session import Session
from specops.runtime.step import StepResult, Verifier

Emitted = list[tuple[Request, list[int]]]


class Queue:
    """Takes a request from its source only when there may be room for it, so the source may be endless."""

    def __init__(self, requests: Iterable[Request | None]) -> None:
        self._source, self._first = iter(requests), list[Request]()
        self.is_empty = False  # as far as the last look could tell

    def peek(self) -> Request | None:
        if not self._first and (request := next(self._source, None)) is not None:
            self._first.append(request)
        self.is_empty = not self._first
        return self._first[0] if self._first else None

    def pop(self) -> Request:
        return self._first.pop()


class Batch:
    def __init__(
        self, session: Session, drafter: Drafter, graphs: Graphs, most: int, cache_bytes: int, verifier: Verifier | None
    ) -> None:
        self.session, self.drafter, self.graphs = session, drafter, graphs
        self.most, self.cache_bytes = most, cache_bytes
        self.sampler, self.verifier = Sampler([], session.architecture.vocabulary, session.device), verifier
        self.running: list[Request] = []
        self._has_started = False
        self._hidden: dict[int, list[Tensor]] = {}  # what the drafter has been shown of each conversation

    def admit(self, waiting: Queue) -> list[Request]:
        """The next requests, in their order, while each could reach its full length. A lone one always runs."""
        joining: list[Request] = []
        if len(self.running) >= self.most or (self.running and not self.drafter.can_join) or not waiting.peek():
            return joining
        spare = self.graphs.spare_pages(self.session.device) * self.session.cache.page_bytes(self.session.architecture)
        used, indices = spare + sum(map(self._bytes, self.running)), {request.index for request in self.running}
        while len(indices) < self.most and (request := waiting.peek()):
            if request.index in indices:
                raise ValueError(f"two requests have the index {request.index}: give `admit` a first_index")
            if (used := used + self._bytes(request)) > self.cache_bytes and indices:
                break
            joining.append(waiting.pop())
            indices.add(request.index)
        return joining

    def prefill(self, joining: list[Request]) -> Emitted:
        idle, joining = [each for each in joining if not each.room], [each for each in joining if each.room]
        for request in idle:
            request.finish("cancelled")  # unless it has a reason already
        if not joining:
            return [(request, []) for request in idle]
        began, session = time.perf_counter(), self.session
        self.running += joining
        longest = max(len(request.tokens) + request.room for request in self.running)
        session.use_graphs(self.graphs, [request.likely_length for request in self.running], longest)
        session.cache.limit(self.cache_bytes, session.architecture, len(self.running))
        self.sampler.join(joining)
        joins, self._has_started = self.drafter.can_join and self._has_started, True
        result = drafted_prefill(session, self.drafter, joining, self.sampler, self.verifier, joins)
        seconds = time.perf_counter() - began
        for request in joining:
            request.result.prefill_seconds, request.result.prefill_requests = seconds, len(joining)
        return [*((request, []) for request in idle), *self._outcome(joining, result)]

    def step(self, is_last_wave: bool) -> Emitted:
        requests = self.running
        for request in requests:
            request.is_last_wave = is_last_wave
        return self._outcome(requests, drafted_step(self.session, self.drafter, requests, self.sampler, self.verifier))

    def release_ended(self) -> None:
        if all(request.room for request in self.running):
            return
        ended = [request for request in self.running if not request.room]
        self.running = [request for request in self.running if request.room]
        for request in ended:
            request.finish("cancelled")  # unless it has a reason already
            hidden = self._hidden.pop(request.index, [])
            if request.conversation and not request.result.sample:
                request.conversation.save(self.session, request.index, [*self.drafter.observed_layers], hidden)
            self.drafter.observe_end(request)
            self.session.release(request.index)

    def _outcome(self, requests: Sequence[Request], result: StepResult) -> Emitted:
        for request, states in zip(requests, result.hidden, strict=False):
            if request.conversation:
                self._hidden.setdefault(request.index, []).append(states)
        emitted = [*zip(requests, result.emitted, strict=True)]
        self.release_ended()
        return emitted

    def _bytes(self, request: Request) -> int:
        return self.session.cache.bytes_for(len(request.tokens) + request.room, self.session.architecture)
