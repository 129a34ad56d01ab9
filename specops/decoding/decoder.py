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
    """Decodes a transformers language or vision-language model with speculative token trees.

    A decoder runs one batch at a time. Threads that call `generate` take turns, and a stream raises `RuntimeError` once
    another batch has started.

    Up to `max_batch` requests run at once, and the others join in their order as these end. A request is admitted when
    the KV cache could hold it, and all that are running, at their full lengths within `cache_bytes`. A request that is
    too large for that runs alone.

    Args:
        model: The target model. It runs as it is at each call, with its hooks and adapters.
        drafter: What proposes the draft tokens. `"auto"` builds trees from the text so far and the target's earlier
            predictions, `"recycle"` is Token Recycling, and `"self"` is `quantized_self(model)`; these three need no
            second model. None is plain decoding. It may also be a smaller transformers model, a `Drafter`, or what
            `load_drafter` takes, which is `"mtp"`, a folder or a name on the Hub.
        controller: One of `specops.controllers`, or a list of them, to decide how much is drafted in each step. In a
            list, the strictest wins. By default the drafter decides.
        share: Lets what the drafter learns from one prompt serve all others, in later calls too. That is faster, but
            one prompt's text can then show in another's speed. By default it serves only that prompt, and the equal
            prompts of its call.
        graphs: On a GPU, replays the model's passes as CUDA graphs wherever that is safe. `decoder.graphs` counts the
            steps that were replayed, and says why the others were not.
        tokenizer: The model's tokenizer or processor. Stop strings and JSON schemas need it, and with it each result
            has its `text`.
        max_batch: The most requests that run at once. The default is 256. If neither this nor `cache_bytes` is given, a
            drafter whose `can_join` is False gets each `generate` or `stream` call as one batch, of any size.
        cache_bytes: The most memory that the running requests' KV cache may take. The default is half of the GPU's free
            memory, or on a CPU half of what the weights leave of the machine's or the container's. A draft model's
            cache is not counted.
        weights: `"int8"` or `"int4"` decodes `quantize_model`'s copy of the model as it is now, on a CPU. **This
            changes the output.** The copy is `decoder.model`. A `drafter` that is a model or a name is quantised
            likewise, but a `Drafter` is not, and `"self"` is refused. None leaves the weights as they are.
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
                raise ValueError('"self" keeps the model\'s own text, and weights= changes it: pass only one')
            model = quantize_model(model, weights)
        self.model, self.share, self._runner = model, share, admit(model)
        self.lock = threading.RLock()  # held for a whole `generate`, and for each step of a stream
        self.graphs, self._drafter = Graphs(graphs, shares=drafter is not None), make_drafter(drafter, model, weights)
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
        """Decodes the prompts to their ends, as a ragged batch without padding.

        NaN logits on the accepted path raise `FloatingPointError`. On a rejected branch they cost one more pass.

        Args:
            prompts: A list of token ids for each prompt. One that is longer than the model's context, rotary scaling
                counted, is refused.
            max_new_tokens: The most new tokens for each prompt. It may be left out if every prompt has a `max_tokens`.
            sampling: A `SamplingParams` for all prompts, or a list with one for each. The default is greedy decoding.
            **options: `admit`'s keyword arguments (`seed`, `grammar`, `images`, `conversation` and
                `use_generation_config`), and fields of `SamplingParams`, such as `temperature=0.7`, which then hold for
                all prompts.

        Returns:
            A `Generation` for each prompt, or its `n` in a row.
        """
        with self.lock:
            requests = self.admit(prompts, max_new_tokens, sampling, **options)
            collections.deque(self.run(requests, at_once=self._at_once), 0)
        return [request.result for request in requests]

    def stream(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int | None = None, sampling: Any = None, **options: Any
    ) -> Runs:
        """Decodes as `generate` does, and yields the new tokens after every pass.

        Args:
            prompts: A list of token ids for each prompt.
            max_new_tokens: The most new tokens for each prompt. It may be left out if every prompt has a `max_tokens`.
            sampling: A `SamplingParams` for all prompts, or a list with one for each. The default is greedy decoding.
            **options: The same as `generate`'s.

        Returns:
            An iterator of `(index, new tokens)`, where `index` is the result's place in the list that `generate` would
                return.
        """
        runs = self.run(self.admit(prompts, max_new_tokens, sampling, **options), at_once=self._at_once)
        return ((request.index, tokens) for request, tokens in runs if tokens)

    def embed_images(self, inputs: Any) -> Tensor:
        """Runs the vision tower once, so that several prompts about the same images can share its features.

        Args:
            inputs: The output of the model's processor, with its `pixel_values`.

        Returns:
            The features, `[image tokens, H]`, which may stand in for `inputs` in `images`.
        """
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
        """Checks a call and makes its requests, without decoding them. `generate` is this followed by `run`.

        Args:
            prompts: A list of token ids for each prompt. One that is empty, or longer than the model's context with
                rotary scaling counted, is refused.
            max_new_tokens: The most new tokens for each prompt. It may be left out if every prompt has a `max_tokens`.
            sampling: A `SamplingParams` for all prompts, or a list with one for each. The default is greedy decoding.
            seed: One number gives each prompt a random stream of its own, by its place in the call. A list has a seed
                for each prompt. Equal prompts with equal seeds then give equal texts, whatever the batch, the order of
                admission and the drafter, unless the drafts are sampled or logits tie within rounding error. A prompt's
                first sample is the one that it would get alone. Calls with the same seed use the same noise, so for
                independent samples give each call its own, or none. By default the seeds come from torch's generator,
                so `torch.manual_seed` repeats them.
            grammar: An XGrammar `CompiledGrammar` for the model's `vocab_size`, or a list with one or None for each
                prompt. A prompt cannot have both a grammar and a `json_schema`. By default the text is unconstrained.
            images: A list that has, for each prompt, the processor's output that its tokens came from, `embed_images`
                of that, or None. By default no prompt has images.
            conversation: A `Conversation` whose KV cache the prompt continues and then replaces, or a list with one or
                None for each prompt. By default nothing is kept after the call.
            use_generation_config: Whether options that are left out take what the checkpoint's generation config sets,
                as `SamplingParams` describes. False reads none of it, not even the end tokens.
            first_index: The `index` of the first request. Running requests need different indices, so set this when one
                `run` gets the requests of several calls.
            **options: Fields of `SamplingParams`, such as `temperature=0.7`. They override `sampling` for all prompts.

        Returns:
            A `Request` for each sample of each prompt, with the checkpoint's defaults and stop tokens filled in.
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
        """Decodes the requests that `admit` made, with continuous batching.

        Use it to get each result as it ends, or to feed in more prompts than fit in memory. A request has ended, and
        its `result` is complete, when its `room` is 0. Setting `room` to 0 cancels it.

        Args:
            requests: They are taken in order, each only when there may be room for it, so this may be an endless
                generator. While some are running, None means that no other is ready yet.
            verifier: Stands in for `verify`, as in `speculative_step`. It gets the pass's requests, then the `[T, V]`
                logits and that op's other arguments. By default `verify` itself runs.
            at_once: Runs all the requests from the start, whatever `max_batch` and `cache_bytes` allow.

        Returns:
            An iterator of `(request, new tokens)`, with an item for each request of each pass.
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
