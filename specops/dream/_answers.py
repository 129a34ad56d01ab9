"""The training data: the target's own answers, with what it computed on the way."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specops.drafters.base import NoDrafter
from specops.dream._context import ImageScores, context, mass_and_entropy
from specops.dream._fitting import Example
from specops.dream._network import Config, normalised
from specops.ops.sampling import draw_children
from specops.runtime.admission import admit
from specops.runtime.plan import Attention
from specops.runtime.request import Request
from specops.runtime.session import Session
from specops.runtime.vision import Images

INNER_DEPTH = 0.4  # inner layers are picked from this first part of the target
LIKELY = 8  # tokens at each step that count towards the drafter's vocabulary


class Answer(NamedTuple):
    """Of `n` tokens that the target read, the last `a` are its own and `m` are an image's."""

    tokens: Tensor  # [n]
    features: Tensor  # [n, H]
    inner: Tensor  # [a, H], normalised: the input of the layer whose attention had the least entropy
    likely: Tensor  # [a, LIKELY]
    chances: Tensor  # [a, LIKELY]
    image_places: Tensor  # [m]
    image_features: Tensor  # [m, H]
    image_scores: Tensor  # [m]

    def fits(self, config: Config) -> bool:
        """Whether training can index with it."""
        n, a, m, size = len(self.tokens), len(self.inner), len(self.image_places), config.hidden_size
        shapes = [(n,), (n, size), (a, size), (a, LIKELY), (a, LIKELY), (m,), (m, size), (m,)]
        ranges = (self.tokens, 0, config.vocab_size), (self.likely, -1, config.vocab_size), (self.image_places, 0, n)
        return [each.shape for each in self] == shapes and all(
            not ids.is_floating_point() and ((least <= ids) & (ids < end)).all() for ids, least, end in ranges
        )

    def example(self, embed: Callable[[Tensor], Tensor], fraction: float, device: torch.device) -> Example:
        own = Answer(*(tensor.to(device) for tensor in self))
        images = Images(own.image_places, own.image_features), own.image_scores
        inputs, features = context(embed, own.tokens, own.features, images, fraction)
        rows = torch.arange(len(inputs) - len(own.inner), len(inputs), device=device)
        return Example(inputs, features, rows, inner=own.inner.float())


def inner_layers(layers: int) -> range:
    """Not the first, whose input is the token itself, unless there is no other."""
    return range(min(1, layers - 1), min(max(int(INNER_DEPTH * layers), 2), layers))


class Recorder(NoDrafter):
    """Drafts nothing, so each step has a row for each request. `answers` are those of the last batch."""

    can_join = False

    def __init__(self, model: Any) -> None:
        self.inner = inner_layers(admit(model).depth)
        self.observed_layers = [*self.inner, -1]

    def attach(self, session: Session) -> None:
        self.scores, self.is_prefill = ImageScores(session), True
        self.entropies: list[Tensor] = []
        self.steps: defaultdict[int, list[tuple[Tensor, ...]]] = defaultdict(list)

    def observe_attention(self, seen: Attention) -> None:
        if self.is_prefill:
            self.scores(seen)
        elif seen.layer in self.inner:
            self.entropies.append(mass_and_entropy(seen)[1].mean(1))

    def observe(self, emitted: Sequence[Sequence[int]], logits: Tensor) -> None:
        self.likely, logprobs, _ = draw_children(logits, LIKELY)
        self.chances = logprobs.softmax(1)

    def observe_hidden(self, requests: Sequence[Request], states: Sequence[Tensor]) -> None:
        if self.is_prefill:
            self.prompts = [(request, rows[:, -1].bfloat16()) for request, rows in zip(requests, states, strict=True)]
            self.is_prefill = False
            return
        every, picks = torch.cat(list(states)), torch.stack(self.entropies[-len(self.inner) :]).argmin(0)
        inner = normalised(every[torch.arange(len(every)), picks].float())
        columns = every[:, -1].bfloat16(), inner.bfloat16(), self.likely, self.chances
        for request, row in zip(requests, zip(*columns, strict=True), strict=True):
            self.steps[request.index].append(row)
        self.entropies.clear()

    def answers(self) -> list[Answer]:
        """An answer of one token is left out: the prefill gave that, so it has nothing to draft."""
        return [self._answer(request, features) for request, features in self.prompts if self.steps[request.index]]

    def _answer(self, request: Request, prompt: Tensor) -> Answer:
        features, inner, likely, chances = map(torch.stack, zip(*self.steps[request.index], strict=True))
        tokens, images = torch.tensor(request.tokens[:-1]), request.images
        seen = (
            (images.places, images.features.bfloat16(), self.scores.of(request.index, images))
            if images
            else (tokens[:0], prompt[:0], torch.empty(0, dtype=torch.float32))
        )
        columns = tokens, torch.cat([prompt, features]), inner, likely, chances, *seen
        return Answer(*(column.to("cpu", copy=True) for column in columns))


def feature_moments(answers: Sequence[Answer]) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of each channel, in the answers themselves."""
    sums, count = torch.zeros(2, answers[0].features.shape[1], dtype=torch.float64), 0
    for answer in answers:
        own = answer.features[-len(answer.inner) :].double()
        sums, count = sums + torch.stack([own.sum(0), own.square().sum(0)]), count + len(own)
    mean, squares = sums / count
    variance = (squares - mean.square()).clamp(min=0)
    return mean.float(), (variance + 1e-3 * squares.mean() + 1e-12).sqrt().float()  # a constant channel has none
