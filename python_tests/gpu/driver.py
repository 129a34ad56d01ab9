"""Triton's own launcher and cache with no GPU, on a driver and a compiler that only take notes."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from specops._triton import launching

GPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)


def on_gpu(op, **arguments):
    """The op's GPU kernel and its arguments as the dispatcher passes them, for tensors of any device."""
    overload = getattr(torch.ops.specops, op).default
    names = [each.name for each in overload._schema.arguments if not each.kwarg_only]
    leading = [arguments.pop(name) for name in names if name in arguments]
    return lambda: overload.redispatch(GPU_KERNELS, *leading, **arguments)


@contextlib.contextmanager
def pretending(launched=lambda kernel, grid, args: None):
    """As on an H100. Gives the compiler, which counts its calls."""

    class Kernel(triton.compiler.CompiledKernel):
        function = packed_metadata = module = None

        def __init__(self, *args, **kwargs):
            pass

        def _init_handles(self):
            pass

        def launch_metadata(self, *args):
            pass

        def run(self, x, y, z, stream, function, metadata, launch_metadata, enter_hook, exit_hook, *args):
            launched(self, (x, y, z), args)

    target, chip = GPUTarget("cuda", 90, 32), launching.Chip(90, 132)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    )
    with (
        mock.patch("triton.compiler.compile", side_effect=Kernel) as compiler,
        mock.patch.object(launching, "find_chip", lambda _: chip),
    ):
        yield compiler
