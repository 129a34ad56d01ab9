"""Checks and times specops on this machine's GPU, into one folder. A stage takes under 8 minutes."""

import argparse
import ctypes
import os
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.gpu.processes import ROOT, Log, Process
from bench.gpu.stages import BUILD, HAS_KERNELS, SEES_GPU, stages

SECONDS = 465
PR_SET_PDEATHSIG = 1
TUNING = ROOT / "specops/_triton/tuning.json"


def run_commands(commands, log, label, deadline, **variables):
    """All at once. Whether all passed."""

    def run(number, command):
        failure = Process(command, log, f"{label} {number}", **variables).finish(deadline)
        if failure:
            print(f"{label} {number}: {failure}", flush=True)
        return not failure

    with ThreadPoolExecutor(max(len(commands), 1)) as pool:
        return all(list(pool.map(run, range(len(commands)), commands)))


def prepare(args, log, deadline):
    def run(label, command, advice="", **variables):
        if not run_commands([command], log, label, deadline, **variables):
            raise SystemExit(f"Nothing was measured. {advice}See {log.path}")

    if args.device == "cpu":
        run("load", [sys.executable, "-c", "import specops"], "A rehearsal needs `make build` first. ")
        return
    run("probe", SEES_GPU, "It needs a GPU, and a Python with torch and Triton: `make gpu PYTHON=...` names one. ")
    library = {"SPECOPS_OPS_LIBRARY": str(args.library)} if args.library else {}
    if args.library:  # before it replaces one that works
        run("library", HAS_KERNELS, f"{args.library} cannot be used. ", _SPECOPS_LIBRARY=str(args.library))
    print("Building for this machine.", flush=True)
    run("build", BUILD, SPECOPS_NATIVE="1", **library)
    run("load", HAS_KERNELS)


def run_short(args, log, deadline):
    import torch  # these load the library, so they come after the build

    from bench import tables
    from bench.gpu.short import SECTION, ShortRun

    device = torch.device(args.device)
    try:
        run = ShortRun(args.plan, device, args.results, log)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    passed = run.run(deadline)
    return passed, f"# {run.name}\n\n{tables.all_tables({SECTION: run.rows})}"


def path(text):
    return Path(text).expanduser().resolve()  # a shell may leave the ~ in RESULTS=~/folder


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    names = ["short", *stages(Path()), "bench"]
    parser.add_argument("stages", nargs="*", default=["short"], metavar="STAGE", help=f"of {', '.join(names)}")
    parser.add_argument("--results", type=path, default=ROOT / "build/gpu-results", metavar="FOLDER")
    parser.add_argument("--library", type=path, metavar="FILE", help="an _ops.so built beforehand from these sources")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the limit of each stage, with the build")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu rehearses the short run")
    parser.add_argument("--plan", default="bench.gpu.plan", help=argparse.SUPPRESS)
    parser.add_argument("--ends-with-parent", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := [name for name in args.stages if name not in names]:
        parser.error(f"no stage {', '.join(unknown)}: choose from {', '.join(names)}")
    if args.device == "cpu" and (args.stages != ["short"] or args.library):
        parser.error("a CPU rehearses only the short run, on the library that is built already")
    if not 0 < args.seconds <= 86_400:
        parser.error(f"--seconds must be over 0, and at most a day, got {args.seconds}")
    if args.library and not args.library.is_file():
        parser.error(f"--library: there is no file {args.library}")
    try:
        args.results.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--results must be a folder: {error}")
    return args


def main():
    args = parse_arguments()
    if args.ends_with_parent:  # a make that is killed cannot pass that on
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    log, commands, table, passes = Log(args.results / "log.txt"), stages(args.results), "", []

    def stop(*_):
        os.write(2, f"\nInterrupted. The results so far are in {args.results}\n".encode())
        os._exit(130)  # which ends every child, without waiting for its thread

    signal.signal(signal.SIGINT, stop)
    deadline = time.monotonic() + args.seconds
    prepare(args, log, deadline)
    for stage in (each for name in args.stages for each in ("short", *commands) if name in (each, each.split("_")[0])):
        if stage == "short":
            passed, table = run_short(args, log, deadline)
        else:
            passed = run_commands(commands[stage], log, stage, deadline)
        if stage == "tune" and TUNING.exists():
            shutil.copy(TUNING, args.results)
        log.write(stage, outcome := "passed" if passed else "FAILED")
        print(f"{stage}: {outcome}. The results are in {args.results}", flush=True)
        passes.append(passed)
        deadline = time.monotonic() + args.seconds
    print(f"\n{table}", end="")
    return int(not all(passes))


if __name__ == "__main__":
    sys.exit(main())
