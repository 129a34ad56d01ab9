"""PyTorch gets a float32 copy: its bfloat16 product would round the activations."""

from dataclasses import dataclass
from functools import partial

import torch

from bench.case import TINY, Case, Rival, noise, with_compiled
from bench.rates import Work


def in_float32(x, weight):
    return torch.nn.functional.linear(x, weight)


@dataclass(frozen=True, kw_only=True)
class Linear(Case):
    """`requests` are the rows."""

    matrix: tuple[int, int] = (2560, 960)  # SmolLM2-360M's up-projection

    op = "linear"
    tolerance = 1e-3
    devices = ("cpu",)
    rivals = with_compiled(Rival("float32 linear", lambda case, x, weight: partial(in_float32, x, weight.float())))

    @property
    def sizes(self):
        return (16, 16) if self.is_tiny else self.matrix

    def shape(self):
        return f"{self.sizes[0]:,} by {self.sizes[1]}, rows: {self.requests}"

    def work(self):
        weights = self.sizes[0] * self.sizes[1]
        return Work(read=2 * weights, flops=2 * weights * self.requests)

    def inputs(self):
        return dict(x=torch.randn(self.requests, self.sizes[1]), weight=noise(*self.sizes))


CASES = [
    Linear(model=TINY, requests=1),
    *(Linear(requests=rows, main=rows in (1, 8, 64)) for rows in (1, 2, 4, 6, 7, 8, 9, 12, 16, 32, 64, 512)),
    *(Linear(matrix=(2048, 8192), requests=rows) for rows in (1, 6, 7, 9, 16)),  # SmolLM2-1.7B's down-projection
]
