"""A prompt on its way through a loop, and the checks on what a caller asked for."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from specops._checks import as_list, for_each_prompt, is_list, token_ids, whole_number
from specops._library import MAX_POSITIONS, MAX_VOCABULARY
from specops.runtime.architecture import context_length
from specops.runtime.conversation import Conversation
from specops.runtime.result import Generation
from specops.runtime.runner import Runner
from specops.runtime.sampling import SamplingParams, checkpoint_options
from specops.runtime.schema import compile_schema
from specops.runtime.text import decode, first_stop
from specops.runtime.vision import Images

LIKELY_TOKENS = 512  # a huge max_new_tokens often means "until it stops"
SEED_STRIDE = 0x9E3779B97F4A7C15  # so that the prompts of nearby seeds do not share streams
SAMPLE_STRIDE = 0xD1B54A32D192ED03  # nor the samples of one prompt

_groups = itertools.count()


@dataclass
class Request:
    """Drafters read these fields, and must not change them."""

    index: int  # among the call's results, and its name in the `Session`
    tokens: list[int]  # the prompt, then the output; the last one is the next tree's root
    prompt_length: int
    room: int  # tokens that it may still emit
    sampling: SamplingParams = field(default_factory=SamplingParams)
    seed: Any = None  # a signed 64-bit number; by default, one from torch's generator
    grammar: Any = None  # XGrammar's CompiledGrammar
    vocabulary: int = MAX_VOCABULARY  # the target's size
    images: Images | None = None  # in the prompt
    # What is learnt from a request may serve only those of its group. None is the group of all that share.
    group: int | None = field(default_factory=_groups.__next__)
    tokenizer: Any = None
    conversation: Conversation | None = None
    is_last_wave: bool = field(default=False, init=False)  # its batch has room, and no request is ready to join
    result: Generation = field(init=False)  # complete once `room` is 0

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
