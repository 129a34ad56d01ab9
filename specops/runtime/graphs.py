"""Replays a model's passes as CUDA graphs, each padded to one of a few sizes.

Only the pass is captured. `verify` and the commit are launched while it runs, so any option of theirs costs no graph.
"""

import bisect
import dataclasses
import itertools
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specops.ops.tree import tree_mask
from specops.runtime.architecture import Architecture
from specops.runtime.cache import Cache
from specops.runtime.capture import CannotCapture, Capturer
from specops.runtime.plan import Attention, Plan
from specops.runtime.recurrent import LevelScans, Scans
from specops.runtime.replayable import Snapshot, why_eager
from specops.runtime.runner import Pass, Runner, Scored

DEVICES = ("cuda",)
# Up to about 128 rows a pass only reads the weights, so padding is free. Past the last, launches hide behind the work.
ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024)
LEAST_PAGES, MOST_PAGES = 128, 4096  # in a row of the page table, unless a text has more
SPARE_PAGES = 2  # for a GPU's wide trees near a text's end: a cache that grows loses its graphs
# A capture costs as much as many steps, and padding to SHARED_ROWS a small part of one. So smaller passes share
# that size's graph, and a size gets its own only after PATIENCE of them.
SHARED_ROWS, PATIENCE = 64, 256


class Size(NamedTuple):
    rows: int
    words: int  # of the mask
    requests: int
    pages: int


class Graphs:
    """A model's CUDA graphs, and the cache that they write. Both are kept from batch to batch.

    Attributes:
        replays: how many steps were replayed.
        eager: how many were not, by the reason.
        captures: how many graphs have been made.
        shares: whether small passes share one graph at first, which pays if their sizes vary.
    """

    def __init__(self, enabled: bool = True, shares: bool = True) -> None:
        self.shares = shares
        self.enabled, self.replays, self.captures, self.eager = enabled, 0, 0, Counter[str]()
        self._reason: str | None = None  # why no pass of this batch is replayed
        self.clear()

    @property
    def are_used(self) -> bool:
        """In this batch."""
        return self._cache is not None

    def clear(self) -> None:
        """Frees the graphs and the cache. The next batch makes them again."""
        self._graphs: dict[Any, Graph | str] = {}  # or why there is none
        self._passes = Counter[Size]()  # since those were dropped
        self._capturer: Capturer | None = None
        self._snapshot: Snapshot | None = None
        self._cache: Cache | None = None
        self._held: Any = None  # the memory that the graphs read and write

    @property
    def cache_bytes(self) -> int:
        return sum(each.nbytes for each in (*self._cache.tensors(), *self._cache.states.values())) if self._cache else 0

    def spare_pages(self, device: torch.device) -> int:
        """The most that `start` adds to a batch's cache."""
        return SPARE_PAGES if self.enabled and device.type in DEVICES else 0

    def start(self, runner: Runner, lengths: Sequence[int]) -> Cache:
        """An empty cache for a batch whose texts will likely get these lengths."""
        if not self.enabled:
            self._reason = "graphs=False"
        else:
            self._reason = why_eager(runner) if runner.device.type in DEVICES else "the model is not on a GPU"
        snapshot = None if self._reason else Snapshot(runner)
        if not (snapshot and self._snapshot and snapshot.is_like(self._snapshot)):
            self.clear()
        cache = self._cache or Cache(runner.device)
        cache.reset(lengths, SPARE_PAGES if snapshot else 0)
        self._snapshot, self._cache = snapshot, cache if snapshot else None
        self._requests = self._pages = 0
        return cache

    def expect(self, runner: Runner, requests: int, longest: int) -> None:
        """Compiles the kernels of each size that such a batch may need, by a pass of nothing but padding."""
        if (cache := self._cache) is None:
            return
        # Requests that end stay as padding, and so need no other graph.
        self._requests = max(self._requests, power_of_two(requests))
        pages = power_of_two(max(cache.pages_for(longest + ROWS[-1]), LEAST_PAGES))
        self._pages = max(self._pages, min(pages, MOST_PAGES))
        if torch.is_autocast_enabled(runner.device.type):
            return
        for fewest, rows in zip((0, *ROWS), ROWS, strict=False):
            least = fewest // self._requests + 1  # nodes in the largest tree
            for size in {self._size(rows, words) for words in range(-(-least // 32), -(-rows // 32) + 1)}:
                if size not in runner.architecture.warmed:
                    plan = Inputs(size, runner.device).plan(cache, runner.architecture.is_recurrent)
                    Pass(runner, plan).run(rows=plan.tokens[:1])
                    runner.architecture.warmed.add(size)

    def sharing(self, architecture: Architecture) -> tuple[int, int]:
        """The shared graph's rows, and for how many more steps a slightly better tree would not repay a capture."""
        rows = _shared_rows(architecture) if self.are_used and self.shares else 0
        return rows, PATIENCE - self.replays if rows else 0

    def replay(self, runner: Runner, plan: Plan, rows: Tensor | None, hidden: list[int], head: bool) -> Scored | None:
        """What `Pass.run` would give, or None if the pass must run eagerly."""
        graph = self._reason or self._why_not(plan) or self._graph_for(runner, plan, hidden, head)
        if isinstance(graph, str):
            self.eager[graph] += 1
            return None
        self.replays += 1
        return graph.replay(plan, rows)

    def _why_not(self, plan: Plan) -> str | None:
        if plan.cache is not self._cache:
            return "the graphs were cleared during the batch"
        if len(plan.tokens) > ROWS[-1]:
            return f"a pass has more than {ROWS[-1]} rows"
        if plan.images:
            return "a pass reads images"
        if isinstance(plan.scans, LevelScans):
            return "a recurrent draft model reads each level with those before it"
        return "autocast is on" if torch.is_autocast_enabled(plan.cache.device.type) else None

    def _size(self, rows: int, words: int, requests: int = 0, pages: int = 0) -> Size:
        rows = ROWS[bisect.bisect_left(ROWS, rows)]
        return Size(rows, *map(power_of_two, (words, max(requests, self._requests), max(pages, self._pages))))

    def _graph_for(self, runner: Runner, plan: Plan, hidden: list[int], head: bool) -> "Graph | str":
        assert self._snapshot
        held = plan.cache.page_count, plan.cache.slot_count, self._snapshot.addresses_now()
        if held != self._held:  # the cache has grown, or a weight has moved
            self._graphs, self._passes, self._capturer, self._held = {}, Counter(), None, held
        most = max(end - start for start, end in itertools.pairwise(plan.bounds))
        words = -(-most // 32) if plan.mask is None else plan.mask.shape[1]
        size = self._size(len(plan.tokens), words, *plan.block_table.shape)
        self._passes[size] += 1
        if self.shares and self._passes[size] <= PATIENCE and size.rows <= (rows := _shared_rows(runner.architecture)):
            size = size._replace(rows=rows, words=max(size.words, rows // 32))
        key = size, head, bool(plan.watcher), *hidden
        if key not in self._graphs:
            self._capturer = self._capturer or Capturer(runner.device)
            try:
                self._graphs[key] = Graph(self._capturer, size, runner, plan, hidden, head)
                self.captures += 1
            except CannotCapture as reason:
                self._graphs[key] = str(reason)
            except RuntimeError as error:  # if the pass itself is at fault, running it eagerly raises this again
                self.clear()
                self._reason = f"a capture failed: {' '.join(str(error.__context__ or error).split()):.200}"
                warnings.warn(f"specops runs this batch without CUDA graphs, as {self._reason}", stacklevel=2)
                return self._reason
        return self._graphs[key]


class Inputs:
    """The tensors that a graph reads. At first all rows and all requests are padding."""

    def __init__(self, size: Size, device: torch.device) -> None:
        self.size = rows, words, requests, pages = size
        self.zeros = torch.zeros(rows, dtype=torch.int64, device=device)
        self.absent = self.zeros.new_full([requests], -1)
        self.columns = torch.cat([self.zeros, self.zeros, self.zeros.new_zeros(requests + 1), *[self.absent] * 3])
        self.mask = self.zeros.new_zeros(rows, words, dtype=torch.int32)
        self.table = self.mask.new_zeros(requests, pages)

    def load(self, plan: Plan) -> None:
        rows, requests = len(plan.tokens), len(plan.sequences)
        zeros, absent = self.zeros[rows:], self.absent[requests:]
        parts = [plan.tokens, zeros, plan.positions, zeros, plan.cu_nodes, plan.cu_nodes[-1:].expand(len(absent))]
        parts += plan.prefix_lens, absent, plan.append_at, absent, plan.scans.slots if plan.scans else plan.prefix_lens
        torch.cat([*parts, absent], out=self.columns)
        self.table[:requests, : plan.block_table.shape[1]] = plan.block_table
        mask = tree_mask(plan.parents, plan.cu_nodes, 32 * self.size.words)[0] if plan.mask is None else plan.mask
        if mask.shape[1] < self.size.words:
            self.mask.zero_()
        self.mask[:rows, : mask.shape[1]] = mask

    def plan(self, cache: Cache, is_recurrent: bool) -> Plan:
        rows, _, requests, _ = self.size
        tokens, positions, cu_nodes, *by_request = self.columns.split([rows, rows, requests + 1, *[requests] * 3])
        prefix_lens, append_at, slots = by_request
        scans = Scans(slots, prefix_lens == 0) if is_recurrent else None
        # A pass reads neither the sequences' names, nor their bounds, nor the parents.
        return Plan(
            cache, (), [], tokens, positions, tokens, cu_nodes, self.mask, self.table, prefix_lens, append_at, scans
        )


class Graph:
    """One captured pass."""

    def __init__(
        self, capturer: Capturer, size: Size, runner: Runner, plan: Plan, hidden: list[int], head: bool
    ) -> None:
        self.inputs = inputs = Inputs(size, runner.device)
        inputs.load(plan)

        def run() -> tuple[Scored, list[Attention]]:
            seen: list[Attention] = []
            padded = inputs.plan(plan.cache, bool(plan.scans))

            def note(attention: Attention) -> None:
                seen.append(attention._replace(plan=padded))  # its own would make a cycle, and keep the cache alive

            watched = dataclasses.replace(padded, watcher=note) if plan.watcher else padded
            return Pass(runner, watched).run(None, hidden, head), seen

        self.graph, (self.scored, self.seen) = capturer.capture(run)

    def replay(self, plan: Plan, rows: Tensor | None) -> Scored:
        """Whatever the caller may keep is copied, as the next replay overwrites it."""
        self.inputs.load(plan)
        self.graph.replay()
        (logits, hidden, padded), count = self.scored, len(plan.tokens)
        if plan.scans and padded.scans:  # for the commit, which comes before any other pass
            plan.scans.calls = padded.scans.calls
        for _, layer, q, keys, lse, options in self.seen:
            if "windows" in options:
                options = options | {"windows": options["windows"][:count].clone()}
            plan.watcher(Attention(plan, layer, q[:count].clone(), keys, lse[:count].clone(), options))  # type: ignore[misc]
        logits = logits[:count].clone() if rows is None else logits.index_select(0, rows)
        return Scored(logits, None if hidden is None else hidden[:count].clone(), plan)


def _shared_rows(architecture: Architecture) -> int:
    if architecture.experts:  # padding would read more of them
        return 0
    return SHARED_ROWS // 2 if architecture.is_recurrent else SHARED_ROWS  # scans are quickest on a mask of one word


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
