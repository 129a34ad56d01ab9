"""Makes torch.compile check where interleaved inputs lie before it reuses a graph.

When a graph writes an input that is interleaved with another, as fused keys and values are, torch passes it their
common base instead, and keeps the views that it traced. Called for another layer, the graph would write the first.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from specops.ops._compiler import private_names

with private_names():
    from torch._C._dynamo.guards import compute_overlapping_tensors
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._guards import TracingContext


@private_names()
def guard_overlaps(name: str, written: list[Tensor]) -> None:
    """Takes the fake tensors that an op writes. Does nothing unless Dynamo is tracing."""
    current_translator = InstructionTranslator.current_tx  # outside the try, which must not hide its removal
    try:
        translator = current_translator()
    except AttributeError:  # Dynamo has finished, or never ran
        return
    if translator is None or TracingContext.try_get() is None:
        return
    graph, storages = translator.output, {tensor.untyped_storage() for tensor in written}
    # Only the finished graph has all its inputs.
    graph.add_graph_finalizer(functools.partial(_guard_inputs, name, storages, graph))


@private_names()
def _guard_inputs(name: str, storages: set[Any], graph: Any, module: torch.fx.GraphModule) -> None:
    placements = module.__dict__.setdefault("specops_placements", {})  # on the module, they enter torch's cache key
    for storage in storages:
        inputs = [
            each
            for each in graph.graphargs
            if each.is_tensor and each.fake_tensor is not None and each.fake_tensor.untyped_storage() is storage
        ]
        names, tensors = ", ".join(each.source.name for each in inputs), [each.example for each in inputs]
        if names in placements or not compute_overlapping_tensors(tensors, symbolic=False):
            continue
        if torch.__version__ < "2.13" and any(t._base is not None and t._base.storage_offset() for t in tensors):
            raise ValueError(
                f"specops.{name}: before 2.13, torch misplaces writes to {names}, which are views of a tensor with a "
                "storage offset. Pass that tensor whole, and take the views inside the graph"
            )
        for fake in (each.fake_tensor for each in inputs):  # inductor fails on some of these as symbols
            for size in (*fake.shape, *fake.stride(), fake.storage_offset()):
                int(size)  # makes it a constant
        placements[names] = _placement(*tensors)
        check = f"placement({names}) == {placements[names]}"
        graph.guards.add(inputs[0].source.make_guard(functools.partial(_add_check, check)))


@private_names()
def _add_check(check: str, builder: Any, guard: Any) -> None:
    builder.add_python_lambda_leaf_guard_to_root([check], [check], {"placement": _placement})


def _placement(*tensors: Tensor) -> list[tuple[Any, ...]]:
    """What the graph assumes beyond their shapes and strides."""
    first = tensors[0].untyped_storage()
    return [(each.untyped_storage() is first, each.storage_offset(), _extent(each)) for each in tensors]


def _extent(tensor: Tensor) -> Any:
    base = tensor._base
    if base is None:
        return tensor.untyped_storage().nbytes()
    return tuple(base.shape), base.stride(), base.storage_offset(), str(base.dtype)
