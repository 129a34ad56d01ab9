"""`load_drafter`: tells a checkpoint's format from its config, and builds that drafter."""

import os
from collections.abc import Callable
from typing import Any

import torch

from specops.drafters.base import Drafter
from specops.drafters.published.checkpoint import Checkpoint, read_config
from specops.drafters.published.eagle3 import Eagle3
from specops.drafters.published.gemma4 import Gemma4Assistant
from specops.drafters.published.mtp import Mtp
from specops.runtime.admission import admit
from specops.runtime.architecture import unwrapped

# Each gets the checkpoint, and `tree`, `nodes` and the caller's other options.
FORMATS: dict[str, Callable[..., Any]] = {
    "eagle3": Eagle3,
    "gemma4_assistant": Gemma4Assistant,
    "gemma4_unified_assistant": Gemma4Assistant,
}


def format_of(config: dict[str, Any]) -> str | None:
    """Its name in FORMATS, or what it calls itself. None if nothing says that it is a drafter."""
    if "speculators_model_type" in config:
        return str(config["speculators_model_type"])
    if "eagle3" in str(config.get("architectures")).lower():
        return "eagle3"
    if config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant"):
        return str(config["model_type"])
    if "draft_vocab_size" in config and "block_size" not in config:  # its authors' call themselves a plain Llama
        return "eagle3"
    return None


def load_drafter(
    name_or_folder: str | os.PathLike[str] | torch.nn.Module,
    target: Any,
    *,
    tree: str = "merged",
    nodes: int | None = None,
    weights: str | None = None,
    **options: Any,
) -> Drafter:
    """A published drafter, or one that `specops train` made. Only its config and its safetensors are read."""
    name, config, tensors = _source(name_or_folder)
    if name_or_folder == "mtp":
        build: Callable[..., Any] = Mtp
    elif (kind := format_of(config)) in FORMATS:
        build = FORMATS[kind]
    else:
        raise ValueError(f"{name} is in no format that specops reads: it is {kind!r}")
    with torch.inference_mode(False), torch.no_grad():
        checkpoint = Checkpoint(name, config, admit(target), weights, tensors)
        return build(checkpoint, tree="best" if tree == "merged" else tree, nodes=nodes, **options)


def _source(given: Any) -> tuple[str, dict[str, Any], dict[str, torch.Tensor] | None]:
    """Its name, its config, and its tensors unless they are to be read from its files."""
    if isinstance(given, torch.nn.Module):
        model = unwrapped(given)
        return type(model).__name__, model.config.to_dict(), model.state_dict()
    if given == "mtp":  # all that it has is the target's
        return given, {}, {}
    return os.fspath(given), read_config(os.fspath(given)), None
