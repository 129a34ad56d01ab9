import heapq
import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from specops.reference._shared import best, checked
from specops.reference.noise import DRAFT, FIXED, gumbel, stream_key

BOUND = 1e30  # of a logit
LEAST_LOG_WEIGHT = -80


@dataclass
class _Node:
    score: float
    parent: int
    depth: int
    token: int


@dataclass
class _Block:
    """One request's arguments. A temperature of 0 is greedy."""

    tokens: Tensor
    logprobs: Tensor
    predecessors: Tensor | None
    successors: Tensor | None
    gates: Tensor | None
    temperature: float
    seed: int
    position: int
    draws: bool

    def candidates(self, depth: int) -> Tensor:
        tokens = self.tokens[depth].long()
        return tokens.where((tokens >= 0) & (self.logprobs[depth] > -math.inf), -1)

    def row(self, node: _Node) -> Tensor:
        """The log-chance of each candidate that may follow the node."""
        tokens = self.candidates(node.depth)
        logits = logprobs = self.logprobs[node.depth].float().clamp(-BOUND, BOUND).where(tokens >= 0, -math.inf)
        if self.temperature and not self.draws:
            logits = logits + gumbel(stream_key(self.seed, self.position + node.depth, FIXED, 0), tokens).float()
        logits = logits * (self.temperature or 1)
        if self.predecessors is not None and self.successors is not None:
            gates = 1 if self.gates is None else self.gates[node.depth].float()
            query = self.predecessors[node.token].float() * gates
            logits = logits + (self.successors[tokens.clamp(min=0)].float() * query).sum(1)
        logits = logits.nan_to_num(-BOUND).clamp(-BOUND, BOUND).where(tokens >= 0, -math.inf)
        mass = logprobs.double().logsumexp(0).clamp(max=0)
        return (logits.double().log_softmax(0) + mass).float().where(tokens >= 0, -math.inf)

    def best_nodes(self, root: int, max_nodes: int, max_children: int) -> list[_Node]:
        nodes: list[_Node] = []
        heap = [(0.0, -1, 0, root)]
        while heap and len(nodes) < max_nodes:
            cost, parent, _, token = heapq.heappop(heap)
            nodes.append(node := _Node(0.0 - cost, parent, nodes[parent].depth + 1 if nodes else 0, token))
            if node.depth < len(self.tokens):
                row, tokens = self.row(node), self.tokens[node.depth].tolist()
                costs = (cost - row).tolist()
                for place, column in enumerate(best(row, max_children or len(row))):
                    heapq.heappush(heap, (costs[column], len(nodes) - 1, place, tokens[column]))
        return nodes

    def draw(self, nodes: list[_Node]) -> dict[int, tuple[Tensor, Tensor]]:
        """Gives every node a drawn token. The result has each parent's candidates and their weights."""
        drawn_from = {}
        for parent in sorted({node.parent for node in nodes[1:]}):
            row, tokens = self.row(nodes[parent]), self.candidates(nodes[parent].depth)
            log_weights = (row - row.max()).double() / self.temperature
            log_weights[~(log_weights > LEAST_LOG_WEIGHT)] = -math.inf
            columns = torch.arange(len(row), device=row.device)
            drawn = best(log_weights + gumbel(stream_key(self.seed, self.position, DRAFT, parent), columns), len(row))
            order = drawn + [column for column in best(row, len(row)) if column not in drawn]
            for child, column in zip((node for node in nodes if node.parent == parent), order, strict=False):
                child.token = int(tokens[column])
            drawn_from[parent] = tokens, log_weights.exp().float()
        return drawn_from


@checked
def block_tree(
    roots: Tensor,
    tokens: Tensor,
    logprobs: Tensor,
    max_nodes: int,
    *,
    batch_budget: int = 0,
    max_children: int = 0,
    predecessors: Tensor | None = None,
    successors: Tensor | None = None,
    gates: Tensor | None = None,
    temperature: Tensor | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
    drawn: str = "fixed",
    packed: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    trees, drafts, draws = [], [], drawn != "fixed"
    for request, root in enumerate(roots.tolist()):
        heat, seed, position = (
            0 if each is None else each.tolist()[request] for each in (temperature, seeds, positions)
        )
        own_gates, heat = None if gates is None else gates[request], heat if heat > 0 else 0
        block = _Block(
            tokens[request], logprobs[request], predecessors, successors, own_gates, heat, seed, position, draws
        )
        trees.append(block.best_nodes(root, max_nodes, max_children) if root >= 0 else [])
        drafts.append(block.draw(trees[-1]) if draws and heat else {})
    others = sorted((-node.score, request) for request, tree in enumerate(trees) for node in tree[1:])
    owners = [request for _, request in others[: batch_budget or None]]
    trees = [tree[: 1 + owners.count(request)] for request, tree in enumerate(trees)]
    bounds = [0, *itertools.accumulate(len(tree) if packed else max_nodes for tree in trees)]

    rows, blank = len(trees) * max_nodes, 0 if packed else -1
    new_tokens, parents = torch.full((2, rows), blank, device=roots.device)
    scores = torch.full((rows,), 0 if packed else -math.inf, dtype=torch.float32, device=roots.device)
    draft_tokens = new_tokens.new_full((rows, tokens.shape[2] * draws), blank)
    draft_probs = scores.new_zeros(draft_tokens.shape)
    for first, tree, drawn_from in zip(bounds, trees, drafts, strict=False):
        for row, node in enumerate(tree, first):
            new_tokens[row], parents[row], scores[row] = node.token, node.parent, node.score
            draft_tokens[row], draft_probs[row] = drawn_from.get(row - first, (-1, 0))
    return new_tokens, parents.int(), parents.new_tensor(bounds).int(), scores, draft_tokens, draft_probs
