"""`python -m bench.gpu_tune`: times launch settings of the Triton kernels on this GPU, and stores those that win.

Each round tries every change of one setting from the best so far. The table is written after each round of each call.
"""

import argparse
import itertools
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves

from bench.gpu_shapes import TRITON_CALLS
from specops._triton import tuning
from specops._triton.launching import Chip, find_chip

LEAST_GAIN = 0.03  # a smaller one may be noise
REPLAYS = 21


@dataclass(frozen=True)
class Trial(Chip):
    """A chip that makes `changes` to whatever settings a planner asks for, and notes what it asked."""

    changes: dict = field(default_factory=dict)
    asked: dict = field(default_factory=dict)

    def settings(self, kernel, defaults, **shape):
        self.asked.update(kernel=kernel, key=tuning.key_of(kernel, shape), defaults=dict(defaults))
        return defaults | self.changes


def run(launches):
    for launch in launches:
        launch.run()


def time_in_graph(launches):
    """The median seconds of a replay, with a cold cache, as a layer finds it in a model."""
    graph, filler = torch.cuda.CUDAGraph(), torch.empty(256 << 20, dtype=torch.int8, device="cuda")
    with torch.cuda.graph(graph):
        run(launches)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPLAYS)]
    for start, end in events:
        filler.zero_()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3


def check_alike(results, expected):
    """Indices are equal. Other tiles sum in another order, so floats get a few of bfloat16's roundings."""
    for result, wanted in zip(results, expected, strict=True):
        near = result.is_floating_point()
        slack = 0.02 * float(wanted.float().square().mean().sqrt()) if near else 0
        torch.testing.assert_close(result, wanted, rtol=0.02 * near, atol=slack)


class Search:
    """One call's way from the defaults to the best settings."""

    def __init__(self, name, call, chip, measure):
        self.name, self.call, self.chip, self.measure = name, call, chip, measure
        self.first = call.split()[0][0]  # the state, which a commit changes
        self.original, self.best, self.tried = self.first.clone(), {}, [{}]
        trial = self._trial({})
        results, launches = call.plan(trial)
        self.kernel, self.key, self.defaults = map(trial.asked.get, ("kernel", "key", "defaults"))
        self.expected = self._outputs(results, launches)
        self.default_seconds = self.seconds = measure(launches)

    def _trial(self, changes):
        return Trial(self.chip.arch, self.chip.multiprocessors, self.chip.interpreted, changes=changes)

    def _outputs(self, results, launches):
        self.first.copy_(self.original)
        for result in tree_leaves(results):  # the allocator may hand back the last trial's answers
            result.fill_(torch.nan if result.is_floating_point() else -7)
        run(launches)
        return [*tree_leaves(results), self.first.clone()]

    def neighbours(self):
        every = [
            self.best | {name: value} for name in self.defaults for value in tuning.CHOICES[self.kernel].get(name, ())
        ]
        every = [{name: value for name, value in each.items() if value != self.defaults[name]} for each in every]
        return [each for each in every if each not in self.tried]

    def compile(self, changes, deadline):
        for launch in self.call.plan(self._trial(changes))[1]:
            if time.monotonic() < deadline:
                launch.kernel.warmup(*launch.args, grid=launch.grid, **launch.options)

    def attempt(self, changes, compiled):
        self.tried.append(changes)
        try:
            compiled.result()
            results, launches = self.call.plan(self._trial(changes))
            check_alike(self._outputs(results, launches), self.expected)
        except Exception as error:  # Triton fails in many ways
            if self.first.is_cuda:
                torch.cuda.synchronize()  # raises if the kernel has left the GPU unusable
            print(f"{self.name}: rejected {changes}: {type(error).__name__}: {str(error).strip()[:80]!r}", flush=True)
            return
        # A winner is timed again, so that luck must strike twice.
        bar = self.seconds * (1 - LEAST_GAIN)
        if (seconds := self.measure(launches)) < bar and (seconds := max(seconds, self.measure(launches))) < bar:
            self.best, self.seconds = changes, seconds


def sweep(calls, device, seconds, jobs, measure=time_in_graph):
    deadline, chip = time.monotonic() + seconds, find_chip(device)
    table = tuning.read(chip.arch)

    def in_time(steps):
        return itertools.takewhile(lambda _: time.monotonic() < deadline, steps)

    with device:
        searches = [Search(name, build(), chip, measure) for name, build in in_time(calls.items())]
    while unfinished := [search for search in in_time(searches) if search.neighbours()]:
        for search in in_time(unfinished):
            # All compile before any is timed, as a busy CPU would delay the replays.
            with ThreadPoolExecutor(jobs) as pool:
                compiling = [(each, pool.submit(search.compile, each, deadline)) for each in search.neighbours()]
            for changes, compiled in in_time(compiling):
                search.attempt(changes, compiled)
                table[search.key] = search.best
            tuning.write(chip.arch, {key: settings for key, settings in table.items() if settings})
    return searches


def report(searches):
    rows = ["| Op | Shape | Tried | Default, µs | Best, µs | Changes |", "|---|---|---|---|---|---|"]
    rows += [
        f"| `{each.call.op}` | {each.name} | {len(each.tried)} | {each.default_seconds * 1e6:.1f} "
        f"| {each.seconds * 1e6:.1f} | {each.best or 'none'} |"
        for each in searches
    ]
    return "\n".join(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=420, help="start nothing new after this long")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="compilations at once")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("Tuning needs a GPU, and torch sees none.")
    torch.manual_seed(0)
    print(report(sweep(TRITON_CALLS, torch.device("cuda", torch.cuda.current_device()), options.seconds, options.jobs)))
    print(f"\nThe settings are in {tuning.PATH}.")


if __name__ == "__main__":
    main()
