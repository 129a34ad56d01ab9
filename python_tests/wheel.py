"""`make wheel-check`: the wheel in `dist`, under the oldest torch that we support and under the newest release.

Each gets an environment outside the checkout, into which nothing may be compiled, and runs the command and the op and
compiler tests. It needs a package index, and about 7 GB for each.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from python_tests.install import PROMPT, run, save_tiny_model
from python_tests.packages import ROOT, copy_sources
from specops import _library

TORCHES = ["torch==2.10.0", "torch"]


def check(wheel, torch, environment, folder, answer):
    if not environment.exists():
        venv.create(environment, with_pip=True)
    python = environment / "bin/python"
    install = python, "-m", "pip", "install", "--only-binary=:all:", "--no-compile"
    run(*install, "--upgrade", torch, f"{wheel}[transformers]", "pytest", "pytest-xdist", "ninja", "setuptools")
    run(*install, "--force-reinstall", "--no-deps", wheel)

    command, no_compiler = environment / "bin/specops", str(environment / "bin")
    print(report := run(command, "info", PATH=no_compiler))
    assert f" in {environment}/" in report
    text = run(command, "generate", "--model", folder / "model", "--max-new-tokens", 24, PROMPT, PATH=no_compiler)
    assert text.startswith(f"{answer}\n"), f"expected {answer}, got {text}"

    # Triton's interpreter and the other instruction sets do not depend on torch, and would take most of the time.
    others = " or ".join({"sse2", "avx2", "avx512", "neon", "triton", "reference"} - {_library.active_isa()})
    tests = "python_tests/ops", "python_tests/compilers", "-k", f"not ({others})"
    return subprocess.run([python, "-m", "pytest", "-q", "--numprocesses=2", *tests], cwd=folder).returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("torches", nargs="*", default=TORCHES, help="requirements, such as torch==2.15.0")
    parser.add_argument("--environments", type=Path, metavar="FOLDER", help="keeps them there, for the next run")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    (wheel,) = (ROOT / "dist").glob("*manylinux*.whl")
    with tempfile.TemporaryDirectory(prefix="specops-wheel-") as scratch:
        folder, environments = copy_sources(Path(scratch, "tests")), (args.environments or Path(scratch)).absolute()
        shutil.rmtree(folder / "specops")  # or the tests would import it in the wheel's place
        answer = save_tiny_model(folder / "model")
        failed = [torch for torch in args.torches if check(wheel, torch, environments / torch, folder, answer)]
    sys.exit(f"The tests failed under {' and '.join(failed)}." if failed else None)


if __name__ == "__main__":
    main()
