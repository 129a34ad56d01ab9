"""EAGLE-3: a Llama layer whose attention reads a token's embedding beside a mix of three of the target's layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specops.drafters.published.checkpoint import Checkpoint
from specops.drafters.published.layer import Layer, Rotary, linear, look_up, rms_norm
from specops.drafters.published.serial import SerialDrafter, attention_layers
from specops.drafters.published.vocabulary import ReducedHead, embeddings_of
from specops.runtime.plan import Plan


class Eagle3(SerialDrafter):
    def __init__(self, checkpoint: Checkpoint, *, vocab: Sequence[int] | Tensor | None = None, **options: Any) -> None:
        super().__init__(checkpoint, **options)
        config, nested = checkpoint.layer_config, checkpoint.setting("eagle_config", {})
        size, self.eps = config.hidden_size, config.rms_norm_eps
        target_size = checkpoint.number("target_hidden_size", default=size)
        checkpoint.check_target(hidden_size=target_size, vocab_size=config.vocab_size)
        if not isinstance(nested, dict) or not nested.get("use_aux_hidden_state", True):
            raise checkpoint.refusal("its eagle_config must leave use_aux_hidden_state on")
        self.observed_layers = _observed_layers(checkpoint, nested)
        count = len(self.observed_layers)

        # The authors' format has no such setting, and vLLM takes it to be on where that of speculators leaves it out.
        self.norms_residual = checkpoint.setting("norm_before_residual", "speculators_model_type" in checkpoint.config)
        self.norms_feature = checkpoint.setting("norm_output", False)
        self.state_norms: Sequence[Tensor] = ()  # of the target's states together, or of each layer's
        if nested.get("norm_before_fc", checkpoint.setting("norm_before_fc", False)):
            self.state_norms = [checkpoint.tensor("input_norm.weight", count * target_size)]
        elif checkpoint.setting("fc_norm", False):
            self.state_norms = [checkpoint.tensor(f"fc_norm.{index}.weight", target_size) for index in range(count)]
        self.mix = checkpoint.matrix("fc.weight", size, count * target_size), checkpoint.optional("fc.bias", size)

        first = "midlayer." if "midlayer.hidden_norm.weight" in checkpoint else "layers.0."
        self.feature_norm = checkpoint.tensor(f"{first}hidden_norm.weight", size)
        self.layers = [Layer(checkpoint, first, inputs=2 * size)]
        self.layers += [Layer(checkpoint, f"layers.{index}.") for index in range(1, config.num_hidden_layers)]
        self.attention, self.rotary = attention_layers(config, [""] * len(self.layers)), Rotary(checkpoint)
        self.norm = checkpoint.tensor("norm.weight", size)
        self.embeddings, self.head = embeddings_of(checkpoint), ReducedHead(checkpoint, vocab)
        if self.embeddings.shape[1] != size:
            raise checkpoint.refusal(f"it needs embeddings of its own hidden size, {size}")
        checkpoint.check_all_used("t2d", "verifier_")

    def first_step(self, plan: Plan, states: Tensor) -> tuple[Tensor, Tensor]:
        if self.state_norms:
            parts = zip(states.chunk(len(self.state_norms), 1), self.state_norms, strict=True)
            states = torch.cat([rms_norm(part, gain, self.eps) for part, gain in parts], 1)
        return self.step(plan, linear(states, *self.mix))

    def step(self, plan: Plan, before: Tensor) -> tuple[Tensor, Tensor]:
        rotation, first = self.rotary(plan.positions), self.layers[0]
        normed = rms_norm(before, self.feature_norm, self.eps)
        joined = torch.cat([rms_norm(look_up(self.embeddings, plan.tokens), first.input_norm, self.eps), normed], 1)
        x = normed if self.norms_residual else before
        for layer, attention in zip(self.layers, self.attention, strict=True):
            qkv = layer.project(joined, rotation) if layer is first else layer.before_attention(x, rotation)
            x = layer.after_attention(x, plan.attend(attention, *qkv))
        output = rms_norm(x, self.norm, self.eps)
        return output, output if self.norms_feature else x


def _observed_layers(checkpoint: Checkpoint, nested: dict[str, Any]) -> list[int]:
    """vLLM and speculators number the entries of `hidden_states`. SGLang and DeepSpec number the layers before them."""
    key, depth = "eagle_aux_hidden_state_layer_ids", checkpoint.target.depth
    if entries := checkpoint.setting(key, None) or nested.get("layer_ids"):
        return checkpoint.target_layers(entries)
    if layers := nested.get(key) or checkpoint.setting("target_layer_ids", None):
        return checkpoint.target_layers(layers, 1)
    return checkpoint.target_layers([2, depth // 2, depth - 3])
