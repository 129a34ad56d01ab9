"""Runs Triton's compiler in another process, in the oldest release that we support or in the installed one."""

import importlib.util
import json
import os

import pytest

from python_tests.forking import ROOT, Python

OLDEST = ROOT / "build" / "triton-oldest"  # `make test` installs it

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")

# Consumer cards run the code path of sm_80, so it gets their limit. sm_89 is that path with float8 in hardware.
SHARED_KB = {80: 99, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY = 512  # columns, on sm_100

# The cases' modules import pytest. The key of Triton's cache is a hash of its 500 MB library.
PREAMBLE = "import pytest, torch, specops, triton; triton.runtime.cache.triton_key()"


class Triton:
    def __init__(self, folder=None):
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        self.is_oldest = folder is not None
        if folder:
            environment["PYTHONPATH"] = str(folder)
        self.python = Python(PREAMBLE, environment)

    def close(self):
        self.python.close()

    def names(self, cases, arch, sampled):
        """The oldest compiles every case for each family of chips. The newest, which is slower, gets a sample."""
        return list(cases.COMPILED) if self.is_oldest and arch in (80, 90, 100) else sampled

    def run(self, module, *arguments):
        """Runs a module with the interpreter off, and gives the JSON on each line that it prints."""
        return list(map(json.loads, self.python.run("-m", module, *arguments).splitlines()))

    def compile(self, cases, arch, names):
        """For each of these names in the module `cases`, what the compiler made of each launch."""
        kernels = dict(self.run("python_tests.gpu.compiling", cases.__name__, str(arch), *names))
        assert list(kernels) == list(names)
        return kernels
