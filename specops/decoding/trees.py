"""Drafts, checked and packed into the ops' batch format."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from specops.decoding.drafter import Draft
from specops.decoding.request import Request, token_ids, whole_number

MAX_NODES = 4096  # as in csrc/common/views.h


@dataclass(frozen=True)
class Trees:
    tokens: Tensor
    parents: Tensor
    owners: Tensor  # each node's request
    cu_nodes: Tensor
    bounds: list[int]  # cu_nodes, on the host
    max_nodes: int


def pack(requests: Sequence[Request], drafts: Sequence[Draft], vocabulary: int, device: torch.device) -> Trees:
    if not isinstance(drafts, Sequence) or len(drafts) != len(requests):
        raise ValueError(f"a drafter must propose a list of {len(requests)} drafts, one a request, got {drafts!r:.80}")
    tokens: list[int] = []
    parents: list[int] = []
    owners: list[int] = []
    bounds, max_nodes = [0], 1
    for owner, (request, draft) in enumerate(zip(requests, drafts, strict=True)):
        if not isinstance(draft, Draft):
            raise TypeError(f"a drafter must propose specops.Draft objects, got {type(draft).__name__}")
        guesses = token_ids("Draft.tokens", draft.tokens, vocabulary)
        count = whole_number("the length of Draft.tokens", len(guesses), 0, MAX_NODES - 1)
        above = range(-1, count - 1) if draft.parents is None else draft.parents
        if len(above) != count:
            raise ValueError(f"Draft.parents must have one entry for each of the {count} tokens, got {len(above)}")
        tokens += [request.tokens[-1], *guesses]
        parents += [-1, *(whole_number(f"Draft.parents[{i}]", p, -1, i - 1) + 1 for i, p in enumerate(above))]
        owners += [owner] * (count + 1)
        bounds.append(len(tokens))
        max_nodes = max(max_nodes, count + 1)
    columns = torch.tensor(tokens + parents + owners + bounds, device=device).split([len(tokens)] * 3 + [len(bounds)])
    return Trees(columns[0], columns[1], columns[2], columns[3], bounds, max_nodes)
