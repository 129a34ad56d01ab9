"""A batch's sampling options, as `verify` takes them. Each request keeps one slot, as it would in an engine."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from specops.grammar import grammar_mask
from specops.ops.sampling import token_logprobs
from specops.runtime.draft import Tree, owners_of, packed
from specops.runtime.request import Request, filters, option_columns
from specops.runtime.transfer import send

STOPPED, FULL = 1, 2  # of `verify`'s statuses
PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


class Sampler:
    """Keeps a batch's sampling state from step to step: the penalties' counts and the grammars' states.

    A step may take any of the requests that it was made for, or that have joined it.

    Args:
        requests: The first requests. There may be none.
        vocabulary: The size of the target's vocabulary, which is `session.architecture.vocabulary`.
        device: The target's device, which is `session.device`.
    """

    def __init__(self, requests: Sequence[Request], vocabulary: int, device: torch.device) -> None:
        self.vocabulary, self.device = vocabulary, device
        self.requests: list[Request] = []  # held, so that no other object can get their ids
        self.matchers: list[Any] = []
        if requests:
            self.join(requests)

    def join(self, joining: Sequence[Request]) -> None:
        """Adds requests, and forgets those that have ended.

        Args:
            joining: The new requests.
        """
        staying = [pair for pair in zip(self.requests, self.matchers, strict=True) if pair[0].room]
        self.requests = requests = [*(request for request, _ in staying), *joining]
        self.matchers, vocabulary, device = [matcher for _, matcher in staying], self.vocabulary, self.device
        self.matchers += map(_matcher, joining)
        self.slots = {id(request): slot for slot, request in enumerate(requests)}
        options = [request.sampling for request in requests]
        self.by_slot = filters(requests, device) | {"stop_tokens": self._padded(each.stop_tokens for each in options)}
        if any(getattr(each, name) not in (None, off) for each in options for name, off in PENALTIES.items()):
            self.by_slot |= option_columns(requests, PENALTIES, device)
            self.by_slot["output_counts"] = torch.zeros(len(requests), vocabulary, dtype=torch.int32, device=device)
            self.by_slot["prompt_mask"] = torch.stack([self._bits(each.tokens) for each in requests])
        if any(biases := [each.logit_bias or {} for each in options]):
            self.by_slot["bias_tokens"] = self._padded(biases)
            self.by_slot["bias_values"] = self._padded((bias.values() for bias in biases), torch.float32)
        self.allowed = None  # by slot, and then again by slot for a request's first token
        if any(each.suppress_tokens or each.begin_suppress_tokens for each in options):
            always = ~torch.stack([self._bits(each.suppress_tokens) for each in options])
            at_first = ~torch.stack([self._bits(each.begin_suppress_tokens) for each in options])
            self.allowed = torch.cat([always, always & at_first])
        for slot, request in enumerate(requests):
            self._count(slot, output := request.tokens[request.prompt_length :])
            if slot >= len(staying):
                self._follow(slot, output)

    def arguments(
        self, requests: Sequence[Request], cu_nodes: Tensor, rows: int, trees: Sequence[Tree]
    ) -> dict[str, Any]:
        """`verify`'s options for a tree at each request's last token. Only a grammar reads `trees`."""
        if not all(id(request) in self.slots for request in requests):
            raise ValueError("this Sampler was made for other requests: make one for each batch")
        slots = [self.slots[id(each)] for each in requests]
        columns = zip(*((len(each.tokens) - 1, each.room, each.until_stop) for each in requests), strict=True)
        sent, positions, room, until_stop = send([slots, *columns], self.device).unbind()
        arguments = self.by_slot | {"slots": sent, "positions": positions, "max_tokens": room}
        if any(request.sampling.min_tokens for request in requests):
            arguments["min_tokens"] = until_stop
        if self.allowed is not None:
            is_first = [len(request.tokens) == request.prompt_length for request in requests]
            owners = owners_of(nodes := torch.arange(rows, device=self.device), cu_nodes)
            at_first = send(is_first, self.device)[owners] * (cu_nodes[owners] == nodes)
            arguments["allowed"] = self.allowed.index_select(0, sent[owners] + at_first * len(self.requests))
        if any(matchers := [self.matchers[slot] for slot in slots]):
            nodes, parents, bounds = (torch.tensor(column, device="cpu") for column in packed(trees))
            mask = send(grammar_mask(matchers, nodes, parents, bounds, self.vocabulary), self.device, torch.int32)
            arguments["allowed"] = mask & arguments.get("allowed", -1)
        return arguments

    def logprobs(
        self, requests: Sequence[Request], logits: Tensor, cu_nodes: Tensor, verified: Sequence[Tensor]
    ) -> list[Tensor]:
        """What `extend` needs of `token_logprobs`, if any request has asked."""
        if not (asked := [each.sampling.logprobs for each in requests if each.sampling.logprobs is not None]):
            return []
        tokens, path, lengths, _ = verified
        logprobs, _, *top = token_logprobs(logits, cu_nodes, tokens, path, lengths, max(asked))
        return [logprobs, *top]

    def extend(
        self, requests: Sequence[Request], emitted: Sequence[list[int]], status: Sequence[int], logprobs: Sequence[Any]
    ) -> None:
        """Gives the requests `verify`'s tokens, and ends those that are over. A stop string cuts its run short."""
        failed = None
        for row, (request, run, state) in enumerate(zip(requests, emitted, status, strict=True)):
            most, own = request.sampling.logprobs, (column[row][: len(run)] for column in logprobs)
            request.extend(run, *(() if most is None else _own_logprobs(most, *own)))
            self._count(slot := self.slots[id(request)], run)
            # A complete grammar allows nothing more, which is no fault.
            if self._follow(slot, run) or state == STOPPED:
                request.finish("stop", request.tokens[-1])
            elif state == FULL:
                request.finish("length")
            elif state < 0 and request.result.finish_reason is None:
                failed, request.room = failed or request, 0
        if failed:
            usable = "finite" if failed.grammar is None else "finite that the grammar allows"
            raise FloatingPointError(
                f"the model's logits for {failed.name} hold a NaN, or nothing {usable}, "
                f"after {len(failed.tokens)} tokens"
            )

    def _count(self, slot: int, tokens: list[int]) -> None:
        if "output_counts" in self.by_slot and tokens:
            emitted = send(tokens, self.device)
            self.by_slot["output_counts"][slot].index_add_(0, emitted, torch.ones_like(emitted).int())

    def _follow(self, slot: int, tokens: list[int]) -> bool:
        """Says whether the tokens complete the request's grammar."""
        if (matcher := self.matchers[slot]) is not None and not all(map(matcher.accept_token, tokens)):
            raise RuntimeError(f"the grammar of {self.requests[slot].name} refused tokens that its own mask allowed")
        return matcher is not None and matcher.is_terminated()

    def _padded(self, rows: Iterable[Iterable[Any] | None], dtype: torch.dtype = torch.int64) -> Tensor:
        lists = [[*(row or ())] for row in rows]
        width = max(map(len, lists))
        return send([row + [-1] * (width - len(row)) for row in lists], self.device, dtype)

    def _bits(self, tokens: Iterable[int] | None) -> Tensor:
        return token_bits(send([*{*(tokens or ())}], self.device), self.vocabulary)


def _own_logprobs(most: int, logprobs: list[float], tokens: list[list[int]], values: list[list[float]]) -> list[Any]:
    """One request's row of `Sampler.logprobs`, with the likeliest tokens as dicts."""
    places = (zip(ids[:most], own, strict=False) for ids, own in zip(tokens, values, strict=True))
    return [logprobs, [{token: value for token, value in pairs if token >= 0} for pairs in places]]


def token_bits(distinct: Tensor, vocabulary: int) -> Tensor:
    return distinct.new_zeros(-(-vocabulary // 32)).index_add_(0, distinct // 32, 1 << distinct % 32).int()


def _matcher(request: Request) -> Any:
    if request.grammar is None:
        return None
    import xgrammar

    # A grammar would take a stop token that it does not know for text, and the request would end inside a string.
    stops = {*request.grammar.tokenizer_info.stop_token_ids, *(request.sampling.stop_tokens or ())}
    return xgrammar.GrammarMatcher(request.grammar, override_stop_tokens=sorted(stops) or None)
