"""The drafter that an argument stands for."""

from typing import Any

import torch

from specops.drafters.auto import AutoDrafter
from specops.drafters.base import Drafter, NoDrafter
from specops.drafters.model import ModelDrafter


def make_drafter(drafter: Any, names: str = '"auto"') -> Drafter:
    if isinstance(drafter, torch.nn.Module):
        return ModelDrafter(drafter)
    if isinstance(drafter, Drafter):
        return drafter
    if drafter not in ("auto", None):
        raise ValueError(f"drafter must be {names}, None, a transformers model or a specops.Drafter, got {drafter!r}")
    return AutoDrafter() if drafter else NoDrafter()
