"""transformers' output, which grows a column at a time."""

import dataclasses
import itertools
from collections import deque
from typing import Any

import torch
from torch import Tensor

from specops.adapters.transformers._processors import stock_name
from specops.adapters.transformers._refusals import refusal
from specops.runtime.request import Request
from specops.runtime.text import first_stop

LIMITS = ("MaxLengthCriteria", "EosTokenCriteria")  # which the requests know of


class Columns:
    """Rows may advance at their own speeds, but a column is added only when every row has its token.

    So the criteria and the streamer get the very calls that they would from transformers, and what was decoded past a
    stop is never seen.
    """

    def __init__(
        self, prompts: Tensor, requests: list[Request], criteria: Any, stops: list[int], config: Any, streamer: Any
    ) -> None:
        self.sequences, self.width, self.requests, self.streamer = prompts, prompts.shape[1], requests, streamer
        given = [each.stop_strings for each in criteria if stock_name(each) == "StopStringCriteria"]
        self.stop_strings = [*itertools.chain(*given)] if requests[0].tokenizer is not None else []
        self.scores: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None
        replaced = {"MaxLengthCriteria" for each in requests if each.sampling.max_tokens is not None}
        replaced |= {"EosTokenCriteria" for each in requests if each.sampling.stop_tokens != stops}
        self.criteria = type(criteria)(each for each in criteria if stock_name(each) not in replaced)
        self.is_watched = streamer is not None or any(stock_name(each) not in LIMITS for each in criteria)

        # With no end token, transformers pads nothing: a row that has stopped goes on until all have.
        self.pads = bool(replaced) or any(hasattr(each, "eos_token_id") for each in criteria)
        self.pads |= any(request.grammar or request.sampling.stop_strings for request in requests)
        if self.pads and config._pad_token_tensor is None and len(requests) > 1:
            raise refusal("rows that may end at different lengths", "they need a pad_token_id")
        self.pad = int(config._pad_token_tensor or 0)

        self.waiting: list[deque[int]] = [deque() for _ in requests]
        # The requests as far as the output has them.
        self.shown = [dataclasses.replace(each, tokens=[*each.tokens]) for each in requests]
        self.stopped = {request.index for request in requests if not request.room}
        self.lacking = {*range(len(requests))} - self.stopped  # the rows that the next column waits for
        self.unwanted: list[int] = []  # the rows to cancel, once the pass is over

    def is_over(self, row: int) -> bool:
        return row in self.stopped if self.pads else len(self.stopped) == len(self.requests)

    @property
    def is_ready(self) -> bool:
        return not self.lacking and len(self.stopped) < len(self.requests)

    def put(self, row: int, tokens: list[int]) -> None:
        if tokens and not self.is_over(row):
            self.waiting[row] += tokens
            self.lacking.discard(row)

    def append(self) -> None:
        column = {row: tokens.popleft() for row, tokens in enumerate(self.waiting) if tokens}
        tokens = self.sequences.new_tensor([column.get(row, self.pad) for row in range(len(self.requests))])
        self.sequences = torch.cat([self.sequences, tokens[:, None]], 1)
        for row, is_met in enumerate(self.criteria(self.sequences, self.scores).tolist()):
            if row not in self.stopped and self._ends(self.shown[row], column[row], is_met):
                self.stopped.add(row)
        for row in filter(self.is_over, column):
            self.waiting[row].clear()
            self.unwanted.append(row)
        self.lacking = {row for row in column if not self.waiting[row] and not self.is_over(row)}
        if self.streamer is not None:  # transformers has sent it the prompt
            self.streamer.put(tokens.cpu())

    def _ends(self, request: Request, token: int, meets_criteria: bool) -> bool:
        request.extend([token])
        tokens, tokenizer, strings = request.result.tokens, request.tokenizer, self.stop_strings
        grammar_stops = request.grammar.tokenizer_info.stop_token_ids if request.grammar else ()
        if token in (*(request.sampling.stop_tokens or ()), *grammar_stops):
            request.finish("stop", token)
        elif meets_criteria and strings and (stop := first_stop(tokenizer, strings, tokens, len(tokens) - 1)):
            request.finish("stop", stop.string, stop.text)
        if meets_criteria or not request.room:
            request.finish("cancelled" if request.room else "length")
        return not request.room

    def output(self) -> Any:
        from transformers.generation import GenerateDecoderOnlyOutput

        for request, shown in zip(self.requests, self.shown, strict=True):
            result, length = request.result, len(shown.result.tokens)
            for name in ("tokens", "text", "finish_reason", "stop_reason") if length else ():
                setattr(result, name, getattr(shown.result, name))
            for values in (result.logprobs or [], result.top_logprobs or []):
                del values[length:]
        output: Any = GenerateDecoderOnlyOutput(sequences=self.sequences, scores=self.scores, logits=self.logits)
        # It is no key, so that the output unpacks as transformers' own does.
        output.generations = [request.result for request in self.requests]
        return output
