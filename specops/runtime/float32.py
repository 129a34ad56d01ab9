"""Runs a model on a CPU as if it were `model.float()`, while its 16-bit matrices are read where they lie."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, wrap_torch_function

from specops._library import ops
from specops.runtime.quantized_layers import is_torchao

NARROW = (torch.bfloat16, torch.float16)
# These read none of a tensor's values, or a few of its rows, so a weight is not widened for them.
LOOKUPS = {
    "__get__", "size", "dim", "numel", "stride", "__len__", "is_floating_point", "is_contiguous", "data_ptr", "detach",
    "__getitem__", "embedding", "index_select", "view", "reshape", "unflatten", "squeeze", "unsqueeze", "expand",
    "t", "transpose", "permute", "split", "chunk", "unbind",
}  # fmt: skip
_exempt: set[Callable[..., Any]] = set()


def natively(function: Callable[..., Any]) -> Callable[..., Any]:
    """For our own code, which takes 16-bit weights as they are. It is spared the cost of the mode on every call."""
    anything = (torch.empty(0, device="cpu"),)
    _exempt.add(wrapped := wrap_torch_function(lambda *args, **kwargs: anything)(function))
    return wrapped


@contextlib.contextmanager
def in_float32(device: torch.device) -> Iterator[None]:
    """On a GPU, a model computes in its own type."""
    if device.type != "cpu":
        yield
        return
    with torch.autocast("cpu", enabled=False), _Float32():
        yield


class _Float32(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if function in _exempt:
            return function(*args, **kwargs)
        if name in LOOKUPS:
            return _looked_up(function(*args, **kwargs), args)
        if name == "__set__":  # as in `weight.data = ...`, which keeps the weight's type
            return function(args[0], args[1].to(args[0].dtype) if isinstance(args[1], Tensor) else args[1])
        if name in PRODUCTS and not kwargs and (result := PRODUCTS[name](*args)) is not None:
            return result
        writes = name == "__setitem__" or (name[-1] == "_" and name[0] != "_")  # a write to a copy would be lost
        widened = [*args[:writes], *map(_widened, args[writes:])]
        return function(*widened, **{key: each if key == "out" else _widened(each) for key, each in kwargs.items()})


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        value = value.dequantize() if is_torchao(value) else value
        return value.float() if value.dtype in NARROW else value
    return type(value)(map(_widened, value)) if type(value) in (list, tuple) else value


def _looked_up(result: Any, args: Any) -> Any:
    """A view stays as it is, and a gathered copy is widened. Asked for its type, a weight says float32."""
    if isinstance(result, Tensor) and result.dtype in NARROW:
        is_plain = args and not any(map(is_torchao, args))
        is_view = is_plain and result.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()
        return result if is_view else result.float()
    return torch.float32 if isinstance(result, torch.dtype) and result in NARROW else result


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """None where our kernel does not serve."""
    weight = weight.dequantize() if is_torchao(weight) else weight
    fits = x.dtype == torch.float32 and weight.dim() == 2 and 1 in weight.stride() and (bias is None or bias.dim() == 1)
    return ops.linear.default(x if x.stride(-1) == 1 else x.contiguous(), weight, bias) if fits else None


def _matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if weight.dtype not in NARROW and not isinstance(weight, nn.Parameter):
        return None
    if weight.dim() == x.dim() == 3 and len(weight) == len(x):
        products = [*map(_linear, x, weight.mT)]
        return None if products[0] is None else torch.stack(products)  # type: ignore[arg-type]
    return _linear(x, weight.T, bias) if weight.dim() == 2 else None


PRODUCTS: dict[str, Callable[..., Tensor | None]] = {
    "linear": _linear,
    "addmm": lambda bias, x, weight: _matmul(x, weight, bias),
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm"), _matmul),
}


def experts(module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """A transformers `ExpertsInterface` function. Each expert that a token chose is read once, in place."""
    if module.has_gate:
        inner = module._apply_gate(_project(module, "gate_up_proj", x, chosen))
    else:
        inner = module.act_fn(_project(module, "up_proj", x, chosen))
    out = _project(module, "down_proj", inner.unflatten(0, chosen.shape), chosen)
    if module.has_post_expert_norm:
        out = module._apply_post_expert_norm(out, chosen.flatten())
    return (out.unflatten(0, chosen.shape) * weights[..., None]).sum(1)


@natively
def _project(module: Any, name: str, x: Tensor, chosen: Tensor) -> Tensor:
    """A row for each choice of each token, as the model's gate takes them."""
    weight, bias = getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
    out = ops.expert_linear.default(x.contiguous(), weight.mT if module.is_transposed else weight, chosen, bias)
    return out.flatten(0, 1)
