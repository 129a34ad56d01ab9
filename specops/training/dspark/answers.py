"""What is kept of the target's answers, and the batches that are cut from them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from specops.drafters.base import NoDrafter
from specops.ops.sampling import draw_children
from specops.runtime.request import Request
from specops.runtime.session import Session

LIKELY = 32  # tokens of each of the target's distributions
WINDOW = 32  # positions that the drafter attends to
SPAN = 32  # successive roots in an example, which share the work on their context


class Answer(NamedTuple):
    """Of the last `n` tokens that the target read, `a` are its own, and up to `WINDOW` are the prompt's."""

    tokens: Tensor  # [n]
    states: Tensor  # [n, layers * H]
    likely: Tensor  # [a, LIKELY], after each of its own
    chances: Tensor  # [a, LIKELY]

    def fits(self, vocabulary: int, width: int) -> bool:
        n, a = self.tokens.numel(), self.likely.numel() // LIKELY
        if [each.shape for each in self] != [(n,), (n, width), (a, LIKELY), (a, LIKELY)] or not 0 < a < n:
            return False
        ranges = (self.tokens, 0), (self.likely, -1)
        return all(ids.dtype == torch.int64 and least <= ids.min() <= ids.max() < vocabulary for ids, least in ranges)

    def starts(self) -> list[int]:
        """Of spans that cover it. The last overlaps the one before, which wastes less than padding."""
        return [max(0, min(start, len(self.likely) - SPAN)) for start in range(0, len(self.likely), SPAN)]

    def span(self, start: int, block_size: int) -> "Spans":
        first = len(self.tokens) - len(self.likely) + start
        context, ahead = torch.arange(first - WINDOW, first + SPAN), torch.arange(first, first + SPAN + block_size - 1)
        last = len(self.tokens) - 1
        read = ahead.clamp(max=last)
        own = read - first + start
        chances = self.chances[own] * (ahead <= last)[:, None]
        return Spans(self.states[context.clamp(0, last)], context >= 0, self.tokens[read], self.likely[own], chances)


class Spans(NamedTuple):
    """An example, or a stack of them. `m` counts the roots, and the tokens after the last that its block reaches."""

    states: Tensor  # [WINDOW + SPAN, layers * H]: the first root's is at WINDOW
    is_text: Tensor  # [WINDOW + SPAN]: false before the text's start
    tokens: Tensor  # [m]
    likely: Tensor  # [m, LIKELY]
    chances: Tensor  # [m, LIKELY]: 0 past the answer's end


class Recorder(NoDrafter):
    """Drafts nothing, so each step has a row for each request. `answers` are those of the last batch."""

    def __init__(self, layers: Sequence[int]) -> None:
        self.observed_layers = layers

    def attach(self, session: Session) -> None:
        self.prompts: dict[int, tuple[Request, Tensor]] = {}
        self.steps: defaultdict[int, list[tuple[Tensor, ...]]] = defaultdict(list)
        self.vocabulary = session.architecture.vocabulary

    def observe(self, emitted: Sequence[Sequence[int]], logits: Tensor) -> None:
        likely, logprobs, _ = draw_children(logits[:, : self.vocabulary], LIKELY)
        self.likely, self.chances = likely.cpu(), logprobs.exp().cpu()

    def observe_hidden(self, requests: Sequence[Request], states: Sequence[Tensor]) -> None:
        for row, (request, own) in enumerate(zip(requests, states, strict=True)):
            kept = own[-WINDOW:].flatten(1).to("cpu", torch.bfloat16, copy=True)
            if request.index in self.prompts:
                self.steps[request.index].append((kept[0], self.likely[row], self.chances[row]))
            else:
                self.prompts[request.index] = request, kept

    def answers(self) -> list[Answer]:
        """An answer of one token is left out: the prefill gave that, so it has nothing to draft."""
        return [self._answer(*self.prompts[index]) for index in sorted(self.steps)]

    def _answer(self, request: Request, prompt: Tensor) -> Answer:
        states, likely, chances = map(torch.stack, zip(*self.steps[request.index], strict=True))
        states = torch.cat([prompt, states])
        return Answer(torch.tensor(request.tokens[-len(states) - 1 : -1]), states, likely, chances)
