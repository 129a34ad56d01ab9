"""How fast results came, and why: counters that add up."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Stats:
    """Counters of one result, or with `+` and `sum`, of several.

    A pass of the target serves a whole batch, and each of its requests counts an equal share of it. So no sum has a
    pass twice. All but the first five counters are of the steps, which follow the prefill and its token.
    """

    results: int = 0  # those that have a token
    prompt_tokens: int = 0
    prefill_tokens: int = 0  # the new ones that the prefill gave
    prefill_seconds: float = 0.0
    first_token_seconds: float = 0.0  # each result's whole wait, and not a share
    tokens: int = 0
    steps: int = 0
    draft_tokens: int = 0
    draft_seconds: float = 0.0
    target_seconds: float = 0.0
    observe_seconds: float = 0.0
    tried_by_depth: dict[int, int] = field(default_factory=dict)  # steps that reached a draft token there, from 1
    accepted_by_depth: dict[int, int] = field(default_factory=dict)
    passes_by_rows: dict[int, float] = field(default_factory=dict)
    target_seconds_by_rows: dict[int, float] = field(default_factory=dict)

    def __add__(self, other: "Stats") -> "Stats":
        if not isinstance(other, Stats):
            return NotImplemented
        return Stats(*map(_added, vars(self).values(), vars(other).values()))

    def __radd__(self, other: int) -> "Stats":
        return self if other == 0 else NotImplemented  # what `sum` starts with

    def __str__(self) -> str:
        if not self.steps:
            return "no steps after the prefill"
        return f"{self.tokens_per_step:.2f} tokens a step, {self.tokens_per_second:.1f} tokens a second"

    @property
    def seconds(self) -> float:
        return self.draft_seconds + self.target_seconds + self.observe_seconds

    @property
    def passes(self) -> float:
        """The steps of whole batches."""
        return sum(self.passes_by_rows.values())

    @property
    def tokens_per_second(self) -> float:
        """Of whole batches, after the first token. Like the other ratios, it is NaN if nothing was counted."""
        return _ratio(self.tokens, self.seconds)

    @property
    def tokens_per_step(self) -> float:
        """For one request."""
        return _ratio(self.tokens, self.steps)

    @property
    def time_to_first_token(self) -> float:
        """The mean, in seconds from admission."""
        return _ratio(self.first_token_seconds, self.results)

    @property
    def accepted_tokens(self) -> int:
        return sum(self.accepted_by_depth.values())

    @property
    def acceptance_by_depth(self) -> dict[int, float]:
        """How often a step went on at each depth, of the times that it got there and had a draft token to try."""
        return {depth: self.accepted_by_depth[depth] / tried for depth, tried in sorted(self.tried_by_depth.items())}

    @property
    def pass_seconds_by_rows(self) -> dict[int, float]:
        """The target's mean time for a step of a whole batch, by the rows that it scored."""
        return {rows: self.target_seconds_by_rows[rows] / count for rows, count in sorted(self.passes_by_rows.items())}


def _added(one: Any, other: Any) -> Any:
    if isinstance(one, dict):
        return {key: one.get(key, 0) + other.get(key, 0) for key in one | other}
    return one + other


def _ratio(amount: float, count: float) -> float:
    return amount / count if count else math.nan
