"""Runs Triton's compiler in another process, in the oldest release that we support or in the installed one."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
OLDEST = ROOT / "build" / "triton-oldest"  # `make test` installs it

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")

# Consumer cards run the code path of sm_80, so it gets their limit. sm_89 is that path with float8 in hardware.
SHARED_KB = {80: 99, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY = 512  # columns, on sm_100


class Triton:
    def __init__(self, folder=None):
        self.environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        self.is_oldest = folder is not None
        if folder:
            self.environment["PYTHONPATH"] = str(folder)

    def names(self, cases, arch, sampled):
        """The oldest compiles every case for each family of chips. The newest, which is slower, gets a sample."""
        return list(cases.COMPILED) if self.is_oldest and arch in (80, 90, 100) else sampled

    def run(self, module, *arguments):
        """Runs a module with the interpreter off, and gives the JSON on each line that it prints."""
        command = [sys.executable, "-m", module, *arguments]
        done = subprocess.run(command, env=self.environment, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return list(map(json.loads, done.stdout.splitlines()))

    def compile(self, cases, arch, names):
        """For each of these names in the module `cases`, what the compiler made of each launch."""
        kernels = dict(self.run("python_tests.gpu.compiling", cases.__name__, str(arch), *names))
        assert list(kernels) == list(names)
        return kernels
