"""What a loop asks of a drafter, and what it tells it."""

import abc
import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any, Generic, TypeVar

from torch import Tensor

from specops.controllers._base import Controller
from specops.controllers._limits import UNLIMITED, Limits
from specops.runtime.draft import Draft, check_drafts
from specops.runtime.plan import Watcher
from specops.runtime.request import Request
from specops.runtime.result import Cost, Step
from specops.runtime.sampler import Sampler
from specops.runtime.session import Session
from specops.runtime.step import StepResult, Verifier, prefill, speculative_step

State = TypeVar("State")


class Drafter(abc.ABC):
    """Subclass it and write `propose`. Drafts change the speed, and unless they claim to be drawn, never the text."""

    observed_layers: Sequence[int] = ()  # the entries of transformers' `hidden_states` to hand to `observe_hidden`
    observe_attention: Watcher | None = None  # a method that is shown each attention layer of the target's passes
    uses_session = False  # whether `propose` needs the target's session to hold all but each request's last token
    limits: Limits = UNLIMITED  # a controller's, while `propose` runs; drafts that pass them are cut
    controllers: Sequence[Controller] = ()  # likewise, for a drafter that has levels for them to judge

    @property
    def observes_logits(self) -> bool:
        return type(self).observe is not Drafter.observe

    @property
    def can_join(self) -> bool:
        """Not if `start` does something that no `join` was written for. Then new requests wait for a new batch."""
        return "join" in next(vars(kind) for kind in type(self).__mro__ if vars(kind).keys() & {"start", "join"})

    def check_controller(self, controller: Controller) -> None:
        """Raises if it cannot follow that controller."""
        if controller.weigh or controller.go_on:
            raise ValueError(
                f"{controller.name} judges each level of a draft model, and {type(self).__name__} has none: "
                "it needs a specops.ModelDrafter"
            )

    def attach(self, session: Session) -> None:  # noqa: B027
        """Called before each batch's prefill, with the target's session. Each request is there under its index."""

    def start(self, requests: Sequence[Request]) -> None:
        """Called once a batch, after its first prefill, with those requests. By default they just join."""
        self.join(requests)

    def join(self, requests: Sequence[Request]) -> None:  # noqa: B027
        """Called after the prefill of requests that join a running batch."""

    @abc.abstractmethod
    def propose(self, requests: Sequence[Request]) -> Sequence[Draft]:
        """A draft for each of the unfinished requests."""

    def prefetch(self, logits: Tensor) -> None:  # noqa: B027
        """Gets `observe`'s logits, maybe with padding after them, so that a copy to the host can share the one wait."""

    def observe_paths(self, paths: Sequence[Sequence[int]]) -> None:  # noqa: B027
        """Each request's accepted nodes, before `observe`: 0 is its last token, and `i + 1` its draft's token `i`."""

    def observe(self, emitted: Sequence[Sequence[int]], logits: Tensor) -> None:  # noqa: B027
        """What came of the last proposal: each request's new tokens, and `[nodes, V]` logits.

        Request by request, the rows are the target's after its last token, then after each of its draft tokens.
        """

    def observe_hidden(self, requests: Sequence[Request], states: Sequence[Tensor]) -> None:  # noqa: B027
        """The `observed_layers` of the target at each request's prompt, and after each step at its accepted path.

        Each is `[tokens, len(observed_layers), H]`, and ends at the token before the request's last.
        """

    def observe_rollback(self, requests: Sequence[Request], kept: Sequence[int]) -> None:  # noqa: B027
        """Called when it drafts for a draft model, whose texts have changed after their first `kept` tokens."""

    def observe_end(self, request: Request) -> None:  # noqa: B027
        """Called once for each request that ends, after all else that is told of it."""


class NoDrafter(Drafter):
    def propose(self, requests: Sequence[Request]) -> Sequence[Draft]:
        return [Draft()] * len(requests)


class Wrapper(Drafter):
    """Hands every hook to the drafter inside it."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter, self.uses_session = drafter, drafter.uses_session
        self.observed_layers, self.observe_attention = drafter.observed_layers, drafter.observe_attention

    @property
    def can_join(self) -> bool:
        return super().can_join and self.drafter.can_join

    def check_controller(self, controller: Controller) -> None:
        self.drafter.check_controller(controller)

    def attach(self, session: Session) -> None:
        self.drafter.attach(session)

    def start(self, requests: Sequence[Request]) -> None:
        self.drafter.start(requests)

    def join(self, requests: Sequence[Request]) -> None:
        self.drafter.join(requests)

    def propose(self, requests: Sequence[Request]) -> Sequence[Draft]:
        return propose_under(self.drafter, requests, self.limits, self.controllers)

    def prefetch(self, logits: Tensor) -> None:
        self.drafter.prefetch(logits)

    def observe_paths(self, paths: Sequence[Sequence[int]]) -> None:
        self.drafter.observe_paths(paths)

    def observe(self, emitted: Sequence[Sequence[int]], logits: Tensor) -> None:
        self.drafter.observe(emitted, logits)

    def observe_hidden(self, requests: Sequence[Request], states: Sequence[Tensor]) -> None:
        self.drafter.observe_hidden(requests, states)

    def observe_rollback(self, requests: Sequence[Request], kept: Sequence[int]) -> None:
        self.drafter.observe_rollback(requests, kept)

    def observe_end(self, request: Request) -> None:
        self.drafter.observe_end(request)


class Learnt(Generic[State]):
    """What a drafter learns: one state for all who share, and a copy of it for each other group while that runs."""

    def __init__(self, shared: State) -> None:
        self.shared = self.first = shared  # `first` is that of the last batch's first request
        self.clear()

    def clear(self) -> None:
        self.states: dict[int | None, State] = {}
        self.members = Counter[int | None]()

    def join(self, requests: Sequence[Request]) -> None:
        is_first = not self.members
        self.members.update(request.group for request in requests)
        for group in {request.group for request in requests} - self.states.keys():
            self.states[group] = self.shared if group is None else copy.deepcopy(self.shared)
        self.first = self[requests[0]] if is_first else self.first

    def leave(self, request: Request) -> None:
        self.members[request.group] -= 1
        if not self.members[request.group]:
            del self.members[request.group], self.states[request.group]

    def __getitem__(self, request: Request) -> State:
        return self.states[request.group]


def check_running(running: Mapping[int, Request], requests: Sequence[Request]) -> None:
    if any(running.get(request.index) is not request for request in requests):
        raise RuntimeError("this drafter has since started another batch: give each Decoder one of its own")


def depths_for(requests: Sequence[Request], limits: Limits) -> list[int]:
    """How deep each request's tree may be."""
    return [min(each.room - 1, most) for each, most in zip(requests, limits.depths(len(requests)), strict=True)]


def propose_under(
    drafter: Drafter, requests: Sequence[Request], limits: Limits, controllers: Sequence[Controller]
) -> Sequence[Draft]:
    """The drafter's proposal, cut to the limits."""
    drafter.limits, drafter.controllers = limits, controllers
    try:
        proposed = drafter.propose(requests)
    finally:  # it may serve other decoders too
        drafter.limits, drafter.controllers = UNLIMITED, ()
    check_drafts(proposed, len(requests))
    if limits == UNLIMITED:
        return proposed
    drafts = limits.cut(proposed)
    if drafter.observes_logits and any(before is not after for before, after in zip(proposed, drafts, strict=True)):
        raise ValueError(
            f"{type(drafter).__name__} observes a row of logits for each draft token, so the loop cannot cut its "
            "drafts to a controller's limits: let its propose return self.limits.cut(drafts)"
        )
    return drafts


def drafted_prefill(
    session: Session,
    drafter: Drafter,
    requests: Sequence[Request],
    sampler: Sampler,
    verifier: Verifier | None = None,
    joins: bool = False,
) -> StepResult:
    """The prefill of a new batch, or of requests that join one, with the drafter looking on."""
    if not joins:
        drafter.attach(session)
    options: dict[str, Any] = {"hidden": drafter.observed_layers, "watcher": drafter.observe_attention}
    result = prefill(session, requests, sampler, verifier, **options)
    tell = drafter.join if joins else drafter.start
    tell(requests)
    if result.hidden:
        drafter.observe_hidden(requests, result.hidden)
    return result


def drafted_step(
    session: Session, drafter: Drafter, requests: Sequence[Request], sampler: Sampler, verifier: Verifier | None = None
) -> StepResult:
    """A speculative step on the drafter's proposal. The drafter is told the outcome, and each result its cost."""
    options: dict[str, Any] = {"hidden": drafter.observed_layers, "watcher": drafter.observe_attention}
    began, lengths = perf_counter(), [len(request.tokens) for request in requests]
    drafts, drafted = drafter.propose(requests), perf_counter()
    if lengths != [len(request.tokens) for request in requests]:
        raise ValueError(f"{type(drafter).__name__} has changed a request's tokens: let it work on a copy")
    result = speculative_step(session, requests, drafts, sampler, verifier, prefetch=drafter.prefetch, **options)
    verified = perf_counter()
    drafter.observe_paths(result.paths)
    drafter.observe(result.emitted, result.logits)
    if result.hidden:
        drafter.observe_hidden(requests, result.hidden)
    cost = Cost(len(requests), len(result.logits), drafted - began, verified - drafted, perf_counter() - verified)
    drawn = any(draft.drawn_from for draft in drafts)
    for request, tree, path, run in zip(requests, result.trees, result.paths, result.emitted, strict=True):
        request.result.drawn |= drawn and request.sampling.temperature > 0
        request.result.steps += 1
        request.result.history.append(Step(*tree, path, run.copy(), cost))
    return result
