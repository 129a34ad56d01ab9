"""Our `lse` is a natural log. FlashInfer's, which its `merge_state` takes, is in base 2."""

import math

import torch
from torch import Tensor

from specops.adapters._batch import Checks

__all__ = ["from_base2", "to_base2"]


def to_base2(lse: Tensor) -> Tensor:
    """Our float32 `lse[T, H]` as FlashInfer's."""
    Checks("lse.to_base2").check("lse", lse, [torch.float32], "T", "H")
    return lse / math.log(2)


def from_base2(lse: Tensor) -> Tensor:
    """FlashInfer's float32 `lse[T, H]` as ours."""
    Checks("lse.from_base2").check("lse", lse, [torch.float32], "T", "H")
    return lse * math.log(2)
