"""What the published drafters share: they follow the target's hidden states, and cut their candidates to trees."""

import abc
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specops._library import MAX_POSITIONS
from specops.drafters.base import Drafter, check_running, depths_for
from specops.drafters.published.checkpoint import Checkpoint
from specops.drafters.published.passes import Passes
from specops.drafters.shapes import Grown
from specops.ops.candidates import tree_select
from specops.ops.warm_up import shrinking_sizes, warm_up
from specops.runtime.cache import Cache
from specops.runtime.draft import DeviceDrafts, Draft, owners_of
from specops.runtime.plan import Plan
from specops.runtime.request import Request
from specops.runtime.session import Session
from specops.runtime.transfer import send

TREES = ("best", "chain", "sampled")
NODES = {"cpu": 6, "cuda": 32}  # of a tree, unless they are given or measured
MOST_NODES = 256


class PublishedDrafter(Drafter):
    """A subclass sets `observed_layers` and `depth`, and writes `candidates`."""

    depth: int  # the most levels that it drafts
    reach = MAX_POSITIONS  # how many of the target's last states a draft depends on

    def __init__(self, checkpoint: Checkpoint, *, tree: str = "best", nodes: int | None = None) -> None:
        self.name, self.tree, self.device = checkpoint.name, tree, checkpoint.target.device
        self.nodes = nodes
        self.passes, self._target = Passes(self.device), _sizes(checkpoint.target.inner)
        self._running: dict[int, Request] = {}
        self._unread: dict[int, tuple[int, Tensor]] = {}  # the first's position, and the target's states from there
        self._warmed: set[tuple[bool, int]] = set()  # whether greedy, and the batch's size
        self._have_joined = False

    @abc.abstractmethod
    def candidates(self, requests: Sequence[Request], depth: int, nodes: int) -> Grown:
        """For trees of up to that depth and size. Unless sampled, the scores are the log-chances of their paths."""

    def attach(self, session: Session) -> None:
        if _sizes(session.runner.inner) != self._target:
            raise ValueError(f"the drafter {self.name} was loaded for another target, or on another device or type")
        are_used = bool(session.graphs and session.graphs.are_used)
        self._use_graphs = are_used and not torch.is_autocast_enabled(self.device.type)

    def start(self, requests: Sequence[Request]) -> None:
        self._running, self._unread = {}, {}
        self.passes.start([request.likely_length for request in requests], self._use_graphs)
        self.join(requests)

    def join(self, requests: Sequence[Request]) -> None:
        self._running |= {request.index: request for request in requests}
        self._have_joined = True

    def observe_hidden(self, requests: Sequence[Request], states: Sequence[Tensor]) -> None:
        self.note_unread(requests, states)
        if self._have_joined and self._use_graphs:
            self._warm_up(requests)
        self._have_joined = False

    def _warm_up(self, requests: Sequence[Request]) -> None:
        """Compiles what the batch's drafts will need, as it and their trees shrink."""
        count = len(self._running)
        sizes = shrinking_sizes(count)
        for is_greedy, request in {not each.sampling.temperature: each for each in requests if each.room}.items():
            if new := {size for size in sizes if (is_greedy, size) not in self._warmed}:
                with self.passes.rehearsing(count):
                    warm_up(functools.partial(self._rehearse, request), new)
                self._warmed |= {(is_greedy, size) for size in new}

    def _rehearse(self, request: Request) -> None:
        """A tree for each size of the head's tiles. The first real draft stores the same keys again."""
        unread = self._unread[request.index]
        for nodes in (17, 33, max(self.nodes or 0, 65)):
            self.candidates([request], min(self.depth, nodes - 1), nodes)
            self._unread[request.index] = unread

    def note_unread(self, requests: Sequence[Request], states: Sequence[Tensor]) -> None:
        for request, rows in zip(requests, states, strict=True):
            first = len(request.tokens) - 1 - len(rows)
            start, earlier = self._unread.get(request.index, (first, rows))
            if start < first:
                first, rows = start, torch.cat([earlier[: first - start], rows])
            if (extra := len(rows) - self.reach) > 0:  # a view would keep a whole prompt's states
                first, rows = first + extra, rows[extra:].clone() if extra > self.reach else rows[extra:]
            self._unread[request.index] = first, rows

    def observe_rollback(self, requests: Sequence[Request], kept: Sequence[int]) -> None:
        raise ValueError(f"{self.name} cannot draft for a draft model: give it to a Decoder directly")

    def observe_end(self, request: Request) -> None:
        self.passes.cache.release(request.index)
        self._running.pop(request.index, None)
        self._unread.pop(request.index, None)

    def take_unread(self, requests: Sequence[Request], cache: Cache | None = None) -> tuple[Plan, Tensor]:
        """The positions that the target has kept since the last call, as chains, and its `[T, layers * H]` states.

        The plan's token at position `t` is the text's at `t + 1`, so each chain ends in its request's last token.
        """
        check_running(self._running, requests)
        firsts, states = zip(*(self._unread.pop(request.index) for request in requests), strict=True)
        chains = {
            request.index: (request.tokens[first + 1 :], [*range(-1, len(rows) - 1)])
            for request, first, rows in zip(requests, firsts, states, strict=True)
        }
        joined = torch.cat(states).flatten(1)
        plan = Plan.of(cache or self.passes.cache, chains, firsts, MAX_POSITIONS)
        return plan, joined.float() if joined.is_cpu else joined

    def propose(self, requests: Sequence[Request]) -> Sequence[Draft]:
        limits, depths = self.limits, depths_for(requests, self.limits)
        nodes = min(self.nodes or (self.depth + 1 if self.tree == "chain" else NODES[self.device.type]), limits.nodes)
        if (depth := min(self.depth, nodes - 1, max(depths))) < 1:
            return [Draft()] * len(requests)
        grown = self.candidates(requests, depth, nodes)
        if grown.distributions is not None and limits.budget < len(requests) * (nodes - 1):
            raise ValueError(
                'Limits.budget keeps the likeliest tokens, which would bias sampled ones: pass tree="best"'
            )
        scores = within(grown, depths, depth)
        tokens, parents, cu_nodes, source = tree_select(
            scores, grown.tokens, grown.parents, nodes, batch_budget=limits.budget
        )
        if grown.distributions is None:
            return DeviceDrafts(tokens, parents, cu_nodes)
        rows = owners_of(torch.arange(len(source), device=self.device), cu_nodes), source.long().clamp(min=0)
        ids, weights = grown.distributions
        return DeviceDrafts(tokens, parents, cu_nodes, (ids[rows], weights[rows]))


def within(grown: Grown, depths: list[int], depth: int) -> Tensor:
    """The scores of candidates that are up to `depth` deep, without those below their own request's depth."""
    if min(depths) >= depth:
        return grown.scores
    parents = grown.parents.long()
    levels = torch.zeros_like(parents)
    for _ in range(depth):
        levels = (levels.gather(1, parents.clamp(min=0)) + 1) * (parents >= 0)
    return grown.scores.masked_fill(levels > send(depths, levels.device)[:, None], -math.inf)


def _sizes(model: Any) -> tuple[Any, ...]:
    config = model.config.get_text_config(decoder=True)
    dtype = None if model.device.type == "cpu" else model.dtype
    return config.hidden_size, config.vocab_size, config.num_hidden_layers, model.device, dtype
