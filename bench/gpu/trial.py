"""A trial is one contender at one case. `python -m bench.gpu.trial PLAN DEVICE PASS INDEX...` runs some of a plan's."""

import importlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from bench.results import OURS

RESULT = "@result "


@dataclass(frozen=True, kw_only=True)
class Trial:
    family: str
    op: str
    shape: str
    check: Callable[[], object]  # raises if the result is wrong, and leaves what it compiled in the caches on disk
    time: Callable[[], dict]  # seconds "graph" and "eager", and perhaps the "work" and a "note"
    contender: str = OURS
    target: dict = field(default_factory=dict)  # on an H100: "seconds", or a "share" of the bandwidth
    variables: tuple[tuple[str, str], ...] = ()  # of its process
    seconds: float = 60  # its limit, in each pass

    @property
    def row(self):
        return f"{self.op}, {self.shape}"

    @property
    def is_ours(self):
        return self.contender.startswith(OURS)


def main(plan, device, purpose, *indices):
    """An error ends the process, as it may have left the GPU unusable."""
    trials = importlib.import_module(plan).trials(torch.device(device))
    for trial in (trials[int(index)] for index in indices):
        print(f"{trial.row}: {trial.contender}")
        torch.manual_seed(0)
        if purpose == "check":
            trial.check()
        print(RESULT + json.dumps(trial.time() if purpose == "time" else {}), flush=True)
    os._exit(0)  # Python would take seconds to free it all


if __name__ == "__main__":
    main(*sys.argv[1:])
