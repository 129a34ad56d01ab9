"""Launches a planned call again, on other tensors of the same layout, without its planner or Triton's binder.

Those two cost about 100 µs of Python, which is more than most of the kernels take.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 512  # of each workspace, as torch's allocator would give it


def zeros(like: Tensor, count: int, dtype: torch.dtype | None = None) -> Tensor:
    """A workspace that is zeroed for every call. One from `new_zeros` would be zeroed only for the first."""
    workspace = like.new_zeros(count, dtype=dtype)
    workspace.untyped_storage().is_zeroed = True  # type: ignore[attr-defined]
    return workspace


class Step(NamedTuple):
    run: Callable[..., None]  # a compiled kernel, with its grid
    args: tuple[Any, ...]  # one for each parameter, constants included


class Recipe:
    """Made from one call: its arguments' addresses, its results (None, a tensor or a tuple) and its launches."""

    def __init__(self, addresses: Sequence[int], results: Any, steps: Sequence[Step], device: torch.device) -> None:
        self.device, self.is_tuple = device, isinstance(results, tuple)
        tensors = results if self.is_tuple else () if results is None else (results,)
        self.results = [(tuple(each.shape), each.dtype) for each in tensors]
        # All the workspaces of a kind are one allocation.
        self.sizes: dict[Callable[..., Tensor], int] = {torch.empty: 0, torch.zeros: 0}

        # Memory is found by its place in a call's addresses: the arguments', the results', then the workspaces'.
        places = {address: place for place, address in enumerate(addresses)}
        storages = {each.data_ptr(): (len(addresses) + place, 0) for place, each in enumerate(tensors)}
        constants: dict[str, Any] = {}

        def source(value: Any) -> str:
            if isinstance(value, tuple):
                return f"({''.join(f'{source(member)}, ' for member in value)})"
            if not isinstance(value, Tensor):
                constants[name := f"constant{len(constants)}"] = value
                return name
            if value.numel() == 0:
                return "0"
            address, storage = value.data_ptr(), value.untyped_storage()
            if address in places:
                return f"addresses[{places[address]}]"
            start = storage.data_ptr()
            if any(start <= given < start + storage.nbytes() for given in addresses):
                raise AssertionError("a planner took a view that starts inside an argument: pass the offset instead")
            if start not in storages:
                allocate = torch.zeros if hasattr(storage, "is_zeroed") else torch.empty
                storages[start] = len(addresses) + len(tensors) + (allocate is torch.zeros), self.sizes[allocate]
                self.sizes[allocate] += -(-storage.nbytes() // ALIGNMENT) * ALIGNMENT
            place, offset = storages[start]
            return f"addresses[{place}] + {offset + address - start}"

        # Written out as code, because a loop over a scan's nested arguments would take as long as all the rest.
        calls = ", ".join(source(step.run) + source(step.args) for step in steps)
        self.launch = eval(f"lambda addresses: ({calls})", constants)

    def run(self, addresses: list[int]) -> Any:
        results, workspaces = [], []
        for shape, dtype in self.results:
            results.append(result := torch.empty(*shape, dtype=dtype, device=self.device))
            addresses.append(result.data_ptr())
        for allocate, size in self.sizes.items():
            if size:
                workspaces.append(allocate(size, dtype=torch.uint8, device=self.device))
            addresses.append(size and workspaces[-1].data_ptr())
        self.launch(addresses)
        return tuple(results) if self.is_tuple else results[0] if results else None
