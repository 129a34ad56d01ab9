"""How torch.compile and torch.export functionalize the ops that write their arguments. Importing this registers it.

torch copies, and then corrupts, two views of one storage that a single op writes. So it is given one call for each.
Eager calls never come here, and keep their single launch.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from specops._library import ops
from specops.ops._arguments import tensors_in
from specops.ops._compiler import private_names
from specops.ops._compiler.overlaps import guard_overlaps
from specops.ops._table import OPS, Op
from specops.ops._views import misplaced, shares_storage

with private_names():
    from torch._higher_order_ops.auto_functionalize import get_base
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch._subclasses.functional_tensor import FunctionalTensorMode
    from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode
    from torch.fx.experimental.symbolic_shapes import statically_known_true


def _write_one_at_a_time(op: Op, mode: Any, overload: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """A call that writes a view becomes the op's in-view form. Only ops with no results are split."""
    defaults = {name: each.default for name, each in op.signature.parameters.items()}
    given, target = defaults | op.by_name(args, kwargs), op.writes[0]
    if isinstance(given[target], list | tuple):
        calls = _by_layer(op.name, given, given[target])
    else:
        calls = op.split(given) if op.split else [given]
    for call in calls:
        [(_, view)] = tensors_in({target: call[target]})
        base, bound = view if get_base(view) is None else get_base(view), op.signature.bind(**call)
        if base is view and _starts_its_storage(view):
            results = mode.__torch_dispatch__(overload, types, bound.args, bound.kwargs)
        else:
            in_view = getattr(ops, f"_{op.name}_in_view").default
            results = mode.__torch_dispatch__(in_view, types, (base, base, *bound.args), bound.kwargs)
    return results


def _by_layer(name: str, given: dict[str, Any], written: list[Tensor]) -> list[dict[str, Any]]:
    """A call for each layer. The op's own checks no longer see the lists whole, so those are made here."""
    lists = {key: value for key, value in given.items() if isinstance(value, list | tuple)}
    lengths = {len(value) for value in lists.values()}
    if len(lengths) > 1 or 0 in lengths:
        raise ValueError(f"specops.{name}: each list must hold a tensor a layer, got lengths {sorted(lengths)}")
    for layer, one in enumerate(written):
        for earlier, other in enumerate(written[:layer]):
            same = one.storage_offset() * one.itemsize == other.storage_offset() * other.itemsize
            if shares_storage(one, other) and statically_known_true(same):
                raise ValueError(f"specops.{name}: tensors {earlier} and {layer} must not start at the same address")
    return [given | {key: [value[layer]] for key, value in lists.items()} for layer in range(len(written))]


def _fill_and_copy(op: Op, mode: Any, overload: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """The op fills copies of the buffers, which are then copied back."""
    with mode:
        fresh = {name: kwargs[name].clone() for name in op.fills if kwargs.get(name) is not None}
    results = mode.__torch_dispatch__(overload, types, args, kwargs | fresh)
    with mode:
        for name, filled in fresh.items():
            kwargs[name].copy_(filled)
    return results


def _copy_to_out(op: Op, mode: Any, overload: Any, types: Any, args: Any, kwargs: Any) -> None:
    """An `_out` form becomes the plain op and copies."""
    with mode:
        results = getattr(ops, op.name).default(*args, **{key: kwargs[key] for key in kwargs if key != "out"})
        buffers, results = kwargs["out"], [results] if isinstance(results, Tensor) else results
        if not 1 <= len(buffers) <= len(results):
            raise ValueError(f"specops.{op.name}: out must hold from 1 to {len(results)} tensors, got {len(buffers)}")
        for position, (buffer, result) in enumerate(zip(buffers, results, strict=False)):
            if buffer.dtype != result.dtype or buffer.shape != result.shape:  # copy_ would convert and broadcast
                raise ValueError(
                    f"specops.{op.name}: out[{position}] must be {result.dtype} of shape {list(result.shape)}, "
                    f"got {buffer.dtype} of shape {list(buffer.shape)}"
                )
            buffer.copy_(result)


def _guard_written(op: Op, mode: Any, overload: Any, types: Any, args: Any, kwargs: Any) -> Any:
    given = op.by_name(args, kwargs)
    written = {name: given.get(name) for name in (*op.writes, *op.fills, "out")}
    guard_overlaps(op.name, [tensor for _, tensor in tensors_in(written)])
    return mode.__torch_dispatch__(overload, types, args, kwargs)


def _refuse_misplaced_copy(op: Op, mode: Any, overload: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Reached when inductor has decided whether an in-view form writes in place."""
    written, before = args[:2]
    if not (shares_storage(written, before) or _starts_its_storage(before)):
        raise misplaced(op.name, "would copy a tensor with a storage offset")
    return mode.__torch_dispatch__(overload, types, args, kwargs)


def _starts_its_storage(tensor: Tensor) -> bool:
    return isinstance(tensor.storage_offset(), int) and tensor.storage_offset() == 0  # a symbol may be anything


def _register(op: Op) -> None:
    def add_rule(form: str, mode: type, rule: Callable[..., Any]) -> None:
        torch.library.register_torch_dispatch(f"specops::{form}", mode, functools.partial(rule, op))

    if op.writes or op.fills:
        add_rule(op.name, FakeTensorMode, _guard_written)
        add_rule(op.name, FunctionalTensorMode, _write_one_at_a_time if op.writes else _fill_and_copy)
    if op.writes:
        add_rule(f"_{op.name}_in_view", ProxyTorchDispatchMode, _refuse_misplaced_copy)
    if hasattr(ops, f"{op.name}_out"):
        add_rule(f"{op.name}_out", FakeTensorMode, _guard_written)
        add_rule(f"{op.name}_out", FunctionalTensorMode, _copy_to_out)


for _op in OPS.values():
    _register(_op)
