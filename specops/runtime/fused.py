"""On a CPU, a Llama-like layer is four calls, where transformers' own forward makes about fifty."""

import os
import sys
from typing import Any

import torch
from torch import Tensor, nn

from specops._library import ops
from specops.runtime.architecture import FUSED_TYPES
from specops.runtime.float32 import natively
from specops.runtime.redirect import original

FAMILIES = {f"transformers.models.{kind}.modeling_{kind}" for kind in FUSED_TYPES}
SHIPPERS = ("torch", "transformers", "kernels")


def user_hooks(module: nn.Module) -> list[tuple[int, Any]]:
    """Without those that transformers leaves on a model after `output_hidden_states`, which only look on."""
    hooks = (*module._forward_pre_hooks.items(), *module._forward_hooks.items())
    return [each for each in hooks if getattr(each[1], "__module__", "") != "transformers.utils.output_capturing"]


def global_hooks() -> list[dict[int, Any]]:
    return [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]


def is_stock(module: nn.Module) -> bool:
    """Whether calling it runs the code of its class as transformers or torch shipped it, and nothing else."""
    return not user_hooks(module) and "forward" not in vars(module) and _is_shipped(type(module).forward)


def is_plain_linear(module: Any, may_have_bias: bool = False) -> bool:
    fits = type(module) is nn.Linear and module.weight.stride(1) == 1 and (may_have_bias or module.bias is None)
    return fits and is_stock(module) and not any(global_hooks())


def can_fuse(layer: Any) -> bool:
    """Hooks on the layer itself do not matter: they run around whichever forward it has."""
    family = type(layer).__module__
    if family not in FAMILIES or not type(layer).__name__.endswith("DecoderLayer"):
        return False

    def is_known(name: str, module: Any) -> bool:
        if name.endswith("_proj"):
            return is_plain_linear(module, name.endswith((".q_proj", ".k_proj", ".v_proj")))
        if name.endswith("act_fn"):
            return type(module).__name__ in ("SiLU", "SiLUActivation") and is_stock(module)
        return type(module).__module__ == family and is_stock(module)

    functions = type(layer).forward, sys.modules[family].apply_rotary_pos_emb, sys.modules[family].rotate_half
    return all(map(_is_shipped, functions)) and all(is_known(*each) for each in layer.named_modules() if each[0])


def _is_shipped(function: Any) -> bool:
    """By where its code is, under every wrapper: `functools.wraps` copies the names of what a patch replaces."""
    if isinstance(function, nn.Module):  # how `kernels` holds a function that it may swap
        return is_stock(function)
    function, packages = original(function), [sys.modules[name] for name in SHIPPERS if name in sys.modules]
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    inside = file.startswith(tuple(package.__path__[0] + os.sep for package in packages))
    return inside and (not hasattr(function, "__wrapped__") or _is_shipped(function.__wrapped__))


class FusedLayer:
    """Stands in for a layer's forward. It holds the layer's own parameters, so their present values count."""

    def __init__(self, layer: Any) -> None:
        self.attention, self.mlp = attention, mlp = layer.self_attn, layer.mlp
        self.norms = layer.input_layernorm, layer.post_attention_layernorm
        inputs = attention.q_proj, attention.k_proj, attention.v_proj
        head_norms = [getattr(getattr(attention, name, None), "weight", None) for name in ("q_norm", "k_norm")]
        self.before = *(each.weight for each in inputs), *(each.bias for each in inputs), *head_norms
        self.after = tuple(each.weight for each in (attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj))
        self.gains = tuple(norm.weight for norm in self.norms)
        self.is_rotary = getattr(attention, "use_rope", True)

    def __call__(self, active: Any, layer: Any, hidden_states: Tensor, *, position_embeddings: Any, **_: Any) -> Tensor:
        return self._run(active, hidden_states, *position_embeddings)

    @natively
    def _run(self, active: Any, hidden_states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x, attended, (first, second) = hidden_states[0].float().contiguous(), None, self.norms
        if self.attention not in active.skipped:
            tables = (cos[0], sin[0]) if self.is_rotary else (torch.ones_like(cos[0]), torch.zeros_like(sin[0]))
            qkv = ops._before_attention.default(x, *tables, self.gains[0], first.variance_epsilon, *self.before)
            attended = active.attend(active.layer_of(self.attention), *qkv, scale=self.attention.scaling)
        has_mlp = self.mlp not in active.skipped
        return ops._after_attention.default(x, attended, self.gains[1], second.variance_epsilon, *self.after, has_mlp)[
            None
        ]
