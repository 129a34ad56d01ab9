"""On a CPU, a Llama-like layer is four calls, where transformers' own forward makes about fifty."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from specops._library import ops
from specops.decoding.twin import InPlaceLinear

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


class FusedLayer:
    def __init__(self, layer: Any) -> None:
        attention, mlp, first, second = (
            layer.self_attn,
            layer.mlp,
            layer.input_layernorm,
            layer.post_attention_layernorm,
        )
        inputs = attention.q_proj, attention.k_proj, attention.v_proj
        head_norms = [getattr(getattr(attention, name, None), "weight", None) for name in ("q_norm", "k_norm")]
        weights, biases = [each.stored for each in inputs], [each.bias for each in inputs]
        self.before = first.weight, first.variance_epsilon, *weights, *biases, *head_norms
        outputs = attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj
        self.after = second.weight, second.variance_epsilon, *(each.stored for each in outputs)
        # Qwen says it for each layer, Mistral for all, and Llama has no window whatever its config holds.
        source = attention.config if attention.config.model_type == "mistral" else attention
        self.options = attention.layer_idx, attention.scaling, getattr(source, "sliding_window", None) or 0, 0.0
        self.has_attention = self.has_mlp = True  # a drafter may skip either


class FusedBody:
    def __init__(self, body: Any) -> None:
        self.body, self.layers = body, [FusedLayer(layer) for layer in body.layers[: body.config.num_hidden_layers]]

    def __call__(self, attend: Callable[..., Tensor], x: Tensor, positions: Tensor, keep: bool) -> list[Tensor]:
        """From embeddings, transformers' `hidden_states`; or unless they are to be kept, just the last."""
        before, after = ops._before_attention.default, ops._after_attention.default
        states: list[Tensor] = []
        cos, sin = (table[0].contiguous() for table in self.body.rotary_emb(x, positions[None]))
        for layer in self.layers:
            states += [x] * keep
            if layer.has_attention:
                attended = attend(*before(x, cos, sin, *layer.before), *layer.options)
                x = after(x, attended, *layer.after, layer.has_mlp)
            elif layer.has_mlp:
                x = after(x, None, *layer.after)
        return [*states, self.body.norm(x)]


def _is_stock(name: str, module: Any, family: str) -> bool:
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        return False
    if name.endswith("_proj"):
        may_have_bias = name.endswith((".q_proj", ".k_proj", ".v_proj"))
        return type(module) is InPlaceLinear and module.stored.stride(1) == 1 and (may_have_bias or module.bias is None)
    if name.endswith("act_fn"):
        return type(module).__name__ in ("SiLU", "SiLUActivation")
    return name.rpartition(".")[2] in ("layers", "embed_tokens", "lm_head") or type(module).__module__ == family


def fuse(twin: Any) -> FusedBody | None:
    """None for a model that has more to it than the two kernels do. That one runs through transformers' forward."""
    kind = twin.config.model_type
    family = f"transformers.models.{kind}.modeling_{kind}"
    if kind in MODEL_TYPES and all(_is_stock(name, module, family) for name, module in twin.named_modules()):
        return FusedBody(twin.base_model)
    return None
