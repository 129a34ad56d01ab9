"""Lets a traced op write a view, such as the keys of a fused cache, at the right place.

torch gives an op the tensor that a written view was taken from, and rebuilds the view from the storage offset that it
traced. That offset goes stale when a graph is reused, and inductor miscounts it. So `_<op>_in_view` is traced, which
writes the whole tensor, reads the view as any other argument, and finds where it lies only when it runs. Saved
programs name these forms, so they are defined on import.
"""

from collections.abc import Sequence
from inspect import Signature
from typing import Any

import torch
from torch import Tensor

from specops._library import ops
from specops.ops._arguments import refuse_meta_among_real

_SCHEMA_TYPES = {
    Tensor: "Tensor", Tensor | None: "Tensor?", Sequence[Tensor]: "Tensor[]", Sequence[Tensor] | None: "Tensor[]?",
    bool: "bool", int: "SymInt", float: "float", float | None: "float?", str: "str", None: "()",
}  # fmt: skip


def define_in_view(library: torch.library.Library, name: str, signature: Signature, target: str) -> str:
    """`_<op>_in_view(written, before, ...)`, where `written` is the tensor `before` itself, or a back end's copy."""
    op, form, position = getattr(ops, name).default, f"_{name}_in_view", list(signature.parameters).index(target)

    def run(written: Tensor, before: Tensor, *args: Any, **kwargs: Any) -> Any:
        view = args[position]
        if isinstance(view, list):
            view = [_carried_over(name, each, before, written) for each in view]
        else:
            view = _carried_over(name, view, before, written)
        return op(*args[:position], view, *args[position + 1 :], **kwargs)

    def fake(written: Tensor, before: Tensor, *args: Any, **kwargs: Any) -> Any:
        refuse_meta_among_real(name, {"written": written, "before": before, target: args[position]})
        return op(*args, **kwargs)

    parameters = ["Tensor(a!) written", "Tensor before"]
    for each in signature.parameters.values():
        if each.kind == each.KEYWORD_ONLY and "*" not in parameters:
            parameters.append("*")
        default = "" if each.default is each.empty else f"={each.default!r}"
        parameters.append(f"{_SCHEMA_TYPES[each.annotation]} {each.name}{default}")
    library.define(f"{form}({', '.join(parameters)}) -> {_SCHEMA_TYPES[signature.return_annotation]}")
    library.impl(form, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"specops::{form}", fake)
    return form


def _carried_over(name: str, view: Tensor, before: Tensor, written: Tensor) -> Tensor:
    """The view of `written` that `view` is of `before`."""
    if not shares_storage(view, before) or _layout(written) != _layout(before):
        raise misplaced(name, "changed the layout of a tensor")
    if written.data_ptr() == before.data_ptr():
        return view
    moved = (written.storage_offset() - before.storage_offset()) * written.itemsize // view.itemsize
    return view.new_empty(0).set_(written.untyped_storage(), view.storage_offset() + moved, view.shape, view.stride())


def misplaced(name: str, cause: str) -> ValueError:
    return ValueError(
        f"specops.{name}: the compiler {cause} that the op writes, and would misplace the write. "
        "Clone it, detach it, view it as another type or write it with torch's own ops only outside the graph"
    )


def _layout(tensor: Tensor) -> list[tuple[int, int]]:
    return [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def shares_storage(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage()
