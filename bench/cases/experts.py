"""The gates and values of a layer of Granite 3.1 1B: 8 of 32 experts, chosen at random."""

from functools import partial

import torch

from bench.case import TINY, Case, Rival, noise
from bench.rates import Work


def grouped(x, weight, experts):
    """As transformers' `grouped_mm` experts, in float32: their bfloat16 product would round the activations."""
    ids, order = experts.flatten().sort()
    ends = ids.bincount(minlength=len(weight)).cumsum(0, dtype=torch.int32)
    out = torch.nn.functional.grouped_mm(x[order // experts.shape[1]], weight.mT, offs=ends)
    return out[order.argsort()].unflatten(0, experts.shape)


class ExpertLinear(Case):
    """`requests` are the tokens."""

    op = "expert_linear"
    tolerance = 1e-3
    devices = ("cpu",)
    rivals = (
        Rival("float32 grouped_mm", lambda case, x, weight, experts: partial(grouped, x, weight.float(), experts)),
    )

    @property
    def sizes(self):
        return (4, 16, 16) if self.is_tiny else (32, 1024, 1024)

    def chosen(self):
        scores = torch.rand(self.requests, self.sizes[0], generator=torch.Generator().manual_seed(0))
        return scores.topk(self.sizes[0] // 4).indices

    def shape(self):
        return f"{self.sizes[0] // 4} of {self.sizes[0]}, {self.sizes[1]:,} by {self.sizes[2]:,}, rows: {self.requests}"

    def work(self):
        weights, chosen = self.sizes[1] * self.sizes[2], self.chosen()
        return Work(read=2 * weights * len(chosen.unique()), flops=2 * weights * chosen.numel())

    def inputs(self):
        return dict(x=torch.randn(self.requests, self.sizes[2]), weight=noise(*self.sizes), experts=self.chosen())


CASES = [
    ExpertLinear(model=TINY, requests=1),
    *(ExpertLinear(requests=rows, main=rows in (1, 8)) for rows in (1, 4, 8, 64, 512)),
]
