"""A tree of draft tokens, as drafters and sessions speak of it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from specops._checks import whole_number
from specops.runtime.transfer import receive, send

MAX_NODES = 4096  # as in csrc/common/views.h

Tree = tuple[list[int], list[int]]  # tokens and parents that have been checked


@dataclass(frozen=True)
class Draft:
    """Tokens that may follow a text.

    `parents[i]` is the index in `tokens` of the one that `tokens[i]` follows, below `i`; or -1 if it follows the
    text's last token. Without `parents`, the tokens are a chain.

    `drawn_from` claims that each node's children were sampled in their order, without replacement, into a shape settled
    beforehand. It is token ids and their weights, each `[1 + len(tokens), k]`: the last token's row, then the drafts'.

    `values` are the chances that each token is accepted, with all before it. A controller's limits keep the highest.
    """

    tokens: Sequence[int] = ()
    parents: Sequence[int] | None = None
    drawn_from: tuple[Tensor, Tensor] | None = None
    values: Sequence[float] | None = None

    @staticmethod
    def unpack(tokens: Tensor, parents: Tensor, cu_nodes: Tensor) -> list["Draft"]:
        """A draft for each of the packed trees that `tree_select` gives. It waits for the device."""
        all_tokens, all_parents, bounds = receive(tokens, parents - 1, cu_nodes)
        spans = itertools.pairwise(bounds)
        return [Draft(all_tokens[root + 1 : end], all_parents[root + 1 : end]) for root, end in spans]

    def checked_parents(self) -> list[int]:
        """`parents`, for a chain too."""
        count = len(self.tokens)
        if self.parents is None:
            return [*range(-1, count - 1)]
        if len(self.parents) != count:
            raise ValueError(
                f"Draft.parents must have one entry for each of the {count} tokens, got {len(self.parents)}"
            )
        if all(type(parent) is int and -1 <= parent < i for i, parent in enumerate(self.parents)):  # five times as fast
            return [*self.parents]
        return [whole_number(f"Draft.parents[{i}]", parent, -1, i - 1) for i, parent in enumerate(self.parents)]


def packed(trees: Sequence[Tree]) -> tuple[list[int], list[int], list[int]]:
    """The ops' `tokens`, `parents` and `cu_nodes`."""
    tokens, parents = ([*itertools.chain(*column)] for column in zip(*trees, strict=True))
    return tokens, parents, [0, *itertools.accumulate(len(each) for each, _ in trees)]


def check_drafts(drafts: Sequence[Draft], count: int) -> None:
    if not isinstance(drafts, Sequence) or len(drafts) != count:
        raise ValueError(f"a drafter must propose a list of {count} drafts, one a request, got {drafts!r:.80}")
    for draft in drafts:
        if not isinstance(draft, Draft):
            raise TypeError(f"a drafter must propose specops.Draft objects, got {type(draft).__name__}")


def draft_distributions(drafts: Sequence[Draft], device: torch.device) -> dict[str, Any]:
    """`verify`'s arguments for the drafts that were sampled."""
    sampled, rows, used = [], [], 0
    for draft in drafts:
        count = len(draft.tokens) + 1
        if draft.drawn_from is None:
            rows += [-1] * count
            continue
        shapes = [tuple(getattr(part, "shape", ())) for part in draft.drawn_from]
        if len(shapes) != 2 or shapes[0] != shapes[1] or shapes[0][:-1] != (count,):
            raise ValueError(
                f"Draft.drawn_from must be ids and weights, each [1 + len(tokens)={count}, k], got {shapes}"
            )
        sampled.append(draft.drawn_from)
        rows += range(used, used := used + count)
    if not sampled:
        return {}
    k = max(ids.shape[1] for ids, _ in sampled)
    return {
        "drawn": "without_replacement",
        "rule": "traversal",
        "draft_rows": send(rows, device),
        "draft_tokens": torch.cat([pad(ids.to(device), (0, k - ids.shape[1]), value=-1) for ids, _ in sampled]),
        "draft_probs": torch.cat([pad(weights.to(device), (0, k - weights.shape[1])) for _, weights in sampled]),
    }
