"""`load_drafter`: tells a checkpoint's format from its config, and builds that drafter."""

import functools
import importlib
import os
import re
from collections.abc import Callable
from typing import Any

import torch

from specops._checks import whole_number
from specops.drafters.base import Drafter
from specops.drafters.published.base import MOST_NODES, TREES
from specops.drafters.published.block import DFlashDrafter
from specops.drafters.published.block_formats import ARCHITECTURES
from specops.drafters.published.checkpoint import Checkpoint, read_config
from specops.drafters.published.eagle3 import Eagle3
from specops.drafters.published.gemma4 import Gemma4Assistant
from specops.drafters.published.medusa import Medusa
from specops.drafters.published.merging import WithLookups
from specops.drafters.published.mtp import Mtp
from specops.runtime.admission import admit
from specops.runtime.architecture import unwrapped


def _dream(checkpoint: Checkpoint, *, tree: str, nodes: int | None, vocab: Any = None) -> Drafter:
    """Its package is built on this one, so it is loaded only for a folder of its own."""
    if tree != "best":
        raise ValueError(f"for a {tree} tree from {checkpoint.name}, give specops.dream.DreamDrafter a static tree")
    options = {name: value for name, value in {"nodes": nodes, "vocab": vocab}.items() if value is not None}
    return importlib.import_module("specops.dream").DreamDrafter(checkpoint.target.model, checkpoint.name, **options)


# Each gets the checkpoint, and `tree`, `nodes` and the caller's other options.
FORMATS: dict[str, Callable[..., Any]] = {
    **{kind: functools.partial(DFlashDrafter, kind=kind) for kind in ("dflash", "dflash2", "dspark")},
    "eagle3": Eagle3,
    "gemma4_assistant": Gemma4Assistant,
    "gemma4_unified_assistant": Gemma4Assistant,
    "medusa": Medusa,
    "specops-dream": _dream,
}


def format_of(config: dict[str, Any]) -> str | None:
    """Its name in FORMATS, or what it calls itself. None if nothing says that it is a drafter."""
    if "speculators_model_type" in config:
        return str(config["speculators_model_type"])
    if config.get("format") == "specops-dream":
        return "specops-dream"
    if config.get("model_type") == "muse_glimmer_assistant":
        return "dflash"
    if re.search("dflash|dspark", architecture := _architecture_of(config), re.IGNORECASE):
        return ARCHITECTURES.get(architecture, architecture)
    if "eagle3" in architecture.lower() or "draft_vocab_size" in config:  # its authors' call themselves a plain Llama
        return "eagle3"
    if config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant"):
        return str(config["model_type"])
    return "medusa" if "medusa_num_heads" in config else None


def _architecture_of(config: dict[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0] if isinstance(names, list) and names else config.get("model_type"))


def is_drafter(name: str) -> bool:
    """Whether it is for `load_drafter`. Otherwise it may be a language model, whose loader says what is wrong."""
    try:
        return format_of(read_config(name)) is not None
    except ValueError:
        return False


def load_drafter(
    name_or_folder: str | os.PathLike[str] | torch.nn.Module,
    target: Any,
    *,
    tree: str = "merged",
    nodes: int | None = None,
    weights: str | None = "auto",
    **options: Any,
) -> Drafter:
    """A published drafter, or one that `specops train` made. Only its config and its safetensors are read.

    Args:
        name_or_folder: or "mtp", for the head in the target's checkpoint; or a drafter's loaded module.
        target: the model that it drafts for.
        tree: "merged" joins its best nodes with lookups. Without those, "best" is its likeliest tree, "chain" its
            authors' draft, and "sampled" draws the tree when sampling: still exact, but the text depends on it.
        nodes: of each tree, with its root. By default a merged tree is sized by measured costs.
        weights: "int8" or "int4" rounds the drafter's matrices, on a CPU, and None leaves them. The text is the same.
            By default a merged tree's drafter has 8 bits on a CPU.
        options: `vocab`, the only tokens that its head scores; and the format's own.
    """
    if tree not in ("merged", *TREES):
        raise ValueError(f'tree must be "merged", "best", "chain" or "sampled", got {tree!r}')
    nodes, runner = None if nodes is None else whole_number("nodes", nodes, 1, MOST_NODES), admit(target)
    if weights == "auto":  # the other trees are left to equal their authors'
        weights = "int8" if tree == "merged" and runner.device.type == "cpu" else None
    name, config, tensors = _source(name_or_folder)
    kind = format_of(config)
    if (build := Mtp if name_or_folder == "mtp" else FORMATS.get(kind or "")) is None:
        found = f"its format is {kind!r:.80}" if kind else f"it is a {_architecture_of(config):.80}"
        code = ", whose own code is never run" if "auto_map" in config else ""
        raise ValueError(f"the drafter {name} cannot be loaded: {found}{code}. These are read: {', '.join(FORMATS)}")
    with torch.inference_mode(False), torch.no_grad():
        checkpoint = Checkpoint(name, config, runner, weights, tensors)
        try:
            drafter = build(checkpoint, tree="best" if tree == "merged" else tree, nodes=nodes, **options)
        except TypeError as error:
            if unknown := [option for option in options if f"unexpected keyword argument {option!r}" in str(error)]:
                raise TypeError(f"the drafter {name} is {kind or 'mtp'}, which takes no {unknown[0]}") from None
            raise
    return WithLookups(drafter, nodes) if tree == "merged" else drafter


def module_config(module: torch.nn.Module) -> dict[str, Any]:
    model = unwrapped(module)
    return {**model.config.to_dict(), "architectures": [type(model).__name__]}


def _source(given: Any) -> tuple[str, dict[str, Any], dict[str, torch.Tensor] | None]:
    """Its name, its config, and its tensors unless they are to be read from its files."""
    if isinstance(given, torch.nn.Module):
        return type(model := unwrapped(given)).__name__, module_config(model), model.state_dict()
    if given == "mtp":  # all that it has is the target's
        return given, {}, {}
    return os.fspath(given), read_config(os.fspath(given)), None
