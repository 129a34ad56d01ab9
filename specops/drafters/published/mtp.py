"""The multi-token prediction (MTP) head in the target's own checkpoint: one more of its layers, run by transformers."""

import copy
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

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
    patterns = [r"^(model\.)?mtp[._]", rf"^model\.layers\.{checkpoint.target.depth}\."]
    _check_tensors(checkpoint, config.name_or_path, "|".join(patterns))
    described = copy.copy(target)
    described.config, described._weight_conversions = config, None
    described._keys_to_ignore_on_load_unexpected = patterns
    # Stand-ins, or an adapter's tensors on these two would be looked for in the checkpoint.
    described._modules = target._modules | {"lm_head": nn.Linear(1, 1, bias=False)}
    described.get_input_embeddings = lambda: nn.Embedding(1, 1)
    try:
        model = MtpModel.from_pretrained(described)
    except Exception as error:  # of many types
        cause = textwrap.shorten(str(error).rpartition("?): ")[2], 200)
        if "weights are missing" in str(error):
            cause = f"it lacks {cause}"
        elif "mismatched" in str(error):
            cause = "a tensor is misshapen, which transformers' report above names"
        raise checkpoint.refusal(f"the MTP head of {target.name_or_path} cannot be read: {cause}") from error
    # A graph must read no tensor of the target's that may be moved.
    model.embed_tokens, model.shared_head, model.rotary_emb = None, None, copy.deepcopy(model.rotary_emb)
    return model.to(target.device).eval()


def _check_tensors(checkpoint: Checkpoint, folder: str, pattern: str) -> None:
    """transformers would cast a quantised one, and drop its scales."""
    stored = Checkpoint(folder, {}, checkpoint.target)
    if not (keys := [key for key in stored.files if re.search(pattern, key)]):
        raise checkpoint.refusal(f"{checkpoint.target.inner.name_or_path} has no MTP head")
    for key in keys:
        if (kind := stored.type_of(key)) not in ("F32", "BF16", "F16", "I64"):
            raise checkpoint.refusal(f"{key} is {kind}, and quantised checkpoints are not read")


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
