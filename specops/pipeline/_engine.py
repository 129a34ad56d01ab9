"""A transformers model as a stage's engine: one text in a paged cache, which may be rolled back or forked."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from specops._library import MAX_VOCABULARY
from specops.drafters.levels import readable
from specops.ops.sampling import draw_children
from specops.pipeline._stage import Branch, Choice, Job
from specops.reference import noise
from specops.runtime.admission import admit
from specops.runtime.draft import Draft
from specops.runtime.loading import load_tokenizer
from specops.runtime.request import Request, Target, filters
from specops.runtime.sampler import Sampler
from specops.runtime.sampling import FILTERS, SamplingParams
from specops.runtime.session import Session, shared_length
from specops.runtime.step import prefill, speculative_step


class ModelEngine:
    def __init__(self, model: Any, is_last: bool) -> None:
        self.runner, self.is_last = admit(model), is_last
        self.target = Target.of(self.runner)
        self.vocabulary = self.target.vocabulary
        self.job: Any = None
        if self.runner.architecture.is_recurrent and not is_last:
            raise ValueError("it is recurrent, so it cannot be rolled back: it can only be the last stage")

    def start(self, job: Job) -> None:
        # The last stage's penalties and biases decide the text. The others need only its noise and its filters.
        options = {name: value for name, value in job.sampling.items() if self.is_last or name in FILTERS}
        sampling = SamplingParams(logit_bias=dict(options.pop("logit_bias", ())), **options)
        tokenizer = None if sampling.json_schema is None else self.tokenizer
        self.request = Request(
            0, job.prompt, len(job.prompt), job.limit - len(job.prompt), sampling, job.seed,
            vocabulary=self.vocabulary, tokenizer=tokenizer,
        )  # fmt: skip
        is_sample = job.sample and self.job and self.job.prompt == job.prompt
        self.job, self.controls = job, filters([self.request], self.runner.device)
        if not is_sample or self.runner.switching:  # otherwise the prompt's cache serves again
            self.session = Session(self.runner, strict=False)
            self.session.cache.reserve([self.request.likely_length])
            self.session.rollback(0, 0)

    @functools.cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.runner.inner.name_or_path)

    @torch.inference_mode()
    def advance(self, text: list[int], drafts: list[int]) -> list[Choice]:
        session, root = self.session, len(text) - 1
        # Models that share a tokenizer may pad their vocabularies differently.
        drafts = [*itertools.takewhile(lambda token: 0 <= token < self.vocabulary, drafts)]
        request = dataclasses.replace(self.request, tokens=self._readable(text), room=len(drafts) + 1)
        sampler = Sampler([request], self.vocabulary, session.device)
        session.rollback(0, shared_length(session.tokens[0], request.tokens))
        try:
            step = speculative_step(session, [request], [Draft(drafts)], sampler) if session.tokens[0] else None
            (tokens,), _, logits, *_ = step or prefill(session, [request], sampler)
        except FloatingPointError:
            raise _unusable(len(request.tokens)) from None
        if request.result.logprobs and request.result.top_logprobs:
            asked = zip(tokens, request.result.logprobs, request.result.top_logprobs, strict=True)
            return [Choice(token, logprob=logprob, top_logprobs=[*top.items()]) for token, logprob, top in asked]
        if self.is_last or not self.job.branches:
            return [*map(Choice, tokens)]
        ranked = self._choices(logits[: len(tokens)], [*range(root, root + len(tokens))])
        return [c if c.token == token else Choice(token) for c, token in zip(ranked, tokens, strict=True)]

    @torch.inference_mode()
    def fork(self, text: list[int], branches: list[Branch]) -> list[Choice]:
        """Each branch is a fork of the text, so a pass reads only the tokens that are new."""
        texts = {("branch", place): self._readable(text[:at] + tokens) for place, (at, tokens) in enumerate(branches)}
        for name, own in texts.items():
            if self.session.tokens.get(name) != own[:-1]:
                self.session.fork(0, name)
        return self._choices(self.session.sync(texts).logits, [len(own) - 1 for own in texts.values()])

    def _choices(self, logits: Tensor, positions: list[int]) -> list[Choice]:
        """The best two after the token at each position, under the noise that every stage adds there."""
        controls = {name: column.expand(len(positions)) for name, column in self.controls.items()}
        if controls:
            roots = self.session.tensor(positions)
            controls |= {"positions": roots, "depths": torch.zeros_like(roots)}
        pairs, logprobs, _ = (result.cpu() for result in draw_children(logits, 2, **controls))
        choices = []
        for position, pair, scores in zip(positions, pairs, logprobs, strict=True):
            if pair[0] < 0:
                raise _unusable(position + 1)
            if controls:
                key = noise.stream_key(self.job.seed % 2**64, position, noise.FIXED, 0)
                scores = (scores + noise.gumbel(key, pair)) * self.job.sampling["temperature"]
            doubt = float(scores.softmax(0)[1])
            choices.append(Choice(int(pair[0]), int(pair[1]), 0.0 if math.isnan(doubt) else doubt))
        return choices

    def _readable(self, tokens: list[int]) -> list[int]:
        return readable(tokens, MAX_VOCABULARY, self.runner)


def _unusable(length: int) -> FloatingPointError:
    return FloatingPointError(f"its logits hold a NaN, or nothing finite, after {length} tokens")
