"""The multi-token prediction (MTP) head in the target's own checkpoint: one more of its layers, run by transformers."""

import copy
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from specops.drafters.published.checkpoint import CONFIG, Checkpoint
from specops.drafters.published.layer import look_up
from specops.drafters.published.serial import SerialDrafter, attention_layers
from specops.drafters.published.vocabulary import ReducedHead, embeddings_of
from specops.runtime.architecture import Architecture
from specops.runtime.plan import Plan
from specops.runtime.runner import Pass, Runner


class Mtp(SerialDrafter):
    """Where a checkpoint has several such layers, the first drafts every level."""

    observed_layers = (-1,)

    def __init__(self, checkpoint: Checkpoint, *, vocab: Sequence[int] | Tensor | None = None, **options: Any) -> None:
        super().__init__(checkpoint, **options)
        self.embeddings, self.head = embeddings_of(checkpoint), ReducedHead(checkpoint, vocab)
        model = _load(checkpoint)
        modules = [name for name, module in model.named_modules() if type(module).__name__.endswith("Attention")]
        self.runner = Runner(model, Architecture(tuple(attention_layers(model.config, modules))))

    def step(self, plan: Plan, before: Tensor) -> tuple[Tensor, Tensor]:
        active, embeddings = Pass(self.runner, plan), look_up(self.embeddings, plan.tokens)
        with active.running():
            inputs = before[None], plan.positions[None], active
            (output,) = self.runner.model.forward_layer(0, *inputs, inputs_embeds=embeddings[None])
        return output, output


def _load(checkpoint: Checkpoint) -> Any:
    from transformers.modeling_layers import MtpModel

    target = checkpoint.target.inner
    config = copy.deepcopy(target.config.get_text_config(decoder=True))
    # transformers looks for the head only in some types of model, and at the depths of their first releases.
    config.name_or_path, config.dtype, config.num_mtp_layers = _folder_of(checkpoint), target.dtype, 1
    for name, usual in {"mtp_layer_types": "full_attention", "mtp_mlp_layer_types": "sparse"}.items():
        vars(config)[name] = (getattr(config, name, None) or [usual])[:1]
    if (kind := config.mtp_layer_types[0]) not in ("full_attention", "sliding_attention"):
        raise checkpoint.refusal(f"the target's MTP layer is {kind!r}, and only plain attention is run")
    described = copy.copy(target)
    described.config, described._weight_conversions = config, None
    described._keys_to_ignore_on_load_unexpected = [
        r"^(model\.)?mtp[._]",
        rf"^model\.layers\.{checkpoint.target.depth}\.",
    ]
    try:
        model = MtpModel.from_pretrained(described)
    except Exception as error:  # of many types, for a model that has no such head
        cause = "" if "weights are missing" in str(error) else f" that can be read: {textwrap.shorten(str(error), 200)}"
        raise checkpoint.refusal(f"{target.name_or_path} has no MTP head{cause}") from error
    # A graph must read no tensor of the target's that may be moved.
    model.embed_tokens, model.shared_head, model.rotary_emb = None, None, copy.deepcopy(model.rotary_emb)
    return model.to(target.device).eval()


def _folder_of(checkpoint: Checkpoint) -> str:
    """That the target was loaded from. A model does not remember a revision, or a cache of its own."""
    from huggingface_hub import try_to_load_from_cache

    target = checkpoint.target.inner
    if name := target.name_or_path:
        if Path(name).is_dir():
            return str(name)
        if isinstance(path := try_to_load_from_cache(name, CONFIG), str):
            return str(Path(path).parent)
    raise checkpoint.refusal(f"the target's files are not at {name!r}: set its name_or_path to their folder")
