"""`load_drafter`: tells a checkpoint's format from its config, and builds that drafter."""

import os
from collections.abc import Callable
from typing import Any

import torch

from specops.drafters.base import Drafter
from specops.drafters.published.checkpoint import Checkpoint, read_config
from specops.runtime.admission import admit

# Each gets the checkpoint, and `tree`, `nodes` and the caller's other options.
FORMATS: dict[str, Callable[..., Any]] = {}


def format_of(config: dict[str, Any]) -> str | None:
    """Its name in FORMATS, or what it calls itself. None if nothing says that it is a drafter."""
    if "speculators_model_type" in config:
        return str(config["speculators_model_type"])
    return None


def load_drafter(
    name_or_folder: str | os.PathLike[str],
    target: Any,
    *,
    tree: str = "merged",
    nodes: int | None = None,
    weights: str | None = None,
    **options: Any,
) -> Drafter:
    """A published drafter, or one that `specops train` made. Only its config and its safetensors are read."""
    name, runner = os.fspath(name_or_folder), admit(target)
    config = read_config(name)
    if (kind := format_of(config)) not in FORMATS:
        raise ValueError(f"{name} is in no format that specops reads: it is {kind!r}")
    with torch.inference_mode(False), torch.no_grad():
        checkpoint = Checkpoint(name, config, runner, weights)
        return FORMATS[kind](checkpoint, tree="best" if tree == "merged" else tree, nodes=nodes, **options)
