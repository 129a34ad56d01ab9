"""DFlash's block of 15 positions, with 16 candidates each; and with a neighbour score of DSpark's rank."""

import heapq
from dataclasses import dataclass
from functools import partial

import torch

from bench.case import TINY, Case, Rival, noise, with_compiled
from bench.rates import Work


def by_levels(roots, tokens, logprobs, max_nodes, predecessors=None, successors=None):
    """A beam as wide as the tree holds all its nodes. It gives their scores, and does not link or pack them."""
    steps = logprobs[:, :, None].expand(-1, -1, tokens.shape[2], -1)
    if predecessors is not None:
        before = torch.cat([roots[:, None, None].expand_as(tokens[:, :1]), tokens[:, :-1]], 1)
        steps = steps + predecessors[before].float() @ successors[tokens].float().mT
        steps = steps.log_softmax(3) + logprobs.logsumexp(2)[..., None, None]
    levels, columns = [logprobs.new_zeros(len(roots), 1)], torch.zeros_like(roots)[:, None]
    for rows in steps.unbind(1):
        children = (levels[-1][..., None] + rows.take_along_dim(columns[..., None], 1)).flatten(1)
        scores, chosen = children.topk(min(max_nodes, children.shape[1]))
        levels, columns = [*levels, scores], chosen % tokens.shape[2]
    return torch.cat(levels, 1).topk(max_nodes).values.flatten()


def by_heap(roots, tokens, logprobs, max_nodes):
    """DDTree's way, on the host: a node that is taken offers its first child and its next sibling."""
    scores = []
    for rows in logprobs.tolist():
        scores.append(0.0)
        heap = [(-rows[0][0], 0, 0)]
        for _ in range(max_nodes - 1):
            cost, depth, place = heapq.heappop(heap)
            scores.append(-cost)
            if place + 1 < len(rows[depth]):
                heapq.heappush(heap, (cost + rows[depth][place] - rows[depth][place + 1], depth, place + 1))
            if depth + 1 < len(rows):
                heapq.heappush(heap, (cost - rows[depth + 1][0], depth + 1, 0))
    return logprobs.new_tensor(scores)


BY_LEVELS = Rival(
    "topk by level", lambda case, **inputs: partial(by_levels, **inputs), applies=lambda case: not case.drawn
)
BY_HEAP = Rival(
    "a heap on the host",
    lambda case, **inputs: partial(by_heap, **inputs),
    applies=lambda case: not case.rank,
    capturable=False,
)


@dataclass(frozen=True, kw_only=True)
class BlockTree(Case):
    depth: int = 15
    width: int = 16
    rank: int = 0
    drawn: bool = False

    op = "block_tree"
    tolerance = 1e-4
    rivals = *with_compiled(BY_LEVELS), BY_HEAP

    def shape(self):
        rest = f", rank {self.rank}" * bool(self.rank) + ", drawn" * self.drawn
        return f"{self.requests} x {self.nodes} from {self.depth} x {self.width}{rest}"

    def work(self):
        """A search reads a predecessor's vector for each node, and the successors' for each depth that it reaches."""
        candidates = self.requests * min(self.depth, self.nodes - 1) * self.width
        vectors = 2 * self.rank * (self.rows + candidates)
        return Work(read=12 * candidates + vectors, copied=(16 + 12 * self.width * self.drawn) * self.rows)

    def stored_bytes(self):
        return 4 * self.model.vocabulary * self.rank

    def inputs(self):
        """Sure enough that trees reach most of the depths."""
        shape, vocabulary = (self.requests, self.depth), self.model.vocabulary
        logits = 2 * torch.randn(*shape, 4 * self.width)
        logits[..., 0] += 8
        tokens = torch.randint(vocabulary - self.width, (*shape, 1)) + torch.arange(self.width)
        roots, logprobs = torch.randint(vocabulary, shape[:1]), logits.log_softmax(2).topk(self.width).values
        inputs = dict(roots=roots, tokens=tokens, logprobs=logprobs, max_nodes=self.nodes)
        if self.rank:
            tables = noise(2, vocabulary, self.rank, scale=self.rank**-0.25)
            inputs |= dict(predecessors=tables[0], successors=tables[1])
        if self.drawn:
            keys = dict(seeds=torch.arange(self.requests), positions=torch.arange(self.requests))
            inputs |= dict(temperature=torch.ones(self.requests), **keys, drawn="without_replacement")
        return inputs

    def outcome(self, job, result):
        """The scores, which a swap of two nodes that nearly tie does not change."""
        return result[3]


CASES = [
    BlockTree(model=TINY, requests=1, nodes=4, width=2, depth=2),
    BlockTree(requests=1, nodes=6, depth=7, rank=256),
    *(BlockTree(requests=requests, nodes=64, main=requests == 8) for requests in (1, 8)),
    *(BlockTree(requests=requests, nodes=64, rank=256, main=requests == 8) for requests in (1, 8, 256)),
    BlockTree(nodes=64, rank=256, drawn=True, main=True),
    BlockTree(nodes=64, depth=7, width=64, rank=256),
]
