"""The two checks that csrc cannot make, as torch does not call it with a meta tensor or a non-tensor."""

from collections.abc import Iterator, Sequence
from inspect import Signature
from typing import Any

from torch import Tensor


def tensors_in(given: dict[Any, Any]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor among the arguments and in their lists, with the name that an error gives it."""
    for name, value in given.items():
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, list | tuple):
            yield from ((f"{name}[{position}]", each) for position, each in enumerate(value))


def refuse_meta_among_real(op: str, given: dict[str, Any]) -> None:
    """One meta tensor sends the whole call to the fake kernel, whose unwritten results would pass for real ones."""
    meta = [name for name, tensor in tensors_in(given) if tensor.device.type == "meta"]
    for name, tensor in tensors_in(given):
        if meta and name not in meta:
            raise ValueError(f"specops.{op}: {meta[0]} must be on {tensor.device} like {name}, got meta")


def find_type_error(signature: Signature, args: Any, kwargs: Any) -> str | None:
    """What is wrong with a call that torch has refused, if it misses the signature or has a non-tensor."""
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        return str(error)
    for name, value in given.items():
        kind = signature.parameters[name].annotation
        if kind in (Tensor, Tensor | None) and not isinstance(value, kind):
            return f"{name} must be a tensor, got {type(value).__name__}"
        if kind == Sequence[Tensor] or (kind == Sequence[Tensor] | None and value is not None):
            if not isinstance(value, list | tuple):
                return f"{name} must be a list of tensors, got {type(value).__name__}"
            for position, each in enumerate(value):
                if not isinstance(each, Tensor):
                    return f"{name}[{position}] must be a tensor, got {type(each).__name__}"
    return None
