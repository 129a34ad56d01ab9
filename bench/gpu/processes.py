"""Child processes with a time limit, whose output goes into the log as it comes."""

import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MOST_LINES, MOST_CHARACTERS = 1000, 300  # of a process, and of a line: the log must stay small enough to send
PASSED = re.compile(r"\S+::.* PASSED\b")


class Log:
    def __init__(self, path):
        self.path, self.began, self.lock = path, time.monotonic(), threading.Lock()

    def write(self, label, line):
        line = line.replace(sys.executable, "python").replace(f"{ROOT}/", "")[:MOST_CHARACTERS]
        with self.lock, self.path.open("a", encoding="utf-8") as file:
            file.write(f"{time.monotonic() - self.began:5.0f} s  {label}: {line}\n")


class Process:
    def __init__(self, command, log, label, **variables):
        self.log, self.label, self.logged, self.last_error, self.timed_out = log, label, 0, "", False
        log.write(label, f"$ {shlex.join(command)}")
        self.guard = subprocess.Popen(
            [sys.executable, "-I", Path(__file__).with_name("guard.py"), *command],
            cwd=ROOT, env=os.environ | variables | {"PYTHONUNBUFFERED": "1"}, start_new_session=True,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace",
        )  # fmt: skip

    def _time_out(self):
        self.timed_out = True
        self.guard.stdin.close()

    def read(self, deadline, marker=None):
        """What follows `marker` on the next line that has it; None once the process has ended, or is out of time."""
        alarm = threading.Timer(deadline - time.monotonic(), self._time_out)
        alarm.daemon = True
        alarm.start()
        try:
            for line in map(str.rstrip, self.guard.stdout):
                if marker and marker in line:
                    return line.partition(marker)[2]
                self._note(line)
            return None
        finally:
            alarm.cancel()

    def _note(self, line):
        if re.match(r"[\w.]*(Error|Exception|Resources)\b", line):
            self.last_error = line
        if line and not PASSED.match(line):
            self.logged += 1
            if self.logged <= MOST_LINES or " FAILED" in line:
                self.log.write(self.label, line)

    def finish(self, deadline):
        """Waits for its end. Gives why it failed, or None."""
        self.read(deadline)
        status = self.guard.wait()
        self.guard.stdin.close()
        self.guard.stdout.close()
        if self.timed_out:
            failure = "out of time"
        elif status > 128:
            failure = f"killed: {signal.strsignal(status - 128)}"
        else:
            failure = self.last_error[:MOST_CHARACTERS] or f"exit status {status}" if status else None
        self.log.write(self.label, f"[{failure or 'done'}]")
        return failure
