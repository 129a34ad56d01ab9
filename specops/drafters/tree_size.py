"""Chooses how many nodes to verify from what steps of each size have really cost on this machine.

There is no calibration run. A size whose cost is in doubt is tried when it would pay at a hopeful cost, as long as all
that such trials should lose is a small share of the time.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence

from specops.drafters.step_costs import SIZES, StepCosts

RATE_MEMORY = 0.97
TRIAL_SHARE = 0.004
SHORT_JOB_SHARE = 0.001  # of a batch that will end too soon to win much back
HOPE = 2.5  # standard deviations
HORIZON = 128  # tokens. With more room than that, a text's own end decides which request is the last
LEAD_SCALE = 0.3  # times the root of the tokens left: the lead that makes a request e times less likely to be last
STREAK = 3  # good drafts now mean more to come: a sure one counts as so many of those leads
UPSET = 0.1  # the chance that leads mean nothing, as when texts stop early


class TreeSizer:
    def __init__(self) -> None:
        self.costs = StepCosts()
        self.roots = 0
        self.is_short_job = False
        self.is_hopeless = False  # the present step's drafts, which then earn trials no credit
        self.tokens = self.seconds = 0.0  # expected tokens and seconds of recent steps
        self.credit = self.stake = 0.0  # seconds that trials may lose, and that the present one should

    def expect(self, device_type: str, weights_read: Callable[[int], float]) -> None:
        self.costs.expect(device_type, weights_read)

    @property
    def is_timed(self) -> bool:
        return self.costs.largest > 0

    @property
    def rate(self) -> float:
        """Tokens a second in the long run, or 0 if that is not known yet."""
        return self.tokens / self.seconds if self.seconds else 0.0

    def cost(self, rows: int) -> float:
        """In seconds, once it `is_timed`."""
        return self.costs.seconds(rows)

    def record(self, rows: int, seconds: float) -> None:
        size = self._size_for(rows)
        if self.is_timed and not self.is_hopeless:
            # A trial's charge is corrected both ways, as refunds alone would turn noise into credit.
            share = SHORT_JOB_SHARE if self.is_short_job else TRIAL_SHARE
            self.credit += share * seconds + min(max(self.cost(size) - seconds, -self.stake), self.stake)
        self.stake, self.is_hopeless = 0.0, False
        self.costs.record(size, seconds)

    def forget_rate(self) -> None:
        """It depends on the texts, where the timings depend only on the machine."""
        self.tokens = self.seconds = 0.0

    def most_rows(self, roots: int) -> int:
        """At most twice what has been timed, so that one trial cannot cost much."""
        return max(roots, min(2 * max(roots, 2, self.costs.largest), SIZES[-1]))

    def worths(self, rooms: Sequence[int], best_chances: Sequence[float]) -> list[float]:
        """The time that a token of each request saves, over the mean, in a batch of two or more that none will join.

        Each saves a later row. Only those of the request that ends last save a step.
        """
        count, left = len(rooms), [min(room, HORIZON) for room in rooms]
        most, misses = max(*left, 1), 1 - sum(best_chances) / count  # where drafts are good, leads are soon lost
        scale = misses / (LEAD_SCALE * math.sqrt(most))
        odds = [math.exp((own - most) * scale - STREAK * best) for own, best in zip(left, best_chances, strict=True)]
        # The share of a step's cost that is not its rows'.
        fixed = max((self.cost(1) / self.cost(count) * count - 1) / (count - 1), 0)
        total = sum(odds)
        return [1 + fixed * (1 - UPSET) * (each * count / total - 1) for each in odds]

    def choose(self, roots: int, chances: Sequence[float], spent: float = 0.0) -> int:
        """How many of the nodes, whose chances of acceptance are given in falling order, to add to the roots.

        `spent` are the seconds of this step that will not be recorded: those of drafting, if that costs much.
        """
        if roots != self.roots:
            self.roots, self.tokens, self.seconds = roots, 0.0, 0.0
        if not chances and not spent:
            return 0
        # Most steps of a text that copies nothing cannot pay for more experts. It has no gain to spend on trials.
        self.is_hopeless = not spent and chances[0] < roots * self.costs.for_more_experts(roots)
        if self.is_hopeless:
            self._follow_rate(roots, self.cost(roots))
            return 0
        expected = list(itertools.accumulate(chances, initial=float(roots)))
        counts = sorted({0, len(chances), *(size - roots for size in SIZES if 0 < size - roots < len(chances))})
        sizes = [self._size_for(roots + count) for count in counts]
        tokens, costs, options = [expected[count] for count in counts], [*map(self.cost, sizes)], range(len(counts))
        # Time is worth what it earns in the long run, not what it earns in this step: a step with poor drafts should
        # be over quickly, and one with good drafts should take them all.
        rate = self.rate or max(tokens[at] / (costs[at] + spent * self.is_timed) for at in options)
        gains = [tokens[at] / rate - costs[at] for at in options]
        best = max(options, key=gains.__getitem__)
        doubts = self.costs.doubts(sizes, sizes[best])
        affordable = (at for at in options if gains[best] - gains[at] <= max(self.credit, 0))
        at = max(affordable, key=lambda at: tokens[at] / rate - costs[at] * math.exp(-HOPE * doubts[at]))
        self.stake = gains[best] - gains[at]
        self.credit -= self.stake
        self._follow_rate(tokens[at], costs[at] + spent)
        return counts[at]

    def _follow_rate(self, tokens: float, seconds: float) -> None:
        if self.is_timed:
            self.tokens = self.tokens * RATE_MEMORY + tokens
            self.seconds = self.seconds * RATE_MEMORY + seconds

    def _size_for(self, rows: int) -> int:
        """A step with no drafts is a size of its own, so that it can win against the next one up."""
        return rows if rows == self.roots or rows > SIZES[-1] else SIZES[bisect.bisect_left(SIZES, rows)]
