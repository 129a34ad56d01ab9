"""The drafter that an argument stands for."""

from typing import Any

import torch

from specops.drafters.auto import AutoDrafter
from specops.drafters.base import Drafter, NoDrafter
from specops.drafters.model import ModelDrafter
from specops.drafters.recycling import RecyclingDrafter
from specops.drafters.rounded import quantized_self

NAMED: dict[str | None, type[Drafter]] = {"auto": AutoDrafter, "recycle": RecyclingDrafter, None: NoDrafter}


def make_drafter(drafter: Any, target: Any = None) -> Drafter:
    if isinstance(drafter, torch.nn.Module):
        return ModelDrafter(drafter)
    if isinstance(drafter, Drafter):
        return drafter
    if drafter == "self":
        if target is None:
            raise ValueError('"self" needs the target here: pass specops.drafters.quantized_self(model)')
        return quantized_self(target)
    if drafter not in [*NAMED]:
        raise ValueError(
            'drafter must be "auto", "self", "recycle", None, a transformers model or a specops.Drafter, '
            f"got {drafter!r}"
        )
    return NAMED[drafter]()
