"""What nvcc made of the CUDA kernels."""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import pytest

from csrc import build_plan
from python_tests.gpu.tritons import needs_triton
from specops import _library

pytestmark = [needs_triton, pytest.mark.skipif(not _library.has_cuda(), reason="built without nvcc")]

IN_TEAMS = {"verify", "draw_children", "token_logprobs", "token_stats", "last_token"}


def cuobjdump(*options):
    import triton

    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    environment = os.environ | {"NVDISASM_PATH": str(tool.parent)}
    return subprocess.check_output([tool, *options, _library.PATH], text=True, env=environment)


def built_for():
    """As `specops info` prints it."""
    _library.native.specops_cuda_archs.restype = ctypes.c_char_p
    return _library.native.specops_cuda_archs().decode()


def archs_built():
    return [int(arch) for arch in re.findall(r"sm_(\d+)", built_for())]


def name_of(symbol):
    return re.search(r"\d([a-z_]+)_kernel", symbol)[1]


def test_cuda_kernels_fit():
    kernels = sum(path.read_text().count("__global__") for path in build_plan.CSRC.glob("*/cuda.cu"))
    assert archs_built()
    assert "PTX" not in built_for() or ".ptx" in cuobjdump("-lptx")
    for arch in archs_built():
        report = cuobjdump("-res-usage", f"-arch=sm_{arch}")
        usage = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", report)
        assert len({name_of(symbol) for symbol, *_ in usage}) == kernels, report
        for symbol, registers, stack, shared in usage:
            # verify may keep a few words of its walk there, which no pass over a row touches.
            assert int(stack) <= (32 if name_of(symbol) == "verify" else 0), (arch, symbol)
            # 1 KB is the driver's. Ours is all dynamic, and the shim refuses a launch that asks for too much.
            assert int(shared) <= 1024, (arch, symbol)
            assert name_of(symbol) not in IN_TEAMS or int(registers) <= 128, (arch, symbol)  # two blocks at once


def test_blocks_meet_only_in_their_clusters_shared_memory():
    """On the first architecture that has clusters. All come from the same PTX."""
    arch = next((arch for arch in archs_built() if arch >= 90), None)
    if arch is None:
        pytest.skip("built only for GPUs without clusters")
    _, *parts = re.split(r"Function : (\S+)", cuobjdump("-sass", f"-arch=sm_{arch}"))
    kernels = [(name_of(symbol), code) for symbol, code in zip(parts[::2], parts[1::2], strict=True)]
    assert {name for name, _ in kernels} >= IN_TEAMS
    for name, code in kernels:
        # A barrier through global memory needs a fence, and a load that polls past the first-level cache.
        assert not re.findall(r"MEMBAR|NANOSLEEP|LDG?\.\S*STRONG", code), name
        if name in IN_TEAMS:
            # The cluster's barrier, a store to another block, the wait for one, and the row's asynchronous copy.
            for needed in ("UCGABAR_WAIT", "STAS", "SYNCS.PHASECHK", "LDGSTS.E.BYPASS.128"):
                assert needed in code, (name, needed)
