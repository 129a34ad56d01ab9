"""The short run. The families are checked side by side, which also compiles them. Then each is timed alone."""

import collections
import importlib
import json
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from bench import results
from bench.gpu.processes import Process
from bench.gpu.trial import RESULT

SECTION = "short run"
REHEARSAL = "A rehearsal: its figures mean nothing"
CHECK_SHARE = 0.35  # of the time, at most
LAST_SHARE = 0.25  # of the time, kept for the last family: the loop
START_SECONDS = 20  # for a process's imports
MEMORY_EACH = 5 << 30


def at_once(device):
    cores = len(os.sched_getaffinity(0))
    if device.type == "cpu":
        return cores
    return max(min(cores, torch.cuda.get_device_properties(device).total_memory // MEMORY_EACH), 1)


class ShortRun:
    """`plan` names a module whose `trials(device)` come in order of value."""

    def __init__(self, plan, device, folder, log):
        self.plan, self.device, self.folder, self.log, self.lock = plan, device, folder, log, threading.Lock()
        self.trials, self.rows = importlib.import_module(plan).trials(device), {}
        for trial in self.trials:
            about = dict(op=trial.op, shape=trial.shape, target=trial.target, contenders={})
            self.rows.setdefault(trial.row, about)["contenders"][trial.contender] = {"state": "not reached"}
        self.name = results.hardware(device) if device.type == "cuda" else REHEARSAL
        self.path, stored = results.open_for(device, folder, self.name)
        sections = {SECTION: self.rows}
        if SECTION in stored:  # the earlier run stays, under its number
            sections[f"{SECTION} {sum(key.startswith(SECTION) for key in stored)}"] = stored[SECTION]
        results.save(device, folder, sections, self.name)
        self.path.with_suffix(".md").unlink(missing_ok=True)  # it shows the earlier run

    def entry(self, index):
        return self.rows[self.trials[index].row]["contenders"][self.trials[index].contender]

    def record(self, index, **entry):
        trial = self.trials[index]
        with self.lock:
            self.entry(index).update(entry)
            results.save(self.device, self.folder, {SECTION: self.rows}, self.name)
            print(": ".join(filter(None, [entry["state"], trial.row, trial.contender, entry.get("why")])), flush=True)

    def lanes(self, state, apart):
        """The indices of the trials in that state, grouped by the process that they share."""
        lanes = collections.defaultdict(list)
        for index, trial in enumerate(self.trials):
            if self.entry(index)["state"] == state:
                lanes[trial.family, trial.variables, apart(trial)].append(index)
        return list(lanes.values())

    def run_lane(self, purpose, deadline, indices, **variables):
        """A trial that fails is lost, and a new process takes those after it. The deadline is no trial's fault."""
        left = collections.deque(indices)
        while left and time.monotonic() < deadline:
            first, start = self.trials[left[0]], START_SECONDS
            command = [sys.executable, "-m", "bench.gpu.trial", self.plan, self.device.type, purpose, *map(str, left)]
            process = Process(command, self.log, f"{purpose} {first.family}", **variables, **dict(first.variables))
            while left:
                limit = time.monotonic() + start + self.trials[left[0]].seconds
                if (result := process.read(min(limit, deadline), RESULT)) is None:
                    break
                self.record(left.popleft(), state="timed" if purpose == "time" else "checked", **json.loads(result))
                start = 0
            failure = process.finish(time.monotonic() + 10)
            if left and not (process.timed_out and limit > deadline):
                self.record(left.popleft(), state="failed", why=f"{purpose}: {failure or 'it gave no result'}")

    def run(self, deadline):
        """Whether all of ours were right, and timed. A second round gives any time left over to what was cut off."""
        with tempfile.TemporaryDirectory() as compiled:
            self.run_round(deadline, compiled, LAST_SHARE)
            self.run_round(deadline, compiled, 0)
        return all(self.entry(index)["state"] == "timed" for index, each in enumerate(self.trials) if each.is_ours)

    def run_round(self, deadline, compiled, last_share):
        began, last = time.monotonic(), self.trials[-1].family
        checked_by, others_by = began + CHECK_SHARE * (deadline - began), deadline - last_share * (deadline - began)
        variables = dict(TORCHINDUCTOR_CACHE_DIR=compiled)
        one_thread = dict(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
        # A rival that is slow to compile must delay none of ours, nor the other rivals.
        lanes = self.lanes("not reached", lambda trial: (trial.is_ours, "compiled" in trial.contender))
        lanes.sort(key=lambda lane: not (self.trials[lane[0]].is_ours or self.trials[lane[0]].family == last))
        with ThreadPoolExecutor(at_once(self.device)) as pool:
            list(pool.map(partial(self.run_lane, "check", checked_by, **variables, **one_thread), lanes))

        for choice in Path(compiled).rglob("*.best_config"):  # tuned on a busy GPU, which would flatter us
            choice.unlink()
        lanes = self.lanes("checked", lambda trial: trial.is_ours or trial.family == last)
        lanes.sort(key=lambda lane: (self.trials[lane[0]].family == last, not self.trials[lane[0]].is_ours))
        for lane in lanes:
            self.run_lane("time", deadline if self.trials[lane[0]].family == last else others_by, lane, **variables)
