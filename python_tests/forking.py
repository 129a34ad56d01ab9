"""Runs Python programs in copies of a process that has only imported some modules, which takes seconds each time."""

import gc
import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


class Python:
    """Each run starts from what the code `preamble` has left, and sees nothing of an earlier run."""

    def __init__(self, preamble, environment=None):
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.server = subprocess.Popen([sys.executable, "-m", __name__, preamble], cwd=ROOT, env=environment, **pipes)

    def run(self, *arguments):
        """Takes `"-m", module, ...` or `"-c", code`, which must succeed. Gives what that printed."""
        print(json.dumps(list(map(str, arguments))), file=self.server.stdin, flush=True)
        status, output, errors = json.loads(self.server.stdout.readline())
        assert status == 0, f"exit status {status}\n{errors}"
        return output

    def close(self):
        self.server.communicate()


def execute(arguments, output, errors):
    os.dup2(output.fileno(), sys.stdout.fileno())
    os.dup2(errors.fileno(), sys.stderr.fileno())
    option, *sys.argv = arguments
    if option == "-m":
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        exec(sys.argv[0], {"__name__": "__main__"})


def serve(preamble):
    gc.set_threshold(50_000)
    exec(preamble, {})
    gc.freeze()  # or each copy's collector would touch, and so copy, every page
    for line in sys.stdin:
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            copy = multiprocessing.get_context("fork").Process(target=execute, args=(json.loads(line), output, errors))
            copy.start()
            copy.join()
            output.seek(0)
            errors.seek(0)
            print(json.dumps([copy.exitcode, output.read(), errors.read()]), flush=True)
    os._exit(0)  # there is nothing to save, and unloading torch is slow


if __name__ == "__main__":
    serve(sys.argv[1])
