"""The decoding loop: a prefill, and then speculative steps until every request has ended."""

import collections
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from specops._checks import whole_number
from specops.drafters.base import drafted_prefill, drafted_step
from specops.drafters.controlled import Controlled
from specops.drafters.named import make_drafter
from specops.runtime.admission import admit
from specops.runtime.graphs import Graphs
from specops.runtime.request import Request, Target, make_requests
from specops.runtime.sampler import Sampler
from specops.runtime.sampling import SamplingParams
from specops.runtime.session import Session
from specops.runtime.vision import embed_images, place_images

Runs = Iterator[tuple[int, list[int]]]  # a prompt's index, and new tokens of it


@dataclass
class Generation:
    tokens: list[int] = field(default_factory=list)  # the new ones, with the stop token
    steps: int = 0  # target passes after the prefill


def collect(runs: Iterable[tuple[int, list[int]]], count: int) -> list[Generation]:
    results = [Generation() for _ in range(count)]
    for index, tokens in runs:
        results[index].steps += bool(results[index].tokens)
        results[index].tokens += tokens
    return results


class Decoder:
    """Decodes a transformers language or vision-language model with token trees. It runs one batch at a time.

    Args:
        model: it runs as it is at each call, with its hooks and adapters.
        drafter: "auto" or "recycle" (which need no second model), None (plain decoding), a smaller transformers model,
            or a `Drafter`.
        controller: decides how much is drafted: one of `specops.controllers`, or a list of them.
        share: lets what the drafter learns from one prompt serve all others, in later calls too. That is faster, and
            one prompt's text can then show in another's speed.
        graphs: on a GPU, replays the model's passes as CUDA graphs wherever that is right. `decoder.graphs` counts the
            steps that were, and says why the others were not.
    """

    def __init__(
        self, model: Any, drafter: Any = "auto", *, controller: Any = None, share: bool = False, graphs: bool = True
    ) -> None:
        if not isinstance(graphs, bool):
            raise TypeError(f"graphs must be True or False, got {graphs!r}")
        self.model, self.share, self._runner = model, share, admit(model)
        self.lock = threading.RLock()  # held for a whole `generate`, and for each step of a stream
        self.graphs, self._drafter = Graphs(graphs), make_drafter(drafter)
        if controller is not None:
            self._drafter = Controlled(self._drafter, controller)
        for layer in self._drafter.observed_layers:
            whole_number("each of observed_layers", layer, -self._runner.depth - 1, self._runner.depth)
        self._batch: object = None

    @property
    def vocabulary(self) -> int:
        return admit(self._runner).architecture.vocabulary

    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, sampling: Any = None, **options: Any
    ) -> list[Generation]:
        """Decodes the prompts as one ragged batch. It takes `admit`'s arguments."""
        with self.lock:
            return collect(self.stream(prompts, max_new_tokens, sampling, **options), len(prompts))

    def stream(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, sampling: Any = None, **options: Any
    ) -> Runs:
        """As `generate`, but yields (prompt's index, new tokens) after the prefill and after each step."""
        return self.run(self.admit(prompts, max_new_tokens, sampling, **options))

    def embed_images(self, inputs: Any) -> Tensor:
        """The `[image tokens, H]` features of a processor's output: for several prompts about the same images."""
        return embed_images(admit(self._runner), "inputs", inputs)

    def admit(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        sampling: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        seed: int | Sequence[int] | None = None,
        grammar: Any = None,
        images: Sequence[Any] | None = None,
        use_generation_config: bool = True,
        **options: Any,
    ) -> list[Request]:
        """Checks a call, and gives its requests.

        Args:
            sampling: one for all prompts, or one for each. `options` are its fields, such as `temperature=0.7`.
            seed: a list has one for each prompt, and one number gives each a stream of its own. By default they come
                from torch's generator. A seed gives one text, whatever the batch and the fixed drafts.
            grammar: an XGrammar `CompiledGrammar` for all prompts, or a list with one or None for each.
            images: for each prompt, the processor's output that its tokens came from, `embed_images` of that, or None.
            use_generation_config: if False, options that are left out are off, stop tokens included.
        """
        self._runner = runner = admit(self._runner)
        options |= {"seed": seed, "grammar": grammar, "use_generation_config": use_generation_config}
        requests = make_requests(prompts, max_new_tokens, Target.of(runner), sampling, **options)
        images = [None] * len(requests) if images is None else images
        if not isinstance(images, list | tuple) or len(images) != len(requests):
            got = len(images) if isinstance(images, list | tuple) else type(images).__name__
            raise ValueError(f"images must be a list with an entry for each of the {len(requests)} prompts, got {got}")
        samples: dict[tuple[int, ...], list[Request]] = collections.defaultdict(list)  # by their tokens
        for request, given in zip(requests, images, strict=True):
            request.images = place_images(runner, request.index, request.tokens, given)
            (alike := samples[tuple(request.tokens)]).append(request)
            first = next(each for each in alike if each is request or _have_same_images(each, request))
            request.group = None if self.share else first.group
        return requests

    def run(self, requests: list[Request]) -> Runs:
        """Decodes what `admit` gave. Whoever reads this may end a request early, by setting its `room` to 0."""
        if not (requests := [request for request in requests if request.room]):
            return
        drafter, session = self._drafter, Session(self.model, strict=False)
        sampler = Sampler(requests, session.architecture.vocabulary, session.device)
        with self.lock, torch.inference_mode():
            self._batch = batch = object()
            longest = max(len(request.tokens) + request.room for request in requests)
            session.use_graphs(self.graphs, [request.likely_length for request in requests], longest)
            emitted = drafted_prefill(session, drafter, requests, sampler).emitted
        while requests:
            yield from zip([request.index for request in requests], emitted, strict=True)
            with self.lock, torch.inference_mode():
                ended, requests = [each for each in requests if not each.room], [each for each in requests if each.room]
                if self._batch is not batch:
                    if requests:
                        raise RuntimeError("this stream cannot go on: its Decoder has since started another batch")
                    return
                for request in ended:
                    drafter.observe_end(request)
                    session.release(request.index)
                if requests:
                    emitted = drafted_step(session, drafter, requests, sampler).emitted


def _have_same_images(one: Request, other: Request) -> bool:
    return not one.images or not other.images or torch.equal(one.images.features, other.images.features)
