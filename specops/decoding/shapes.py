"""Growing a batch of draft trees, dynamic or planned. From the roots on, nothing waits for the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from specops.decoding.head import MAX_CHILDREN, Head
from specops.decoding.levels import LevelReader
from specops.decoding.request import as_list, whole_number
from specops.decoding.trees import MAX_NODES
from specops.ops.candidates import tree_grow
from specops.ops.tree import tree_mask

MAX_DEPTH = 64
LEAST_CHILDREN = 8  # that are scored, so that a narrow tree's chances are not overrated


@dataclass(frozen=True)
class Grown:
    """Candidates for `tree_select`. The roots' tokens are 0."""

    scores: Tensor
    tokens: Tensor
    parents: Tensor
    laws: tuple[Tensor, Tensor] | None = None  # for drawn children: each candidate's ids and weights


class DynamicShape:
    """EAGLE-2: each level expands its `width` likeliest nodes, and the best `nodes` of all those scored are kept."""

    def __init__(self, nodes: int, depth: int, width: int) -> None:
        self.nodes = whole_number("nodes", nodes, 1, MAX_NODES)
        self.depth = whole_number("depth", depth, 1, MAX_DEPTH)
        self.width = whole_number("width", width, 1, 32)
        self.slots = 1 + (self.depth - 1) * self.width

    def grow(self, reader: LevelReader, head: Head, hidden: Tensor, depth: int) -> Grown:
        zeros = hidden.new_zeros(len(hidden), 1, dtype=torch.int32)
        scores, tokens, parents, read, mask = zeros.float(), zeros, zeros - 1, zeros, zeros + 1
        for level in range(depth):
            children = head.likeliest(hidden, max(self.width, LEAST_CHILDREN), level)
            width = self.width if level + 1 < depth else 0
            scores, tokens, parents, read, mask, newest, _ = tree_grow(
                scores, tokens, parents, read, mask, *children, width
            )
            if width:
                hidden = reader.level(head.to_read(newest), mask)
        return Grown(scores, tokens, parents)


@dataclass(frozen=True)
class Level:
    """The nodes of one depth that have children: the only ones that the drafter reads."""

    nodes: Tensor
    mask: Tensor
    k: int
    children: slice  # of the tree's nodes
    picks: Tensor  # each child's place in the level's [nodes, k] proposals


class PlannedShape:
    """One static tree. A node's n-th child gets the n-th best token, or the n-th draw."""

    def __init__(self, parents: Sequence[int], drawn: bool, device: torch.device) -> None:
        above = _by_level(parents)
        self.drawn, self.nodes, self.parents = drawn, len(above), torch.tensor(above, device=device)
        inner = sorted(set(above[1:]))
        slot_of = {-1: -1} | {node: slot for slot, node in enumerate(inner)}
        inner_parents = torch.tensor([slot_of[above[node]] for node in inner], dtype=torch.int32)
        mask, depths = tree_mask(inner_parents, torch.tensor([0, len(inner)]), len(inner))
        self.slots, self.levels = len(inner), []
        for depth in depths.unique().tolist():
            nodes = torch.tensor(inner)[depths == depth]
            counts = [above.count(node) for node in nodes.tolist()]
            k, first = whole_number("the children of a node", max(counts), 1, MAX_CHILDREN), above.index(int(nodes[0]))
            picks = torch.tensor([row * k + rank for row, count in enumerate(counts) for rank in range(count)])
            rows, children = mask[depths == depth].to(device), slice(first, first + len(picks))
            self.levels.append(Level(nodes.to(device), rows, k, children, picks.to(device)))
        self.depth = whole_number("the tree's depth", len(self.levels), 0, MAX_DEPTH)

    def grow(self, reader: LevelReader, head: Head, hidden: Tensor, depth: int) -> Grown:
        requests, laws = len(hidden), None
        tokens = hidden.new_full((requests, self.nodes), -1, dtype=torch.int64)
        tokens[:, 0] = 0
        if self.drawn and head.controls:
            weights = hidden.new_zeros(requests, self.nodes, head.most, dtype=torch.float32)
            laws = weights.long(), weights
        for index, level in enumerate(self.levels[:depth]):
            if index:
                hidden = reader.level(head.to_read(tokens[:, level.nodes].flatten()), level.mask.repeat(requests, 1))
            if laws is None:
                proposals, _ = head.likeliest(hidden, level.k, index)
                proposals = pad(proposals, (0, level.k - proposals.shape[1]), value=-1)
            else:
                proposals, *law = head.draw(hidden, level.k, level.nodes.repeat(requests))
                for table, rows in zip(laws, law, strict=True):
                    table[:, level.nodes] = rows.unflatten(0, (requests, -1))
            tokens[:, level.children] = proposals.view(requests, -1)[:, level.picks]
        # Only placeholders are left out, so the children that were drawn all stay.
        return Grown(torch.where(tokens < 0, -math.inf, 0.0), tokens, self.parents.expand(requests, -1), laws)


def _by_level(parents: Sequence[int]) -> list[int]:
    """The same tree, checked, and numbered level by level with siblings in their order."""
    parents = as_list("tree", "parents", parents)
    children: list[list[int]] = [[] for _ in range(whole_number("the length of tree", len(parents), 1, MAX_NODES))]
    for node, given in enumerate(parents):
        if (parent := whole_number(f"tree[{node}]", given, 0 if node else -1, node - 1)) >= 0:
            children[parent].append(node)
    order, above = [0], [-1]
    for place, node in enumerate(order):
        order += children[node]
        above += [place] * len(children[node])
    return above
