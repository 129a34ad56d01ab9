"""Llama-like layers in a few calls each, where transformers' own forward makes about fifty."""

import inspect
import os
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from specops._library import ops
from specops.runtime.architecture import FUSED_EXPERT_TYPES, FUSED_TYPES
from specops.runtime.float32 import natively
from specops.runtime.hooks import global_hooks, user_hooks
from specops.runtime.quantized_layers import QuantizedLinear, is_torchao
from specops.runtime.redirect import original

FAMILIES = {f"transformers.models.{kind}.modeling_{kind}": kind for kind in (*FUSED_TYPES, *FUSED_EXPERT_TYPES)}
SHIPPERS = ("torch", "transformers", "kernels")


def class_forward(kind: type) -> Any:
    return original(inspect.getattr_static(kind, "forward"))


def is_stock(module: nn.Module) -> bool:
    """Whether calling it runs the code of its class as transformers or torch shipped it, and nothing else."""
    return not user_hooks(module) and "forward" not in vars(module) and has_shipped_forward(module)


def has_shipped_forward(module: nn.Module) -> bool:
    return type(module) is QuantizedLinear or is_shipped(class_forward(type(module)))


def is_plain_linear(module: Any, may_have_bias: bool = False) -> bool:
    is_float = type(module) is nn.Linear and not is_torchao(module.weight) and module.weight.stride(1) == 1
    fits = (is_float or type(module) is QuantizedLinear) and (may_have_bias or module.bias is None)
    return fits and is_stock(module) and not any(global_hooks())


def can_fuse(body: Any) -> bool:
    """Whether a module is a stack of layers that the kernels compute. What is around it does not matter."""
    family = type(body).__module__
    if family not in FAMILIES or not hasattr(body, "layers") or "forward" in vars(body):
        return False
    if _has_experts(body) and not BODIES[body.device.type].takes_experts:
        return False

    def is_known(name: str, module: Any) -> bool:
        if name.endswith("_proj"):
            return is_plain_linear(module, name.endswith((".q_proj", ".k_proj", ".v_proj")))
        if name.endswith("act_fn"):
            return type(module).__name__ in ("SiLU", "SiLUActivation") and is_stock(module)
        if name.endswith(".experts") and not is_shipped(getattr(module, "_apply_gate", None)):
            return False
        is_called = name in ("", "layers") or name.startswith("embed_tokens")
        return is_called or (type(module).__module__ == family and is_stock(module))

    functions = type(body).forward, sys.modules[family].apply_rotary_pos_emb, sys.modules[family].rotate_half
    return all(map(is_shipped, functions)) and all(is_known(*each) for each in body.named_modules())


def _has_experts(body: Any) -> bool:
    return FAMILIES[type(body).__module__] in FUSED_EXPERT_TYPES


def is_bare(model: Any) -> bool:
    """Whether a model whose body fuses has only its own embeddings before that, and its own head after."""
    if type(model).__module__ not in FAMILIES or not is_stock(model) or not is_plain_linear(model.lm_head):
        return False
    return (
        is_stock(model.model)
        and type(embed := model.model.embed_tokens) is nn.Embedding
        and is_stock(embed)
        and not embed.max_norm
        and not is_torchao(embed.weight)
    )


def is_shipped(function: Any) -> bool:
    """By where its code is, under every wrapper: `functools.wraps` copies the names of what a patch replaces."""
    if isinstance(function, nn.Module):  # how `kernels` holds a function that it may swap
        return is_stock(function)
    function, packages = original(function), [sys.modules[name] for name in SHIPPERS if name in sys.modules]
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    inside = file.startswith(tuple(package.__path__[0] + os.sep for package in packages))
    return inside and (not hasattr(function, "__wrapped__") or is_shipped(function.__wrapped__))


class FusedLayer:
    """It holds the layer's own parameters, so their present values count."""

    def __init__(self, layer: Any) -> None:
        self.attention = attention = layer.self_attn
        self.mlp = mlp = getattr(layer, "block_sparse_moe", None) or layer.mlp
        self.norms = layer.input_layernorm, layer.post_attention_layernorm
        inputs = attention.q_proj, attention.k_proj, attention.v_proj
        head_norms = [getattr(getattr(attention, name, None), "weight", None) for name in ("q_norm", "k_norm")]
        self.before: list[Any] = [*(each.weight for each in inputs), *(each.bias for each in inputs), *head_norms]
        self.router = (getattr(mlp, "router", None) or mlp.gate) if hasattr(mlp, "experts") else None
        if self.router:
            self.after = attention.o_proj.weight, self.router.weight, mlp.experts.gate_up_proj, mlp.experts.down_proj
        else:
            self.after = attention.o_proj.weight, mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight
        self.gains = tuple(norm.weight for norm in self.norms)
        self.is_rotary = getattr(attention, "use_rope", True)
        self.settings = vars(layer)

    def after_attention(self, x: Tensor, attended: Tensor | None, has_mlp: bool) -> Tensor:
        shared = x, attended, self.gains[1], self.norms[1].variance_epsilon, *self.after
        if not self.router:
            return ops._after_attention.default(*shared, has_mlp)
        routing = self.router.top_k, vars(self.router).get("norm_topk_prob", True)
        scale = self.settings.get("residual_multiplier", 1.0)
        return ops._experts_after_attention.default(*shared, *routing, scale, has_mlp)


class FusedBody:
    """Stands in for the forward of a model without its head. On a CPU, a layer is four ops."""

    linear: Any = ops.linear.default
    takes_experts = True

    def __init__(self, body: Any) -> None:
        from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

        self.layers = [*map(FusedLayer, body.layers[: body.config.num_hidden_layers])]
        self.output = MoeModelOutputWithPast if _has_experts(body) else BaseModelOutputWithPast

    def __call__(
        self, active: Any, body: Any, input_ids: Any = None, *, inputs_embeds: Any = None, **given: Any
    ) -> Any:
        x = body.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        states = self._natively(active, body, x[0], given["position_ids"], given.get("output_hidden_states"))
        return self.output(last_hidden_state=states[-1], hidden_states=tuple(states))

    def run(
        self, active: Any, body: Any, embeddings: Tensor, positions: Tensor, keeps: bool, rows: Tensor | None = None
    ) -> list[Tensor]:
        """transformers' `hidden_states`; or unless they are to be kept, just the last. That one has only `rows`."""
        before = ops._before_attention.default
        x, states, skipped = embeddings.float().contiguous(), [], active.skipped
        if "embedding_multiplier" in vars(body):
            x = x * body.embedding_multiplier
        cos, sin = (table[0].contiguous() for table in body.rotary_emb(x, positions))
        attend = active.attend if active.isolate else active.plan.attend
        for layer, admitted in zip(self.layers, active.runner.architecture.layers, strict=True):
            if keeps:
                states.append(x[None])
            attention, attended = layer.attention, None
            if attention not in skipped:
                tables = (cos, sin) if layer.is_rotary else (torch.ones_like(cos), torch.zeros_like(sin))
                qkv = before(x, *tables, layer.gains[0], layer.norms[0].variance_epsilon, *layer.before)
                attended = attend(admitted, *qkv, scale=attention.scaling)
            if rows is not None and layer is self.layers[-1]:  # a prefill needs no more of the others than their cache
                x, attended = x[rows], attended if attended is None else attended[rows]
            x = layer.after_attention(x, attended, layer.mlp not in skipped)
        return [*states, body.norm(x)[None]]

    @natively
    def _natively(self, *arguments: Any) -> list[Tensor]:
        return self.run(*arguments)


class GpuBody(FusedBody):
    """A layer is cuBLAS's seven products and attention, with four small kernels between them."""

    linear = staticmethod(linear)
    takes_experts = False

    def run(
        self, active: Any, body: Any, embeddings: Tensor, positions: Tensor, keeps: bool, rows: Tensor | None = None
    ) -> list[Tensor]:
        from specops._triton.launching import launch

        def normalise(x: Tensor, addend: Tensor | None, norm: Any) -> Any:
            return launch("layer.plan_norm", x, addend, norm.weight.contiguous(), norm.variance_epsilon)

        # What each half of a layer gives is added to `x` by the norm that comes next.
        x, addend, states, skipped, plan = embeddings.contiguous(), None, [], active.skipped, active.plan
        cos, sin = (table[0].contiguous() for table in body.rotary_emb(x, positions))
        batch = [each.contiguous() for each in (plan.block_table, plan.append_at, plan.cu_nodes)]
        heads = len(x), -1, cos.shape[1]
        for layer, admitted in zip(self.layers, active.runner.architecture.layers, strict=True):
            attention, (output, gate, up, down) = layer.attention, layer.after
            if keeps or attention not in skipped:
                (x, normed), addend = normalise(x, addend, layer.norms[0]), None
            if keeps:
                states.append(x[None])
            if attention not in skipped:
                q, k, v = (linear(normed, layer.before[part], layer.before[3 + part]).view(heads) for part in range(3))
                caches = plan.cache.layer(admitted.source, [k, v])
                norms = [weight if weight is None else weight.contiguous() for weight in layer.before[6:]]
                eps, tables = layer.norms[0].variance_epsilon, (cos, sin) if layer.is_rotary else (None, None)
                q, k = launch("layer.plan_rotation", q, k, v, *norms, eps, *tables, *caches, *batch)
                if active.isolate:  # it stores them again, without their NaN
                    attended = active.attend(admitted, q, k, v, scale=attention.scaling)
                else:
                    attended = plan.attend_to_stored(admitted, q, *caches, scale=attention.scaling)
                addend = linear(attended.flatten(1), output)
            if rows is not None and layer is self.layers[-1]:
                x, addend = x[rows], addend if addend is None else addend[rows]
            if layer.mlp not in skipped:
                x, normed = normalise(x, addend, layer.norms[1])
                addend = linear(launch("layer.plan_swiglu", linear(normed, gate), linear(normed, up)), down)
        return [*states, normalise(x, addend, body.norm)[1][None]]


BODIES = {"cpu": FusedBody, "cuda": GpuBody}
