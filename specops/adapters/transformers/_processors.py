"""transformers' logits processors, read as `verify`'s controls.

The processors are read, and not the config that most came from, as the caller may add to them or replace them.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch

from specops.adapters.transformers._refusals import refusal
from specops.runtime.sampling import MOST_BIASES, SamplingParams

# In the order that `verify` applies them. Each may come once.
ORDERED = (
    "SequenceBiasLogitsProcessor", "RepetitionPenaltyLogitsProcessor", "TemperatureLogitsWarper",
    "TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper", "LogitNormalization",
)  # fmt: skip
# These only forbid tokens, which gives the same anywhere before the filters.
FORBIDDING = (
    "NoBadWordsLogitsProcessor", "SuppressTokensLogitsProcessor", "SuppressTokensAtBeginLogitsProcessor",
    "MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor",
)  # fmt: skip
FILTERS = {"TopKLogitsWarper": "top_k", "TopPLogitsWarper": "top_p", "MinPLogitsWarper": "min_p"}


def read_processors(
    processors: Iterable[Any], do_sample: bool, width: int, padding: list[int], stops: set[int], vocabulary: int
) -> SamplingParams:
    """`width` is that of the padded prompts, which transformers' lengths count."""
    found: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "min_tokens": 0}
    found |= {"suppress_tokens": [], "begin_suppress_tokens": [], "logit_bias": {}, "stop_tokens": sorted(stops)}

    def known(tokens: torch.Tensor) -> set[int]:
        return {token for token in tokens.flatten().tolist() if 0 <= token < vocabulary}

    def hold_back_stops(processor: Any, length: int) -> None:
        if known(processor.eos_token_id) != stops:
            raise refusal(type(processor).__name__, f"its eos_token_id must be the tokens that stop, {sorted(stops)}")
        found["min_tokens"] = max(found["min_tokens"], length - width)

    for name, processor in _in_order(processors):
        match name:
            case "SequenceBiasLogitsProcessor" | "NoBadWordsLogitsProcessor":
                option = "sequence_bias" if name in ORDERED else "bad_words_ids"
                biases = _single_tokens(option, processor.sequence_bias, vocabulary)
                found["suppress_tokens"] += [token for token, bias in biases.items() if bias == -math.inf]
                found["logit_bias"] |= {token: bias for token, bias in biases.items() if bias != -math.inf}
                if len(found["logit_bias"]) > MOST_BIASES:
                    raise refusal(f"{option} for {len(found['logit_bias'])} tokens", f"it takes up to {MOST_BIASES}")
            case "SuppressTokensLogitsProcessor":
                found["suppress_tokens"] += known(processor.suppress_tokens)
            case "SuppressTokensAtBeginLogitsProcessor":
                if processor.begin_index != width:
                    raise refusal(f"{name} with begin_index={processor.begin_index}", f"it must be {width}")
                found["begin_suppress_tokens"] += known(processor.begin_suppress_tokens)
            case "MinLengthLogitsProcessor":
                hold_back_stops(processor, processor.min_length)
            case "MinNewTokensLengthLogitsProcessor":
                hold_back_stops(processor, processor.prompt_length_to_skip + processor.min_new_tokens)
            case "RepetitionPenaltyLogitsProcessor":
                ignored = 0 if processor.prompt_ignore_length is None else processor.prompt_ignore_length
                if torch.as_tensor(ignored).expand(len(padding)).tolist() != padding:
                    raise refusal(f"{name}'s prompt_ignore_length", f"it must be each row's padding, {padding}")
                found["repetition_penalty"] = processor.penalty
            case "TemperatureLogitsWarper":
                found["temperature"] = processor.temperature
            case _ if name in FILTERS:
                if (processor.filter_value, processor.min_tokens_to_keep) != (-math.inf, 1):
                    raise refusal(f"{name} with a filter_value or min_tokens_to_keep")
                found[FILTERS[name]] = min(getattr(processor, FILTERS[name]), vocabulary)
    return SamplingParams(**found if do_sample else found | {"temperature": 0.0})


def _in_order(processors: Iterable[Any]) -> Iterable[tuple[str, Any]]:
    import transformers

    last = -1
    for processor in processors:
        name = type(processor).__name__
        if name == "PrefixConstrainedLogitsProcessor":
            raise refusal(f"prefix_allowed_tokens_fn ({name})")
        if name not in ORDERED + FORBIDDING or type(processor) is not getattr(transformers, name):
            raise refusal(f"the logits_processor {getattr(processor, '__name__', name)}")
        if last >= ORDERED.index(name if name in ORDERED else "TopKLogitsWarper"):
            raise refusal(
                f"the logits_processor {name} after {ORDERED[last]}", "it applies them in generate's own order"
            )
        last = ORDERED.index(name) if name in ORDERED else last
        yield name, processor


def _single_tokens(option: str, biases: dict[tuple[int, ...], float], vocabulary: int) -> dict[int, float]:
    for tokens, bias in biases.items():
        if len(tokens) != 1:
            raise refusal(f"{option} for the sequence {list(tokens)}", "it takes single tokens")
        if tokens[0] >= vocabulary or math.isnan(bias):
            raise refusal(
                f"{option} of {bias} for token {tokens[0]}", f"it takes numbers, for tokens below {vocabulary}"
            )
    return {int(token): float(bias) for (token,), bias in biases.items()}
