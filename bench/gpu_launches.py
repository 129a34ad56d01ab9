"""Prints each CUDA call's launches as JSON. bench.gpu_table runs it on the shim, which only records them."""

import ctypes
import json
import subprocess
from typing import NamedTuple

import specops
from bench.gpu_shapes import CUDA_CALLS
from bench.gpu_traffic import traffic
from python_tests.backends import Shim
from specops import _library

MULTIPROCESSORS = 132


class Recorded(NamedTuple):
    symbol: str
    grid: tuple
    threads: int
    shared: int
    cluster: int


def record(call, symbols):
    """A call's results, still empty, and its launches."""
    shim, field = Shim(), _library.native.shim_kernel_field
    field.restype, field.argtypes = ctypes.c_int64, [ctypes.c_size_t]
    shim.configure(dry_run=True, multiprocessors=MULTIPROCESSORS)
    results = getattr(specops, call.op)(**call.arguments)
    return results, [
        Recorded(symbols[field(2 * index)], grid, threads, field(2 * index + 1), shim.cluster_sizes()[index])
        for index, (grid, threads) in enumerate(shim.launches())
    ]


def describe(calls):
    listed = subprocess.check_output(["nm", "--defined-only", _library.PATH], text=True)
    symbols = {int(address, 16): name for address, _, name in map(str.split, listed.splitlines())}
    for shape, builders in calls.items():
        for call in (build() for build in builders):
            results, launches = record(call, symbols)
            yield call.op, shape, [launch._asdict() for launch in launches], traffic(call, results, launches)


if __name__ == "__main__":
    print(json.dumps(list(describe(CUDA_CALLS))))
