"""The quantised layers that the runtime runs: our own, and torchao's weight-only ones."""

from typing import Any

import torch
from torch import Tensor, nn

from specops._library import ops
from specops.ops.weights import GROUP_INPUTS

TORCHAO_WEIGHTS = ("Int8Tensor", "Float8Tensor", "IntxUnpackedToInt8Tensor", "Int4Tensor", "Int4TilePackedTo4dTensor")


class QuantizedLinear(nn.Module):
    """`weight` is as `quantize_weight` gives it, so every op that takes such a weight can be handed it.

    The product rounds its inputs to 8 bits, which magnifies a change in their last bit. Where a tree can cause one, as
    through a scan, the layer `is_fine`: a second row for each takes what that rounding leaves.
    """

    def __init__(self, weight: Tensor, bias: nn.Parameter | None, in_features: int, is_fine: bool) -> None:
        super().__init__()
        self.in_features, self.out_features, self.is_fine = in_features, len(weight), is_fine
        self.weight, self.bias = nn.Parameter(weight, requires_grad=False), bias

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_fine:
            return ops.linear.default(x.float().contiguous(), self.weight, self.bias).to(x.dtype)
        groups = nn.functional.pad(x.float(), (0, -self.in_features % GROUP_INPUTS)).unflatten(-1, (-1, GROUP_INPUTS))
        scales = groups.abs().amax(-1, keepdim=True).div_(127).clamp_(min=torch.finfo(torch.float32).tiny)
        coarse = (groups / scales).round_().mul_(scales)
        both = torch.stack([coarse, groups - coarse]).flatten(-2).contiguous()[..., : self.in_features]
        product = ops.linear.default(both, self.weight).sum(0)
        return (product if self.bias is None else product + self.bias).to(x.dtype)


def is_torchao(weight: Any) -> bool:
    return type(weight).__module__.startswith("torchao")


def is_weight_only(weight: Any) -> bool:
    """Whether it is torchao's, and leaves the activations as they are."""
    rounds = getattr(weight, "act_quant_kwargs", None) or getattr(weight, "activation_quantization", None)
    is_narrowed = getattr(weight, "activation_dtype", None) not in (None, torch.bfloat16)
    return is_torchao(weight) and type(weight).__name__ in TORCHAO_WEIGHTS and not rounds and not is_narrowed
