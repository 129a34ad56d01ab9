"""Shows text as it is decoded, and how fast it came."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from specops._messages import inert
from specops.runtime.text import decode


@dataclass
class Speed:
    """Of the steps after the prefill."""

    tokens: int = 0
    steps: int = 0
    seconds: float = 0.0

    def __add__(self, other: "Speed") -> "Speed":
        return Speed(self.tokens + other.tokens, self.steps + other.steps, self.seconds + other.seconds)

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds

    def __str__(self) -> str:
        if not self.steps:
            return "no steps after the prefill"
        return f"{self.tokens / self.steps:.2f} tokens a step, {self.rate:.1f} tokens a second"


@dataclass
class Timer:
    """Is handed each pass's tokens, the prefill's first. The time spent showing them is not counted."""

    show: Callable[[list[int]], None] = lambda tokens: None
    tokens: list[int] = field(default_factory=list)
    speed: Speed = field(default_factory=Speed)
    since: float = 0.0

    def add(self, run: list[int]) -> None:
        if self.tokens:
            self.speed += Speed(len(run), 1, time.perf_counter() - self.since)
        self.tokens += run
        self.show(self.tokens)
        self.since = time.perf_counter()

    def follow(self, stream: Iterable[tuple[int, list[int]]]) -> "Timer":
        for _, run in stream:
            self.add(run)
        return self


class Printer:
    """The last `held` characters wait, since they may turn out to begin a stop string."""

    def __init__(self, tokenizer: Any, held: int = 0) -> None:
        self.tokenizer, self.held = tokenizer, held
        self.text = ""
        self.tokens = self.shown = 0

    def __call__(self, tokens: list[int]) -> None:
        if len(tokens) == self.tokens:
            return
        self.text, self.tokens = decode(self.tokenizer, tokens), len(tokens)
        ready = max(len(self.text.rstrip("\ufffd")) - self.held, self.shown)  # a character may be split over tokens
        print(inert(self.text[self.shown : ready]), end="", flush=True)
        self.shown = ready

    def end(self, text: str | None = None) -> None:
        """`text` is the whole, if that is not what the tokens spell."""
        print(inert((self.text if text is None else text)[self.shown :]), flush=True)
