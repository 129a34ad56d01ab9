"""The figures that have targets, and the noise of a ratio. `tables.py` draws them."""

import math

import numpy

from specops.comparison.speedup import LEAST_ROUNDS, paired_speedup

PIECES = 4  # into which answers are cut where there are too few for an interval


def figure(model, what, value, **target):
    """A row of a results file. `value` is a number, alone or with its interval; `target` is `least=` or `most=`."""
    value = [each for each in numpy.atleast_1d(value).tolist() if not math.isnan(each)]
    return {f"{model}: {what}": dict(model=model, what=what, value=value, **target)}


def token_seconds(results):
    """For each token after the prefill, an equal share of its step's time."""
    costs = [(step.cost, len(step.emitted)) for result in results for step in result.history]
    shares = [(_seconds(cost) / cost.requests / count, count) for cost, count in costs]
    return [share for share, count in shares for _ in range(count)]


def _seconds(cost):
    return cost.draft_seconds + cost.target_seconds + cost.observe_seconds


def rate(rounds):
    """Tokens a second. Each round is a list of `token_seconds`."""
    return sum(map(len, rounds)) / seconds if (seconds := sum(map(sum, rounds))) else math.nan


def speedup(ours, theirs):
    """The ratio of their rates, with its 95% interval."""
    pairs = [*zip(ours, theirs, strict=True)]
    if len(pairs) < LEAST_ROUNDS:
        pairs = [each for pair in pairs for each in zip(*(_cut(own, pair) for own in pair), strict=True)]
    return paired_speedup(*([(len(pair[side]), float(sum(pair[side]))) for pair in pairs] for side in (0, 1)))


def _cut(seconds, pair):
    return numpy.array_split(seconds, max(min(PIECES, *map(len, pair)), 1))
