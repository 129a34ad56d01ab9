"""The parts of `torch.cuda` that graphs need, on a CPU, as unforgiving as the real ones.

A graph records the ops that were dispatched, and replays just those on the same memory: no Python runs again. What a
GPU would leave unwritten, or what another graph may overwrite, is poisoned. Whatever would wait for a GPU is noted.
"""

import contextlib
import warnings
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from specops._checks import Checks
from specops.runtime import capture, graphs

READS = {"tolist", "item", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal"}
READS |= {"nonzero", "unique", "unique_consecutive", "masked_select", "bincount"}  # whose results' sizes are values


def poison(tensor):
    tensor.untyped_storage().fill_(0xFF)  # NaN, or -1


def on_host(tensor):
    tensor.is_on_host = True
    return tensor


def is_on_host(value):
    return getattr(value, "is_on_host", False)


class Waits(TorchFunctionMode):
    """A tensor is on the "GPU" unless it was made with `device="cpu"`, the string, or only from such tensors."""

    def __init__(self):
        super().__init__()
        self.names, self.in_flight, self.debug_mode, self.is_capturing = [], [], 0, False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        leaves = tree_leaves((args, kwargs))
        tensors = [each for each in leaves if torch.is_tensor(each)]
        is_host = bool(tensors) and all(map(is_on_host, tensors))
        to_host = any(type(each) is str and each == "cpu" for each in leaves)
        to_gpu, blocks = any(isinstance(each, torch.device) for each in leaves), not kwargs.get("non_blocking")
        if name == "to" and to_host and not is_host and not blocks:
            poison(arriving := torch.empty_like(args[0], memory_format=torch.contiguous_format))
            self.in_flight.append((arriving, args[0].clone()))
            return on_host(arriving)
        if name == "to" and to_gpu and is_host:
            assert not self.is_capturing, "a graph would copy from this host memory again"
            if blocks:
                self.wait(name)
            return args[0].clone()
        is_upload = name in ("tensor", "as_tensor") and to_gpu and not tensors
        if is_upload or (not is_host and self.reads(name, args, to_host)):
            self.wait(name)
        result = function(*args, **kwargs)
        if is_host and isinstance(result, torch.device):
            return "cpu"
        return on_host(result) if torch.is_tensor(result) and (is_host or to_host) and not to_gpu else result

    def reads(self, name, args, to_host):
        if name in ("__getitem__", "__setitem__"):  # a list is uploaded, and a mask is counted
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            return any(type(each) is list or getattr(each, "dtype", None) == torch.bool for each in indices)
        return name in READS or (name == "where" and len(args) == 1) or (name in ("to", "new_tensor") and to_host)

    def wait(self, name):
        if self.is_capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if self.debug_mode:
            warnings.warn(capture.WAITED, stacklevel=3)
        self.names.append(name)
        while self.in_flight:
            arriving, values = self.in_flight.pop()
            arriving.copy_(values)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.made = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        # Aliases hold the present memory, even if a parameter is later given other data.
        given, kept = tree_map_only(torch.Tensor, torch.Tensor.detach, ((args, kwargs or {}), results))
        read = {each.untyped_storage().data_ptr() for each in tree_leaves(given) if torch.is_tensor(each)}
        self.calls.append((function, *given, tree_leaves(kept)))
        tensors = (each for each in tree_leaves(kept) if torch.is_tensor(each) and not each.is_meta)
        self.made += [each for each in tensors if each.untyped_storage().data_ptr() not in read]
        return results


@contextlib.contextmanager
def pretended_gpu():
    """Gives the `Waits`, whose `names` are those of the calls that have waited."""
    waits = Waits()

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            self.pool, self.recording, waits.is_capturing = pool, Recording().__enter__(), True

        def capture_end(self):
            self.recording.__exit__(None, None, None)
            self.pool.extend(self.recording.made)
            waits.is_capturing = False
            self.poison_pool()

        def poison_pool(self):
            with torch._C.DisableTorchFunction():
                for tensor in self.pool:
                    poison(tensor)

        def replay(self):
            self.poison_pool()
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                for function, args, kwargs, kept in self.recording.calls:
                    for result, place in zip(tree_leaves(function(*args, **kwargs)), kept, strict=True):
                        if torch.is_tensor(place) and result.data_ptr() != place.data_ptr():
                            place.copy_(result)

    stand_ins = dict(
        CUDAGraph=Graph, Stream=lambda device: None, graph_pool_handle=list, stream=contextlib.nullcontext,
        device=contextlib.nullcontext, get_sync_debug_mode=lambda: waits.debug_mode,
        set_sync_debug_mode=lambda mode: setattr(waits, "debug_mode", mode),
    )  # fmt: skip
    with (
        mock.patch.multiple(torch.cuda, **stand_ins),
        mock.patch.object(graphs, "DEVICES", ["cpu"]),
        mock.patch.object(Checks, "values", lambda *_: None),  # which reads no GPU's tensors
        waits,
    ):
        yield waits
