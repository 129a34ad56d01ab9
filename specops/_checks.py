"""Argument checks for what is written in Python: plain values, and the tensors of the methods over the ops."""

import math
import operator
import os
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INDICES = (torch.int32, torch.int64)
MAX_INT32 = 2**31 - 1


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, got {value!r}") from None
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {number}")
    return number


def amount(name: str, value: Any, least: float = 0, most: float = math.inf) -> float:
    if not isinstance(value, Real) or not least <= float(value) <= most or value == math.inf:
        wanted = ("above 0" if least else "0 or more") + f", up to {most:g}" * (most < math.inf)
        raise ValueError(f"{name} must be a finite number, {wanted}, got {value!r}")
    return float(value)


def is_list(value: Any) -> bool:
    """Tensors and arrays count."""
    return (isinstance(value, Sequence) and not isinstance(value, str | bytes)) or getattr(value, "ndim", 0) > 0


def as_list(name: str, what: str, values: Any) -> Sequence[Any]:
    if not is_list(values):
        raise TypeError(f"{name} must be a list of {what}, got {type(values).__name__}")
    return values.tolist() if hasattr(values, "tolist") else values


def token_ids(name: str, values: Any, vocabulary: int, first: int = 0) -> list[int]:
    values = as_list(name, "token ids", values)
    if set(map(type, values)) == {int} and min(values) >= 0 and max(values) < vocabulary:  # ten times as fast
        return list(values)
    return [whole_number(f"{name}[{i}]", value, 0, vocabulary - 1) for i, value in enumerate(values, first)]


def for_each_prompt(name: str, what: str, value: Any, count: int) -> Sequence[Any]:
    values = as_list(name, what, value) if is_list(value) else [value] * count
    if len(values) != count:
        raise ValueError(f"{name} must be one {what}, or one for each of the {count} prompts, got {len(values)}")
    return values


class Checks:
    """One call's. The first tensor to have a named dimension fixes its size, and the first of all fixes the device."""

    package = "specops"

    def __init__(self, function: str) -> None:
        self.function = function
        self.sizes: dict[str, int] = {}
        self.device: torch.device | None = None

    def refuse(self, name: str, wanted: str, got: object) -> NoReturn:
        raise ValueError(f"{self.package}.{self.function}: {name} must {wanted}, got {got}")

    def check(self, name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], *dims: str) -> None:
        if not isinstance(tensor, Tensor):
            self.refuse(name, "be a tensor", type(tensor).__name__)
        known = [(size, self.sizes[dim]) for dim, size in zip(dims, tensor.shape, strict=False) if dim in self.sizes]
        if tensor.dim() != len(dims) or any(size != wanted for size, wanted in known):
            shape = ", ".join(f"{dim}={self.sizes[dim]}" if dim in self.sizes else dim for dim in dims)
            self.refuse(name, f"have shape [{shape}]", list(tensor.shape))
        if tensor.dtype not in dtypes:
            self.refuse(name, "be " + " or ".join(map(str, dtypes)), tensor.dtype)
        self.sizes.update(zip(dims, tensor.shape, strict=True))
        self.device = self.device or tensor.device
        if tensor.device != self.device:
            self.refuse(name, f"be on {self.device}", tensor.device)

    def check_rows(self, name: str, tensor: Tensor) -> None:
        if tensor.shape[-1] > 1 and tensor.stride(-1) != 1:
            self.refuse(name, "have a last stride of 1", tensor.stride(-1))

    def number(self, name: str, value: object, least: int, most: int = MAX_INT32) -> None:
        if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)) or not least <= value <= most:
            self.refuse(name, f"be an integer from {least} to {most}", repr(value))

    def indices(self, name: str, tensor: Tensor, *dims: str) -> None:
        self.check(name, tensor, INDICES, *dims)

    def values(self, name: str, expected: str, values: Tensor, wrong: Callable[[], Tensor]) -> None:
        """Raises if any of `values` is `wrong`, but only where that costs no wait, or SPECOPS_CHECK asks for one."""
        if torch.compiler.is_compiling() or type(values) is not Tensor or values.is_meta:
            return
        if values.is_cpu or os.environ.get("SPECOPS_CHECK") == "1":
            found = values[wrong()]
            if len(found):
                self.refuse(name, f"be {expected}", found[0].item())

    def offsets(self, name: str, offsets: Tensor, total: int) -> None:
        """`cu_nodes`, or any such running sum, once `B` is known."""
        self.sizes["B + 1"] = self.sizes["B"] + 1
        self.indices(name, offsets, "B + 1")
        expected = "offsets that start at 0, never fall and stay within their tensor"
        self.values(name, expected, offsets[:1], lambda: offsets[:1] != 0)
        self.values(name, expected, offsets[1:], lambda: (offsets.diff() < 0) | (offsets[1:] > total))

    def batch(self, prefix_lens: Tensor, cu_nodes: Tensor, rows: int = MAX_INT32) -> None:
        self.indices("prefix_lens", prefix_lens, "B")
        self.offsets("cu_nodes", cu_nodes, rows)

    def check_number(self, name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> None:
        if not isinstance(value, Real) or not least <= float(value) <= most:
            self.refuse(name, f"be a number from {least:g} to {most:g}", repr(value))

    def check_logprobs(self, name: str, logprobs: Tensor) -> None:
        """Probabilities or losses in their place would bias the output unnoticed. Rounding may pass 0 a little."""
        self.values(name, "logarithms of probabilities, so at most 0", logprobs, lambda: logprobs > 1e-3)
