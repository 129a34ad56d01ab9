"""Sorts transformers' logits processors into those that `verify` does itself, and those that must be called.

The processors are read, and not the config that most came from, as the caller may add to them or replace them.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from specops.runtime.sampling import MOST_BIASES

# In the order that `verify` applies them. Each may come once.
ORDERED = (
    "SequenceBiasLogitsProcessor", "RepetitionPenaltyLogitsProcessor", "TemperatureLogitsWarper",
    "TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper", "LogitNormalization",
)  # fmt: skip
FILTERS = {"TopKLogitsWarper": "top_k", "TopPLogitsWarper": "top_p", "MinPLogitsWarper": "min_p"}
MERGED: dict[str, Any] = {"suppress_tokens": operator.add, "begin_suppress_tokens": operator.add, "min_tokens": max}
# These keep no state, and read neither the other rows nor a row's place in the batch.
ROW_WISE = (
    *ORDERED, "NoBadWordsLogitsProcessor", "SuppressTokensLogitsProcessor", "SuppressTokensAtBeginLogitsProcessor",
    "MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor", "NoRepeatNGramLogitsProcessor",
    "ForcedBOSTokenLogitsProcessor", "ForcedEOSTokenLogitsProcessor", "InfNanRemoveLogitsProcessor",
    "ExponentialDecayLengthPenalty", "TopHLogitsWarper", "TypicalLogitsWarper", "EpsilonLogitsWarper",
    "EtaLogitsWarper", "WatermarkLogitsProcessor",
)  # fmt: skip


def stock_name(value: Any) -> str | None:
    """Its class's name, if that is transformers' own. A subclass may do anything."""
    return type(value).__name__ if type(value).__module__.startswith("transformers.generation.") else None


def for_row(processor: Any, row: int) -> Any:
    """A row-wise processor, for a batch of that one row."""
    ignored = getattr(processor, "prompt_ignore_length", None)
    return type(processor)(processor.penalty, int(ignored[row])) if torch.is_tensor(ignored) else processor


class Reader:
    """`width` is that of the padded prompts, which transformers' lengths count."""

    def __init__(self, width: int, padding: list[int], criteria: Sequence[Any], vocabulary: int) -> None:
        self.width, self.padding, self.vocabulary = width, padding, vocabulary
        ends = [each.eos_token_id for each in criteria if stock_name(each) == "EosTokenCriteria"]
        self.stops = sorted({token for tokens in ends for token in self._known(tokens)})

    def split(self, processors: Sequence[Any], keeps_order: bool) -> tuple[list[Any], dict[str, Any]]:
        """Those to call, and the others as fields of `SamplingParams`. In order, the others are a tail of the list."""
        called: list[Any] = []
        found: dict[str, Any] = {}
        stage = len(ORDERED)
        for processor in reversed(processors):
            name, options = stock_name(processor), self._options(processor)
            # The others only forbid tokens, which gives the same anywhere before the filters.
            place = ORDERED.index(name if name in ORDERED else "TopKLogitsWarper")
            is_in_order = not called and (place < stage or name not in ORDERED)
            if options is None or (keeps_order and not is_in_order) or found.keys() & options.keys() - MERGED.keys():
                called.insert(0, processor)
                continue
            stage = min(stage, place)
            found |= {key: MERGED[key](found[key], value) if key in found else value for key, value in options.items()}
        return called, found

    def _options(self, processor: Any) -> dict[str, Any] | None:
        """The fields that do what it does, or None if none can."""
        match name := stock_name(processor):
            case "SequenceBiasLogitsProcessor" | "NoBadWordsLogitsProcessor":
                return self._biases(processor.sequence_bias)
            case "SuppressTokensLogitsProcessor":
                return {"suppress_tokens": self._known(processor.suppress_tokens)}
            case "SuppressTokensAtBeginLogitsProcessor" if processor.begin_index == self.width:
                return {"begin_suppress_tokens": self._known(processor.begin_suppress_tokens)}
            case "MinLengthLogitsProcessor" if self._known(processor.eos_token_id) == self.stops:
                return {"min_tokens": max(processor.min_length - self.width, 0)}
            case "MinNewTokensLengthLogitsProcessor" if self._known(processor.eos_token_id) == self.stops:
                return {"min_tokens": max(processor.prompt_length_to_skip + processor.min_new_tokens - self.width, 0)}
            case "RepetitionPenaltyLogitsProcessor":
                ignored = 0 if processor.prompt_ignore_length is None else processor.prompt_ignore_length
                is_padding = torch.as_tensor(ignored).expand(len(self.padding)).tolist() == self.padding
                return {"repetition_penalty": processor.penalty} if is_padding else None
            case "TemperatureLogitsWarper":
                return {"temperature": processor.temperature}
            case "LogitNormalization":
                return {}
            case _ if name in FILTERS and (processor.filter_value, processor.min_tokens_to_keep) == (-math.inf, 1):
                return {FILTERS[name]: min(getattr(processor, FILTERS[name]), self.vocabulary)}
        return None

    def _biases(self, given: dict[tuple[int, ...], float]) -> dict[str, Any] | None:
        if any(len(tokens) > 1 or tokens[0] >= self.vocabulary or math.isnan(given[tokens]) for tokens in given):
            return None
        biases = {int(token): float(bias) for (token,), bias in given.items() if bias != -math.inf}
        options = {"logit_bias": biases, "suppress_tokens": [*{int(token) for (token,) in given} - biases.keys()]}
        return {name: value for name, value in options.items() if value} if len(biases) <= MOST_BIASES else None

    def _known(self, tokens: torch.Tensor) -> list[int]:
        return sorted({token for token in tokens.flatten().tolist() if 0 <= token < self.vocabulary})
