"""What a request has given, and what that cost."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from specops.runtime.stats import Stats


class Cost(NamedTuple):
    """Of one step of a whole batch. A GPU runs behind the host, so there `target_seconds` has some of the drafter's."""

    requests: int
    rows: int  # of the target's pass: each request's last token, and the draft tokens
    draft_seconds: float
    target_seconds: float  # the pass, `verify` and the commit
    observe_seconds: float  # in which the drafter learnt the outcome


class Step(NamedTuple):
    """One request's part in a step."""

    tokens: list[int]  # of its tree. Node 0 is the root, its last token
    parents: list[int]
    path: list[int]  # the nodes whose logits gave `emitted`
    emitted: list[int]
    cost: Cost

    @property
    def accepted(self) -> int:
        """How many of the emitted tokens were drafted: all but the bonus token, which a text's end may cut off."""
        return len(self.path) - 1 + ((self.path[-1], self.emitted[-1]) in zip(self.parents, self.tokens, strict=True))


@dataclass(eq=False)
class Generation:
    """One sample of one prompt."""

    tokens: list[int] = field(default_factory=list)  # the new ones, with a stop token or all of a stop string
    steps: int = 0  # target passes after the prefill
    text: str | None = None  # given a tokenizer: without special tokens, and up to a stop string
    finish_reason: str | None = None  # "stop", "length" or "cancelled"; None until it ends
    stop_reason: int | str | None = None  # the stop token or the stop string
    logprobs: list[float] | None = None  # of each token
    top_logprobs: list[dict[int, float]] | None = None  # of the likeliest tokens at each place, falling
    drawn: bool = False  # whether sampled drafts had a say, so that its seed alone does not give this text
    prompt: int = 0  # its index in the call
    sample: int = 0  # which of that prompt's `n`
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of those, the ones that a conversation or another sample had read
    prefill_seconds: float = 0.0  # from its admission to its first token
    prefill_requests: int = 1  # how many shared that time
    history: list[Step] = field(default_factory=list, repr=False)

    @property
    def stats(self) -> Stats:
        """Its counters so far. Those of several results add up."""
        if not self.tokens:
            return Stats()
        tried, accepted = defaultdict[int, int](int), defaultdict[int, int](int)
        passes, seconds = defaultdict[int, float](float), defaultdict[int, float](float)
        for step in self.history:
            passes[step.cost.rows] += 1 / step.cost.requests
            seconds[step.cost.rows] += step.cost.target_seconds / step.cost.requests
            deepest = step.accepted
            for depth, node in enumerate(step.path, 1):
                if node in step.parents:
                    tried[depth] += 1
                    accepted[depth] += depth <= deepest
        emitted = sum(len(step.emitted) for step in self.history)
        return Stats(
            results=1,
            prompt_tokens=self.prompt_tokens,
            prefill_tokens=len(self.tokens) - emitted,
            prefill_seconds=self.prefill_seconds / self.prefill_requests,
            first_token_seconds=self.prefill_seconds,
            tokens=emitted,
            steps=len(self.history),
            draft_tokens=sum(len(step.tokens) - 1 for step in self.history),
            draft_seconds=sum(step.cost.draft_seconds / step.cost.requests for step in self.history),
            target_seconds=sum(seconds.values()),
            observe_seconds=sum(step.cost.observe_seconds / step.cost.requests for step in self.history),
            tried_by_depth=dict(tried),
            accepted_by_depth=dict(accepted),
            passes_by_rows=dict(passes),
            target_seconds_by_rows=dict(seconds),
        )

    def __eq__(self, other: object) -> bool:
        """Timings differ from run to run, so only the tokens and the steps count."""
        return isinstance(other, Generation) and (self.tokens, self.steps) == (other.tokens, other.steps)
