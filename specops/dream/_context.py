"""What the drafter reads of a text: all its words, and the image tokens that the target attended to most."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from specops.ops.mass import attention_mass
from specops.runtime.plan import Attention
from specops.runtime.session import Session
from specops.runtime.vision import Images


def mass_and_entropy(seen: Attention) -> tuple[Tensor, Tensor]:
    batch = seen.plan.block_table, seen.plan.prefix_lens, seen.plan.cu_nodes, seen.plan.mask
    return attention_mass(seen.q, seen.keys, seen.lse, *batch, **seen.options)


class ImageScores:
    """Watches a prefill that has images, and sums the last layer's attention to each key over heads and queries."""

    def __init__(self, session: Session) -> None:
        self.layer, self.images = len(session.architecture.layers) - 1, session.images
        self.mass: dict[Any, Tensor] = {}

    def __call__(self, seen: Attention) -> None:
        if seen.layer != self.layer or not any(map(self.images.get, seen.plan.sequences)):
            return
        for owner, row in zip(seen.plan.sequences, mass_and_entropy(seen)[0], strict=True):
            if not self.images.get(owner):
                continue
            earlier = self.mass.get(owner, row[:0])[: len(row)]  # a long prompt comes in chunks
            row[: len(earlier)] += earlier
            self.mass[owner] = row

    def of(self, owner: int, images: Images) -> Tensor:
        return self.mass.pop(owner)[images.places]


def context(
    embed: Callable[[Tensor], Tensor],
    tokens: Tensor,
    features: Tensor,
    images: tuple[Images, Tensor] | None,
    fraction: float,
) -> tuple[Tensor, Tensor]:
    """The float32 inputs and features of the rows that are kept. `images` come with their scores.

    The last tokens may have no features yet.
    """
    inputs = embed(tokens).float()
    if images is None:
        return inputs, features.float()
    (places, _), scores = images
    kept = torch.ones(len(tokens), dtype=torch.bool, device=tokens.device)
    kept[places[scores.argsort(descending=True, stable=True)[math.ceil(fraction * len(scores)) :]]] = False
    return images[0].put_in(inputs)[kept], features[kept[: len(features)]].float()
