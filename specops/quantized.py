"""What a loop needs to keep its older tokens in QuantSpec's two-plane cache, and its newest in an ordinary one.

On a GPU none of these waits, so a whole step can be captured.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from specops._checks import FLOATS, Checks
from specops.ops.attention import merge_attention, tree_attention
from specops.ops.quantized import kv_quantize, quantized_attention

__all__ = ["GROUP", "Split", "attend", "empty_planes", "quantize_completed", "split"]

GROUP = 128  # tokens in a page of the planes


class Split(NamedTuple):
    """How each row's keys are shared between the two caches."""

    page_counts: Tensor  # the quantised pages that it reads
    windows: Tensor  # the unquantised keys after them


def empty_planes(pages: int, kv_heads: int, dim: int, device: torch.device | str | None = None) -> Tensor:
    """One layer's quantised cache, for `pages * 128` tokens."""
    checks = Checks("quantized.empty_planes")
    checks.number("pages", pages, 0)
    checks.number("kv_heads", kv_heads, 1)
    if dim not in range(16, 257, 16):
        checks.refuse("dim", "be a multiple of 16 up to 256", dim)
    return torch.empty(pages, kv_heads, 66 * dim + 2 * GROUP, dtype=torch.int32, device=device)


def split(prefix_lens: Tensor, cu_nodes: Tensor, depth: Tensor) -> Split:
    """Once a step. `depth[T]` is from `tree_mask`.

    A row reads its own group and the one before it unquantised. That follows from its position and not from the step,
    so the text does not depend on the drafts. Only a node over 128 deep reads more, as its groups are not committed.
    """
    checks = Checks("quantized.split")
    checks.indices("depth", depth, "T")
    checks.batch(prefix_lens, cu_nodes, len(depth))
    rows = torch.arange(len(depth), device=depth.device)
    owners = torch.searchsorted(cu_nodes[1:].contiguous(), rows, right=True)
    prefix = torch.nn.functional.pad(prefix_lens, (0, 1))[owners].clamp(min=0)  # padding has none
    positions = prefix + depth
    counts = torch.minimum(positions // GROUP - 1, prefix // GROUP).clamp(min=0)
    return Split(counts, positions + 1 - GROUP * counts)


def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    planes: Tensor,
    block_table: Tensor,
    plane_table: Tensor,
    prefix_lens: Tensor,
    cu_nodes: Tensor,
    mask: Tensor | None,
    parts: Split,
    *,
    bits: int = 8,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`tree_attention` over both caches, after `kv_append`. A drafter passes `bits=4`.

    The ordinary cache is read from position `128 * (prefix // 128 - 1)` on, so the pages before that may be reused.
    """
    old = quantized_attention(
        q, planes, plane_table, parts.page_counts, cu_nodes, bits=bits, scale=scale, softcap=softcap
    )
    new = tree_attention(
        q, k_cache, v_cache, block_table, prefix_lens, cu_nodes, mask,
        scale=scale, softcap=softcap, sinks=sinks, windows=parts.windows,
    )  # fmt: skip
    return merge_attention(*zip(old, new, strict=True))


def quantize_completed(
    k_cache: Tensor,
    v_cache: Tensor,
    planes: Tensor,
    block_table: Tensor,
    plane_table: Tensor,
    prefix_lens: Tensor,
    lengths: Tensor,
    max_len: int,
) -> None:
    """After `kv_compact`: quantises the groups that are completed as `prefix_lens` grows by `lengths`.

    `max_len` is at least each of `lengths`, as in `verify`. The ordinary cache's page size must divide 128.
    """
    checks = Checks("quantized.quantize_completed")
    checks.check("k_cache", k_cache, FLOATS, "pages", "page_size", "Hkv", "D")
    checks.indices("block_table", block_table, "B", "max_pages")
    checks.indices("plane_table", plane_table, "B", "max_groups")
    checks.indices("prefix_lens", prefix_lens, "B")
    checks.indices("lengths", lengths, "B")
    checks.number("max_len", max_len, 1)
    if (page_size := k_cache.shape[1]) < 1 or GROUP % page_size:
        checks.refuse("the caches' page size", f"divide {GROUP}", page_size)
    before, after, pages = prefix_lens[:, None].long() // GROUP, (prefix_lens + lengths) // GROUP, GROUP // page_size
    room, live = min(plane_table.shape[1], block_table.shape[1] // pages), prefix_lens >= 0
    checks.values("lengths", f"at most max_len={max_len}", lengths, lambda: live & (lengths > max_len))
    checks.values("a request's whole groups", f"at most the tables' {room}", after, lambda: live & (after > room))
    groups = before + torch.arange(-(-max_len // GROUP), device=before.device)
    completed = (before >= 0) & (groups < after[:, None])
    if not (plane_table.shape[1] and block_table.shape[1]):
        return
    columns = (groups[..., None] * pages + torch.arange(pages, device=groups.device)).flatten(1)
    sources = block_table.gather(1, columns.clamp(0, block_table.shape[1] - 1))
    targets = torch.where(completed, plane_table.gather(1, groups.clamp(0, plane_table.shape[1] - 1)), -1)
    kv_quantize(k_cache, v_cache, planes, sources.reshape(-1, pages), targets.flatten())
