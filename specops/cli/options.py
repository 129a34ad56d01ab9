"""A request's options: the flags, and over them a record's own, with the meanings of OpenAI's API and of vLLM."""

import argparse
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specops._checks import token_ids, whole_number
from specops._library import MAX_POSITIONS, MAX_VOCABULARY
from specops._messages import note
from specops.cli.prompts import FRACTIONS, OPTIONS, Prompt
from specops.runtime.request import SEED_STRIDE, Request, seeds_for
from specops.runtime.sampling import LONGEST_SCHEMA, SamplingParams

# The names that records use, by ours.
SYNONYMS = {
    "max_tokens": ("max_completion_tokens", "max_new_tokens", "max_output_tokens"),
    "min_tokens": ("min_new_tokens",),
    "stop_strings": ("stop", "stop_sequences"),
}
OUR_NAMES = {theirs: ours for ours, names in SYNONYMS.items() for theirs in names}
WHOLE_NUMBERS = ("max_tokens", "min_tokens", "top_k", "n", "seed", "top_logprobs")
# Values of other parameters that ask for what is done anyway.
IN_EFFECT = (
    ("echo", False), ("best_of", 1), ("num_beams", 1), ("use_beam_search", False), ("modalities", ["text"]),
    ("skip_special_tokens", True), ("add_generation_prompt", True), ("include_stop_str_in_output", False),
)  # fmt: skip


@dataclass(frozen=True)
class Options:
    sampling: SamplingParams
    seed: int | None = None
    stop_token_ids: tuple[int, ...] = ()  # beside the model's own
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        if self.seed is not None:
            seeds_for(self.seed, 1)
        least, most = self.sampling.min_tokens, self.sampling.max_tokens
        if least and most is not None and least > most:
            raise ValueError(f"min_tokens is {least}, which is more than max_tokens, {most}")

    @classmethod
    def of(cls, args: argparse.Namespace) -> "Options":
        """Those of `flags.add_request_arguments`."""
        sampling = SamplingParams(
            **{name: getattr(args, name) for name in (*FRACTIONS, "top_k", "logprobs", "n")},
            max_tokens=whole_number("--max-new-tokens", args.max_new_tokens, 0, MAX_POSITIONS),
            min_tokens=args.min_new_tokens,
            stop_strings=args.stop,
            logit_bias=args.logit_bias and dict(args.logit_bias),
            json_schema=None if args.json_schema is None else _read_schema(args.json_schema),
        )
        options = cls(sampling, args.seed, tuple(args.stop_token or ()), args.ignore_eos)
        if any("\\n" in string for string in args.stop or ()):
            note("specops: --stop takes a backslash as it is. In bash, a newline is $'\\n'")
        if options.lacks_temperature:
            note("specops: decoding is greedy, so the other sampling flags do nothing. To sample, pass --temperature")
        return options

    @property
    def lacks_temperature(self) -> bool:
        """Whether it is greedy, but has options that only sampling reads."""
        own = self.sampling
        filters = (own.top_k or 0) > 1 or own.top_p not in (None, 1) or own.min_p
        return not own.temperature and bool(filters or self.seed or (own.n or 1) > 1)

    def for_prompt(self, prompt: Prompt, index: int) -> "Options":
        """With the record's own. The flag's seed gives each `index` its own stream, as one seed does in Python."""
        seed = None if self.seed is None else (self.seed + index * SEED_STRIDE) % 2**64
        try:
            own: dict[str, Any] = {"seed": seed} | _options_in(prompt.options)
            fields = {name: own.pop(name) for name in vars(self.sampling) if name in own}
            return dataclasses.replace(self, sampling=dataclasses.replace(self.sampling, **fields), **own)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{prompt.place}: {error}") from None

    def admit(self, engine: Any, prompt: Prompt, tokens: list[int], limit: int, **more: Any) -> list[Request]:
        """Its samples' requests, from a `Decoder` or a pipeline. They end where the context's `limit` does."""
        sampling = dataclasses.replace(
            self.sampling,
            max_tokens=min(self.sampling.max_tokens or 0, limit - len(tokens)),
            stop_tokens=() if self.ignore_eos else None,
        )
        try:
            requests: list[Request] = engine.admit([tokens], None, sampling, seed=self.seed, **more)
            sampling = requests[0].sampling  # with the checkpoint's stop tokens
            stops = token_ids("stop_token_ids", self.stop_token_ids, requests[0].vocabulary)
        except ValueError as error:
            raise ValueError(f"{prompt.place}: {str(error).replace('prompts[0]', 'it')}") from None
        if stops:
            sampling = dataclasses.replace(sampling, stop_tokens=[*(sampling.stop_tokens or ()), *stops])
            for request in requests:
                request.sampling = sampling
        return requests


def _read_schema(given: str) -> str:
    if given.lstrip().startswith("{"):
        return given
    with Path(given).open(encoding="utf-8-sig") as file:
        return file.read(LONGEST_SCHEMA + 1)


def _options_in(record: Mapping[str, Any]) -> dict[str, Any]:
    """By the names of `SamplingParams` and `Options`, which check their ranges."""
    options: dict[str, Any] = {}
    names: dict[str, str] = {}
    for theirs, given in record.items():
        if theirs == "tools" or (theirs, given) in IN_EFFECT:  # tools go to the chat template
            continue
        if theirs == "tool_choice":
            if given != "auto" and (given != "none" or record.get("tools")):
                raise ValueError(f'tool_choice cannot be honoured unless it is "auto", got {given!r:.60}')
            continue
        name, value = _option(theirs, given)
        if name in options and options[name] != value:
            raise ValueError(f"it has both {names[name]} and {theirs}, and they differ")
        options[name], names[name] = value, theirs
    wanted, top = options.get("logprobs"), options.pop("top_logprobs", None)
    if wanted is False and top:
        raise ValueError("top_logprobs needs logprobs to be true")
    if wanted is False:
        options["logprobs"] = None
    elif wanted is True or top is not None:
        options["logprobs"] = top or 0
    return options


def _option(theirs: str, value: Any) -> tuple[str, Any]:
    if theirs not in OPTIONS:
        raise ValueError(f"its option {theirs:.40} cannot be honoured: remove it")
    name = OUR_NAMES.get(theirs, theirs)
    if name in WHOLE_NUMBERS and type(value) is not int:
        raise ValueError(f"{theirs} must be a whole number, got {value!r:.60}")
    if name in FRACTIONS and type(value) not in (int, float):
        raise ValueError(f"{theirs} must be a number, got {value!r:.60}")
    if name == "ignore_eos" and value not in (True, False):
        raise ValueError(f"ignore_eos must be true or false, got {value!r:.60}")
    if name == "stop_token_ids":
        value = tuple(token_ids(name, value if isinstance(value, list) else [value], MAX_VOCABULARY))
    if name == "logit_bias":
        if not isinstance(value, dict) or not all(token.isdecimal() for token in value):
            raise ValueError(f'logit_bias must map tokens\' ids to numbers, as in {{"42": -5}}, got {value!r:.60}')
        value = {int(token): bias for token, bias in value.items()}
    if name == "response_format":
        return "json_schema", _schema_of(value)
    if name == "json_schema" and isinstance(value, dict) and value.keys() >= {"name", "schema"}:  # OpenAI's wrapping
        value = value["schema"]
    return name, value


def _schema_of(response_format: Any) -> Any:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    kinds = '"text", "json_object", or "json_schema" with a json_schema.schema'
    raise ValueError(f"response_format must have the type {kinds}, got {response_format!r:.60}")
