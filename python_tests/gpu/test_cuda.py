"""What nvcc made of the CUDA kernels."""

import re
import subprocess

import pytest

from csrc import build_plan
from python_tests.gpu.tritons import needs_triton
from specops import _library


@needs_triton
@pytest.mark.skipif(not _library.has_cuda(), reason="built without nvcc")
def test_cuda_kernels_fit():
    import triton

    cuobjdump = [triton.knobs.nvidia.cuobjdump.path, _library.PATH]
    assert ".ptx" in subprocess.check_output([*cuobjdump, "-lptx"], text=True)
    kernels = sum(path.read_text().count("__global__") for path in build_plan.CSRC.glob("*/cuda.cu"))
    for arch in build_plan.CUDA_ARCHS:
        report = subprocess.check_output([*cuobjdump, "-res-usage", f"-arch=sm_{arch}"], text=True)
        usage = re.findall(r"STACK:(\d+) SHARED:(\d+)", report)
        assert len({*re.findall(r"\d([a-z_]+_kernel)", report)}) == kernels <= len(usage), report
        # 1 KB is the driver's. Ours is all dynamic, and the shim refuses a launch that asks for more than 48 KB.
        assert all(stack == "0" and int(shared) <= 1024 for stack, shared in usage), report
