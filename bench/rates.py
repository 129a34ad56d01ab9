"""What the machine can do just now, from which an op's floor follows."""

import ctypes
import functools
import subprocess
import tempfile
import timeit
from dataclasses import dataclass
from pathlib import Path

import torch

from csrc import build_plan
from specops._library import active_isa

PROBED_BYTES = {"cpu": 256 << 20, "cuda": 2 << 30}


@dataclass(frozen=True)
class Work:
    """The least that a job takes: bytes only read, bytes read and written elsewhere, bytes changed in place."""

    read: float = 0
    copied: float = 0
    updated: float = 0
    flops: float = 0

    @property
    def touched(self):
        return self.read + 2 * self.copied + self.updated


@dataclass(frozen=True)
class Rates:
    """Each of Work's members a second, and the seconds of a call that does nothing."""

    read: float
    copied: float
    updated: float
    flops: float
    empty_call: float

    def floor(self, work):
        """The seconds, and what sets them."""
        memory = work.read / self.read + work.copied / self.copied + work.updated / self.updated
        return max((memory, "memory"), (work.flops / self.flops, "arithmetic"))


def measure(device):
    return _of_gpu(device) if device.type == "cuda" else _of_cpu(device)


@functools.cache
def _buffer(device):
    return torch.ones(PROBED_BYTES[device.type] // 4, device=device)


@functools.cache
def _probes(isa):
    """Built for the instruction set that our kernels use."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++20", "-O2", "-ffp-contract=fast", "-pthread", "-shared", "-fPIC"]
        source = Path(__file__).with_name("probes.cpp")
        subprocess.run(
            [*build_plan.cxx(), *flags, *build_plan.native_isas()[isa], source, "-o", f"{folder}/probes.so"], check=True
        )
        return ctypes.CDLL(f"{folder}/probes.so")


def _best(probe):
    return min(probe() for _ in range(3))


def _of_cpu(device):
    threads, buffer = torch.get_num_threads(), _buffer(device)
    share, flops = buffer.nbytes // threads // 128 * 128, 1_000_000_000

    def seconds(name, *arguments):
        probe = getattr(_probes(active_isa()), f"probe_{name}")
        probe.restype = ctypes.c_double
        return _best(lambda: probe(threads, *arguments))

    def rate(name, *variants):
        memory = ctypes.c_void_p(buffer.data_ptr()), ctypes.c_int64(share)
        return threads * share / min(seconds(name, *memory, variant) for variant in variants)

    nothing = functools.partial(torch.ops.aten.is_same_size.default, buffer, buffer)
    return Rates(
        rate("read", 1, 3), rate("copy", 2048, 65536) / 2, rate("update", 1, 3),
        threads * flops / seconds("multiply", ctypes.c_int64(flops)),
        _best(lambda: timeit.timeit(nothing, number=1000)) / 1000,
    )  # fmt: skip


def as_graph(jobs):
    """A GPU runs captured work, as in an engine."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for job in jobs:
            job()
    return lambda: (graph.replay(), torch.cuda.synchronize())


def _of_gpu(device):
    buffer, square = _buffer(device), torch.randn(4096, 4096, device=device).bfloat16()

    def seconds(job, count=4):
        job()
        replay = as_graph([job] * count)
        return _best(lambda: timeit.timeit(replay, number=1)) / count

    (first, second), one = buffer.chunk(2), buffer[:1]
    # Not `copy_`: in a graph that goes to a copy engine, which is a third slower than a kernel.
    return Rates(
        buffer.nbytes / seconds(buffer.sum), first.nbytes / seconds(lambda: torch.neg(first, out=second)),
        buffer.nbytes / seconds(buffer.neg_), 2 * len(square) ** 3 / seconds(lambda: square @ square, 20),
        seconds(one.neg_, 500),
    )  # fmt: skip
