"""What each stage's process is to be, and the checks that can be made before any starts."""

import dataclasses
import importlib.util
import math
import numbers
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from specops import _library
from specops._checks import as_list, whole_number
from specops._messages import HOW_TO_REBUILD
from specops.pipeline._engine import ModelEngine
from specops.pipeline._stage import MAX_STAGES
from specops.runtime.loading import has_scans, load_config, load_model, load_tokenizer

MAX_THREADS = 1024


@dataclass(frozen=True)
class Setup:
    index: int
    models: list[str]  # of all stages
    device: str = "cpu"
    threads: int = 1
    backend: str = "gloo"
    patience: float = 10.0
    loader: str = f"{__name__}:load_engine"  # is given the setup, in the stage's process

    @property
    def last(self) -> int:
        return len(self.models) - 1

    def name(self, index: int | None = None) -> str:
        index = self.index if index is None else index
        return f"{'the last stage' if index == self.last else f'stage {index}'} ({self.models[index]})"


def load_engine(setup: Setup) -> ModelEngine:
    return ModelEngine(load_model(setup.models[setup.index], setup.device), setup.index == setup.last)


def make_setups(models: Any, devices: Any, threads: Any, backend: str = "gloo", patience: float = 10.0) -> list[Setup]:
    """Checks what needs neither the models' files nor their machines."""
    names = as_list("models", "names or folders", models)
    if not all(isinstance(name, str | os.PathLike) for name in names):
        raise TypeError("models must be names or folders, as each stage loads its own")
    count = whole_number("the number of models", len(names), 1, MAX_STAGES)
    if backend not in ("gloo", "nccl"):
        raise ValueError(f'backend must be "gloo" or "nccl", got {backend!r}')
    if not isinstance(patience, numbers.Real) or not 0 < float(patience) < math.inf:
        raise ValueError(f"patience must be a finite number of seconds above 0, got {patience!r}")
    devices = [*map(_device, _each("devices", devices, count))]
    if backend == "nccl" and "cpu" in devices:
        raise ValueError("NCCL needs every stage on a GPU: use gloo, which serves any mix of devices")
    shares = _shares(devices) if threads is None else _each("threads", threads, count)
    first = Setup(0, [*map(os.fspath, names)], backend=backend, patience=float(patience))
    return [
        dataclasses.replace(first, index=index, device=device, threads=whole_number("threads", share, 1, MAX_THREADS))
        for index, (device, share) in enumerate(zip(devices, shares, strict=True))
    ]


def _each(name: str, value: Any, count: int) -> Sequence[Any]:
    values = value if isinstance(value, list | tuple) else [value]
    if len(values) not in (1, count):
        raise ValueError(f"{name} must be one for all stages, or one for each of the {count}, got {len(values)}")
    return values if len(values) == count else [values[0]] * count


def _device(device: Any) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name := str(device)):
        raise ValueError(f"a device must be cpu, cuda or cuda:N, got {device!r}")
    return "cuda:0" if name == "cuda" else name


def _shares(devices: list[str]) -> list[int]:
    """A GPU's stage takes one of torch's threads. The others share the rest, and the later ones get the odd ones."""
    on_cpu = [index for index, device in enumerate(devices) if device == "cpu"]
    spare, shares = torch.get_num_threads() - len(devices) + len(on_cpu), [1] * len(devices)
    for turn, index in enumerate(on_cpu):
        shares[index] = max((spare + turn) // len(on_cpu), 1)
    return shares


def check_devices(setups: Sequence[Setup]) -> None:
    """Of stages that are to run on this machine."""
    if not dist.is_available() or not dist.is_gloo_available():
        raise ValueError("a pipeline needs a torch that was built with torch.distributed and gloo")
    if not importlib.util.find_spec("cryptography"):
        raise ValueError("a pipeline needs the cryptography package, for its links: run `pip install cryptography`")
    if setups[0].backend == "nccl" and len({setup.device for setup in setups}) < len(setups):
        raise ValueError("NCCL needs a different GPU for each stage: use gloo, with which they can share one")
    for setup in setups:
        if setup.device == "cpu":
            continue
        if int(setup.device.removeprefix("cuda:")) >= (seen := torch.cuda.device_count()):
            raise ValueError(
                f"{setup.name()} cannot run on {setup.device}: the number of GPUs that torch sees is {seen}"
            )
        if not _library.has_cuda():
            raise ValueError(f"{setup.device}: this build has no CUDA kernels. To build them, {HOW_TO_REBUILD}")
        if setup.backend == "nccl" and not dist.is_nccl_available():
            raise ValueError("this torch was built without NCCL: use gloo")


def check_models(names: Sequence[str]) -> Any:
    """Reads no weights. Gives the last model's tokenizer."""
    for index, name in enumerate(names):
        if has_scans(load_config(name)) and index < len(names) - 1:
            raise ValueError(f"{name} is recurrent, so it cannot be rolled back: it can only be the last stage")
    tokenizer = load_tokenizer(names[-1])
    theirs = tokenizer.get_vocab().items()
    for name in dict.fromkeys(names[:-1]):
        ours = load_tokenizer(name).get_vocab().items()
        if not (ours <= theirs or theirs <= ours):  # sister models may differ in a few added tokens
            raise ValueError(f"{name} and {names[-1]} have different tokenizers, and stages must share one")
    return tokenizer
