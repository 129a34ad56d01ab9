"""A prompt on its way through a loop, and the checks on what a caller asked for."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specops._checks import as_list, for_each_prompt, is_list, token_ids, whole_number
from specops._library import MAX_POSITIONS, MAX_VOCABULARY
from specops.ops.sampling import draw_children
from specops.runtime.architecture import context_length
from specops.runtime.conversation import Conversation
from specops.runtime.result import Generation
from specops.runtime.runner import Runner
from specops.runtime.sampling import FILTERS, SamplingParams, checkpoint_options
from specops.runtime.schema import compile_schema
from specops.runtime.text import decode, first_stop
from specops.runtime.transfer import send
from specops.runtime.vision import Images

LIKELY_TOKENS = 512  # a huge max_new_tokens often means "until it stops"
SEED_STRIDE = 0x9E3779B97F4A7C15  # so that the prompts of nearby seeds do not share streams
SAMPLE_STRIDE = 0xD1B54A32D192ED03  # nor the samples of one prompt

_groups = itertools.count()


@dataclass
class Request:
    """One sample of one prompt, while it is being decoded.

    `Decoder.admit` makes checked requests, with the checkpoint's defaults and stop tokens. For `speculative_step` you
    may also make your own. Drafters read these fields and must not change them, and only the step may change `tokens`.

    Args:
        index: Its name in the `Session`, and its place among the call's results.
        tokens: The prompt, then the output so far. The last one is the root of the next tree.
        prompt_length: How many of `tokens` are the prompt.
        room: How many more tokens it may emit. It is 0 once the request has ended, as after a stop token, and the
            request must then be left out of later steps. Under `Decoder.run`, setting it to 0 cancels the request.
        sampling: Its sampling options. The default is greedy, with no stop token.
        seed: A signed 64-bit random seed. By default a request that samples takes one from torch's generator.
        grammar: An XGrammar `CompiledGrammar` that its output must follow. The default is that of
            `sampling.json_schema`, if there is one.
        vocabulary: The size of the target's vocabulary, which `Decoder.admit` fills in. The default is the largest that
            the ops take.
        images: The prompt's images, or None. `.places` `[n]` has the positions of the image tokens in rising order, and
            `.features` `[n, H]` has what the model reads there in the place of their embeddings.
        group: What a drafter learns from this request may serve only the requests of the same group. None is the group
            of all that share, as under `Decoder(share=True)`. By default it has a group of its own.
        tokenizer: The model's tokenizer. Stop strings and JSON schemas need it, and with it the result has its `text`.
        conversation: The `Conversation` whose KV cache it continues, or None.

    Attributes:
        result: Its `Generation`, which is complete once `room` is 0.
        is_last_wave: Whether its batch has room and no request is ready to join. `Decoder` sets it before each step.
    """

    index: int
    tokens: list[int]
    prompt_length: int
    room: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    seed: Any = None
    grammar: Any = None
    vocabulary: int = MAX_VOCABULARY
    images: Images | None = None
    group: int | None = field(default_factory=_groups.__next__)
    tokenizer: Any = None
    conversation: Conversation | None = None
    is_last_wave: bool = field(default=False, init=False)
    result: Generation = field(init=False)

    def __post_init__(self) -> None:
        self.result = Generation(prompt=self.index, prompt_tokens=self.prompt_length)
        if self.seed is None:
            self.seed = seeds_for(None, 1)[0] if self.sampling.temperature else 0
        if self.tokenizer is None and self.sampling.stop_strings:
            raise _needs_tokenizer("stop_strings")
        if self.sampling.json_schema is not None and self.grammar is None:
            if self.tokenizer is None:
                raise _needs_tokenizer("json_schema")
            self.grammar = compile_schema(self.tokenizer, self.vocabulary, self.sampling.json_schema)
        if self.sampling.logprobs is not None:
            self.result.logprobs, self.result.top_logprobs = [], []

    def fork(self, tokens: Sequence[int], room: int) -> "Request":
        """Makes a request for a draft model to decode, so that it drafts what this one is likely to emit.

        Args:
            tokens: Its whole text, which is usually this request's, perhaps with draft tokens after it. They are
                copied.
            room: How many tokens it may emit.

        Returns:
            A `Request` with this one's index, group, seed, temperature and filters, and no penalty, stop, grammar or
                images.
        """
        sampling = SamplingParams(**{name: getattr(self.sampling, name) for name in FILTERS})
        return Request(
            self.index, [*tokens], min(self.prompt_length, len(tokens)), room, sampling, self.seed,
            vocabulary=self.vocabulary, group=self.group,
        )  # fmt: skip

    def likeliest(self, logits: Tensor, depths: int | Sequence[int] = 0, k: int = 1) -> list[list[int]]:
        """Picks the best draft tokens from a drafter's logits, under this request's temperature and filters.

        When the request samples, they are ranked under the Gumbel noise that `verify` will add at their position. So
        they are accepted more often than the plain top-k, and the seed still gives the text of plain decoding.

        Args:
            logits: `[N, V]`, the drafter's logits.
            depths: How many draft tokens come before the one that a row predicts, for all rows or for each. The
                default, 0, is the token right after the request's last.
            k: The most tokens for a row.

        Returns:
            Up to `k` tokens for each row, best first. A row gets fewer if the filters leave fewer, and none if it holds
                a NaN.
        """
        if logits.dim() != 2:
            raise ValueError(f"logits must have a row for each position, [N, V], got shape {[*logits.shape]}")
        depths = for_each_prompt("depths", "number", depths, len(logits))
        if controls := filters([self] * len(logits), logits.device):
            controls["depths"] = send(depths, logits.device)
        tokens = draw_children(logits[:, : self.vocabulary], k, **controls)[0]
        return [[token for token in row if token >= 0] for row in tokens.tolist()]

    def extend(self, run: list[int], logprobs: Sequence[float] = (), top: Sequence[dict[int, float]] = ()) -> None:
        """Adds new tokens. A stop string ends it, and what follows that is taken out of `run`."""
        result, strings, stop = self.result, self.sampling.stop_strings, None
        if strings and (known := max(len(result.tokens), (self.sampling.min_tokens or 0))) < len(result.tokens + run):
            stop = first_stop(self.tokenizer, strings, result.tokens + run, known)
        if stop:
            del run[stop.length - len(result.tokens) :]
        self.tokens += run
        self.room -= len(run)
        result.tokens += run
        if result.logprobs is not None and result.top_logprobs is not None:
            result.logprobs += logprobs[: len(run)]
            result.top_logprobs += top[: len(run)]
        if stop:
            self.finish("stop", stop.string, stop.text)

    def finish(self, reason: str, stop: int | str | None = None, text: str | None = None) -> None:
        """Ends it. The first reason counts."""
        self.room, result = 0, self.result
        if result.finish_reason is None:
            result.finish_reason, result.stop_reason, result.text = reason, stop, text
            if text is None and self.tokenizer is not None:
                result.text = decode(self.tokenizer, result.tokens[:-1] if isinstance(stop, int) else result.tokens)

    @property
    def name(self) -> str:
        return f"prompts[{self.result.prompt}]"

    @property
    def likely_length(self) -> int:
        return len(self.tokens) + min(self.room, LIKELY_TOKENS)

    @property
    def until_stop(self) -> int:
        """Tokens that must still come before a stop token may."""
        return max((self.sampling.min_tokens or 0) - len(self.tokens) + self.prompt_length, 0)


def filters(requests: Sequence[Request], device: torch.device) -> dict[str, Any]:
    """The arguments that `verify` and `draw_children` share, for trees rooted at the requests' last tokens."""
    if not any(request.sampling.temperature for request in requests):
        return {}
    keys = send([(request.seed, len(request.tokens) - 1) for request in requests], device)
    return option_columns(requests, FILTERS, device) | {"seeds": keys[:, 0], "positions": keys[:, 1]}


def option_columns(requests: Sequence[Request], options: dict[str, Any], device: torch.device) -> dict[str, Tensor]:
    """`options` has the value at which each is off."""
    return {
        name: send(
            [off if (value := getattr(request.sampling, name)) is None else value for request in requests],
            device,
            torch.int64 if name == "top_k" else torch.float32,
        )
        for name, off in options.items()
    }


def _needs_tokenizer(option: str) -> ValueError:
    return ValueError(f"{option} needs the model's tokenizer: pass tokenizer= to Decoder, or to model.generate")


class Target(NamedTuple):
    """What checking a request needs to know of its model, in plain values."""

    vocabulary: int
    positions: int
    checkpoint: Mapping[str, Any]  # from `checkpoint_options`
    context: int = MAX_POSITIONS  # the longest prompt. An answer may go on past it, as in transformers

    @staticmethod
    def of(runner: Runner) -> "Target":
        vocabulary = runner.architecture.vocabulary
        options = checkpoint_options(runner.inner, vocabulary)
        return Target(vocabulary, runner.positions, options, context_length(runner.inner.config))


def seeds_for(seed: Any, count: int) -> list[int]:
    """A signed 64-bit seed for each prompt: from a list, from one number, or for None from torch's generator."""
    if seed is None:
        return torch.randint(2**63 - 1, (count,), device="cpu").tolist()
    given = [whole_number("seed", each, -(2**63), 2**64 - 1) for each in for_each_prompt("seed", "number", seed, count)]
    stride = 0 if is_list(seed) else SEED_STRIDE
    return [_signed(each + index * stride) for index, each in enumerate(given)]


def _signed(seed: int) -> int:
    return (seed + 2**63) % 2**64 - 2**63


def make_requests(
    prompts: Any,
    max_new_tokens: Any,
    target: Target,
    sampling: SamplingParams | Sequence[SamplingParams] | None = None,
    *,
    seed: Any = None,
    grammar: Any = None,
    use_generation_config: bool = True,
    tokenizer: Any = None,
    first_index: int = 0,
    **options: Any,
) -> list[Request]:
    """One for each sample of each prompt. `options` are fields of `SamplingParams`, and override `sampling`."""
    vocabulary, positions, checkpoint, context = target
    count = len(prompts := as_list("prompts", "token-id lists", prompts))
    if max_new_tokens is not None:
        max_new_tokens = whole_number("max_new_tokens", max_new_tokens, 0, MAX_POSITIONS)
    if unknown := options.keys() - vars(SamplingParams()).keys():
        raise TypeError(
            f"there is no option {min(unknown)!r}: those of SamplingParams are {', '.join(vars(SamplingParams()))}"
        )
    given, resolved = for_each_prompt("sampling", "SamplingParams", sampling or SamplingParams(), count), {}
    for key, each in {id(each): each for each in given}.items():
        if not isinstance(each, SamplingParams):
            raise TypeError(f"sampling must be a specops.SamplingParams, got {type(each).__name__}")
        resolved[key] = dataclasses.replace(each, **options).over(
            checkpoint if use_generation_config else {}, vocabulary
        )
    is_greedy = not any(each.temperature for each in resolved.values())
    seeds = seeds_for(0 if seed is None and is_greedy else seed, count)  # greedy decoding leaves the generator alone
    requests: list[Request] = []
    for index, (prompt, own) in enumerate(
        zip(prompts, for_each_prompt("grammar", "grammar", grammar, count), strict=True)
    ):
        if not (tokens := token_ids(f"prompts[{index}]", prompt, vocabulary)):
            raise ValueError(f"prompts[{index}] must hold at least one token, got none")
        params = resolved[id(given[index])]
        if (room := max_new_tokens if params.max_tokens is None else int(params.max_tokens)) is None:
            raise TypeError(f"prompts[{index}] has no limit on its length: pass max_new_tokens, or max_tokens")
        if own is not None and params.json_schema is not None:
            raise ValueError(f"prompts[{index}] has both a grammar and a json_schema: pass one")
        if len(tokens) + room - 1 > positions:  # the last token is emitted, never read
            raise ValueError(
                f"prompts[{index}] has {len(tokens)} tokens: with {room} new ones it would pass the model's "
                f"{positions} positions"
            )
        if len(tokens) > context:
            raise ValueError(
                f"prompts[{index}] has {len(tokens)} tokens, and the model's context holds {context}: shorten it, or "
                "set the rotary scaling or max_position_embeddings in the model's config"
            )
        if own is not None and not hasattr(own, "tokenizer_info"):
            raise TypeError(f"grammar must be an xgrammar.CompiledGrammar, got {type(own).__name__}")
        if own is not None and (size := own.tokenizer_info.vocab_size) != vocabulary:
            raise ValueError(f"grammar must be compiled with the model's vocab_size={vocabulary}, got {size}")
        for sample in range(params.n or 1):
            request = Request(
                first_index + len(requests), tokens.copy(), len(tokens), room, params,
                _signed(seeds[index] + sample * SAMPLE_STRIDE), own, vocabulary, tokenizer=tokenizer,
            )  # fmt: skip
            request.result.prompt, request.result.sample = index, sample
            requests.append(request)
            own = request.grammar
            if not room:
                request.finish("length")
    return requests
