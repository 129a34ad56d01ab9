"""A paged KV cache that grows on demand, and the recurrent states beside it. Forks share pages until they write."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from specops.runtime.architecture import Architecture
from specops.runtime.huge_pages import HUGE_PAGE, in_huge_pages
from specops.runtime.transfer import send

PAGE_SIZE = 64


class Saved(NamedTuple):
    """A copy of one sequence's part of a cache."""

    pages: dict[int, tuple[Tensor, ...]]
    states: dict[int, Tensor]


class Cache:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.layers: dict[int, tuple[Tensor, ...]] = {}  # keys and values, each [pages, PAGE_SIZE, heads, dim]
        self.states: dict[int, Tensor] = {}  # float32 [slots, ...], by scan
        self.page_count = self.slot_count = 0
        self.most_pages = 2**31  # where growth pauses
        self.free: list[int] = []
        self.pages: defaultdict[Hashable, list[int]] = defaultdict(list)  # by sequence
        self.sharers: Counter[int] = Counter()  # of a page, besides its first owner
        self.slots: dict[Hashable, int] = {}

    def reserve(self, lengths: Sequence[int], spare_pages: int = 0) -> None:
        """Makes room for sequences of these lengths, and a tree for each: growing later copies the cache."""
        self._grow_pages(sum(map(self.pages_for, lengths)) + spare_pages)
        self._grow_slots(len(lengths))

    def reset(self, lengths: Sequence[int], spare_pages: int = 0) -> None:
        """Forgets every sequence, and reserves. Its tensors stay where they are if they are large enough."""
        for sequence in {*self.pages, *self.slots}:
            self.release(sequence)
        if sum(map(self.pages_for, lengths)) + spare_pages > self.page_count:
            self.layers.clear()
        if len(lengths) > self.slot_count:
            self.states.clear()
        self.reserve(lengths, spare_pages)

    def pages_for(self, length: int) -> int:
        return length // PAGE_SIZE + 2

    def page_bytes(self, architecture: Architecture) -> int:
        return PAGE_SIZE * architecture.token_bytes

    def bytes_for(self, length: int, architecture: Architecture) -> int:
        return self.pages_for(length) * self.page_bytes(architecture) + architecture.state_bytes

    def limit(self, size: int, architecture: Architecture, sequences: int) -> None:
        """Makes room for that many states, and lets the pages grow ahead of need only within `size` bytes."""
        self._grow_slots(sequences if architecture.state_bytes else 0)
        left = size - self.slot_count * architecture.state_bytes
        self.most_pages = left // max(self.page_bytes(architecture), 1)

    def block_table(self, sequences: Sequence[Hashable], starts: Sequence[int], ends: Sequence[int]) -> Tensor:
        """Gives each sequence pages up to its end. Those that it will write, from its start on, are its alone."""
        rows = [self.pages[sequence] for sequence in sequences]
        for row, start, end in zip(rows, starts, ends, strict=True):
            for place in range(start // PAGE_SIZE, len(row)) if self.sharers else ():
                if self.sharers[shared := row[place]]:
                    row[place] = self._take_page()
                    self.sharers -= Counter([shared])
                    for cache in self.tensors():
                        cache[row[place]] = cache[shared]
            while len(row) * PAGE_SIZE < end:
                row.append(self._take_page())
        width = max(map(len, rows))
        return send([row + [0] * (width - len(row)) for row in rows], self.device, torch.int32)

    def slot(self, sequence: Hashable) -> int:
        if sequence not in self.slots:
            if len(self.slots) == self.slot_count:
                self._grow_slots(self.slot_count * 3 // 2 + 1)
            taken = set(self.slots.values())
            self.slots[sequence] = next(slot for slot in itertools.count() if slot not in taken)
        return self.slots[sequence]

    def fork(self, sequence: Hashable, into: Hashable, length: int) -> None:
        self.release(into)
        self.pages[into] = self.pages[sequence][: -(-length // PAGE_SIZE)]
        self.sharers.update(self.pages[into])
        if sequence in self.slots:
            slot = self.slot(into)
            for state in self.states.values():
                state[slot] = state[self.slots[sequence]]

    def save(self, sequence: Hashable, length: int) -> Saved:
        pages = send(self.pages[sequence][: -(-length // PAGE_SIZE)], self.device)
        return Saved(
            {number: tuple(cache[pages] for cache in caches) for number, caches in self.layers.items()},
            {number: state[self.slots[sequence]].clone() for number, state in self.states.items()},
        )

    def load(self, sequence: Hashable, saved: Saved, length: int) -> None:
        self.release(sequence)
        pages = self.block_table([sequence], [0], [length])[0].long()
        for number, own in saved.pages.items():
            for cache, rows in zip(self.layer(number, own), own, strict=True):
                cache[pages] = rows[: len(pages)]
        for number, state in saved.states.items():
            slot = self.slot(sequence)
            self.state(number, state.shape)[slot] = state

    def release(self, sequence: Hashable) -> None:
        pages = self.pages.pop(sequence, [])
        self.free += [page for page in pages if not self.sharers[page]]
        self.sharers -= Counter(pages)
        self.slots.pop(sequence, None)

    def layer(self, number: int, rows: Iterable[Tensor], dtype: torch.dtype | None = None) -> tuple[Tensor, ...]:
        """A layer's caches, made on first use to hold such rows, by default in their own type."""
        if number not in self.layers:
            self.layers[number] = tuple(self._empty(each, dtype) for each in rows)
        return self.layers[number]

    def state(self, number: int, shape: Sequence[int]) -> Tensor:
        """Made on first use, and never cleared: a sequence's first pass is `fresh`."""
        if number not in self.states:
            self.states[number] = torch.empty(self.slot_count, *shape, dtype=torch.float32, device=self.device)
        return self.states[number]

    def tensors(self) -> list[Tensor]:
        return [cache for caches in self.layers.values() for cache in caches]

    def _empty(self, like: Tensor, dtype: torch.dtype | None) -> Tensor:
        # Head by head within a page, so that attention reads long runs.
        shape, dtype = (self.page_count, like.shape[-2], PAGE_SIZE, like.shape[-1]), dtype or like.dtype
        is_large = like.is_cpu and math.prod(shape) * dtype.itemsize >= 2 * HUGE_PAGE
        return (in_huge_pages([shape], dtype)[0] if is_large else like.new_empty(shape, dtype=dtype)).transpose(1, 2)

    def _take_page(self) -> int:
        if not self.free:
            wanted = self.page_count * 3 // 2 + 1
            self._grow_pages(min(wanted, self.most_pages) if self.page_count < self.most_pages else wanted)
        return self.free.pop()

    def _grow_pages(self, count: int) -> None:
        used, self.page_count = self.page_count, max(count, self.page_count)
        self.free += range(count - 1, used - 1, -1)
        for number in list(self.layers) if count > used else ():
            old = self.layers.pop(number)
            for larger, cache in zip(self.layer(number, old), old, strict=True):
                larger[:used] = cache

    def _grow_slots(self, count: int) -> None:
        used, self.slot_count = self.slot_count, max(count, self.slot_count)
        for number in list(self.states) if count > used else ():
            old = self.states.pop(number)
            self.state(number, old.shape[1:])[:used] = old
