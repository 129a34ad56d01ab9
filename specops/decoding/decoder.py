"""The decoding loop: requests are read as there is room for them, and take speculative steps until they end."""

import collections
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from specops._checks import for_each_prompt, whole_number
from specops.decoding.batch import Batch, Queue
from specops.decoding.memory import default_cache_bytes
from specops.drafters.controlled import Controlled
from specops.drafters.named import make_drafter
from specops.runtime.admission import admit
from specops.runtime.conversation import Conversation
from specops.runtime.graphs import Graphs
from specops.runtime.request import Request, Target, make_requests
from specops.runtime.result import Generation
from specops.runtime.sampling import SamplingParams
from specops.runtime.session import Session
from specops.runtime.step import Verifier
from specops.runtime.vision import embed_images, place_images
from specops.runtime.weights import quantize_model

Runs = Iterator[tuple[int, list[int]]]  # a result's index, and new tokens of it
MAX_BATCH, UNLIMITED = 256, 2**63 - 1


class Decoder:
    """Decodes a transformers language or vision-language model with token trees. It runs one batch at a time.

    Args:
        model: it runs as it is at each call, with its hooks and adapters.
        drafter: "auto", "self" or "recycle" (which need no second model), None (plain decoding), a smaller
            transformers model, a `Drafter`, or what `load_drafter` takes: "mtp", a folder or a name.
        controller: decides how much is drafted: one of `specops.controllers`, or a list of them.
        share: lets what the drafter learns from one prompt serve all others, in later calls too. That is faster, and
            one prompt's text can then show in another's speed.
        graphs: on a GPU, replays the model's passes as CUDA graphs wherever that is right. `decoder.graphs` counts the
            steps that were, and says why the others were not.
        tokenizer: the model's. Stop strings and JSON schemas need it, and with it each result has its `text`.
        max_batch: the most requests that run at once; 256 by default. The others join as these end.
        cache_bytes: the most that the running requests' cache may take. By default, half of the memory that is left.
        weights: "int8" or "int4" decodes `quantize_model`'s copy of the model as it is now, on a CPU. That is faster,
            and changes the output. A model or a name as `drafter` is rounded likewise, but no `Drafter` is.
    """

    def __init__(
        self,
        model: Any,
        drafter: Any = "auto",
        *,
        controller: Any = None,
        share: bool = False,
        graphs: bool = True,
        tokenizer: Any = None,
        max_batch: int | None = None,
        cache_bytes: int | None = None,
        weights: str | None = None,
    ) -> None:
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor has one
        if tokenizer is not None and not hasattr(self.tokenizer, "get_vocab"):
            raise TypeError(f"tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}")
        self.max_batch = MAX_BATCH if max_batch is None else whole_number("max_batch", max_batch, 1, UNLIMITED)
        self.cache_bytes = None if cache_bytes is None else whole_number("cache_bytes", cache_bytes, 1, UNLIMITED)
        if not isinstance(graphs, bool):
            raise TypeError(f"graphs must be True or False, got {graphs!r}")
        if weights is not None:
            if drafter == "self":
                raise ValueError('"self" gives the unrounded text, and weights= changes it: pass only one')
            model = quantize_model(model, weights)
        self.model, self.share, self._runner = model, share, admit(model)
        self.lock = threading.RLock()  # held for a whole `generate`, and for each step of a stream
        self.graphs, self._drafter = Graphs(graphs), make_drafter(drafter, model, weights)
        if controller is not None:
            self._drafter = Controlled(self._drafter, controller)
        for layer in self._drafter.observed_layers:
            whole_number("each of observed_layers", layer, -self._runner.depth - 1, self._runner.depth)
        self._batch: object = None
        # A drafter that takes no more once it has started gets a whole call, unless the caller has set a limit.
        self._at_once = not self._drafter.can_join and max_batch is None and cache_bytes is None

    @property
    def vocabulary(self) -> int:
        return admit(self._runner).architecture.vocabulary

    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int | None = None, sampling: Any = None, **options: Any
    ) -> list[Generation]:
        """A result for each prompt, or its `n` in a row. It takes `admit`'s arguments."""
        with self.lock:
            requests = self.admit(prompts, max_new_tokens, sampling, **options)
            collections.deque(self.run(requests, at_once=self._at_once), 0)
        return [request.result for request in requests]

    def stream(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int | None = None, sampling: Any = None, **options: Any
    ) -> Runs:
        """As `generate`, but yields (result's index, new tokens) after each pass."""
        runs = self.run(self.admit(prompts, max_new_tokens, sampling, **options), at_once=self._at_once)
        return ((request.index, tokens) for request, tokens in runs if tokens)

    def embed_images(self, inputs: Any) -> Tensor:
        """The `[image tokens, H]` features of a processor's output: for several prompts about the same images."""
        return embed_images(admit(self._runner), "inputs", inputs)

    def admit(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int | None = None,
        sampling: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        seed: int | Sequence[int] | None = None,
        grammar: Any = None,
        images: Sequence[Any] | None = None,
        conversation: Conversation | Sequence[Conversation | None] | None = None,
        use_generation_config: bool = True,
        first_index: int = 0,
        **options: Any,
    ) -> list[Request]:
        """Checks a call, and gives its requests: one for each sample of each prompt.

        Args:
            sampling: one for all prompts, or one for each. `options` are its fields, such as `temperature=0.7`.
            seed: a list has one for each prompt, and one number gives each a stream of its own. By default they come
                from torch's generator. A seed gives one text, whatever the batch and the fixed drafts.
            grammar: an XGrammar `CompiledGrammar` for all prompts, or a list with one or None for each.
            images: for each prompt, the processor's output that its tokens came from, `embed_images` of that, or None.
            conversation: for each prompt, a `Conversation` whose cache it continues and then replaces, or None.
            use_generation_config: if False, options that are left out are off, stop tokens included.
            first_index: of the requests, for several calls' in one `run`.
        """
        self._runner = runner = admit(self._runner)
        options |= {"seed": seed, "grammar": grammar, "use_generation_config": use_generation_config}
        options |= {"tokenizer": self.tokenizer, "first_index": whole_number("first_index", first_index, 0, UNLIMITED)}
        requests = make_requests(prompts, max_new_tokens, Target.of(runner), sampling, **options)
        images = [None] * len(prompts) if images is None else images
        if not isinstance(images, list | tuple) or len(images) != len(prompts):
            got = len(images) if isinstance(images, list | tuple) else type(images).__name__
            raise ValueError(f"images must be a list with an entry for each of the {len(prompts)} prompts, got {got}")
        conversations = for_each_prompt("conversation", "Conversation", conversation, len(prompts))
        if wrong := [each for each in conversations if not isinstance(each, Conversation | None)]:
            raise TypeError(f"conversation must be a specops.Conversation, got {type(wrong[0]).__name__}")
        firsts: dict[tuple[int, ...], list[Request]] = collections.defaultdict(list)  # by their tokens
        for request in requests:
            prompt = request.result.prompt
            if not request.result.sample:
                alike = firsts[tuple(request.tokens)]
                request.images = place_images(runner, prompt, request.tokens, images[prompt])
                first = next((each for each in alike if _have_same_images(each, request)), request)
                if first is request:
                    alike.append(request)
            request.images, request.conversation = first.images, conversations[prompt]
            request.group = None if self.share else first.group
        return requests

    def run(
        self, requests: Iterable[Request | None], *, verifier: Verifier | None = None, at_once: bool = False
    ) -> Iterator[tuple[Request, list[int]]]:
        """Decodes what `admit` gave, and yields each request with its new tokens after each pass.

        A request has ended, and its `result` is complete, when its `room` is 0. Setting that to 0 cancels it.

        Args:
            requests: they are taken in order, each only when there may be room for it. While some are running, None
                means that no other is ready yet.
            verifier: stands in for `verify`. It gets the pass's requests, and then that op's arguments.
            at_once: runs all of them from the start, whatever `max_batch` and `cache_bytes` allow.
        """
        waiting, session = Queue(requests), Session(self.model, strict=False)
        size = self.cache_bytes or default_cache_bytes(session.runner, self.graphs.cache_bytes)
        limits = (UNLIMITED, UNLIMITED) if at_once else (self.max_batch, size)
        batch, token = Batch(session, self._drafter, self.graphs, *limits, verifier), object()
        with self.lock:
            self._batch = token
        while True:
            with self.lock:
                if self._batch is not token:
                    if any(request.room for request in batch.running) or waiting.peek():
                        raise RuntimeError("this stream cannot go on: its Decoder has since started another batch")
                    return
                with torch.inference_mode():
                    batch.release_ended()
                if not (joining := batch.admit(waiting)) and not batch.running:
                    return
                with torch.inference_mode():
                    emitted = batch.prefill(joining) if joining else batch.step(waiting.is_empty)
            yield from emitted


def _have_same_images(one: Request, other: Request) -> bool:
    return not one.images or not other.images or torch.equal(one.images.features, other.images.features)
