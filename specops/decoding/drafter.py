"""What the loop asks of a drafter."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from specops.decoding.request import Request


@dataclass(frozen=True)
class Draft:
    """Guesses at what follows a request's last token.

    `parents[i]` is the index in `tokens` of the guess that `tokens[i]` follows, below `i`; or -1 if it follows the
    last token itself. Without `parents`, the guesses are a chain.
    """

    tokens: Sequence[int] = ()
    parents: Sequence[int] | None = None


class Drafter(abc.ABC):
    """Subclass it and write `propose`. Drafts change the speed, never the text."""

    def start(self, requests: Sequence[Request]) -> None:  # noqa: B027
        """Called once a batch, after the prefill, with all its requests."""

    @abc.abstractmethod
    def propose(self, requests: Sequence[Request]) -> Sequence[Draft]:
        """A draft for each of the unfinished requests."""

    def observe(self, emitted: Sequence[Sequence[int]], logits: Tensor) -> None:  # noqa: B027
        """What came of the last proposal: each request's new tokens, and `[nodes, V]` logits.

        Request by request, the rows are the target's after its last token, then after each of its guesses.
        """


class NoDrafter(Drafter):
    def propose(self, requests: Sequence[Request]) -> Sequence[Draft]:
        return [Draft()] * len(requests)
