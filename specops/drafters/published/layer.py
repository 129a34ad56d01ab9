"""A Llama-like layer from a checkpoint. On a CPU it is two fused ops around attention, and activations are float32.

On a GPU, and wherever gradients are on, it is torch's own ops.
"""

import torch
from torch import Tensor
from torch.nn import functional

from specops._library import ops
from specops.drafters.published.checkpoint import Checkpoint

MAX_HEAD_DIM = 512  # as in csrc/attention/checks.h
SETTINGS = ("num_attention_heads", "num_key_value_heads", "intermediate_size", "rms_norm_eps", "hidden_act")

Rotation = tuple[Tensor, Tensor]  # cos and sin, each [T, head_dim]


def is_fused(x: Tensor) -> bool:
    return x.is_cpu and not torch.is_grad_enabled()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.linear.default(x, weight, bias) if is_fused(x) else functional.linear(x, weight, bias)


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], gain.to(x.dtype), eps)


def look_up(table: Tensor, tokens: Tensor) -> Tensor:
    rows = functional.embedding(tokens, table)
    return rows.float() if rows.is_cpu else rows


def head_dim_of(checkpoint: Checkpoint) -> int:
    config = checkpoint.layer_config
    if missing := [key for key in SETTINGS if not getattr(config, key, None)]:
        raise checkpoint.refusal(f"its layers have no {missing[0]}, so they are not like Llama's")
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return checkpoint.whole("head_dim", size, 2, MAX_HEAD_DIM)


class Rotary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

        head_dim = head_dim_of(checkpoint)
        try:
            module = LlamaRotaryEmbedding(checkpoint.layer_config)
        except (KeyError, TypeError) as error:
            raise checkpoint.refusal(f"its rotary embedding is not known: {error}") from None
        share = checkpoint.layer_config.rope_parameters.get("partial_rotary_factor", 1)  # Llama's default ignores it
        if module.rope_type in ("dynamic", "longrope") or share != 1 or 2 * len(module.inv_freq) != head_dim:
            raise checkpoint.refusal(
                f"its rotary embedding ({module.rope_type}) is partial, or changes with the length"
            )
        self.rates, self.gain = module.inv_freq.float().repeat(2).to(checkpoint.target.device), module.attention_scaling

    def __call__(self, positions: Tensor) -> Rotation:
        angles = torch.outer(positions, self.rates)
        cos, sin = angles.cos(), angles.sin()
        return (cos, sin) if self.gain == 1 else (cos * self.gain, sin * self.gain)


class Layer:
    """Its tensors have transformers' names after `prefix`. Attention's input may be wider than the layer: `inputs`."""

    def __init__(self, checkpoint: Checkpoint, prefix: str, inputs: int | None = None) -> None:
        config, self.head_dim = checkpoint.layer_config, head_dim_of(checkpoint)
        if config.hidden_act != "silu":
            raise checkpoint.refusal(f"its activation is {config.hidden_act!r}, and only silu is computed")
        size, inner, self.eps = config.hidden_size, config.intermediate_size, config.rms_norm_eps
        queries, keys = (heads * self.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
        widths = {
            f"{prefix}self_attn.{part}_proj": width for part, width in {"q": queries, "k": keys, "v": keys}.items()
        }
        self.projections = [checkpoint.matrix(f"{key}.weight", width, inputs or size) for key, width in widths.items()]
        self.biases = [checkpoint.optional(f"{key}.bias", width) for key, width in widths.items()]
        self.head_norms = [checkpoint.optional(f"{prefix}self_attn.{part}_norm.weight", self.head_dim) for part in "qk"]
        self.output = checkpoint.matrix(f"{prefix}self_attn.o_proj.weight", size, queries)
        self.output_bias = checkpoint.optional(f"{prefix}self_attn.o_proj.bias", size)
        self.gate, self.up = (
            checkpoint.matrix(f"{prefix}mlp.{part}_proj.weight", inner, size) for part in ("gate", "up")
        )
        self.down = checkpoint.matrix(f"{prefix}mlp.down_proj.weight", size, inner)
        self.input_norm = checkpoint.tensor(f"{prefix}input_layernorm.weight", size)
        self.mlp_norm = checkpoint.tensor(f"{prefix}post_attention_layernorm.weight", size)

    def before_attention(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, ...]:
        """The rotated queries and keys, and the values, each `[T, heads, head_dim]`."""
        if not is_fused(x):
            return self.project(rms_norm(x, self.input_norm, self.eps), rotation)
        weights = *self.projections, *self.biases, *self.head_norms
        return ops._before_attention.default(x, *rotation, self.input_norm, self.eps, *weights)

    def keys_and_values(self, x: Tensor, norm: Tensor, rotation: Rotation) -> tuple[Tensor, ...]:
        """Of rows that have no queries, and a norm of their own."""
        if not is_fused(x):
            return self.project(rms_norm(x, norm, self.eps), rotation, parts=(1, 2))
        query, key, value = self.projections
        weights = query[:0], key, value, None, *self.biases[1:], *self.head_norms
        return ops._before_attention.default(x, *rotation, norm, self.eps, *weights)[1:]

    def project(self, normed: Tensor, rotation: Rotation, parts: tuple[int, ...] = (0, 1, 2)) -> tuple[Tensor, ...]:
        """As `before_attention`, after the norm."""
        cos, sin = (table[:, None].to(normed.dtype) for table in rotation)
        results = []
        for part in parts:
            heads = linear(normed, self.projections[part], self.biases[part]).unflatten(1, (-1, self.head_dim))
            if part < 2:
                heads = heads if (gain := self.head_norms[part]) is None else rms_norm(heads, gain, self.eps)
                first, second = heads.chunk(2, 2)
                heads = heads * cos + torch.cat([-second, first], 2) * sin
            results.append(heads)
        return tuple(results)

    def after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        """The layer's output, from the residual `x`."""
        x = x if self.output_bias is None else x + self.output_bias
        if is_fused(x):
            weights = self.output, self.gate, self.up, self.down
            return ops._after_attention.default(x, attended, self.mlp_norm, self.eps, *weights)
        x = x + linear(attended.flatten(1), self.output)
        return x + self.mlp(rms_norm(x, self.mlp_norm, self.eps))

    def mlp(self, normed: Tensor) -> Tensor:
        return linear(functional.silu(linear(normed, self.gate)) * linear(normed, self.up), self.down)
