"""A prompt's answer, and where answers go."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass, field

from specops.cli.prompts import Prompt
from specops.runtime.result import Generation
from specops.runtime.stats import Stats

Numbered = Iterator[tuple[int, Prompt]]


@dataclass
class Answer:
    """It may wait long for its turn, so it keeps neither its prompt nor its requests."""

    index: int
    label: dict[str, object]  # what the output needs of the prompt
    samples: list[Generation] = field(default_factory=list)
    stats: dict[int, Stats] = field(default_factory=dict)  # of the samples that have ended
    longest_stop: int = 0  # of its stop strings, in characters
    error: str | None = None

    @property
    def is_complete(self) -> bool:
        return len(self.stats) == len(self.samples)


class Output(abc.ABC):
    """It is handed the answers in the order of their prompts."""

    takes_logprobs = True
    failures = 0

    def resume(self, prompts: Numbered) -> None:  # noqa: B027
        """Takes from `prompts` those that an earlier run has answered."""

    @abc.abstractmethod
    def label(self, index: int, prompt: Prompt) -> dict[str, object]: ...

    def begin(self) -> None:  # noqa: B027
        """Called when the model is ready."""

    def show(self, answer: Answer) -> None:  # noqa: B027
        """Called after each pass, with the next answer as far as it has come."""

    @abc.abstractmethod
    def write(self, answer: Answer) -> None: ...

    @abc.abstractmethod
    def summarize(self) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...
