"""Attention on some of a request's pages: choosing them, and a table of only those. Nothing waits for the GPU."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from specops._checks import FLOATS, Checks
from specops._library import MAX_VOCABULARY
from specops.ops.sampling import draw_children

__all__ = ["choose_pages", "compact_table", "split_pages"]

_LEAST_MASS = 1e-37  # has a logarithm, so that a count can be filled with pages that have no mass


def choose_pages(
    mass: Tensor,
    prefix_lens: Tensor,
    page_size: int,
    *,
    count: int | None = None,
    share: float = 1.0,
    first: int = 0,
    newest: int = 0,
) -> Tensor:
    """Keeps the heaviest of each prefix's full pages, without a sort. The earlier page wins a tie.

    Later pages, from a partial one on, are always kept. So a choice stays valid as its request grows.

    Args:
        mass: `[B, N]`, a number of 0 or more for each page, as from `attention_mass`. `N` is up to 2**22.
        prefix_lens: `[B]`.
        page_size: the positions that a column of `mass` stands for. 1 chooses single keys.
        count: at most this many full pages are kept, `first` and `newest` included.
        share: no more are kept than it takes to hold this share of a row's mass.
        first, newest: this many full pages at the start and at the end are kept, whatever their mass.

    Returns:
        bool `[B, N]`, for `compact_table`.
    """
    check = Checks("sparse.choose_pages")
    check.check("mass", mass, FLOATS, "B", "N")
    check.indices("prefix_lens", prefix_lens, "B")
    check.number("mass's width", mass.shape[1], 1, MAX_VOCABULARY)
    check.number("page_size", page_size, 1)
    check.number("first", first, 0)
    check.number("newest", newest, 0)
    if count is not None:
        check.number("count", count, first + newest)
    if not isinstance(share, int | float) or not 0 <= share <= 1:
        check.refuse("share", "be a number from 0 to 1", repr(share))
    check.values("mass", "finite and 0 or more", mass, lambda: ~((mass >= 0) & (mass < math.inf)))

    pages = torch.arange(mass.shape[1], device=mass.device)
    kept = (pages < first) | (pages >= prefix_lens[:, None] // page_size - newest)
    room = mass.shape[1] if count is None else count - first - newest
    return kept | _heaviest(mass.float().contiguous(), kept, room, share) if room else kept


def _heaviest(mass: Tensor, kept: Tensor, room: int, share: float) -> Tensor:
    """At most `room` pages beside those `kept`, and no more than bring them to `share`."""
    free = mass.clamp(min=_LEAST_MASS).masked_fill(kept, 0)
    offered = free.sum(1, keepdim=True)
    missing = offered - (1 - share) * mass.sum(1, keepdim=True)
    logits, ones = free.log(), torch.ones_like(offered[:, 0])
    zeros = torch.zeros_like(ones, dtype=torch.int64)
    # These are a sampler's filters. In SGLang's order both look at the whole row; a top_k of 1 would give no floor.
    floors = draw_children(
        logits, 1, drawn="without_replacement", temperature=ones, seeds=zeros, positions=zeros, nodes=zeros,
        top_k=zeros + max(room, 2), top_p=(missing / offered)[:, 0] if share < 1 else None, filter_order="sglang",
    )[2]  # fmt: skip
    # A floor lets in all the pages that tie for the last place.
    edge = logits.masked_fill(logits < floors[:, None], math.inf).amin(1, keepdim=True)
    above, tied = logits > edge, logits == edge
    places = room - above.sum(1, keepdim=True)
    if share < 1:
        places = places.minimum(((missing - (free * above).sum(1, keepdim=True)) / edge.exp()).ceil())
    return above | (tied & (tied.cumsum(1) <= places))


def compact_table(block_table: Tensor, prefix_lens: Tensor, page_size: int, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The `block_table` and `prefix_lens` with which the attention and cache ops see only the chosen pages.

    No key moves, and nodes get the slots that they have under the whole table. Their positions, for the model, still
    follow from the whole prefix.

    Args:
        block_table, prefix_lens: `[B, max_pages]` and `[B]`. A padding request stays one.
        chosen: bool `[B, N]`, of any width. Only the prefix's full pages are dropped, and none from column `N` on.

    Returns:
        Tensors of the same shapes and types. The table is padded with -1.
    """
    check = Checks("sparse.compact_table")
    check.indices("block_table", block_table, "B", "max_pages")
    check.indices("prefix_lens", prefix_lens, "B")
    check.number("page_size", page_size, 1)
    check.check("chosen", chosen, [torch.bool], "B", "N")
    requests, width = block_table.shape
    dropped = torch.arange(width, device=chosen.device) < prefix_lens[:, None] // page_size
    dropped &= pad(~chosen[:, :width], (0, max(width - chosen.shape[1], 0)))
    # Column 0 takes the dropped pages, and is cut off.
    columns = (~dropped).cumsum(1).masked_fill(dropped, 0)
    table = block_table.new_full((requests, width + 1), -1).scatter_(1, columns, block_table)
    return table[:, 1:], prefix_lens - dropped.sum(1, dtype=prefix_lens.dtype) * page_size


def split_pages(caches: Sequence[Tensor], block_table: Tensor, size: int) -> tuple[list[Tensor], Tensor]:
    """The same caches as views with pages of `size` positions, and their int64 table. A size of 1 is single keys.

    Args:
        caches: each `[pages, page_size, ...]`. `size` divides `page_size`. A page's stride is a multiple of `size`
            times a position's, and the same multiple in all: NHD, HND, fused and dense caches are so.
        block_table: `[B, max_pages]`.
    """
    check = Checks("sparse.split_pages")
    check.indices("block_table", block_table, "B", "max_pages")
    check.number("size", size, 1)
    shapes = {tuple(cache.shape[:2]) for cache in caches}
    if len(shapes) != 1 or caches[0].dim() < 2:
        check.refuse("caches", "start with one shape, [pages, page_size]", sorted(map(list, shapes)))
    pages, page_size = caches[0].shape[:2]
    if page_size % size:
        check.refuse("size", f"divide page_size={page_size}", size)
    parts = page_size // size
    if parts == 1:
        return list(caches), block_table.long()
    # Where heads lie inside a page, the numbers between one page's parts and the next's belong to no position.
    step = max(caches[0].stride(0) // max(size * caches[0].stride(1), 1), parts)
    if pages > 1 and any(cache.stride(0) != step * size * cache.stride(1) for cache in caches):
        strides = [list(cache.stride()[:2]) for cache in caches]
        check.refuse("each page stride", f"be the same multiple of {size} positions' stride", strides)
    shape = max((pages - 1) * step + parts, 0), size
    views = [each.as_strided((*shape, *each.shape[2:]), (size * each.stride(1), *each.stride()[1:])) for each in caches]
    return views, (block_table.long()[:, :, None] * step + torch.arange(parts, device=block_table.device)).flatten(1)
