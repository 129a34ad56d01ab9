"""What the Triton launchers share. Each plans its launches first, so that tests can compile them with no GPU."""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from specops._triton import recipes, tuning

MOST_RECIPES = 4096  # each takes a few kilobytes

_recipes: dict[tuple[Any, ...], recipes.Recipe] = {}
_DOT_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@dataclass(frozen=True)
class Chip:
    arch: int
    multiprocessors: int
    interpreted: bool = False
    table: tuning.Table = field(default_factory=dict)

    @property
    def early_launch(self) -> dict[str, bool]:
        """The options of a kernel that begins with `await_inputs`."""
        return dict.fromkeys(["PDL", "launch_pdl"], self.arch >= 90 and not self.interpreted)

    def settings(self, kernel: str, defaults: dict[str, int], **shape: object) -> dict[str, int]:
        """`shape` holds all that decides the kernel's shared memory, so that what fitted when it was timed fits now."""
        if not self.table:
            return defaults
        return defaults | self.table.get(tuning.key_of(kernel, shape), {})


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]

    def __post_init__(self) -> None:
        self.options.setdefault("enable_fp_fusion", True)  # Triton 3.9 warns that its default will change

    def run(self) -> Any:
        """Returns the compiled kernel."""
        return self.kernel[self.grid](*self.args, **self.options)

    def step(self, compiled: Any) -> recipes.Step:
        named = {name: value for name, value in self.options.items() if name in self.kernel.arg_names}
        bound = self.kernel.signature.bind(*self.args, **named)
        bound.apply_defaults()
        return recipes.Step(compiled[(*self.grid, 1, 1)[:3]], tuple(bound.arguments.values()))

    def compile(self) -> Any:
        """Gets the kernel as far as a launch would, and runs nothing."""
        compiled = self.kernel.warmup(*self.args, grid=self.grid, **self.options)
        compiled[self.grid]  # loads it on the device
        return compiled


@functools.cache
def find_chip(device: torch.device) -> Chip:
    if device.type != "cuda":  # only under Triton's interpreter, which misreads float8
        return Chip(arch=80, multiprocessors=8, interpreted=True, table=tuning.read(80))
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip or properties.major < 8:  # ROCm calls a gfx90a 9.0
        raise RuntimeError(f"specops needs an NVIDIA GPU of sm_80 or later, got {properties.name}")
    arch = 10 * properties.major + properties.minor
    return Chip(arch, properties.multi_processor_count, table=tuning.read(arch))


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def result(out: Sequence[Tensor], position: int, like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """The caller's buffer, if there is one."""
    return out[position] if position < len(out) else like.new_empty(shape, dtype=dtype)


def stride_of(tensor: Tensor | None, dim: int = 0) -> int:
    return 0 if tensor is None or tensor.numel() == 1 else tensor.stride(dim)


def dot_type(activations: Tensor, *stored: Tensor) -> tuple[bool, Any]:
    """Whether products need float32, and their operands' type. 8-bit values widen exactly to either 16-bit type."""
    own = activations.dtype
    exact = own == torch.float32 or any(tensor.dtype != own and tensor.itemsize > 1 for tensor in stored)
    return exact, tl.float32 if exact else _DOT_TYPES[own]


def readable(chip: Chip, stored: Tensor) -> Tensor:
    """float8 as bytes, on a chip that lacks it."""
    return stored.view(torch.uint8) if stored.dtype == torch.float8_e4m3fn and chip.arch < 89 else stored


@functools.cache
def find_planner(name: str) -> Callable[..., tuple[Any, list[Launch]]]:
    """A planner takes the chip and an op's arguments. It gives the results, still empty, and their launches."""
    module, function = name.split(".")
    return getattr(importlib.import_module(f"specops._triton.{module}"), function)


def launch(planner: str, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    results, launches = find_planner(planner)(find_chip(first.device), first, *args, **kwargs)
    with torch.cuda.device(first.device if first.is_cuda else -1):
        for step in launches:
            step.run()
    return results


def launch_checked(
    planner: str, layout: Sequence[Any], addresses: list[int], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Runs a call that its op's check has described, and plans each layout once. Given `out`, it returns nothing."""
    recipe, index = _recipes.get(key := (planner, *layout)), args[0].get_device()
    if recipe and (index < 0 or index == torch.cuda.current_device()):
        return recipe.run(addresses)
    with torch.cuda.device(index):
        if recipe:
            return recipe.run(addresses)
        results, launches = find_planner(planner)(find_chip(device := args[0].device), *args, **kwargs)
        results, steps = None if "out" in kwargs else results, [each.step(each.run()) for each in launches]
    if len(_recipes) >= MOST_RECIPES:
        _recipes.clear()
    _recipes[key] = recipes.Recipe(addresses, results, steps, device)
    return results
