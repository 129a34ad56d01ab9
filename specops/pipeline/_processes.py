"""Starts stages as children, tells of their deaths, and sees that none outlives the last stage or this process."""

import contextlib
import dataclasses
import fcntl
import itertools
import json
import os
import queue
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from specops._messages import note
from specops.pipeline._setup import Setup

# Before the slow imports, a child has Linux kill it when its parent dies (PR_SET_PDEATHSIG), even if it is stopped.
BOOT = """\
import sys
parent, arguments, *sys.path = sys.argv[1:]
import ctypes, os
ctypes.CDLL(None).prctl(1, ctypes.c_ulong(9))
if os.getppid() == int(parent):
    from specops.pipeline._worker import main
    main(arguments)
"""
KEY = "SPECOPS_PIPELINE_KEY"  # it travels in the environment, which other users cannot read
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
# Or torch would end a whole process, the last stage's too, over one failed link.
NCCL = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}


@contextlib.contextmanager
def meeting_files(count: int) -> Iterator[dict[str, Any]]:
    """A place for stages on one machine to meet: a nameless file for each pair. No port is opened, and none is left."""
    files = {f"{a}-{b}": os.memfd_create("specops") for a, b in itertools.combinations(range(count), 2)}
    try:
        yield {"files": files}
    finally:
        for descriptor in files.values():
            os.close(descriptor)


def _shared_key(is_local: bool) -> str:
    """For the stages of torchrun's ranks: the user's own, or on one machine one from a file that only they can read."""
    if len(key := os.environ.get(KEY, "")) >= 16:
        return key
    if key or not is_local:
        raise ValueError(
            f"set {KEY} on every machine to the same secret of 16 characters or more, for the stages' links"
        )
    (folder := Path.home() / ".cache" / "specops").mkdir(parents=True, exist_ok=True)
    with open(os.open(folder / "pipeline.key", os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not (key := file.read()):
            file.write(key := secrets.token_hex())
    return key


class Processes:
    def __init__(self, setups: Sequence[Setup], place: dict[str, Any], is_local: bool) -> None:
        self.children: dict[int, subprocess.Popen[bytes]] = {}
        self.line: socket.socket | None = None  # to the last stage, if that is among them
        self.messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()  # from it, ending with {"ended": why}
        self.threads: list[threading.Thread] = []
        self._is_ending, self._owner = False, os.getpid()
        environment = os.environ | NCCL | (LOOPBACK if is_local else {})
        environment[KEY] = secrets.token_hex() if "files" in place else _shared_key(is_local)
        try:
            for setup in setups:
                started: Future[None] = Future()
                thread = threading.Thread(target=self._keep, args=(setup, place, environment, started), daemon=True)
                thread.start()
                self.threads.append(thread)
                started.result()
        except BaseException:
            self.end()
            raise

    def order(self, order: Any) -> None:
        assert self.line
        with contextlib.suppress(OSError):  # then it is dead, which `messages` will tell
            self.line.sendall(json.dumps(order).encode() + b"\n", socket.MSG_NOSIGNAL)

    def end(self) -> None:
        if os.getpid() != self._owner:  # a fork's copy
            return
        self._kill()
        for thread in self.threads:
            if thread is not threading.current_thread():  # the garbage collector may call this from anywhere
                thread.join()

    def _kill(self) -> None:
        """They have nothing to save. The last goes first, or it would report the others."""
        self._is_ending = True
        for child in reversed(self.children.copy().values()):
            child.kill()

    def _keep(self, setup: Setup, place: dict[str, Any], environment: dict[str, str], started: Future[None]) -> None:
        """To Linux, a child's parent is the thread that started it. So this one lives as long as the child does."""
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                arguments = json.dumps([dataclasses.asdict(setup), place, theirs.fileno()])
                self.children[setup.index] = child = subprocess.Popen(
                    [sys.executable, "-c", BOOT, str(os.getpid()), arguments, *map(str, sys.path)],
                    stdin=subprocess.DEVNULL, stdout=2, env=environment,
                    pass_fds=[theirs.fileno(), *place.get("files", {}).values()],
                    start_new_session=True,  # Ctrl-C is for the supervisor alone
                )  # fmt: skip
        except Exception as error:
            return started.set_exception(error)
        if setup.index == setup.last:
            self.line = ours
        started.set_result(None)
        if self._is_ending:
            child.kill()
        with ours:
            failure = self._listen(ours)
        status = child.wait()
        fate = f"{setup.name()} {failure or _fate(status)}"
        if setup.index == setup.last:
            self._kill()
            self.messages.put({"ended": fate})
        elif status and not self._is_ending:
            note(f"specops: {fate}")

    def _listen(self, line: socket.socket) -> str:
        """Until the child ends. Gives its last words."""
        failure = ""
        with contextlib.suppress(OSError, ValueError), line.makefile("rb") as file:  # it may die in mid-line
            for message in map(json.loads, file):
                if "failed" in message:
                    failure = f"failed: {message['failed']}"
                else:
                    self.messages.put(message)
        return failure


def _fate(status: int) -> str:
    return f"ended with status {status}" if status >= 0 else f"died of signal {-status} ({signal.strsignal(-status)})"
