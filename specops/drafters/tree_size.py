"""Chooses how many nodes to verify from what steps of each size have really cost on this machine.

There is no calibration run. A size that lacks recent timings has a wary cost and a hopeful one. It is tried when it
would pay at the hopeful cost, as long as all that such trials could lose at the wary one is a small share of the time.
"""

import bisect
import itertools
import math
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

# Rows in a step, over the whole batch. Kernels like multiples of 4 and 8.
SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
FREE_ROWS = {"cpu": 6, "cuda": 256}  # about where arithmetic starts to cost more than reading the weights
TRUSTED_SAMPLES = 2  # a size's first step may compile a kernel or fault pages in
KEPT_SAMPLES = 7
SHELF_LIFE = 300  # steps
RATE_MEMORY = 0.97
TRIAL_SHARE = 0.01


class TreeSizer:
    def __init__(self) -> None:
        self.timings: defaultdict[int, deque[tuple[int, float]]] = defaultdict(lambda: deque(maxlen=KEPT_SAMPLES))
        self.steps = 0
        self.roots = 0
        self.tokens = self.seconds = 0.0  # expected tokens and seconds of recent steps
        self.credit = 0.0  # seconds that trials may lose
        self.expect("cpu", lambda rows: 1.0)

    def expect(self, device_type: str, weights_read: Callable[[int], float]) -> None:
        """How a step's cost should grow with its rows, until it is timed: more of them may touch more experts."""
        self.prior = lambda rows: math.hypot(FREE_ROWS[device_type] * weights_read(rows), rows)
        self._known: dict[int, float] | None = None

    @property
    def rate(self) -> float:
        """Tokens a second in the long run, or 0 if that is not known yet."""
        return self.tokens / self.seconds if self.seconds else 0.0

    def record(self, rows: int, seconds: float) -> None:
        self.steps, self._known = self.steps + 1, None
        self.credit += TRIAL_SHARE * seconds
        if rows <= SIZES[-1]:
            self.timings[self._size_for(rows)].append((self.steps, seconds))

    def forget_rate(self) -> None:
        """It depends on the texts, where the timings depend only on the machine."""
        self.tokens = self.seconds = 0.0

    def most_rows(self, roots: int) -> int:
        """At most twice what has been timed, so that one trial cannot cost much."""
        return max(roots, min(2 * max([roots, 2, *self.known]), SIZES[-1]))

    def choose(self, roots: int, chances: Sequence[float], spent: float = 0.0) -> int:
        """How many of the nodes, whose chances of acceptance are given in falling order, to add to the roots.

        `spent` are the seconds of this step that will not be recorded: those of drafting, if that costs much.
        """
        if roots != self.roots:
            self.roots, self.tokens, self.seconds = roots, 0.0, 0.0
        if not chances and not spent:
            return 0
        expected = list(itertools.accumulate(chances, initial=float(roots)))
        counts = sorted({0, len(chances), *(size - roots for size in SIZES if 0 < size - roots < len(chances))})
        sizes = [self._size_for(roots + count) for count in counts]
        wary, hopeful = ([self.cost(size, is_hopeful) for size in sizes] for is_hopeful in (False, True))
        # Time is worth what it earns in the long run, not what it earns in this step: a step with poor drafts should
        # be over quickly, and one with good drafts should take them all.
        rate = self.rate or max(
            expected[count] / (cost + spent * bool(self.known)) for count, cost in zip(counts, wary, strict=True)
        )
        gains = [expected[count] / rate - cost for count, cost in zip(counts, wary, strict=True)]
        risks = [max(gains) - gain for gain in gains]
        affordable = (at for at, risk in enumerate(risks) if risk <= self.credit)
        at = max(affordable, key=lambda at: expected[counts[at]] / rate - hopeful[at])
        self.credit -= risks[at]
        if self.known:
            self.tokens = self.tokens * RATE_MEMORY + expected[counts[at]]
            self.seconds = self.seconds * RATE_MEMORY + wary[at] + spent
        return counts[at]

    @property
    def known(self) -> dict[int, float]:
        """The seconds of each size that has recent timings. One that seems dearer than a larger one met noise."""
        if self._known is None:
            self._known, least = {}, math.inf
            for size in sorted(self.timings, reverse=True):
                recent = [seconds for step, seconds in self.timings[size] if step > self.steps - SHELF_LIFE]
                if len(recent) >= TRUSTED_SAMPLES:
                    self._known[size] = least = min(least, statistics.median_low(recent))
        return self._known

    def cost(self, rows: int, is_hopeful: bool = False) -> float:
        """In seconds, once any size is known."""
        known = self.known
        if rows in known or not known:
            return known.get(rows) or self.prior(rows)
        below, above = [size for size in known if size < rows], [size for size in known if size > rows]
        nearest = max(below, default=min(known))
        wary = min([known[nearest] * self.prior(rows) / self.prior(nearest), *map(known.__getitem__, above)])
        if not below:
            return known[nearest] * rows / nearest if is_hopeful else wary
        # The hope is that further rows cost half of what the rows before them did, and the fear that they cost twice.
        earlier = max((size for size in below if 2 * size <= nearest), default=min(below))
        more = (known[nearest] - known[earlier]) / max(nearest - earlier, 1) * (rows - nearest)
        if is_hopeful:
            return min(wary, known[nearest] + more / 2)
        return min(wary, known[nearest] + 2 * more) if earlier < nearest else wary

    def _size_for(self, rows: int) -> int:
        """A step with no drafts is a size of its own, so that it can win against the next one up."""
        return rows if rows == self.roots else SIZES[bisect.bisect_left(SIZES, rows)]
