"""Chooses how many nodes to verify from what steps of each size have really cost on this machine.

There is no calibration run. A size that lacks recent timings is assumed to be cheap, so it gets tried, and timed, just
when it might pay.
"""

import bisect
import itertools
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence

# Rows in a step, over the whole batch. Kernels like multiples of 4 and 8.
SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
TRUSTED_SAMPLES = 2  # a size's first step may compile a kernel or fault pages in
KEPT_SAMPLES = 7
SHELF_LIFE = 300  # steps
RATE_MEMORY = 0.97


class TreeSizer:
    def __init__(self) -> None:
        self.timings: defaultdict[int, deque[tuple[int, float]]] = defaultdict(lambda: deque(maxlen=KEPT_SAMPLES))
        self.steps = 0
        self.roots = 0
        self.tokens = self.seconds = 0.0  # expected tokens and seconds of recent steps

    def record(self, rows: int, seconds: float) -> None:
        self.steps += 1
        if rows <= SIZES[-1]:
            self.timings[self._size_for(rows)].append((self.steps, seconds))

    def forget_rate(self) -> None:
        """It depends on the texts, where the timings depend only on the machine."""
        self.tokens = self.seconds = 0.0

    def most_rows(self, roots: int) -> int:
        """At most twice what has been timed, so that one trial cannot cost much."""
        timed = [size for size in self.timings if len(self._recent(size)) >= TRUSTED_SAMPLES]
        return max(roots, min(2 * max([roots, 2, *timed]), SIZES[-1]))

    def choose(self, roots: int, chances: Sequence[float]) -> int:
        """How many of the nodes, whose chances of acceptance are given in falling order, to add to the roots."""
        if roots != self.roots:
            self.roots, self.tokens, self.seconds = roots, 0.0, 0.0
        if not chances:
            return 0
        expected = list(itertools.accumulate(chances, initial=float(roots)))
        costs = self._costs()
        counts = sorted({0, len(chances), *(size - roots for size in SIZES if 0 < size - roots < len(chances))})
        options = [(count, expected[count], costs[self._size_for(roots + count)]) for count in counts]
        # Time is worth what it earns in the long run, not what it earns in this step: a step with poor drafts should
        # be over quickly, and one with good drafts should take them all.
        rate = self.tokens / self.seconds if self.seconds else max(tokens / cost for _, tokens, cost in options)
        count, tokens, cost = max(options, key=lambda option: option[1] - rate * option[2])
        if self.steps >= TRUSTED_SAMPLES:
            self.tokens, self.seconds = self.tokens * RATE_MEMORY + tokens, self.seconds * RATE_MEMORY + cost
        return count

    def _size_for(self, rows: int) -> int:
        """A step with no drafts is a size of its own, so that it can win against the next one up."""
        return rows if rows == self.roots else SIZES[bisect.bisect_left(SIZES, rows)]

    def _recent(self, size: int) -> list[float]:
        return [seconds for step, seconds in self.timings.get(size, ()) if step > self.steps - SHELF_LIFE]

    def _costs(self) -> dict[int, float]:
        sizes = sorted({*SIZES, self.roots})
        samples = {size: self._recent(size) for size in sizes}
        known = {size: statistics.median_low(times) for size, times in samples.items() if len(times) >= TRUSTED_SAMPLES}
        if not known:
            return dict.fromkeys(sizes, 1.0)
        costs = {size: known.get(size) or _hopeful_cost(size, known) for size in sizes}
        for smaller, larger in zip(sizes[-2::-1], sizes[::-1], strict=False):
            costs[smaller] = min(costs[smaller], costs[larger])
        return costs


def _hopeful_cost(size: int, known: dict[int, float]) -> float:
    """For an untimed size: further rows are assumed to cost half of what the rows before them did."""
    below = [timed for timed in known if timed < size]
    if not below:
        return known[min(known)] * size / min(known)
    last = below[-1]
    earlier = max((timed for timed in below if 2 * timed <= last), default=below[0])
    slope = max(known[last] - known[earlier], 0) / max(last - earlier, 1)
    return known[last] + slope / 2 * (size - last)
