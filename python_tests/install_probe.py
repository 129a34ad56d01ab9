"""Run by the install check with another environment's Python, on a file of calls. It needs only torch and specops."""

import copy
import ctypes
import importlib.util
import re
import sys

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import specops
from specops import _library


def check_results(calls):
    for op, arguments in calls.items():
        ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
        results, expected = getattr(_library.ops, op)(**ours), getattr(specops.reference, op)(**theirs)
        written = [name for name, value in arguments.items() if isinstance(value, torch.Tensor | list)]
        torch.testing.assert_close(
            (results, [ours[name] for name in written]),
            (expected, [theirs[name] for name in written]),
            rtol=1e-4, atol=1e-4, equal_nan=True, msg=f"{op}: {{}}".format,
        )  # fmt: skip
    print(f"{len(calls)} ops match the reference under torch {torch.__version__}")


def labelled_cuda(tensor):
    """The same host memory, as a tensor whose device is cuda:0."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int32.from_address(address + 8).value = 2  # DLTensor.device.device_type = kDLCUDA
    return torch.from_dlpack(capsule)


def pretend_to_have_a_gpu():
    """An op allocates its results before it looks for its kernel. This lasts while the returned library lives."""

    def empty_strided(size, stride, dtype=None, **placement):
        return labelled_cuda(torch.empty_strided(size, stride, dtype=dtype))

    torch.cuda._lazy_init = lambda: None
    library = torch.library.Library("aten", "IMPL")
    library.impl("empty_strided", empty_strided, "CUDA")
    return library


def with_buffers(calls):
    """Each call, and the same again into the caller's buffers: the op, the name to call, and the arguments."""
    for op, arguments in calls.items():
        yield op, op, arguments
        results = getattr(_library.ops, op)(**copy.deepcopy(arguments))
        if results is not None:
            yield op, f"{op}_out", arguments | {"out": tree_leaves(results)}


def check_refusals(calls):
    """What a build without CUDA says to CUDA tensors."""
    real = torch.cuda.is_available()
    _allocator = None if real else pretend_to_have_a_gpu()
    expected = {op: rf"specops\.{op}(_out)?: .*no CUDA kernels.*nvcc.*pip install" for op in calls}
    expected |= dict.fromkeys(_library.TRITON_PLANNERS, "pip install triton")
    expected |= dict.fromkeys(("linear", "expert_linear", "quantize_weight"), "must be on the CPU")
    if importlib.util.find_spec("triton"):  # then those ops need nothing from the build
        calls = {op: calls[op] for op in calls.keys() - _library.TRITON_PLANNERS}
    for op, name, arguments in with_buffers(calls):
        arguments = tree_map_only(torch.Tensor, torch.Tensor.cuda if real else labelled_cuda, arguments)
        try:
            getattr(_library.ops, name)(**arguments)
        except (RuntimeError, ValueError, ImportError) as error:
            assert re.search(expected[op], str(error)), f"{name} said: {error}"
        else:
            raise AssertionError(f"{name} took CUDA tensors")
    print(f"{len(calls)} ops refuse CUDA tensors, and say what to do")


if __name__ == "__main__":
    calls = torch.load(sys.argv[1])
    check_results(calls)
    if not _library.has_cuda():
        check_refusals(calls)
