"""A stage's links to all the others. Only their threads ever wait for a peer."""

import dataclasses
import threading
from collections.abc import Callable, Mapping
from typing import Any

from specops.pipeline._stage import Branch, Job, State
from specops.pipeline._wire import Wire
from specops.runtime.session import shared_length


class Mesh:
    """Holds the newest state of each peer, and sends each the newest of ours. So nothing piles up for a stalled one."""

    def __init__(self, connections: Mapping[int, Callable[[], Wire]]) -> None:
        self.job: Job | None = None  # the newest that the last stage began
        self.states: dict[int, State] = {}
        self.lost: set[int] = set()
        self.news = threading.Event()
        self._ours: tuple[State, Job | None] | None = None
        self._posted = threading.Condition()
        for peer, connect in connections.items():
            self._spawn(self._listen, peer, connect)

    def post(self, state: State, job: Job | None = None) -> None:
        """The last stage passes its job too."""
        with self._posted:
            if self._ours != (state, job):
                self._ours = state, job
                self._posted.notify_all()

    def _spawn(self, loop: Callable[[int, Any], None], peer: int, argument: Any) -> None:
        def run() -> None:
            try:
                loop(peer, argument)
            except (RuntimeError, OSError):  # how torch.distributed tells of a peer or a store that is gone
                pass
            finally:
                self.lost = self.lost | {peer}
                self.news.set()

        threading.Thread(target=run, daemon=True).start()

    def _listen(self, peer: int, connect: Callable[[], Wire]) -> None:
        wire, text = connect(), list[int]()
        self._spawn(self._speak, peer, wire)
        while True:
            job, fields, kept = wire.receive()
            text = text[:kept] + fields["text"]
            if job:
                self.job = Job(**job)
            state = State(**fields | {"text": text, "branches": [Branch(*branch) for branch in fields["branches"]]})
            self.states[peer] = state
            self.news.set()

    def _speak(self, peer: int, wire: Wire) -> None:
        """Sends a job once, and of a text only what has changed."""
        sent, told, text = None, None, list[int]()
        while True:
            with self._posted:
                while self._ours is sent:
                    self._posted.wait()
                sent = self._ours
            assert sent
            state, job = sent
            kept = shared_length(text, state.text)
            news = dataclasses.asdict(job) if job and job is not told else None
            wire.send([news, vars(state) | {"text": state.text[kept:]}, kept])
            told, text = job, state.text
