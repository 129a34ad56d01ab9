"""`python -m python_tests.shim [pytest arguments]`: runs the op suite on a build with ASan and UBSan.

That build holds the real .cu sources on the CUDA shim, and the CPU kernels. Its "avx512" is that kernel's source and
tile shapes on portable 16-lane vectors, so it runs on any CPU with AVX2.
"""

import os
import subprocess
import sys
from pathlib import Path

from csrc import build_plan

HERE = Path(__file__).resolve().parent
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def build():
    compiler = [*build_plan.cxx(), *build_plan.cxx_flags("-Og"), "-g1", *SANITIZERS, "-DSPECOPS_CUDA"]
    compiler += ["-DSPECOPS_EMULATE_AVX512", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-Wno-unknown-pragmas"]
    plan = build_plan.Plan(HERE.parents[1] / "build" / "sanitized")
    ops = [source for source in build_plan.op_sources() if source.name != "device.cpp"]
    plan.compile([*compiler, *build_plan.torch_compile_flags()], ops)
    shim_headers = [f"-iquote{HERE}", f"-I{HERE}"]  # its common/ptx.cuh comes before the real one
    plan.compile([*compiler, *shim_headers, "-x", "c++"], build_plan.CSRC.glob("*/cuda.cu"))
    plan.compile([*build_plan.cxx(), *build_plan.cxx_flags("-O2"), *shim_headers], HERE.glob("*.cpp"))
    isas = dict(build_plan.native_isas())
    if "avx512" in isas:
        isas["avx512"] = [*isas["avx2"], "-DSPECOPS_PORTABLE_LANES"]
        del isas["sse2"]
    plan.compile_cpu_kernels(compiler, isas)
    return plan.link(build_plan.cxx(), [*build_plan.torch_link_flags(), *SANITIZERS], "_ops.so")


def runtime(name):
    found = subprocess.run([*build_plan.cxx(), f"-print-file-name={name}"], capture_output=True, text=True, check=True)
    if not Path(found.stdout.strip()).is_file():
        raise SystemExit(f"The sanitized suite needs GCC's {name}, which {build_plan.cxx()[0]} did not find.")
    return found.stdout.strip()


def environment():
    """For a process that loads the sanitized build."""
    return os.environ | {
        # Python is not built with ASan, so the runtime must come first, and the C++ one too for exceptions to work.
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:detect_stack_use_after_return=0"
        ":malloc_context_size=2:alloc_dealloc_mismatch=0:abort_on_error=1",
        "UBSAN_OPTIONS": "abort_on_error=1",
        "_SPECOPS_LIBRARY": str(build()),
    }


if __name__ == "__main__":
    # A sanitizer's report goes to the real stderr, just before it ends the process.
    paths = [str(HERE.parent / name) for name in ("ops", "test_gpu_table.py")]
    arguments = sys.argv[1:] or [*paths, "-q", "--numprocesses=2", "--dist=worksteal"]
    os.execve(sys.executable, [sys.executable, "-m", "pytest", "--capture=sys", *arguments], environment())
