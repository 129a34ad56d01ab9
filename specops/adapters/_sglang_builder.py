"""SGLang's tree builder, on `tree_mask`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from specops._checks import INDICES
from specops.adapters._batch import Checks
from specops.adapters.siblings import to_siblings
from specops.ops import tree

FULL_MASK, QLEN_ONLY, BITPACKED = range(3)
MOST_NODES, MOST_PACKED_NODES = 4096, 32
MASK_TYPES = torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32, torch.int64


def build_tree_kernel_efficient(
    parent_list: Tensor,
    selected_index: Tensor,
    verified_seq_len: Tensor,
    tree_mask: Tensor,
    positions: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    topk: int,
    depth: int,
    draft_token_num: int,
    tree_mask_mode: int,
) -> None:
    """Writes the mask, the positions and the three `retrive` arrays of `B` trees of `N = draft_token_num` nodes.

    Args:
        parent_list: `[B, topk * (depth - 1) + 1]`. Entry `s > 0` is the parent of candidates `s * topk` onwards.
        selected_index: `[B, N - 1]`, the candidate of each node but the root. Parents come before their children.
        verified_seq_len: `[B]`, the prefixes' lengths.
        tree_mask: flat, and written as bytes. Mode 0: `[N, prefix + N]` for each request, the prefix's columns left
            as they are. Mode 1: `[N, N]`. Mode 2: a node's bits in 1, 2 or 4 bytes, for `N` up to 8, 16 or 32.
        positions: `[B * N]`.
        retrive_index, retrive_next_token, retrive_next_sibling: `[B, N]`: flat rows, first children, next siblings.
    """
    nodes, mode = draft_token_num, tree_mask_mode
    arguments = Checks("sglang.build_tree_kernel_efficient")
    if mode not in (FULL_MASK, QLEN_ONLY, BITPACKED):
        arguments.refuse("tree_mask_mode", "be 0, 1 or 2", mode)
    most = MOST_PACKED_NODES if mode == BITPACKED else MOST_NODES
    if not 0 < nodes <= most:
        arguments.refuse("draft_token_num", f"be 1 to {most} in this mask mode", nodes)
    if topk < 1 or depth < 1:
        arguments.refuse("topk and depth", "be at least 1", (topk, depth))
    arguments.check("verified_seq_len", verified_seq_len, INDICES, "B")
    requests = verified_seq_len.shape[0]
    arguments.sizes.update({"N": nodes, "N-1": nodes - 1, "B*N": requests * nodes})
    if depth > 1:
        arguments.sizes["topk*(depth-1)+1"] = topk * (depth - 1) + 1
    arguments.check("parent_list", parent_list, INDICES, "B", "topk*(depth-1)+1")
    arguments.check("selected_index", selected_index, INDICES, "B", "N-1")
    arguments.check("positions", positions, INDICES, "B*N")
    arguments.check("retrive_index", retrive_index, INDICES, "B", "N")
    arguments.check("retrive_next_token", retrive_next_token, INDICES, "B", "N")
    arguments.check("retrive_next_sibling", retrive_next_sibling, INDICES, "B", "N")
    arguments.check("tree_mask", tree_mask, MASK_TYPES, "size")
    arguments.check_rows("tree_mask", tree_mask)
    cells = tree_mask.view(torch.uint8)
    row_bytes = (1 if nodes <= 8 else 2 if nodes <= 16 else 4) if mode == BITPACKED else nodes
    needed = requests * nodes * row_bytes
    if cells.shape[0] < needed:
        arguments.refuse("tree_mask", f"have at least {needed} bytes", cells.shape[0])

    parents = _parents(parent_list, selected_index, topk)
    cu_nodes = torch.arange(requests + 1, device=parents.device) * nodes
    # As in SGLang, a node whose parent was not selected sits under the root, but no link leads to it.
    words, depths = tree.tree_mask(pad(parents[:, 1:].clamp(min=0), (1, 0), value=-1).flatten(), cu_nodes, nodes)
    rows = _fields(words, 8 if mode == BITPACKED else 1, row_bytes)
    if mode == FULL_MASK:
        cells[_full_mask_places(verified_seq_len.long(), nodes, cells.shape[0])] = rows
    else:
        cells[:needed] = rows

    positions.copy_((verified_seq_len[:, None] + depths.view(requests, nodes)).flatten())
    retrive_index.copy_(torch.arange(requests * nodes, device=parents.device).view(requests, nodes))
    first_child, next_sibling = to_siblings(parents.flatten(), cu_nodes, nodes)
    retrive_next_token.copy_(first_child)
    retrive_next_sibling.copy_(next_sibling)


def _parents(parent_list: Tensor, selected: Tensor, topk: int) -> Tensor:
    """`[B, N]`; -1 for the root, and where no earlier node is the parent."""
    groups, width = selected.long() // topk, parent_list.shape[1]
    wanted = pad(parent_list, (0, 1), value=-1).gather(1, groups.where((groups > 0) & (groups < width), width))
    # Not a binary search: some of SGLang's drafters do not sort their selection.
    earlier = (wanted[:, :, None] == selected[:, None, :]).tril(-1)
    found, parents = torch.cat([(groups == 0)[:, :, None], earlier], 2).max(2)
    return pad(parents.where(found, -1), (1, 0), value=-1)


def _fields(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of `bits` bits in each row of int32 `words`, as flat bytes."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return (words[:, :, None] >> shifts & 2**bits - 1).flatten(1)[:, :count].flatten().to(torch.uint8)


def _full_mask_places(prefix_lens: Tensor, nodes: int, size: int) -> Tensor:
    """Where each request's `[N, N]` tree columns lie among its `[N, prefix + N]` cells, flat."""
    widths = prefix_lens + nodes
    ends = widths.cumsum(0) * nodes
    torch._assert_async(
        ((prefix_lens >= 0) & (ends <= size)).all(),
        "build_tree_kernel_efficient: verified_seq_len must not be negative, and tree_mask must have "
        "draft_token_num * (verified_seq_len + draft_token_num) bytes for each request",
    )
    counting = torch.arange(nodes, device=prefix_lens.device)
    row_ends = ends[:, None] - (nodes - 1 - counting) * widths[:, None]
    return (row_ends[:, :, None] - nodes + counting).flatten()
