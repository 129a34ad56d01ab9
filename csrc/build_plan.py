"""Writes and runs the ninja files that build `csrc`: for `setup.py`, and for the tests' sanitized and Arm builds."""

from __future__ import annotations

import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path

CSRC = Path(__file__).resolve().parent
CUDA_ARCHS = (80, 90, 100, 120)
NAMED_ARCHS = {"Ampere": "8.0 8.6+PTX", "Ada": "8.9+PTX", "Hopper": "9.0+PTX", "Blackwell": "10.0 12.0+PTX"}  # torch's
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"  # torch 2.10

# Weakest first: where two objects hold the same inline function, the linker keeps the first.
X86_ISAS = {
    "sse2": [],
    "avx2": ["-mavx2", "-mfma", "-mf16c", "-mpopcnt"],
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c", "-mpopcnt"],
}
ARM_ISAS: dict[str, list[str]] = {"neon": []}


def is_strict() -> bool:
    return os.environ.get("SPECOPS_WERROR") == "1"


def is_native() -> bool:
    """Whether to compile only what this machine runs: one instruction set, and the architectures of its GPUs."""
    return os.environ.get("SPECOPS_NATIVE") == "1"


def cxx() -> list[str]:
    return shlex.split(os.environ.get("CXX", "c++"))


def cxx_flags(optimise: str = "-O3") -> list[str]:
    warnings = ["-Wall", "-Wextra", "-Wno-psabi"] + (["-Werror"] if is_strict() else [])
    return ["-std=c++20", optimise, "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", f"-I{CSRC}", *warnings]


def native_isas() -> dict[str, list[str]]:
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        return X86_ISAS
    if machine in ("aarch64", "arm64"):
        return ARM_ISAS
    raise SystemExit(f"specops has kernels for x86-64 and 64-bit Arm, not for {machine}")


def best_isa() -> str:
    command = [*cxx(), "-march=native", "-dM", "-E", "-x", "c++", os.devnull]
    macros = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    isas = native_isas()
    return [isa for isa in isas if all(f"__{flag[2:].upper()}__" in macros for flag in isas[isa])][-1]


def gpus_present() -> list[str]:
    """Their compute capabilities, such as "9.0"."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    return re.findall(r"(?m)^\d+\.\d$", subprocess.run(query, capture_output=True, text=True, check=False).stdout)


def find_package(name: str) -> Path | None:
    """Locates a package without importing it, also from inside pip's isolated build environment."""
    spec = importlib.util.find_spec(name)
    if spec and spec.origin:
        return Path(spec.origin).parent
    probe = f"import importlib.util as u; print(u.find_spec({name!r}).origin)"
    found = subprocess.run([sys.executable, "-E", "-c", probe], capture_output=True, text=True, check=False)
    return Path(found.stdout.strip()).parent if found.returncode == 0 else None


def torch_folder() -> Path:
    folder = find_package("torch")
    if folder is None or not (folder / "include/torch/csrc/stable/c/shim.h").exists():
        raise SystemExit(
            "specops builds against torch 2.10 or later. Install torch, setuptools and ninja, "
            "then run: pip install --no-build-isolation ."
        )
    return folder


def find_nvcc() -> str | None:
    if os.environ.get("SPECOPS_CUDA") == "0" or (is_native() and not gpus_present()):
        return None
    home = os.environ.get("CUDA_HOME")
    return (
        (home and shutil.which(f"{home}/bin/nvcc")) or shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    )


def parse_archs(listed: str) -> tuple[list[int], bool]:
    """A list as TORCH_CUDA_ARCH_LIST has it: those that specops runs on, and whether it asks for PTX."""
    listed = re.sub(r"[A-Z][a-z]+", lambda name: NAMED_ARCHS.get(name[0], name[0]), listed)
    archs = set()
    for entry in re.findall(r"[^\s;,]+", listed):
        if not (found := re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)):
            raise SystemExit(f'specops: TORCH_CUDA_ARCH_LIST must be like "8.0 9.0+PTX", but has {entry!r}')
        archs.add(int(found[1] + found[2]))
    if max(archs) < 80:
        raise SystemExit(f"specops needs a GPU of sm_80 or later, got {listed}. SPECOPS_CUDA=0 builds for the CPU only")
    # Containers set one list for every extension, with GPUs older than ours.
    return sorted(arch for arch in archs if arch >= 80), "+PTX" in listed


def cuda_archs(nvcc: str) -> tuple[list[int], bool]:
    """Those to build for, and whether later GPUs get PTX."""
    known = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True, check=True).stdout.split()
    if "sm_90" not in known:
        raise SystemExit(f"{nvcc} is older than CUDA 11.8. Use a newer one, or set SPECOPS_CUDA=0 for a CPU-only build")
    listed = " ".join(gpus_present()) if is_native() else os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    if not listed.strip(" ;,"):
        return [arch for arch in CUDA_ARCHS if f"sm_{arch}" in known], True
    archs, with_ptx = parse_archs(listed)
    if unknown := [f"sm_{arch}" for arch in archs if f"sm_{arch}" not in known]:
        raise SystemExit(f"specops: {nvcc} cannot compile for {', '.join(unknown)}. Use a newer one")
    return archs, with_ptx


def nvcc_flags(archs: Sequence[int], with_ptx: bool) -> list[str]:
    flags = ["-std=c++17", "-O3", f"-I{CSRC}", "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra", "--threads=0"]
    # The source differs only in whether it has clusters, so the slow front end runs at most twice.
    virtual = {arch: "compute_90" if arch >= 90 else "compute_80" for arch in archs}
    flags += [f"-gencode=arch={virtual[arch]},code=sm_{arch}" for arch in archs]
    flags += [f"-gencode=arch={virtual[archs[-1]]},code={virtual[archs[-1]]}"] if with_ptx else []
    return flags + (["-Werror=all-warnings", "-Xcompiler=-Werror"] if is_strict() else [])


class Plan:
    """One binary: its compile steps, then one link."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.objects: list[str] = []
        self.lines = ["rule compile", "  command = $line -MD -MF $out.d -c $in -o $out", "  depfile = $out.d"]
        self.lines += ["  deps = gcc", "  description = compile $out"]
        self.lines += ["rule link", "  command = $tool $in $line -o $out", "  description = link $out"]

    def compile(self, command: Sequence[str], sources: Iterable[Path], variant: str = "") -> None:
        command = ["ccache", *command] if shutil.which("ccache") else command
        for source in sorted(sources):
            target = f"{source.parent.name}_{source.name}{variant}.o"
            path = str(source).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
            self.lines += [f"build {target}: compile {path}", f"  line = {_command_text(command)}"]
            self.objects.append(target)

    def compile_cpu_kernels(self, command: Sequence[str], isas: dict[str, list[str]]) -> None:
        for isa, flags in isas.items():
            self.compile([*command, *flags, f"-DSPECOPS_ISA={isa}"], CSRC.glob("*/cpu.cpp"), f".{isa}")

    def link(self, tool: Sequence[str], flags: Sequence[str], name: str) -> Path:
        """Runs the build, and returns the binary."""
        link = [f"build {name}: link {' '.join(self.objects)}", f"  tool = {_command_text(tool)}"]
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "build.ninja").write_text(
            "\n".join([*self.lines, *link, f"  line = {_command_text(flags)}", ""])
        )
        ninja = shutil.which("ninja", path=os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]))
        if ninja is None:
            raise SystemExit("specops builds with ninja: pip install ninja")
        jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
        environment = {"CCACHE_BASEDIR": str(CSRC.parent), **os.environ}  # so that clones share the cache
        if subprocess.run([ninja, "-C", str(self.folder), *jobs], env=environment, check=False).returncode:
            raise SystemExit(f"specops: building {name} failed; the compiler's message is above")
        return self.folder / name


def _command_text(words: Sequence[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def op_sources() -> list[Path]:
    """Everything in the op library but the kernels."""
    return [*CSRC.glob("common/*.cpp"), *CSRC.glob("*/ops.cpp")]


def torch_compile_flags() -> list[str]:
    return ["-isystem", str(torch_folder() / "include"), STABLE_ABI]


def torch_link_flags() -> list[str]:
    return ["-shared", f"-L{torch_folder() / 'lib'}", "-ltorch_cpu", "-ldl"]


def write_cuda_record(folder: Path, archs: Sequence[int], with_ptx: bool) -> Path:
    """A source through which the library tells `specops info` what its CUDA kernels were compiled for."""
    names = ", ".join(f"sm_{arch}" for arch in archs) + ", and as PTX for later GPUs" * with_ptx
    text = f'extern "C" const char* specops_cuda_archs() {{ return "{names}"; }}\n'
    source = folder / "cuda_archs.cpp"
    if not source.exists() or source.read_text() != text:  # or every build would link again
        folder.mkdir(parents=True, exist_ok=True)
        source.write_text(text)
    return source


def build_op_library(folder: Path) -> Path:
    if built := os.environ.get("SPECOPS_OPS_LIBRARY"):
        return Path(built)
    plan, nvcc, isas = Plan(folder), find_nvcc(), native_isas()
    link, defines = torch_link_flags(), []
    if nvcc:
        targets = cuda_archs(nvcc)
        plan.compile([nvcc, *nvcc_flags(*targets)], CSRC.glob("*/cuda.cu"))
        plan.compile([*cxx(), "-fPIC"], [write_cuda_record(plan.folder, *targets)])
        defines.append("-DSPECOPS_CUDA")
    if is_native():
        only = best_isa()
        isas = {only: isas[only]}
        defines.append(f"-DSPECOPS_ONLY_ISA={only}")
    plan.compile([*cxx(), *cxx_flags("-O2"), *torch_compile_flags(), *defines], op_sources())
    plan.compile_cpu_kernels([*cxx(), *cxx_flags()], isas)
    # nvcc knows where its runtime is. Linked statically, that lets the library load without a driver.
    return plan.link([nvcc, "--cudart=static", "-Wno-deprecated-gpu-targets"] if nvcc else cxx(), link, "_ops.so")


def build_host_module(folder: Path) -> Path:
    # torch ships pybind11's headers, so an offline machine needs nothing more.
    includes = [(find_package("pybind11") or torch_folder()) / "include", sysconfig.get_path("include")]
    plan = Plan(folder)
    plan.compile([*cxx(), *cxx_flags("-O2"), *(f"-isystem{path}" for path in includes)], CSRC.glob("host/*.cpp"))
    undefined = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    return plan.link(cxx(), ["-shared", *undefined], "_host.so")
