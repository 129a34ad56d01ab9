"""What a step of each size costs on this machine: a prior, which csrc/host/cost_filter.h corrects by each real step."""

import functools
import math
from collections.abc import Callable, Sequence

from specops import _host

# Rows in a step, over the whole batch. Kernels like multiples of 4 and 8.
SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
FREE_ROWS = {"cpu": 6, "cuda": 256}  # about where arithmetic starts to cost more than reading the weights


class StepCosts:
    def __init__(self) -> None:
        self.largest = 0  # that has been timed
        self._met: set[int] = set()
        self._filter = _host.CostFilter(SIZES)
        self.expect("cpu", lambda rows: 1.0)

    def expect(self, device_type: str, weights_read: Callable[[int], float]) -> None:
        """How a step's cost should grow with its rows: more of them may touch more experts."""
        self._expected = functools.cache(lambda rows: math.hypot(FREE_ROWS[device_type] * weights_read(rows), rows))
        self._more_weights = functools.cache(lambda rows: weights_read(rows + 1) / weights_read(rows))
        self._by_size = [*map(self._expected, SIZES)]

    def record(self, rows: int, seconds: float) -> None:
        is_first = rows not in self._met
        self._met.add(rows)
        # A size's first step may compile a kernel or fault pages in, so it counts only if it is quick.
        if seconds <= 0 or (is_first and not (self.largest and seconds < self.seconds(rows))):
            return
        self.largest = max(self.largest, rows)
        self._filter.record(rows, seconds / self._expected(rows), self._by_size)

    def seconds(self, rows: int) -> float:
        """In no unit, until a step has been timed."""
        return self._expected(rows) * self._filter.ratio(rows)

    def for_more_experts(self, rows: int) -> float:
        """The share of a step's time that one more row's experts add: none in a dense model, and at most as timed."""
        return min(self._more_weights(rows), self.seconds(rows + 1) / self.seconds(rows)) - 1

    def doubts(self, sizes: Sequence[int], beside: int) -> list[float]:
        """The standard deviation of the log of each size's cost over that of `beside`."""
        return [self._filter.doubt(size, beside) for size in sizes]
