"""What the runtime knows of a model. Admission finds it out by running the model, but for what is named here."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from specops._checks import FLOATS
from specops._library import MAX_POSITIONS
from specops.runtime.quantized_layers import is_torchao, is_weight_only

# These read an image's features in its tokens' places, at plain positions. True where an image attends both ways.
IMAGE_TYPES = {"idefics3": False, "smolvlm": False, "llava": False, "gemma3": True}
# Their `generate` reads the whole text again when it passes `original_max_position_embeddings`.
REREADING_TYPES = ("phi3", "phimoe", "phi4_multimodal")
# The layers that `fused.py` computes, as long as nothing has been added to them.
FUSED_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
FUSED_EXPERT_TYPES = ("granitemoe", "mixtral", "qwen3_moe")  # only on a CPU
# The attention implementations that are known to follow the model's masks and options, and nothing else.
ATTENTION_IMPLEMENTATIONS = ("eager", "sdpa", "flash", "flex")
# A tree's n rows touch as many experts as would n ** SPREAD rows that chose at random. Fitted on Granite 3.1 1B.
SPREAD = 0.7


class AttentionLayer(NamedTuple):
    """One call of attention in a pass. A looped model has several for one module."""

    module: str
    number: int  # in the order of the calls
    source: int  # the layer whose keys and values it reads: itself, unless it shares a cache
    window: int
    chunk: int
    is_rounded: bool = False  # its output is rounded to 8 bits, so no tree may change a bit of a row

    @property
    def cache_type(self) -> torch.dtype | None:
        """None for that of its keys."""
        return torch.bfloat16 if self.is_rounded else None


class ExpertLayer(NamedTuple):
    """One call of a layer's experts, of which only those that a row chose are read."""

    share: float  # of the experts, that one row chooses
    size: int  # of all of them, in bytes


@dataclass(frozen=True)
class Architecture:
    """It holds names and no modules, so that remembering it keeps no model alive."""

    layers: tuple[AttentionLayer, ...] = ()
    is_recurrent: bool = False
    vocabulary: int = 0
    is_proven: bool = False  # not if the probe met only NaN. It is then repeated, in case the weights are mended
    token_bytes: int = 0  # in the cache
    state_bytes: int = 0  # of a sequence's recurrent states
    fused: str | None = None  # the stack of layers that our kernels compute
    warmed: set[Any] = field(default_factory=set, compare=False)  # the padded sizes whose kernels are compiled
    experts: tuple[ExpertLayer, ...] = ()
    dense_bytes: int = 0  # of the weights that every pass reads

    def weights_read(self, rows: int) -> float:
        """The bytes of weights that a pass over a tree is expected to read, relative to those for one row."""
        if not self.experts:
            return 1.0
        one, tree = (
            self.dense_bytes + sum(size * (1 - (1 - share) ** draws) for share, size in self.experts)
            for draws in (1, rows**SPREAD)
        )
        return tree / one


def unsupported(name: str, reason: str) -> ValueError:
    return ValueError(f"{name} is not supported: {reason}")


def unwrapped(model: Any) -> Any:
    """The transformers model inside PEFT's or torch.compile's wrapper."""
    from transformers import PreTrainedModel

    for module in model.modules() if isinstance(model, nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(f"expected a transformers causal language model, got {type(model).__name__}")


def check_config(config: Any, name: str) -> None:
    """Refuses what a config shows, before any weights are fetched."""
    for option in ("is_encoder_decoder", "add_cross_attention"):
        if getattr(config, option, None):
            raise unsupported(name, f"it has {option} set")
    if quantization := getattr(config, "quantization_config", None):
        method = (quantization if isinstance(quantization, dict) else vars(quantization)).get("quant_method")
        if method != "torchao":
            raise unsupported(name, "it has quantization_config set, and not to one of torchao's")


def check_model(model: Any) -> None:
    """Refuses what a short probe might not show."""
    inner = unwrapped(model)
    check_config(inner.config, name := type(inner).__name__)
    if not inner.can_generate():
        raise ValueError(f"{name} is not a causal language model: load it with AutoModelForCausalLM")
    implementation = inner.config.get_text_config(decoder=True)._attn_implementation or "eager"
    if not any(known in implementation for known in ATTENTION_IMPLEMENTATIONS):
        raise unsupported(name, f"our attention cannot stand in for attn_implementation={implementation!r}")
    # PEFT's own `generate` hands over the inner model, with a method of its wrapper set on it.
    for holder in (model, getattr(inner.prepare_inputs_for_generation, "__self__", None)):
        for adapter, config in getattr(holder, "peft_config", {}).items():
            if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
                kind = config.peft_type.value if config.is_prompt_learning else "activated LoRA"
                raise unsupported(name, f"its PEFT adapter {adapter!r} ({kind}) works on a whole sequence at once")
    own = vars(inner).get("prepare_inputs_for_generation")
    if own and not hasattr(holder, "peft_config") and holder is not inner:
        raise unsupported(name, "its prepare_inputs_for_generation has been replaced, and the loop does not call that")
    for key, module in model.named_modules():
        if type(module).__module__.startswith("torch.ao.nn.quantized"):
            raise unsupported(name, f"{key} is quantised (quantize_dynamic), so a token's rounding depends on others")
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) != 1 or inner.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} must be on the CPU or on one CUDA device, got {sorted(map(str, devices))}")
    for key, parameter in model.named_parameters():
        if is_weight_only(parameter):
            continue
        if is_torchao(parameter):
            raise unsupported(name, f"{key} is quantised, and not in one of torchao's weight-only formats")
        kind = parameter.dtype if type(parameter.data) is torch.Tensor else type(parameter).__name__
        if parameter.is_floating_point() and kind not in FLOATS:
            raise ValueError(f"{name} must be float32, bfloat16 or float16, got {kind} in {key}")


def position_limit(config: Any) -> int:
    """Learned positions end. Rotary ones do not."""
    text = config.get_text_config(decoder=True)
    if getattr(text, "rope_parameters", None):
        return MAX_POSITIONS
    return getattr(text, "max_position_embeddings", 0) or getattr(text, "max_target_positions", 0) or MAX_POSITIONS


def context_length(config: Any) -> int:
    """The most tokens that the model was made to read, rotary scaling counted."""
    text = config.get_text_config(decoder=True)
    names = ("max_position_embeddings", "max_target_positions", "max_seq_len")
    length = next((getattr(text, name) for name in names if (getattr(text, name, None) or 0) > 0), MAX_POSITIONS)
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "dynamic", "yarn"):  # with the other types, `length` is already scaled
        unscaled = rope.get("original_max_position_embeddings") or length
        length = max(length, int(unscaled * (rope.get("factor") or 1)))
    return min(length, MAX_POSITIONS)


def reread_past(config: Any) -> int:
    """The length past which the cache must be made anew, or 0."""
    is_long = config.model_type in REREADING_TYPES and config.rope_parameters["rope_type"] == "longrope"
    return config.original_max_position_embeddings if is_long else 0
