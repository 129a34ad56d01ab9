"""The caller's side of running stages: it hands the last one prompts, and takes its tokens."""

import dataclasses
import json
import threading
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

from specops._checks import whole_number
from specops.decoding.decoder import Generation, Runs, collect
from specops.pipeline._processes import Processes, meeting_files
from specops.pipeline._setup import Setup
from specops.pipeline._stage import MAX_BRANCHES, MAX_WINDOW, Job
from specops.runtime.request import Request, Target, make_requests

Self = TypeVar("Self", bound="Front")
WINDOW = 4  # by default
GRACE = 5.0  # seconds for the last stage to end its pass, when it is closed


def check_shape(window: Any, branches: Any) -> tuple[int, int]:
    return whole_number("window", window, 1, MAX_WINDOW), whole_number("branches", branches, 0, MAX_BRANCHES)


def make_job(number: int, request: Request, window: int, branches: int) -> Job:
    sampling = request.sampling.given()
    sampling["logit_bias"] = [*sampling.get("logit_bias", {}).items()]
    sampling = json.loads(json.dumps(sampling, default=lambda number: number.item()))  # NumPy's, as Python's own
    limit, stops = request.prompt_length + request.room, sampling.get("stop_tokens", [])
    return Job(number, request.tokens, limit, window, branches, request.seed, stops, sampling)


class Front:
    def __init__(
        self,
        setups: Sequence[Setup],
        window: int,
        branches: int,
        place: dict[str, Any] | None = None,
        is_local: bool = True,
    ) -> None:
        """Starts these stages, and waits for the last to load. Any others meet them at `place`."""
        self._setup, self._shape = setups[-1], check_shape(window, branches)
        with meeting_files(0 if place else len(setups)) as files:
            self._processes = Processes(setups, place or files, is_local)
        self._end = weakref.finalize(self, self._processes.end)
        self._number, self._run, self._failure = 0, object(), ""
        self._lock = threading.RLock()  # held for a whole `generate`, and for each step of a stream
        try:
            self._target = Target(*self._receive()["target"])
        except BaseException:
            self._end()
            raise

    def generate(self, prompts: Sequence[Sequence[int]], *arguments: Any, **options: Any) -> list[Generation]:
        """Decodes the prompts in turn, with `stream`'s options. The tokens are those of the last model by itself."""
        with self._lock:
            return collect(self.stream(prompts, *arguments, **options), len(prompts))

    def stream(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, sampling: Any = None, **options: Any
    ) -> Runs:
        """Yields (prompt's index, new tokens) after each pass of the last stage. The options are `Decoder`'s."""
        self._check_open()
        if options.get("grammar") is not None:
            raise ValueError("a pipeline cannot follow a grammar")
        requests = make_requests(prompts, max_new_tokens, self._target, sampling, **options)
        return self._decode([request for request in requests if request.room])

    def close(self) -> None:
        """Ends the stages. If one has just stalled, this waits `patience` for it, to be able to say so."""
        try:
            if self._end.alive:
                self._processes.order("close")
                self._processes.threads[-1].join(self._setup.patience + GRACE)
        finally:
            self._end()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._end() if kind else self.close()

    def _decode(self, requests: list[Request]) -> Runs:
        with self._lock:
            self._run = run = object()
        try:
            for request in requests:
                message: dict[str, Any] = {}
                while not message.get("is_over"):
                    with self._lock:
                        if self._run is not run:
                            raise RuntimeError("this stream cannot go on: its Pipeline has since started another")
                        if not message:
                            self._check_open()
                            self._number += 1
                            self._processes.order(dataclasses.asdict(make_job(self._number, request, *self._shape)))
                        while (message := self._receive())["job"] != self._number:
                            pass  # the rest of a stream that was dropped
                    if "unusable" in message:
                        where = f"{self._setup.name()} cannot go on with prompts[{request.index}]"
                        raise FloatingPointError(f"{where}: {message['unusable']}")
                    yield request.index, message["tokens"]
        finally:
            with self._lock:
                if self._run is run:
                    self._processes.order("cancel")

    def _receive(self) -> dict[str, Any]:
        self._check_open()
        message = self._processes.messages.get()
        if "ended" in message:
            self._failure = message["ended"]
            self._end()
            self._check_open()
        return message

    def _check_open(self) -> None:
        if self._failure:
            raise ChildProcessError(self._failure)
        if not self._end.alive:
            raise ValueError("the pipeline is closed")
