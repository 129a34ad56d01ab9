"""What a step of each size costs on this machine, learnt from the steps themselves by a Kalman filter.

A step's time moves by a fifth with the machine's load and the texts' lengths, which is more than neighbouring sizes
differ. So the log of the seconds is a level that drifts, plus a curve over the log of the rows that hardly does.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy
from numpy.typing import NDArray

# Rows in a step, over the whole batch. Kernels like multiples of 4 and 8.
SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
FREE_ROWS = {"cpu": 6, "cuda": 256}  # about where arithmetic starts to cost more than reading the weights
SLOPE_DOUBT = 0.35  # how far the curve's slope may be from the expected one: 0 is free rows, and 1 a step for each
SMOOTHNESS = 1.0  # the distance, in log rows, over which slopes are alike
SHELF_LIFE = 300  # steps
DRIFT = 0.4  # of the level in a step, relative to the noise
FIRST_NOISE, LEAST_NOISE, NOISE_GAIN = 0.07, 0.01, 0.1

Floats = NDArray[numpy.float64]
_KNOTS = numpy.log(SIZES)
_MIDDLES = (_KNOTS[1:] + _KNOTS[:-1]) / 2
_FIRST_DOUBT = numpy.pad(SLOPE_DOUBT**2 * numpy.exp(-abs(_MIDDLES[:, None] - _MIDDLES) / SMOOTHNESS), (1, 0))


@functools.lru_cache(maxsize=SIZES[-1])
def _terms(rows: int) -> Floats:
    """What the level, and each slope, counts for in the log of the seconds."""
    return numpy.concatenate([[1], (math.log(rows) - _KNOTS[:-1]).clip(0, numpy.diff(_KNOTS))])


class StepCosts:
    def __init__(self) -> None:
        self.largest = 0  # that has been timed
        self._met: set[int] = set()
        self._state = numpy.zeros(len(SIZES))  # the level, then how far each slope is from the expected one
        self._covariance, self._noise = _FIRST_DOUBT.copy(), FIRST_NOISE**2
        self._covariance[0, 0] = 100
        self.expect("cpu", lambda rows: 1.0)

    def expect(self, device_type: str, weights_read: Callable[[int], float]) -> None:
        """How a step's cost should grow with its rows: more of them may touch more experts."""
        self._expected = lambda rows: math.hypot(FREE_ROWS[device_type] * weights_read(rows), rows)
        self._slopes = numpy.diff(numpy.log([*map(self._expected, SIZES)])) / numpy.diff(_KNOTS)

    def record(self, rows: int, seconds: float) -> None:
        is_first = rows not in self._met
        self._met.add(rows)
        # A size's first step may compile a kernel or fault pages in, so it counts only if it is quick.
        if seconds <= 0 or (is_first and not (self.largest and seconds < self.seconds(rows))):
            return
        self.largest, terms = max(self.largest, rows), _terms(rows)
        self._covariance += (_FIRST_DOUBT - self._covariance) / SHELF_LIFE
        self._covariance[0, 0] += DRIFT**2 * self._noise
        gain = self._covariance @ terms
        error, variance = math.log(seconds / self.seconds(rows)), terms @ gain + self._noise
        surprise = error**2 / variance
        self._noise = max(self._noise * (1 + NOISE_GAIN * (min(surprise, 9) - 1)), LEAST_NOISE**2)
        variance *= max(1, math.sqrt(surprise) / 2)  # a stall counts for no more than two deviations
        self._state += gain * error / variance
        self._covariance -= numpy.outer(gain, gain) / variance
        self._state[1:] = self._state[1:].clip(min=-self._slopes)  # more rows never cost less

    def seconds(self, rows: int) -> float:
        """In no unit, until a step has been timed."""
        return self._expected(rows) * math.exp(_terms(rows) @ self._state)

    def doubts(self, sizes: Sequence[int], beside: int) -> list[float]:
        """The standard deviation of the log of each size's cost over that of `beside`."""
        terms = numpy.array([*map(_terms, sizes)]) - _terms(beside)
        return numpy.sqrt((terms @ self._covariance * terms).sum(1).clip(min=0)).tolist()
