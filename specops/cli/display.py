"""Shows text as it is decoded, and how fast it came."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from specops._messages import inert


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
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.text = ""
        self.shown = 0

    def __call__(self, tokens: list[int]) -> None:
        self.text = self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        ready = self.text.rstrip("\ufffd")  # a character may be split over tokens
        print(inert(ready[self.shown :]), end="", flush=True)
        self.shown = max(self.shown, len(ready))

    def end(self) -> None:
        print(inert(self.text[self.shown :]), flush=True)
