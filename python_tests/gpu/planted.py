"""A plan for the short run: real trials, among others that go wrong in each way."""

import os
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

from bench.gpu.trial import Trial


def leave_a_child():
    """In a process group of its own, as ninja's are."""
    child = subprocess.Popen(["sleep", "600"], preexec_fn=os.setpgrp)
    with Path(os.environ["PLANTED_PIDS"]).open("a") as file:
        print(child.pid, os.getpid(), file=file)


def crash():
    leave_a_child()
    os.kill(os.getpid(), signal.SIGSEGV)


def hang():
    leave_a_child()
    time.sleep(600)


def be_wrong():
    raise AssertionError("off by <b>|1")


def trials(device):
    trial = partial(Trial, family="first", shape="tiny", check=lambda: None, time=lambda: {"eager": 1e-6})
    return [
        trial(op="before"),
        trial(op="hangs", time=hang, seconds=float(os.environ["PLANTED_SECONDS"])),
        trial(op="crashes", check=crash),
        trial(op="after"),
        trial(op="after", contender="specops, older", variables=(("OLDER", "2"),), time=older),
        trial(op="wrong", check=be_wrong),
    ]


def older():
    return {"eager": int(os.environ["OLDER"]) * 1e-6}
