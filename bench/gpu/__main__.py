"""Checks and times specops on this machine's GPU, into one folder. A stage takes under 8 minutes."""

import argparse
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.gpu.processes import ROOT, Log, Process
from bench.gpu.stages import BUILD, PROBE, stages

SECONDS = 465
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
    print("Building for this machine." if args.device == "cuda" else "Rehearsing on the CPU.", flush=True)
    if args.device == "cpu":
        return
    variables = {"SPECOPS_NATIVE": "1"} | ({"SPECOPS_OPS_LIBRARY": str(args.library.resolve())} if args.library else {})
    for label, command in (("probe", PROBE["before"]), ("build", BUILD), ("load", PROBE["after"])):
        if not run_commands([command], log, label, deadline, **variables):
            raise SystemExit(f"Nothing was measured. See {log.path}")


def run_short(args, log, deadline):
    import torch  # these load the library, so they come after the build

    from bench import results, tables
    from bench.gpu.short import SECTION, ShortRun

    device = torch.device(args.device)
    try:
        run = ShortRun(args.plan, device, args.results, log)
    except ValueError as error:
        raise SystemExit(str(error)) from None
    passed = run.run(deadline)
    return passed, f"# {results.hardware(device)}\n\n{tables.all_tables({SECTION: run.rows})}"


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    names = ["short", *stages(Path()), "bench"]
    parser.add_argument("stages", nargs="*", default=["short"], metavar="STAGE", help=f"of {', '.join(names)}")
    parser.add_argument("--results", type=Path, default=ROOT / "build/gpu-results", metavar="FOLDER")
    parser.add_argument("--library", type=Path, metavar="FILE", help="an _ops.so built beforehand from these sources")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the limit of each stage, with the build")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu rehearses the short run")
    parser.add_argument("--plan", default="bench.gpu.plan", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := [name for name in args.stages if name not in names]:
        parser.error(f"no stage {', '.join(unknown)}: choose from {', '.join(names)}")
    if args.device == "cpu" and args.stages != ["short"]:
        parser.error("only the short run can be rehearsed on a CPU")
    if args.library and not args.library.is_file():
        parser.error(f"--library: there is no file {args.library}")
    try:
        args.results.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--results must be a folder: {error}")
    return args


def main():
    args = parse_arguments()
    log, commands, table, passes = Log(args.results / "log.txt"), stages(args.results.resolve()), "", []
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
