"""The drafter that an argument stands for."""

import os
from typing import Any

import torch

from specops.drafters.auto import AutoDrafter
from specops.drafters.base import Drafter, NoDrafter
from specops.drafters.model import ModelDrafter
from specops.drafters.published.loader import format_of, load_drafter, module_config
from specops.drafters.recycling import RecyclingDrafter
from specops.drafters.rounded import quantized_self
from specops.runtime.quantized_layers import QuantizedLinear

NAMED: dict[str | None, type[Drafter]] = {"auto": AutoDrafter, "recycle": RecyclingDrafter, None: NoDrafter}


def make_drafter(drafter: Any, target: Any = None, weights: str | None = None) -> Drafter:
    if isinstance(drafter, torch.nn.Module):
        if target is not None and format_of(module_config(drafter)):
            return load_drafter(drafter, target, weights=weights or "auto")
        is_rounded = any(isinstance(module, QuantizedLinear) for module in drafter.modules())
        return ModelDrafter(drafter, weights=None if is_rounded else weights)
    if isinstance(drafter, Drafter):
        return drafter
    if drafter == "self":
        if target is None:
            raise ValueError('"self" needs the target here: pass specops.drafters.quantized_self(model)')
        return quantized_self(target)
    if drafter == "mtp" or _is_place(drafter):
        if target is None:
            raise ValueError(f"{drafter!r} needs the target here: pass specops.load_drafter({drafter!r}, model)")
        return load_drafter(drafter, target, weights=weights or "auto")
    if drafter not in [*NAMED]:
        raise ValueError(
            'drafter must be "auto", "self", "recycle", "mtp", None, a transformers model, a specops.Drafter, '
            "or a published drafter's folder or name, "
            f"got {drafter!r}"
        )
    return NAMED[drafter]()


def _is_place(drafter: Any) -> bool:
    """A word without a slash is more likely a mistyped one of ours than a name on the Hub."""
    if isinstance(drafter, str):
        return drafter not in NAMED and ("/" in drafter or os.path.isdir(drafter))
    return isinstance(drafter, os.PathLike)
