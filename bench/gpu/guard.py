"""`python guard.py COMMAND...` runs the command. When it ends, or this stdin closes, all that it started is killed.

A pipe closes even if its owner is killed, so nothing outlives the run.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading


def members(session):
    """By session, because ninja gives each compiler a process group of its own."""
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.getsid(int(name)) == session:
                yield int(name)


def main(command):
    process, killed = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True), set()
    threading.Thread(target=lambda: (os.read(0, 1), process.kill()), daemon=True).start()
    status = process.wait()
    while left := set(members(process.pid)) - killed:
        killed |= left
        for pid in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
