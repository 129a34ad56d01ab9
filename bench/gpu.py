"""`make gpu`: builds, tests, sanitizes and times everything on this machine's GPU, into one results file.

A failure stops nothing. Each stage can run alone, and replaces only its own section of the file.
"""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STAGE_SECONDS = 560
KEPT_LINES = 150

BUILD = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
PROBE = """
import torch, triton
print("torch", torch.__version__, "and Triton", triton.__version__)
assert torch.cuda.is_available(), "torch sees no GPU"
print(torch.cuda.get_device_properties(0))
from specops import _library
assert _library.has_cuda(), "built without nvcc"
"""


def pytest(*arguments):
    return [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments]


def on_cuda(family, *arguments):
    return pytest(f"python_tests/ops/test_{family}.py", "--backends=cuda", *arguments)


def sanitized(tool, family, selection=""):
    # Without torch's allocator, so that an overrun leaves its allocation.
    launcher = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", f"--tool={tool}", "--error-exitcode=9"]
    return [*launcher, *on_cuda(family, "-m", "not large", "-k", selection)]


CUDA_FAMILIES = ("tree", "gather", "kv_cache", "verify", "verify_options", "sampling", "candidates", "commits")
CUDA_FAMILIES += ("merge", "relaxed", "fuzz")
SCAN_KINDS = ("mamba1", "mamba2", "gdn", "kda", "conv")
BENCH_PARTS = {
    "attention": "tree_attention or attention_mass or quantize or lm_head",
    "scans": "_scan or _commit",
    "rest": "not (tree_attention or attention_mass or quantize or lm_head or _scan or _commit)",
}

# A stage's commands run at the same time.
STAGES = {
    "build": [],
    "suite": [
        *(on_cuda(family) for family in (*CUDA_FAMILIES, "verify_law", "lm_head")),
        *(
            on_cuda("attention", "-k", selection)
            for selection in ("random", "wide or real", "not (random or wide or real)")
        ),
        pytest("python_tests/ops/test_torch.py", "-k", "not graph"),
        on_cuda("quantized"),
        pytest("python_tests/compilers"),
        pytest("python_tests/ops/test_endurance.py", "-k", "cuda"),
        pytest("python_tests/gpu"),
        pytest("python_tests/decoding", "python_tests/runtime", "python_tests/test_gaussian.py"),
    ],
    "scans": [
        *(on_cuda("scans", "-k", kind) for kind in SCAN_KINDS),  # each shape is compiled anew
        *map(on_cuda, ("scans_peers", "chains", "buffers")),
    ],
    "sparse": [on_cuda("mass"), on_cuda("attention_windows"), pytest("python_tests/test_sparse.py", "-k", "cuda")],
    "loss": [on_cuda("loss"), pytest("python_tests/ops/test_loss_torch.py", "-k", "cuda")],
    "systems": [pytest("python_tests/dream"), pytest("python_tests/pipeline", "-k", "cuda")],
    "graphs": [pytest("python_tests/ops/test_torch.py", "-k", "graph"), pytest("python_tests/gpu/test_warm_up.py")],
    "engines": [
        pytest("python_tests/adapters", "-k", "cuda"),
        pytest("python_tests/distributed", "-k", "nccl"),
        ["env", "SPECOPS_PEERS_OPTIONAL=1", *pytest("python_tests/peers")],
    ],
    "sanitizer": [
        *(sanitized("memcheck", family) for family in CUDA_FAMILIES),
        sanitized("memcheck", "attention", "not (random or wide)"),
        sanitized("memcheck", "attention_windows", "not random"),
        sanitized("memcheck", "mass", "not (random or wide)"),
        sanitized("memcheck", "quantized"),
        sanitized("memcheck", "loss", "not random"),
        sanitized("memcheck", "lm_head", "not random"),
        sanitized("memcheck", "scans", "bad_values or flags or padding"),
        *(
            sanitized(tool, family, "random or thousands_of_nodes")
            for tool in ("racecheck", "synccheck")
            for family in ("verify", "sampling", "candidates", "commits", "relaxed")
        ),
    ],
    "tune": [[sys.executable, "-m", "bench.gpu_tune"]],
    **{
        f"bench_{name}": [pytest("bench", "--device=cuda", "--benchmark-quiet", "--results=docs/results", "-k", cases)]
        for name, cases in BENCH_PARTS.items()
    },
    "bench_sparse": [[sys.executable, "-m", "bench.methods.sparse", "--device=cuda"]],
    "bench_loss": [[sys.executable, "-m", "bench.loss", "--device=cuda", "--hidden=4096"]],
}


def run(command, deadline):
    """Whether it passed, and its report."""
    began = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
        except OSError as error:
            return False, f"    could not start {command[0]}: {error}\n"
        try:
            outcome = f"exit status {process.wait(max(deadline - began, 0))}"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0)
        lines = log.read().splitlines()
    if len(lines) > 2 * KEPT_LINES:
        lines[KEPT_LINES:-KEPT_LINES] = ["[...]"]
    text = "\n".join([f"$ {shlex.join(command)}", *lines, f"[{outcome}, {time.monotonic() - began:.0f} s]"])
    text = text.replace(sys.executable, "python").replace(f"{ROOT}/", "")
    return process.returncode == 0, "".join(f"    {line}\n" for line in text.splitlines())


def run_stage(commands):
    deadline = time.monotonic() + STAGE_SECONDS
    results = [run(BUILD, deadline), run([sys.executable, "-c", PROBE], deadline)]
    if results[-1][0]:  # with no GPU, the tests would skip and seem to pass
        with ThreadPoolExecutor(max(len(commands), 1)) as pool:
            results += pool.map(lambda command: run(command, deadline), commands)
    return all(passed for passed, _ in results), "\n".join(report for _, report in results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}; all by default")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "gpu-results.md")
    args = parser.parse_args()
    if unknown := set(args.stages) - {*STAGES, "bench"}:
        parser.error(f"no stage {', '.join(unknown)}: choose from {', '.join(STAGES)}")
    args.results.parent.mkdir(parents=True, exist_ok=True)
    earlier = args.results.read_text() if args.results.exists() else ""
    sections = {match[1]: match[0] for match in re.finditer(r"(?ms)^## (\w+):.*?(?=^## |\Z)", earlier)}
    failures = 0
    for stage in (each for wanted in args.stages or STAGES for each in STAGES if wanted in (each, each.split("_")[0])):
        passed, report = run_stage(STAGES[stage])
        failures += not passed
        heading = f"{stage}: {'passed' if passed else 'FAILED'}"
        print(heading, flush=True)
        sections[stage] = f"## {heading}, {time.strftime('%Y-%m-%d %H:%M')}\n\n{report}\n"
        args.results.write_text("# GPU results\n\n" + "".join(sections[name] for name in STAGES if name in sections))
    print(f"Results: {args.results}")
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
