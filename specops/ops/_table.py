"""The table of ops, and all that Python registers with torch for each. csrc has their schemas and native kernels."""

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from specops._library import TRITON_PLANNERS, ops
from specops.ops import _views
from specops.ops._arguments import find_type_error, refuse_meta_among_real, tensors_in

Function = TypeVar("Function", bound=Callable[..., Any])
Split = Callable[[dict[str, Any]], list[dict[str, Any]]]


@dataclass(frozen=True)
class Op:
    name: str
    signature: inspect.Signature
    writes: Sequence[str]
    split: Split | None
    fills: Sequence[str]

    def by_name(self, args: Any, kwargs: Any) -> dict[str, Any]:
        return dict(zip(self.signature.parameters, args, strict=False)) | kwargs


OPS: dict[str, Op] = {}
library = torch.library.Library("specops", "FRAGMENT")
# While specops.warm_up runs, it is told of each Triton call: the op, and its arguments by position and by name.
triton_watcher: ContextVar[Callable[[str, Any, Any], None] | None] = ContextVar("triton_watcher", default=None)


def op_from_fake(
    *, triton: str | None = None, writes: Sequence[str] = (), split: Split | None = None, fills: Sequence[str] = (),
    composite: bool = False,
) -> Callable[[Function], Function]:  # fmt: skip
    """Enters an op, and its `_out` form, in the table. The decorated function has the op's name and arguments.

    **Its body is the fake kernel**, which gives only the results' shapes and types. The name is bound to the typed
    function, which has the same signature and docstring and calls the real op.

    Args:
        triton: the planner of its GPU kernel, as "module.function" in specops._triton.
        writes: the arguments that it writes in place. A list has a tensor a layer, as all the op's lists then do.
        split: if it writes several, turns a call's arguments into those of calls that write only the first.
        fills: small buffers, passed by name, that it writes and does not read.
        composite: the body is the op itself, written in other ops.
    """

    def register(body: Any) -> Any:
        op = OPS[body.__name__] = Op(body.__name__, inspect.signature(body), writes, split, fills)
        if composite:
            library.impl(op.name, _refusing_meta(op, body), "CompositeImplicitAutograd")
        else:
            torch.library.register_fake(f"specops::{op.name}", _refusing_meta(op, body))
        if writes or fills:
            _load_compiler_when_traced(op.name)
        if writes:
            _load_compiler_when_traced(_views.define_in_view(library, op.name, op.signature, writes[0]))
        if triton:
            TRITON_PLANNERS[op.name] = triton
            library.impl(op.name, _triton_kernel(op.name, op.name), "CUDA")
        if hasattr(ops, out_form := f"{op.name}_out"):
            torch.library.register_fake(f"specops::{out_form}", _refusing_meta(op, lambda *args, **kwargs: None))
            _load_compiler_when_traced(out_form)
            if triton:
                library.impl(out_form, _triton_kernel(op.name, out_form), "CUDA")
        return _typed_function(op, body)

    return register


def _typed_function(op: Op, declared: Callable[..., Any]) -> Callable[..., Any]:
    overload = getattr(ops, op.name).default

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return overload(*args, **kwargs)
        except RuntimeError:  # torch's own message prints the whole schema
            if problem := find_type_error(op.signature, args, kwargs):
                raise TypeError(f"specops.{op.name}: {problem}") from None
            raise

    typed: Any = functools.update_wrapper(call, declared)
    del typed.__wrapped__  # or a tool that unwraps functions would take the fake for the op
    typed.__signature__ = op.signature
    typed.__code__ = call.__code__.replace(co_name=op.name)  # torch.compile counts recompilations by code object
    return typed


def _refusing_meta(op: Op, body: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        refuse_meta_among_real(op.name, op.by_name(args, kwargs))
        return body(*args, **kwargs)

    return kernel


def _triton_kernel(name: str, form: str) -> Callable[..., Any]:
    """The shared checks, then a launcher that is imported on first use."""
    check, planner = getattr(ops, f"_check_{form}").default, TRITON_PLANNERS[name]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        layout, addresses = check(*args, **kwargs)
        results = _launcher()(planner, layout, addresses, args, kwargs)
        if watcher := triton_watcher.get():
            watcher(name, args, kwargs)
        return results

    return kernel


@functools.cache
def _launcher() -> Any:
    return importlib.import_module("specops._triton.launching").launch_checked


def _load_compiler_when_traced(form: str) -> None:
    """Every tracer gets its calls through the dispatcher's Python key, so none sees one before the rules are loaded."""
    to_tracer = torch.library.get_kernel(f"specops::{form}", "Python")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        # Fake and functional tensors are subclasses. Plain ones under a mode, such as a FLOP counter, need no rules.
        if any(type(tensor) is not Tensor for _, tensor in tensors_in(dict(enumerate(args)) | kwargs)):
            importlib.import_module("specops.ops._compiler.writes")
        return to_tracer.call_boxed(keys, *args, **kwargs)

    library.impl(form, kernel, "Python", with_keyset=True)
