"""Times a job on rotating copies of its inputs, and finds the most memory that it takes."""

import copy
import ctypes
import gc
import itertools
import math
import re
import statistics
import time
import timeit
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from bench.rates import as_graph

ROTATED_BYTES = 128 << 20  # four times a CPU's or a GPU's last cache
MOST_COPIES = 256
SECONDS = 0.3  # for each contender
SHORT_SECONDS = 0.1  # the same, in the short run
LEAST_CALLS = 20  # between two waits for a GPU


def memory_budget(device):
    """For one contender's inputs. A rival may take several times as much."""
    return torch.cuda.get_device_properties(device).total_memory // 8 if device.type == "cuda" else 2500 << 20


def rotation(job, touched, device):
    """Copies of a job that together touch more bytes than a cache holds, as far as memory allows."""
    tensors = filter(torch.is_tensor, tree_leaves((job.args, job.keywords)))
    stored = sum(
        {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values()
    )
    if touched * MOST_COPIES < ROTATED_BYTES // 8:  # a step has only just written inputs as small as these
        return [job]
    count = min(math.ceil(ROTATED_BYTES / touched), MOST_COPIES, memory_budget(device) // stored)
    return [job, *(copy.deepcopy(job) for _ in range(count - 1))]


def seconds_a_call(benchmark, jobs, device, capturable=True):
    turns, calls = itertools.cycle(jobs), 1
    if device.type == "cpu":

        def timed():
            next(turns)()

    elif capturable:
        captured = _round_of(jobs)
        calls, timed = len(captured), as_graph(captured)
    else:

        def timed():
            next(turns)()
            torch.cuda.synchronize()

    began = time.perf_counter()
    timed()
    once = time.perf_counter() - began
    iterations = math.ceil(1e-3 / once)
    rounds = max(int(SECONDS / once / iterations), 5 if once < 0.5 else 1)
    benchmark.pedantic(timed, rounds=rounds, iterations=iterations, warmup_rounds=min(rounds // 4, 20))
    return benchmark.stats.stats.median / calls


def _round_of(jobs):
    return list(itertools.islice(itertools.cycle(jobs), max(len(jobs), LEAST_CALLS)))


def _median_seconds(timed):
    timed()
    rounds = max(int(SHORT_SECONDS / timeit.timeit(timed, number=1)), 3)
    return statistics.median(timeit.repeat(timed, number=1, repeat=rounds))


def eager_seconds(jobs, device):
    """Calls follow each other with no wait, so this is the longer of the host's time and the device's."""
    calls = _round_of(jobs)

    def timed():
        for job in calls:
            job()
        torch.get_device_module(device).synchronize()

    return _median_seconds(timed) / len(calls)


def graph_seconds(jobs):
    """A replay's launch and wait take about 10 µs, so a quick job is repeated until they are under a hundredth."""
    calls = _round_of(jobs)
    if (seconds := _median_seconds(as_graph(calls))) < 1e-3:
        calls *= math.ceil(1e-3 / seconds)
        seconds = _median_seconds(as_graph(calls))
    return seconds / len(calls)


def _status(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def peak_bytes(job, device):
    """Results included. On a CPU it is the rise in resident memory, which also sees scratch that is not torch's."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        job()
        return torch.cuda.max_memory_allocated(device) - before
    gc.collect(0)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status("VmRSS")
    job()
    return max(_status("VmHWM") - before, 0)
