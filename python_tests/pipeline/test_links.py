"""Messages between stages, and what the last stage says of those that fall silent."""

import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from python_tests.pipeline.watching import until
from specops.pipeline._mesh import Mesh
from specops.pipeline._processes import _shared_key
from specops.pipeline._setup import Setup
from specops.pipeline._stage import Branch, Job, State
from specops.pipeline._watch import Watch
from specops.pipeline._wire import FOREVER, FRAME, DeviceWire, Wire


class GlooLanes(DeviceWire):
    """NCCL's way of carrying, with gloo in its place."""

    def __init__(self, store, rank, key, patience=60):
        super().__init__(store, rank, key, "cpu", patience)

    def _lane(self, store, rank):
        return dist.ProcessGroupGloo(store, rank, 2, FOREVER)


def both_ends(kind, monkeypatch, keys=("a key",) * 2):
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "lo")
    with ThreadPoolExecutor(2) as pool:
        return [*pool.map(kind, [dist.HashStore()] * 2, (0, 1), keys)]


@pytest.mark.parametrize("kind", [Wire, GlooLanes])
def test_messages_of_any_length_cross_both_ways_at_once(kind, monkeypatch):
    wires = both_ends(kind, monkeypatch)
    messages = [
        ["x" * size for size in (0, *range(FRAME // 2 + 30, FRAME // 2 + 80, 10), 100_000)],
        [[2**63, None, 0.1]] * 7,
    ]
    with ThreadPoolExecutor(4) as pool:
        sent = pool.map(lambda wire, some: [*map(wire.send, some)], wires, messages)
        assert [*pool.map(lambda wire: [wire.receive() for _ in range(7)], wires)] == messages[::-1]
        assert len([*sent]) == 2


@pytest.mark.parametrize("kind", [Wire, GlooLanes])
def test_a_peer_without_the_key_is_refused_and_can_read_nothing(kind, monkeypatch):
    stranger, ours = both_ends(kind, monkeypatch, ("another key", "a key"))
    with ThreadPoolExecutor() as pool:
        pool.submit(stranger.send, 0)
        with pytest.raises(PermissionError, match="does not have this pipeline's key"):
            ours.greet()
        pool.submit(ours.send, ["a private prompt"])
        assert b"private" not in stranger._get(FRAME)


def test_ranks_on_one_machine_share_a_private_key_and_others_must_be_given_one(monkeypatch, tmp_path):
    monkeypatch.delenv("SPECOPS_PIPELINE_KEY")
    monkeypatch.setenv("HOME", str(tmp_path))
    with ThreadPoolExecutor() as pool:
        (key,) = {*pool.map(_shared_key, [True] * 8)}
    assert len(key) == 64 and (tmp_path / ".cache/specops/pipeline.key").stat().st_mode & 0o077 == 0
    with pytest.raises(ValueError, match="set SPECOPS_PIPELINE_KEY on every machine"):
        _shared_key(False)
    monkeypatch.setenv("SPECOPS_PIPELINE_KEY", "sixteen letters.")
    assert _shared_key(False) == "sixteen letters."


def test_a_device_call_is_given_up_when_its_peer_stalls(monkeypatch):
    ours, theirs = both_ends(GlooLanes, monkeypatch)
    ours.patience /= 600
    with ThreadPoolExecutor() as pool:
        pool.submit(Wire._get, theirs, 1)  # it comes to the call, and no further
        with pytest.raises(RuntimeError, match="Timed out"):
            ours.send("anything")


class Tube:
    """One end of a wire between threads. Sends wait at the gate."""

    def __init__(self):
        self.inbox, self.gate, self.sent = queue.SimpleQueue(), threading.Event(), []

    def send(self, message):
        self.sent.append(message)
        self.gate.wait()
        self.other.inbox.put(message)

    def receive(self):
        if isinstance(message := self.inbox.get(), Exception):
            raise message
        return message


@pytest.fixture
def meshes():
    ours, theirs = Tube(), Tube()
    ours.other, theirs.other = theirs, ours
    return Mesh({0: lambda: ours}), Mesh({1: lambda: theirs}), ours


def test_a_peer_gets_each_job_once_and_only_the_changes_of_a_text(meshes):
    last, first, tube = meshes
    tube.gate.set()
    jobs, text = [Job(1, [*range(99)], 200, 4), Job(2, [5], 9, 4)], [*range(100)]
    states = [State(1, text), State(1, [*text, 1, 2], [Branch(100, [3])], 7), State(1, [*text, 4]), State(2, [5])]
    for state in states:
        last.post(state, jobs[state.job - 1])
        until(lambda state=state: first.states.get(1) == state)
        assert first.job == jobs[state.job - 1]
    assert [(bool(job), len(fields["text"]) < 9) for job, fields, _ in tube.sent] == [(1, 0), (0, 1), (0, 1), (1, 1)]


def test_a_stalled_peer_holds_nobody_up_and_then_gets_only_the_newest(meshes):
    last, first, tube = meshes
    for length in range(1, 100):
        last.post(State(1, [0] * length))
        until(lambda: tube.sent)
    tube.gate.set()
    until(lambda: first.states.get(1) == State(1, [0] * 99))
    assert len(tube.sent) == 2
    tube.inbox.put(RuntimeError("Connection closed by peer"))
    until(lambda: last.lost == {0})


def test_silence_is_reported_once_and_so_is_its_end(capsys):
    watch, states = Watch(Setup(2, ["a", "b", "c"], patience=10)), {0: State()}

    def look(now, ours, lost=()):
        return watch.look(ours, states, lost, now), capsys.readouterr().err

    assert look(0, State()) == look(9, State()) == (False, "")
    assert look(10, State()) == (True, "specops: stage 1 (b) is not ready after 10 s: going on without it\n")
    assert look(500, State()) == (True, "")  # an idle stage owes nothing
    assert look(501, State(1, follows=3), [1]) == (
        False,
        "specops: the link to stage 1 (b) is lost: going on without it\n",
    )
    states[0] = State(1, follows=3)
    assert look(510, State(1, follows=4)) == look(519, State(1, follows=5)) == (False, "")  # behind, but alive
    assert look(520, State(1, follows=6)) == (
        True,
        "specops: stage 0 (a) has not answered for 10 s: going on without it\n",
    )
    assert look(600, State(1, follows=6)) == (True, "")
    states[0] = State(1, follows=6)
    assert look(601, State(1, follows=6)) == (True, "specops: stage 0 (a) has answered, and drafts from here on\n")
