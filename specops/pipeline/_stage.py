"""What a stage does next, given what it last heard from the others. There are no clocks, threads or tensors here.

Stages share no commands, only their texts. A later stage's text overrules an earlier one's, and an earlier one's is a
draft wherever it goes on from a later one's. So a message that is late, lost or stale can only waste a pass.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

MAX_STAGES = 8
MAX_WINDOW = 64
MAX_BRANCHES = 16


@dataclass(frozen=True)
class Job:
    """One prompt. Jobs are numbered from 1."""

    number: int
    prompt: list[int]
    limit: int  # the longest that the text may get, with the prompt
    window: int  # the most drafts that a pass verifies
    branches: int = 0
    seed: int = 0
    stops: list[int] = field(default_factory=list)
    sampling: dict[str, Any] = field(default_factory=dict)  # the fields of `SamplingParams`, as JSON has them
    sample: int = 0  # above 0, the last job had the same prompt

    def ends(self, length: int, token: int) -> bool:
        """Whether a text of that length is over, if that is its last token."""
        return length >= self.limit or (length > len(self.prompt) and token in self.stops)


class Choice(NamedTuple):
    token: int
    runner_up: int = -1  # none
    doubt: float = 0.0  # the chance, as the stage sees it, that the token is overruled
    logprob: float = 0.0  # these two if the job asks for them
    top_logprobs: Sequence[tuple[int, float]] = ()


class Branch(NamedTuple):
    """The first `at` tokens of a stage's text, then these."""

    at: int
    tokens: list[int]


@dataclass(frozen=True)
class State:
    """All that a stage tells the others. Each replaces the one before. The default says "loaded, and idle"."""

    job: int = 0
    text: list[int] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)
    wanted: int = 0  # drafts past this length would be too many for its next pass
    follows: int = 0  # how much of the last stage's text it has seen


class Engine(Protocol):
    """A model. Its choice after a text depends on nothing but that text and the job."""

    def start(self, job: Job) -> None: ...

    def advance(self, text: list[int], drafts: list[int]) -> list[Choice]:
        """One pass: the drafts that it agrees with, and then a token of its own."""

    def fork(self, text: list[int], branches: list[Branch]) -> list[Choice]:
        """One pass: the token after each branch."""


class Work(NamedTuple):
    rows: int
    run: Callable[[], None]
    drafts: Sequence[int] = ()  # that it verifies


class Stage:
    """Call `plan`, send `state` to the others, do the work if there is any, and repeat."""

    def __init__(self, index: int, count: int, job: Job, engine: Engine) -> None:
        self.index, self.last, self.job, self.engine = index, count - 1, job, engine
        self.text = job.prompt  # replaced and never changed, as states share it
        self.choices: dict[int, Choice] = {}  # by position
        self.branches: dict[int, list[Choice]] = {}  # by the position at which they leave the text
        self.wanted = self.follows = 0
        engine.start(job)

    @property
    def is_over(self) -> bool:
        return self.job.ends(len(self.text), self.text[-1])

    def state(self) -> State:
        return State(self.job.number, self.text, [*map(self._branch, self.branches)], self.wanted, self.follows)

    def plan(self, states: Mapping[int, State]) -> Work | None:
        """None if there is nothing to do until another state comes."""
        states = {index: state for index, state in states.items() if state.job == self.job.number}
        if self.index == self.last:
            self.follows = len(self.text)
            return None if self.is_over else self._verification(states)
        if self.last not in states:
            return None
        self.follows, leader = len(states[self.last].text), self._leader(states)
        self._follow(leader.text)
        if len(self.text) < leader.wanted and not self.is_over:
            return self._verification(states)
        self.wanted = len(self.text) + self.job.window
        return self._branching(len(leader.text))

    def _leader(self, states: Mapping[int, State]) -> State:
        """The nearest later stage that is not behind or against those after it. So a dead one soon stops counting."""
        leader = states[self.last]
        for index in range(self.last - 1, self.index, -1):
            if index in states and _extends(states[index].text, leader.text):
                leader = states[index]
        return leader

    def _follow(self, settled: list[int]) -> None:
        """Rolls back if it must, onto a branch if one foresaw the correction."""
        if _extends(self.text, settled):
            self.branches = {at: branch for at, branch in self.branches.items() if at >= len(settled)}
            return
        text, self.choices = settled, {}
        for at, branch in self.branches.items():
            if _extends(foreseen := self.text[:at] + self._branch(at).tokens, settled):
                text, self.choices = foreseen, dict(enumerate(branch, at))
        self.text, self.branches = text, {}

    def _verification(self, states: Mapping[int, State]) -> Work:
        known = len(self.text)
        offer = next((text for text in self._offers(states) if len(text) > known and _extends(text, self.text)), [])
        drafts = offer[known : min(known + self.job.window, self.job.limit - 1)]
        self.wanted = known + len(drafts) + 1 + self.job.window

        def run() -> None:
            text = self.text.copy()
            for choice in self.engine.advance(self.text, drafts):
                self.choices[len(text)] = choice
                text.append(choice.token)
                if self.job.ends(len(text), choice.token):
                    break
            self.text = text

        return Work(1 + len(drafts), run, drafts)

    def _offers(self, states: Mapping[int, State]) -> Iterator[list[int]]:
        """The stage before comes first. If it has nothing, for whatever reason, the one before it stands in."""
        for index in sorted((index for index in states if index < self.index), reverse=True):
            state = states[index]
            yield state.text
            yield from (state.text[:at] + tokens for at, tokens in state.branches)

    def _branching(self, settled: int) -> Work | None:
        """Adds a token to the branches of the likeliest corrections, until each fills a window."""
        chances, reached = {}, 1.0
        for at in range(settled, len(self.text)):
            choice = self.choices.get(at)
            if choice and choice.runner_up >= 0:
                chances[at], reached = reached * choice.doubt, reached * (1 - choice.doubt)
        growing = []
        for at in sorted(chances, key=chances.__getitem__, reverse=True)[: self.job.branches]:
            branch = self.branches.setdefault(at, [Choice(self.choices[at].runner_up)])
            if len(branch) <= self.job.window and not self.job.ends(at + len(branch), branch[-1].token):
                growing.append(self._branch(at))

        def run() -> None:
            for (at, _), choice in zip(growing, self.engine.fork(self.text, growing), strict=True):
                self.branches[at].append(choice)

        return Work(len(growing), run) if growing else None

    def _branch(self, at: int) -> Branch:
        return Branch(at, [choice.token for choice in self.branches[at]])


def _extends(text: list[int], start: list[int]) -> bool:
    return text[: len(start)] == start
