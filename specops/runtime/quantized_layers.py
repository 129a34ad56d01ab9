"""The quantised layers that the runtime runs: our own, and torchao's weight-only ones."""

from typing import Any

import torch
from torch import Tensor, nn

from specops._library import ops

TORCHAO_WEIGHTS = ("Int8Tensor", "Float8Tensor", "IntxUnpackedToInt8Tensor", "Int4Tensor", "Int4TilePackedTo4dTensor")


class QuantizedLinear(nn.Module):
    """`weight` is as `quantize_weight` gives it, so every op that takes such a weight can be handed it."""

    def __init__(self, weight: Tensor, bias: nn.Parameter | None, in_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, len(weight)
        self.weight, self.bias = nn.Parameter(weight, requires_grad=False), bias

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear.default(x.float().contiguous(), self.weight, self.bias).to(x.dtype)


def is_torchao(weight: Any) -> bool:
    return type(weight).__module__.startswith("torchao")


def is_weight_only(weight: Any) -> bool:
    """Whether it is torchao's, and leaves the activations as they are."""
    rounds = getattr(weight, "act_quant_kwargs", None) or getattr(weight, "activation_quantization", None)
    is_narrowed = getattr(weight, "activation_dtype", None) not in (None, torch.bfloat16)
    return is_torchao(weight) and type(weight).__name__ in TORCHAO_WEIGHTS and not rounds and not is_narrowed
