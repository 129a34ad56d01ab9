"""Reads requests' prompts into a session, but not what a conversation or another sample has read."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specops.runtime.request import Request
from specops.runtime.session import Session

WAITING = object()  # the name of a prompt that is kept for those of its samples that are still to come


class Read(NamedTuple):
    sequence: Hashable
    logits: Tensor
    hidden: Tensor | None


_waiting: weakref.WeakKeyDictionary[Session, dict[Any, Read]] = weakref.WeakKeyDictionary()


def read_prompts(session: Session, requests: Sequence[Request], options: dict[str, Any]) -> tuple[Tensor, list[Tensor]]:
    """The logits after each, and the hidden states of all its tokens. A watcher is shown every text in full."""
    is_watched, known = bool(options.get("watcher")), _waiting.pop(session, {})
    keys = [each.index if is_watched else (id(each.images), *each.tokens) for each in requests]
    readers: dict[Any, Request] = {}
    for key, request in zip(keys, requests, strict=True):
        if key not in known:
            readers.setdefault(key, request)
    if readers:
        known |= dict(zip(readers, _read(session, [*readers.values()], options), strict=True))
    reads = [known[key] for key in keys]
    for request, read in zip(requests, reads, strict=True):
        if read.sequence != request.index:
            session.fork(read.sequence, request.index)
            request.result.cached_tokens = len(request.tokens)
    session.release(WAITING)
    if not is_watched and requests[-1].result.sample + 1 < (requests[-1].sampling.n or 1):
        session.fork(requests[-1].index, WAITING)
        _waiting[session] = {keys[-1]: Read(WAITING, reads[-1].logits.clone(), reads[-1].hidden)}
    return torch.stack([read.logits for read in reads]), [read.hidden for read in reads if read.hidden is not None]


def _read(session: Session, requests: list[Request], options: dict[str, Any]) -> list[Read]:
    layers, earlier = [*options.get("hidden", ())], []
    for request in requests:
        session.rollback(request.index, 0)
        kept = None if options.get("watcher") else request.conversation
        earlier.append(kept.restore(session, request.index, request.tokens, request.images, layers) if kept else None)
        request.result.cached_tokens = len(session.tokens[request.index])
    texts, images = ({each.index: getattr(each, name) for each in requests} for name in ("tokens", "images"))
    logits, hidden, _ = session.sync(texts, images=images, **options)
    if hidden is None:
        return [Read(index, row, None) for index, row in zip(texts, logits, strict=True)]
    new = hidden.split([len(each.tokens) - each.result.cached_tokens for each in requests])
    states = (own if before is None else torch.cat([before, own]) for before, own in zip(earlier, new, strict=True))
    return [*map(Read, texts, logits, states)]
