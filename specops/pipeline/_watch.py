"""The last stage's eye on the others. It only reports: what a stage does never depends on a clock."""

from collections.abc import Collection, Mapping

from specops._messages import note
from specops.pipeline._setup import Setup
from specops.pipeline._stage import State


class Watch:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.owing: dict[int, tuple[float, State | None]] = {}  # since when, and its last word
        self.silent: set[int] = set()
        self.lost: set[int] = set()

    def look(self, ours: State, states: Mapping[int, State], lost: Collection[int], now: float) -> bool:
        """`ours` is what they were last sent. Says whether each has answered it, or has been reported."""
        for peer in sorted({*range(self.setup.last)} - self.lost):
            name, state = self.setup.name(peer), states.get(peer)
            since, before = self.owing.pop(peer, (now, state))
            if peer in lost:
                self.lost.add(peer)
                note(f"specops: the link to {name} is lost: going on without it")
                continue
            if state is not before:
                since = now
                if peer in self.silent:
                    self.silent.remove(peer)
                    note(f"specops: {name} has answered, and drafts from here on")
            if state and (state.job, state.follows) == (ours.job, ours.follows):
                continue
            self.owing[peer] = since, state
            if now - since >= self.setup.patience and peer not in self.silent:
                self.silent.add(peer)
                fault = "has not answered for" if state else "is not ready after"
                note(f"specops: {name} {fault} {self.setup.patience:g} s: going on without it")
        return self.owing.keys() <= self.silent
