"""What the drop-ins share: their checks, and finding each row's request without waiting for the host."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from specops import _checks

MAX_DRAFTS = 4095  # in a chain: with its root, the largest tree


class Checks(_checks.Checks):
    """They speak of a drop-in's own arguments, where the op beneath it would name others."""

    package = "specops.adapters"


def locate(offsets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For `count` packed entries: the request of each, which is `B` past the last, and its index in that request."""
    offsets, entries = offsets.long().contiguous(), torch.arange(count, device=offsets.device)
    request = torch.searchsorted(offsets[1:], entries, right=True)
    return request, entries - offsets[request]


def spread(values: Tensor, request: Tensor, padding: int) -> Tensor:
    """Each entry's value from its request's, or `padding` past the last request."""
    return pad(values, (0, 1), value=padding)[request]


def offsets_of(sizes: Tensor) -> Tensor:
    return pad(sizes.cumsum(0), (1, 0))


def stored_lengths(prefix_lens: Tensor, cu_nodes: Tensor) -> Tensor:
    """Each request's keys after `kv_append`; 0 for padding."""
    return torch.where(prefix_lens < 0, 0, prefix_lens.long() + cu_nodes.diff())
