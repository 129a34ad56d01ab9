"""`python -m bench.launch_cost`: the host's microseconds for a repeated call of each Triton op. It needs no GPU.

It times what follows the native checks: our Python and torch's allocations, up to the call of Triton's launcher.
"""

import time
import timeit
from functools import partial
from unittest import mock

from bench import gpu_shapes, tables
from python_tests.gpu.driver import pretending
from specops import _library
from specops._triton import launching

# Small, as sizes cost the host nothing, but for those that bring a workspace or another launch.
SMALL = dict(requests=2, sizes=(2, 1, 64, 64))
CALLS = [
    partial(gpu_shapes.attention, 1, 16),
    partial(gpu_shapes.mass, 1, 16),
    partial(gpu_shapes.quantized_attention, 1, 1, 4, pages=16),
    *(gpu_shapes.UNTUNED_CALLS[name] for name in ("Llama-3 8B, 8 groups", "128 tokens, forward KL")),
    partial(gpu_shapes.head, 10, 4096, 64),
    partial(gpu_shapes.scan, "conv", requests=2),
    *(partial(gpu_shapes.scan, kind, fused, **SMALL) for kind in ("mamba2", "gdn") for fused in (False, True)),
]


def microseconds(job, calls=200):
    return f"{min(timeit.repeat(job, timer=time.thread_time, number=calls, repeat=25)) / calls * 1e6:.1f}"


def row(call):
    args, kwargs = call.split()
    layout, addresses = getattr(_library.ops, f"_check_{call.op}")(*args, **kwargs)

    def launch():
        launching.launch_checked(_library.TRITON_PLANNERS[call.op], layout, addresses.copy(), args, kwargs)

    launch()
    times = microseconds(launch), microseconds(lambda: (launching._recipes.clear(), launch()), calls=10)
    return [f"`{call.op}`", str(len(call.plan(launching.find_chip(None))[1])), *times]


if __name__ == "__main__":
    with pretending(), mock.patch("triton.compiler.CompiledKernel.__getitem__", lambda *_: lambda *args: None):
        rows = [row(build()) for build in CALLS]
    heading = "## Our Python in a call\n\nWithout the dispatcher, the checks and the driver. Target: 15 µs."
    print(tables.table(heading, ["Op", "Launches", "A repeated shape, µs", "A new one, µs"], rows))
