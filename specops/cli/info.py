"""`specops info`: what this installation can run, for a user or a bug report."""

import argparse
import importlib.metadata
import importlib.util
import platform

import torch

import specops
from specops import _library
from specops._messages import HOW_TO_REBUILD

# Read from their metadata: importing them takes seconds, and some fail without a GPU.
PACKAGES = ("triton", "transformers", "xgrammar", "flashinfer-python", "sglang", "vllm")


def run(args: argparse.Namespace) -> None:
    print_info()


def print_info() -> None:
    sections = {"Back ends": _back_ends(), "Versions": _versions()}
    width = max(len(name) for rows in sections.values() for name in rows)
    for title, rows in sections.items():
        print(title)
        for name, value in rows.items():
            print(f"  {name:<{width}}  {value}")


def _back_ends() -> dict[str, str]:
    has_triton = importlib.util.find_spec("triton") is not None
    return {
        "CPU": f"{_library.active_isa()} on {platform.machine()}, threads: {torch.get_num_threads()}",
        "CUDA": _cuda_kernels(),
        "Triton": "installed" if has_triton else "not installed. Attention, the LM head and the scans need it on a GPU",
        "GPUs": _gpus(),
    }


def _cuda_kernels() -> str:
    if not _library.has_cuda():
        return f"not built. To build it, {HOW_TO_REBUILD}"
    return f"built for {_library.cuda_archs()}"


def _gpus() -> str:
    if not torch.backends.cuda.is_built():
        return "none: this torch was built without CUDA"
    if not torch.cuda.is_available():
        return "none that torch can see"
    chips = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return ", ".join(f"{chip.name} (sm_{chip.major}{chip.minor})" for chip in chips)


def _versions() -> dict[str, str]:
    return {
        "specops": f"{specops.__version__} in {specops.__path__[0]}",
        "Python": platform.python_version(),
        "torch": torch.__version__ + (f" for CUDA {torch.version.cuda}" if torch.version.cuda else ""),
        **{name: _version_of(name) for name in PACKAGES},
    }


def _version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
