"""What a CUDA graph freezes of a model: the Python that it does not run again, and the values that this has read."""

import inspect
import os
import sysconfig
from typing import Any

import torch
from torch import Tensor

from specops.runtime.fused import is_shipped
from specops.runtime.hooks import user_hooks
from specops.runtime.redirect import original
from specops.runtime.runner import Runner

PLAIN = (bool, int, float, str, type(None))
CONTAINERS = (dict, list, tuple, set, frozenset)
MOST_NESTING = 4


def why_eager(runner: Runner) -> str | None:
    """The user's own Python may do something else each time, so it must run each time."""
    if hooked := [name or "the model" for name, module in runner.modules.items() if user_hooks(module)]:
        return f"there is a hook on {hooked[0]}"
    if foreign := runner.wrappers or _patched_functions(runner):
        return f"code that is not transformers' own runs in {foreign[0]}"
    if runner.switching:
        return f"a {runner.switching[0].rope_type} rotary embedding reads each text's length"
    if os.environ.get("SPECOPS_CHECK") == "1":
        return "SPECOPS_CHECK=1 makes every op wait"
    return None


def _patched_functions(runner: Runner) -> list[str]:
    """Those in the model's source files and classes that come from no installed package."""
    installed = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
    holders: list[Any] = [*runner.sources, *runner.classes]
    return [
        f"{holder.__name__}.{name}"
        for holder in holders
        for name, value in [*vars(holder).items()]
        if inspect.isfunction(function := original(value))
        and not (function.__code__.co_filename.startswith(installed) or is_shipped(function))
    ]


class Snapshot:
    """The attributes of all modules, such as an adapter's switch or a scale, and where each tensor lies."""

    def __init__(self, runner: Runner) -> None:
        kind = runner.device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)  # which sets the cache's type
        self.values: list[Any] = [torch.backends.cuda.matmul.fp32_precision, autocast]
        self.objects: list[Any] = [runner.architecture]  # which stands for the code and the config
        self.tensors: list[Tensor] = []
        self._device = runner.device
        for module in runner.modules.values():
            self._add(vars(module), MOST_NESTING)
        self.addresses = self.addresses_now()

    def addresses_now(self) -> list[int]:
        """Quick enough for each step."""
        return [*map(Tensor.data_ptr, self.tensors)]

    def is_like(self, other: "Snapshot") -> bool:
        ours, theirs = ((each.values, [*map(id, each.objects)], each.addresses) for each in (self, other))
        return ours == theirs

    def _add(self, value: Any, depth: int) -> None:
        if isinstance(value, PLAIN):
            self.values.append(value)
        elif isinstance(value, Tensor):
            self.tensors.append(value)
            is_argument = value.device != self._device and value.numel() == 1  # a kernel gets it by value
            self.values += value.shape, value.stride(), value.dtype, is_argument and value.item()
        elif isinstance(value, CONTAINERS) and depth:
            self.values.append([*value] if isinstance(value, dict) else len(value))
            for member in value.values() if isinstance(value, dict) else value:
                self._add(member, depth - 1)
        else:
            self.objects.append(value)
