"""A stage's process. It ends when its supervisor kills it or dies, or when the last stage is gone."""

import contextlib
import datetime
import functools
import json
import os
import pkgutil
import queue
import socket
import threading
import time
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from specops._messages import note
from specops.pipeline._mesh import Mesh
from specops.pipeline._processes import KEY
from specops.pipeline._setup import Setup
from specops.pipeline._stage import Engine, Job, Stage, State
from specops.pipeline._watch import Watch
from specops.pipeline._wire import FOREVER, DeviceWire, Wire

LOOK_EVERY = 0.1  # seconds, while the last stage is idle


def main(arguments: str) -> NoReturn:
    fields, place, descriptor = json.loads(arguments)
    setup, line, status = Setup(**fields), socket.socket(fileno=descriptor), 0
    try:
        torch.set_num_threads(setup.threads)
        if setup.device != "cpu":
            torch.cuda.set_device(setup.device)
        peers = (peer for peer in range(setup.last + 1) if peer != setup.index)
        mesh = Mesh({peer: functools.partial(connect, setup, place, peer) for peer in peers})
        engine = pkgutil.resolve_name(setup.loader)(setup)
        if setup.index == setup.last:
            LastStage(setup, engine, mesh, line).serve()
        else:
            draft(setup, engine, mesh)
    except Exception as error:
        status = 1
        with contextlib.suppress(OSError):
            tell(line, failed=str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}")
    os._exit(status)  # the links' threads are blocked in C++, where the interpreter's shutdown cannot end them


def tell(line: socket.socket, **message: Any) -> None:
    line.sendall(json.dumps(message).encode() + b"\n")


def connect(setup: Setup, place: dict[str, Any], peer: int) -> Wire:
    """Each link has its own store, or its own client of one, since a store serves one caller at a time."""
    pair = f"{min(setup.index, peer)}-{max(setup.index, peer)}"
    store: Any
    if "files" in place:
        store = dist.FileStore(f"/proc/self/fd/{place['files'][pair]}", -1)
        store.set_timeout(FOREVER)
    else:
        store = dist.TCPStore(place["host"], place["port"], timeout=datetime.timedelta(days=1))
        store = dist.PrefixStore(f"{place['prefix']}/{pair}", store)
    rank = int(setup.index > peer)
    store.set(f"here {rank}", "")
    while not store.check([f"here {1 - rank}"]):  # however late it is; a store's own wait would poll far harder
        time.sleep(0.05)
    if setup.backend == "nccl":
        torch.cuda.set_device(setup.device)  # for this thread
    end = store, rank, os.environ[KEY]
    wire = Wire(*end) if setup.backend == "gloo" else DeviceWire(*end, setup.device, setup.patience)
    try:
        wire.greet()
    except PermissionError as error:
        note(f"specops: what answered for {setup.name(peer)} is refused: {error}")
        raise
    return wire


def draft(setup: Setup, engine: Engine, mesh: Mesh) -> None:
    stage, is_excused = None, False
    mesh.post(State())
    while True:
        mesh.news.clear()
        if setup.last in mesh.lost:
            return
        if mesh.job and (stage is None or stage.job is not mesh.job):
            stage, is_excused = Stage(setup.index, setup.last + 1, mesh.job, engine), False
        work, states = None, mesh.states.copy()
        if stage and is_excused:  # it offers nothing, and still answers
            mesh.post(State(stage.job.number, follows=states[setup.last].follows))
        elif stage:
            work = stage.plan(states)
            mesh.post(stage.state())
        try:
            work.run() if work else mesh.news.wait()
        except FloatingPointError as error:
            is_excused = True
            note(f"specops: {setup.name()} sits this prompt out: {error}")


class LastStage:
    """Takes orders from its supervisor: a job, which replaces any other; "cancel"; or "close"."""

    def __init__(self, setup: Setup, engine: Any, mesh: Mesh, line: socket.socket) -> None:
        self.setup, self.engine, self.mesh, self.line = setup, engine, mesh, line
        self.watch, self.state = Watch(setup), State()
        self.orders: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def serve(self) -> None:
        threading.Thread(target=self._take_orders, daemon=True).start()
        self._settle()
        tell(self.line, target=self.engine.target)
        while (order := self._next_order()) != "close":
            if order != "cancel":
                self._decode(Job(**order))
        self._settle()  # or a stall that outlived a short run would go untold

    def _take_orders(self) -> None:
        with contextlib.suppress(OSError):
            for text in self.line.makefile("rb"):
                self.orders.put(json.loads(text))

    def _next_order(self) -> Any:
        while True:
            with contextlib.suppress(queue.Empty):
                return self.orders.get(timeout=LOOK_EVERY)
            self._look()

    def _decode(self, job: Job) -> None:
        stage = Stage(self.setup.index, self.setup.last + 1, job, self.engine)
        while self.orders.empty():
            self._look()
            work = stage.plan(self.mesh.states.copy())
            self.state, known = stage.state(), len(stage.text)
            self.mesh.post(self.state, job)
            if not work:
                return
            began = time.perf_counter()
            try:
                work.run()
            except FloatingPointError as error:
                return tell(self.line, job=job.number, unusable=str(error))
            tokens, _, _, logprobs, top = zip(*map(stage.choices.pop, range(known, len(stage.text))), strict=True)
            tell(
                self.line, job=job.number, tokens=tokens, logprobs=logprobs, top_logprobs=top,
                stopped=tokens[-1] in job.stops, drafts=work.drafts, seconds=time.perf_counter() - began,
            )  # fmt: skip

    def _look(self) -> bool:
        return self.watch.look(self.state, self.mesh.states.copy(), self.mesh.lost, time.monotonic())

    def _settle(self) -> None:
        while not self._look():
            self.mesh.news.wait(LOOK_EVERY)
            self.mesh.news.clear()
