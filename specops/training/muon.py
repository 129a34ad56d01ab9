"""Muon, cheap enough for small batches on a CPU."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM, WEIGHT_DECAY = 0.9, 0.1
ROWS = 192
QUINTIC = 3.4445, -4.775, 2.0315  # five rounds of it take all but the least singular values to about 1


class BlockMuon(torch.optim.Optimizer):
    """Orthogonalises each `ROWS` rows of an update by themselves.

    `torch.optim.Muon` takes whole matrices, which costs more than the step's gradient does, and always computes in
    bfloat16, which most CPUs only emulate.
    """

    def __init__(self, matrices: Iterable[Tensor], dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": 0.0})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        rate = self.param_groups[0]["lr"]
        for matrix in self.param_groups[0]["params"]:
            if not (state := self.state[matrix]):
                state["momentum"] = torch.zeros_like(matrix)
            update = matrix.grad.lerp(state["momentum"].lerp_(matrix.grad, 1 - MOMENTUM), MOMENTUM).to(self.dtype)
            for rows, own in zip(matrix.split(ROWS), update.split(ROWS), strict=True):
                size = 0.2 * max(rows.shape) ** 0.5  # that of AdamW's updates, so that one rate serves both
                rows.mul_(1 - rate * WEIGHT_DECAY).sub_(orthogonalised(own), alpha=rate * size)


def orthogonalised(x: Tensor) -> Tensor:
    """By Newton-Schulz iteration."""
    x, (linear, cubic, quintic) = x / x.norm().clamp(min=1e-12), QUINTIC
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
