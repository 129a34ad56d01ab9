"""Between the target's tokenizer and a drafter's. A mistake here can cost speed, and never exactness."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from specops.runtime.draft import Draft
from specops.runtime.request import Request

CONTEXT = 8  # tokens that are enough to decode and encode what follows them
LOOSE = 64  # at least this many of the last tokens are encoded anew each step


def _decode(tokenizer: Any, tokens: Any) -> Any:
    return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def _encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _texts_after(tokenizer: Any, before: list[int], runs: Sequence[list[int]]) -> list[str]:
    """Decoded in context, as SentencePiece drops the space that a text starts with."""
    start = len(_decode(tokenizer, before))
    return [text[start:] for text in _decode(tokenizer, [before + run for run in runs])] if runs else []


def _tokens_after(tokenizer: Any, before: str, text: str) -> list[int]:
    """Committed tokens cannot change. If `text` would merge with them, it is encoded as if it began a line."""
    for context in (before, "\n"):
        start, whole = _encode(tokenizer, context), _encode(tokenizer, context + text)
        if whole[: len(start)] == start:
            return whole[len(start) :]
    return _encode(tokenizer, text)


def _tokens_by_text(tokenizer: Any) -> dict[str, int]:
    """Without the tokens that are part of a character. A later token wins, as byte fallbacks come first."""
    tokens = sorted(tokenizer.get_vocab().values())
    texts = _texts_after(tokenizer, _encode(tokenizer, "a")[-1:], [[token] for token in tokens])
    return {text: token for text, token in zip(texts, tokens, strict=True) if text and "\ufffd" not in text}


@dataclass
class Settled:
    """A request's first `length` tokens, in the drafter's tokens."""

    length: int = 0
    tokens: list[int] = field(default_factory=list)


class Translator:
    def __init__(self, target: Any, own: Any) -> None:
        self.target, self.own = target, own
        self.settled: dict[int, Settled] = {}

    def intersection(self, rows: int) -> Tensor:
        """For each of the drafter's tokens, the target's with the same text, or -1."""
        theirs, token_ids = _tokens_by_text(self.target), [-1] * rows
        for text, token in _tokens_by_text(self.own).items():
            if token < rows:
                token_ids[token] = theirs.get(text, -1)
        return torch.tensor(token_ids)

    def text_of(self, request: Request) -> list[int]:
        """The request's text in the drafter's tokens, at a cost that does not grow with its length."""
        settled = self.settled.setdefault(request.index, Settled())
        loose = self._between(request.tokens, settled.length, len(request.tokens))
        text = settled.tokens + loose
        if len(request.tokens) - settled.length > 2 * LOOSE:
            # Settle up to a place where both tokenizers cut the text; failing that, anywhere.
            for end in range(len(request.tokens) - LOOSE - CONTEXT, len(request.tokens) - LOOSE):
                start = self._between(request.tokens, settled.length, end)
                if loose[: len(start)] == start:
                    break
            settled.length, settled.tokens = end, settled.tokens + start
        return text or [0]

    def reencode(self, request: Request, own_text: list[int], draft: Draft) -> list[list[int]]:
        """For each node of a draft in the drafter's tokens, the target's tokens for the text of its path."""
        paths: list[list[int]] = []
        for token, parent in zip(draft.tokens, draft.parents or (), strict=True):
            paths.append([*(paths[parent] if parent >= 0 else ()), token])
        before = _decode(self.target, request.tokens[-CONTEXT:])
        texts = _texts_after(self.own, own_text[-CONTEXT:], paths)
        return [_tokens_after(self.target, before, text.rstrip("\ufffd")) for text in texts]

    def _between(self, tokens: list[int], start: int, end: int) -> list[int]:
        before = tokens[max(start - CONTEXT, 0) : start]
        (text,) = _texts_after(self.target, before, [tokens[start:end]])
        return _tokens_after(self.own, _decode(self.target, before), text)


def as_sequences(runs: list[list[list[int]]], scores: list[list[float]], vocabulary: int) -> tuple[Tensor, Tensor]:
    """Each request's runs of tokens, with one score a run, as the `[B, S, L]` scores and tokens of `tree_merge`."""
    length = max((len(run) for own in runs for run in own), default=0)
    tokens = torch.full((len(runs), max(map(len, runs)), length), -1)
    worth = torch.full(tokens.shape[:2], -math.inf, dtype=torch.float32)
    for request, (own, values) in enumerate(zip(runs, scores, strict=True)):
        if own:
            tokens[request, : len(own)] = torch.tensor([run + [-1] * (length - len(run)) for run in own])
            worth[request, : len(own)] = worth.new_tensor(values)
    return worth[..., None].expand(tokens.shape), tokens.where(tokens < vocabulary, -1)
