"""The back ends that the shared suite runs on. Tests build CPU tensors and call `backend.<op>`."""

import contextlib
import ctypes
import dataclasses
import functools
import importlib.util
import itertools
import platform
import zlib
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import specops
from specops import _library

IN_TRITON = _library.TRITON_PLANNERS
CPU_ONLY = ("linear", "expert_linear", "quantize_weight")  # they leave a GPU to torch and torchao
SANITIZED = hasattr(_library.native, "shim_configure")
ISAS = ["sse2", "avx2", "avx512"] if platform.machine() == "x86_64" else ["neon"]
SHIM_CHIPS = {"shim": dict(arch=90, multiprocessors=6), "shim-1sm": dict(arch=86, multiprocessors=1)}


def names_for(op, large, native):
    if SANITIZED:
        # Two chips, so that the same case runs with and without clusters.
        shims = ["shim", "shim-1sm"] if op in ("verify", "sampling", "candidates", "relaxed") else ["shim"]
        shims *= op not in (*IN_TRITON, *CPU_ONLY)
        return [] if large else ISAS[-2:] + shims
    names = list(ISAS)
    if not large and not native:
        names.append("reference")
    if torch.cuda.is_available() and op not in CPU_ONLY:
        names.append("cuda")
    elif op in IN_TRITON and not large:
        names.append("triton")
    return names


class Shim:
    def configure(self, enabled=True, dry_run=False, arch=90, multiprocessors=4, seed=0):
        _library.native.shim_configure(enabled, dry_run, arch, multiprocessors, seed)

    def launches(self):
        """(grid, threads) of each launch since `configure`."""
        field = _library.native.shim_launch_field
        field.restype = ctypes.c_int64
        values = list(itertools.takewhile((-1).__ne__, (field(ctypes.c_size_t(i)) for i in itertools.count())))
        return [(tuple(values[i : i + 3]), values[i + 3]) for i in range(0, len(values), 4)]

    def cluster_sizes(self):
        return [_library.native.shim_cluster_size(i) for i in range(len(self.launches()))]

    @contextlib.contextmanager
    def forbidding(self, tensors):
        """ASan ends the run if anything reads these contiguous tensors."""
        ranges = [(ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)) for tensor in tensors]
        for forbidden in (True, False):
            for start, size in ranges:
                _library.native.shim_forbid(start, size, forbidden)
            if forbidden:
                yield


def on_gpu(op, *args, **kwargs):
    """Calls `op` on GPU copies that keep every view's strides and aliasing, then copies all storages back."""
    storages = {}

    def move(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage, storage.cuda()
        empty = torch.empty(0, dtype=tensor.dtype, device="cuda")
        return empty.set_(storages[storage.data_ptr()][1], tensor.storage_offset(), tensor.shape, tensor.stride())

    gpu_args, gpu_kwargs = tree_map_only(torch.Tensor, move, (args, kwargs))
    try:
        results = op(*gpu_args, **gpu_kwargs)
    finally:
        for storage, copy in storages.values():
            storage.copy_(copy)
    assert all(result is None or result.is_cuda for result in tree_leaves(results))
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)


@contextlib.contextmanager
def patching_once():
    """The interpreter patches all of Triton's language anew at each call of a function, which is most of its time.
    Much of the rest goes on a table of types, and on looking for overflows that it reports only when debugging.

    This also mends its bfloat16, and the `tl.condition` of Triton 3.6's, which is always true.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    from python_tests import bfloat16

    patch, unpatched, modules = interpreter._patch_lang, tl.load, set()

    def patch_if_new(function):
        if tl.load is unpatched:  # a launch starts
            modules.clear()
        if function.__module__ not in modules:
            modules.add(function.__module__)
            return patch(function)

    builder, numpy_type = interpreter.interpreter_builder, functools.cache(interpreter._get_np_dtype)
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    def find_numpy_type(dtype):
        return numpy_type(tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar)

    with (
        mock.patch.multiple(interpreter, _patch_lang=patch_if_new, _get_np_dtype=find_numpy_type),
        mock.patch.object(builder, "options", options),
        mock.patch.object(tl.condition, "__bool__", lambda each: bool(each.condition), create=True),
        bfloat16.as_on_a_gpu(),
    ):
        yield


class Backend:
    def __init__(self, name, seed):
        self.name = name
        self.seeds = itertools.count(zlib.crc32(seed.encode()) >> 1)
        self.is_gpu = name in ("cuda", "triton", "shim", "shim-1sm")
        self.is_slow = name in ("reference", "triton", "shim", "shim-1sm")

    def __getattr__(self, op):
        return self._bound(op, getattr(specops.reference if self.name == "reference" else specops, op))

    def into(self, op, out, **kwargs):
        self._bound(op, getattr(_library.ops, f"{op}_out"))(**kwargs, out=out)

    def _bound(self, op, function):
        if self.name == "cuda":
            return lambda *args, **kwargs: on_gpu(function, *args, **kwargs)
        if self.name == "triton" and op in IN_TRITON:
            return functools.partial(self._interpret, op, True)
        if self.name.startswith("shim"):
            return lambda *args, **kwargs: self._shimmed(function, *args, **kwargs)
        return function

    def unchecked(self, op, *args, **kwargs):
        """As on a GPU, where values are not checked. The interpreter's CPU tensors would have theirs checked."""
        if self.name != "triton":
            return getattr(self, op)(*args, **kwargs)
        return self._interpret(op, False, *args, **kwargs)

    def _shimmed(self, function, *args, **kwargs):
        Shim().configure(**SHIM_CHIPS[self.name], seed=next(self.seeds))
        try:
            return function(*args, **kwargs)
        finally:
            Shim().configure(enabled=False)

    @staticmethod
    def _interpret(op, checked, *args, **kwargs):
        import numpy

        from specops._triton.launching import launch

        if checked:
            getattr(_library.ops, f"_check_{op}{'_out' * ('out' in kwargs)}")(*args, **kwargs)
        # As the dispatcher would: positional arguments by position.
        names = [each.name for each in getattr(_library.ops, op).default._schema.arguments if not each.kwarg_only]
        args += tuple(kwargs.pop(name, None) for name in names[len(args) :])
        with numpy.errstate(all="ignore"), patching_once():
            return launch(IN_TRITON[op], *args, **kwargs)


@contextlib.contextmanager
def activated(name, seed):
    if name in ISAS and not _library.force_isa(name):
        pytest.skip(f"this CPU or build has no {name}")
    if name == "triton" and importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    try:
        yield Backend(name, seed)
    finally:
        _library.force_isa("")
