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
    """Loads a published drafter, such as EAGLE-3, DFlash, DSpark, Medusa or an MTP head, or one from `specops train`.

    Only `config.json` and safetensors files are read, and a checkpoint's own code is never run. Give each `Decoder` a
    drafter of its own. The drafter's keys lie in a paged cache of its own, outside `cache_bytes`. It follows
    controllers' limits, and refuses a controller that judges each level of a draft model.

    **Trees.** `tree` is one of these. With the first three, nodes are ranked under the noise that the target will
    sample with, so a seed gives the text of plain decoding.

    - `"merged"`: the likeliest nodes of the drafter's tree and of the lookups of `"auto"`.
    - `"best"`: the drafter's likeliest nodes.
    - `"chain"`: its best token at each depth, as its authors draft.
    - `"sampled"`: the same as `"best"` when greedy. When sampling, each node's children are sampled without
      replacement, and verified by the traversal rule. That is lossless, but the text depends on the drafter.

    **Options.** A drafter refuses one that its format does not take.

    - `vocab`: the only tokens that its head scores, as from `load_vocab`. The default is all that it has. DREAM adds
      the prompt's, as `ModelDrafter` does. A Gemma 4 assistant that scores only a few clusters of tokens takes none.
    - `top_k`, for DFlash, DFlash 2 and DSpark: the candidates at each depth, up to 64. The default is the checkpoint's
      `selector_top_k`, or else 16 for DFlash and DFlash 2, and 64 for DSpark.
    - `depth`, for EAGLE-3, MTP heads and Gemma 4's assistant: the most levels, each of which costs a pass. It may be up
      to 64, and the default is 3 on a CPU and 5 on a GPU.
    - `width`, for the same: how many nodes each level expands. It may be up to 32, and the default is 2 on a CPU and 4
      on a GPU. A chain and a sampled tree have fixed shapes, and ignore it.

    Args:
        name_or_folder: A folder, a name on the Hub, `"mtp"` for the head in the target's own checkpoint, or a drafter's
            module that is loaded already.
        target: The model that it drafts for.
        tree: `"merged"`, `"best"`, `"chain"` or `"sampled"`, as above. DREAM takes only the first two.
        nodes: The size of each tree, with its root, up to 256. By default a merged tree is sized by what steps have
            cost, up to 64 nodes, and a chain is as long as the drafter goes. The others have 6 nodes on a CPU and 32 on
            a GPU, except that DREAM has `DreamDrafter`'s default.
        weights: `"int8"` or `"int4"` quantises the drafter's matrices and its head, on a CPU, and None leaves them.
            Either is lossless. `"auto"` is `"int8"` for a merged tree on a CPU, and otherwise None. A `Decoder` or a
            command that names the drafter passes on its own `weights`. A head that is borrowed from the target is
            quantised as a copy, unless it is quantised already. DREAM is never quantised.
        **options: `vocab`, `top_k`, `depth` and `width`, as above.

    Returns:
        A `Drafter` for a `Decoder` of that target.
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
        raise ValueError(
            f"the drafter {name} cannot be loaded: {found}{code}. These are read: {', '.join(FORMATS)}. "
            "If it is a whole model, load it with from_pretrained and pass that as the drafter"
        )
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
