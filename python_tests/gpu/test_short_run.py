"""`make gpu`, rehearsed on the CPU."""

import collections
import dataclasses
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import specops
from bench import contenders, report, results, tables, timing
from bench.gpu import __main__ as command_line
from bench.gpu import loop, plan
from bench.gpu.processes import ROOT, Log, Process
from bench.gpu.short import ShortRun
from bench.gpu.stages import stages
from bench.peers import flash_mla
from python_tests.backends import CPU_ONLY
from python_tests.gpu.tritons import needs_triton
from python_tests.ops.cases import OPS

CPU = torch.device("cpu")


def start(folder, hang_seconds):
    command = ["make", "-s", "gpu", f"PYTHON={sys.executable}", "STAGES=--device=cpu --plan=python_tests.gpu.planted"]
    variables = os.environ | {"PLANTED_PIDS": str(folder / "pids"), "PLANTED_SECONDS": str(hang_seconds)}
    options = dict(cwd=ROOT, env=variables, stdout=subprocess.PIPE, text=True)
    return subprocess.Popen([*command, f"RESULTS={folder / 'results'}"], **options)


def planted_pids(folder):
    return (folder / "pids").read_text().split() if (folder / "pids").exists() else []


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def eventually(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def states(folder):
    [path] = (folder / "results").glob("*.json")
    rows = results.load(path)["short run"].values()
    return {row["op"]: (ours := row["contenders"]["specops"]).get("why", ours["state"]) for row in rows}


def test_a_crash_a_hang_and_a_wrong_result_each_lose_one_case_and_leave_no_process(tmp_path):
    run = start(tmp_path, hang_seconds=1)
    printed = run.communicate()[0]
    assert run.returncode == 2  # make's for any failure
    assert states(tmp_path) == {
        "before": "timed",
        "hangs": "time: out of time",
        "crashes": "check: killed: Segmentation fault",
        "after": "timed",
        "wrong": "check: AssertionError: off by <b>|1",
    }
    assert len(planted_pids(tmp_path)) == 4
    eventually(lambda: not any(map(is_running, planted_pids(tmp_path))))
    assert printed.split("\n")[-3] == "| `after` | tiny |  | 1 |  |  |  |  | specops, older: 2 µs |"
    assert "in be_wrong" in (tmp_path / "results/log.txt").read_text()

    (tmp_path / "results/0.json").write_text("{")
    assert report.main(tmp_path / "results") == 1
    (tmp_path / "results/0.json").unlink()
    [page] = (tmp_path / "results").glob("*.md")
    assert printed.partition("## Not timed")[2].strip() in page.read_text()
    assert r"off by \<b>\|1 |" in page.read_text()
    assert len(list((tmp_path / "results").iterdir())) == 3
    assert page.read_text().startswith("# A rehearsal")


def test_a_run_that_is_killed_keeps_its_results_and_leaves_no_process(tmp_path):
    with start(tmp_path, hang_seconds=600) as run:
        eventually(lambda: len(planted_pids(tmp_path)) == 4 and states(tmp_path)["before"] == "timed")
        run.kill()
    eventually(lambda: not any(map(is_running, planted_pids(tmp_path))))
    assert [states(tmp_path)[op] for op in ("before", "hangs", "after")] == ["timed", "checked", "checked"]


def test_what_a_share_of_the_time_cuts_off_gets_the_time_that_is_left(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED_SECONDS", "1")
    monkeypatch.setattr("bench.gpu.short.LAST_SHARE", 1 - 1e-4)  # so the others' turn ends before a process has started
    run = ShortRun("python_tests.gpu.planted", CPU, tmp_path, Log(tmp_path / "log"))
    run.trials = [run.trials[0], dataclasses.replace(run.trials[-1], family="last")]
    run.record(0, state="checked")
    run.record(1, state="failed", why="planted")
    run.run(time.monotonic() + 600)
    assert run.entry(0)["state"] == "timed"


def test_later_runs_keep_the_earlier_ones_and_drop_their_page(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED_SECONDS", "1")
    for seconds in (1, 2, 3):
        run = ShortRun("python_tests.gpu.planted", CPU, tmp_path, None)
        assert not run.path.with_suffix(".md").exists()
        run.record(0, state="timed", eager=seconds)
        report.main(run.path)
    stored = results.load(run.path)
    rows = [stored[section]["before, tiny"] for section in ("short run 1", "short run 2", "short run")]
    assert [row["contenders"]["specops"]["eager"] for row in rows] == [1, 2, 3]


def test_a_library_that_does_not_load_is_refused_before_the_build(tmp_path, monkeypatch):
    (library := tmp_path / "_ops.so").write_text("text")
    monkeypatch.setattr(command_line, "SEES_GPU", ["true"])
    monkeypatch.setattr(command_line, "BUILD", ["touch", str(tmp_path / "built")])
    with pytest.raises(SystemExit, match="cannot be used"):
        command_line.prepare(mock.Mock(device="cuda", library=library), Log(tmp_path / "log"), time.monotonic() + 120)
    assert not (tmp_path / "built").exists()


def test_a_timeout_keeps_the_names_of_the_tests_that_failed_and_that_hung(tmp_path):
    lines = "a.py::test_good PASSED [ 1%]\na.py::test_bad FAILED [ 2%]\n@ready\na.py::test_hung "
    process = Process(["sh", "-c", 'printf %s "$LINES"; sleep 600'], Log(tmp_path / "log"), "suite", LINES=lines)
    process.read(time.monotonic() + 120, "@ready")
    assert process.finish(0) == "out of time"
    logged = [line.partition("suite: ")[2] for line in (tmp_path / "log").read_text().splitlines()[1:]]
    assert logged == ["a.py::test_bad FAILED [ 2%]", "a.py::test_hung", "[out of time]"]


def test_every_gpu_op_is_in_the_short_run_once_a_shape():
    cases = [case for family in plan.FAMILIES.values() for case in family]
    assert {case.op for case in cases} == set(OPS) - {*CPU_ONLY}
    assert max(collections.Counter((case.op, case.shape()) for case in cases).values()) == 1


@pytest.mark.parametrize("family", [*plan.FAMILIES, "loop"])
def test_each_trial_runs_on_tiny_shapes(family, monkeypatch):
    monkeypatch.setattr(timing, "SHORT_SECONDS", 0)
    monkeypatch.setattr(timing, "MOST_COPIES", 2)
    trials = [trial for trial in plan.trials(CPU) if trial.family == family]
    assert {trial.is_ours for trial in trials} == {True, False}
    for trial in trials:
        trial.check()
        measured = json.loads(json.dumps(trial.time()))
        assert "rates" in measured or (measured["eager"] > 0 and ("work" in measured) == trial.is_ours)


@pytest.mark.parametrize("fault", ["one row", "all, by less than the tolerance"])
def test_a_wrong_op_fails_its_check(fault):
    case = dataclasses.replace(plan.shrunk(plan.FAMILIES["attention"][2]), prefix=32_768, short=32_768)
    inputs, right = contenders.prepared(case, CPU)
    wrong = right.index_fill(0, torch.tensor(5), 0) if fault == "one row" else right * 0.9
    with mock.patch.object(contenders, "prepared", return_value=(inputs, wrong)), pytest.raises(AssertionError):
        contenders.check_with_reference(case, CPU)


@needs_triton
def test_on_hopper_mla_races_the_general_kernel(monkeypatch):
    from bench import gpu_shapes
    from specops._triton import launching

    def kernel_used(*_):
        _, launches = gpu_shapes.attention(1, 4, mla=True, prefix=16).plan(launching.find_chip(None))
        return "latent" if launches[0].options["IS_LATENT"] else "general"

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr(launching, "find_chip", lambda _: launching.Chip(90, 132))
    monkeypatch.setattr(plan, "time_op", kernel_used)
    trials = [each for each in plan.trials_of("MLA", plan.FAMILIES["MLA"][0], torch.device("cuda")) if each.is_ours]
    assert [trial.time() for trial in trials * 2] == ["latent", "general"] * 2


def test_flash_mla_is_given_our_job_in_its_own_layout(monkeypatch):
    """The stand-in follows its docstring: lengths count the new tokens, and the causal mask ends at the last key."""

    def attend(q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, *, causal):
        assert (k_cache.shape[1], block_table.dtype, cache_seqlens.dtype) == (64, torch.int32, torch.int32)
        length = int(cache_seqlens.unique())
        keys, sees = k_cache[block_table].flatten(1, 3)[:, None, :length], torch.ones(q.shape[1], length).bool()
        sees = sees.tril(length - q.shape[1]) if causal else sees
        out = scaled_dot_product_attention(
            *(x.float() for x in (q.transpose(1, 2), keys, keys[..., :head_dim_v])), sees
        )
        return out.transpose(1, 2), None

    stand_in = SimpleNamespace(flash_mla_with_kvcache=attend, get_mla_metadata=lambda: (object(), None))
    monkeypatch.setitem(sys.modules, "flash_mla", stand_in)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    [(_, rival)] = flash_mla.RIVALS
    assert [*map(rival.applies, plan.FAMILIES["MLA"])] == [False, True, True, True]
    assert contenders.checked_job(dataclasses.replace(plan.FAMILIES["MLA"][2], prefix=70), rival, CPU)


def test_the_loops_tree_is_accepted_and_a_wrong_token_fails_its_check():
    model = loop.random_model(CPU)
    assert loop.decode(model, loop.FixedTree())[0].steps == 2  # of 4 tokens and 3, after the prefill's
    [tokens] = [each.tokens for each in specops.Decoder(model).generate([loop.prompt_for(model)], 4)]
    with pytest.raises(AssertionError, match="standard deviations"):
        loop.check_text(model, [*tokens[:3], tokens[3] ^ 1])


def test_the_table_has_the_floor_the_target_and_the_best_rival_in_each_mode():
    def row(op, target, **contenders):
        timed = {name: {"state": "timed"} | entry for name, entry in contenders.items()}
        return dict(op=op, shape="s", target=target, contenders=timed)

    rates = dict(read=1e12, copied=1, updated=1, flops=1e15, empty_call=0)
    rivals = dict(captured=dict(graph=3e-5, eager=9e-5), uncaptured=dict(eager=6e-5), only_graph=dict(graph=1e-5))
    text = tables.short_run_tables([
        row(results.MACHINE, {}, specops=dict(rates=rates, note="No <peer>."), x=dict(state="checked")),
        row("a", {"share": 0.8}, specops=dict(graph=2e-5, eager=4e-5, work=dict(read=8e6)), **rivals),
        row("b", {"share": 0.8}, specops=dict(graph=2e-5, eager=4e-5, work=dict(flops=8e9)), x=rivals["uncaptured"]),
        row("c", {"seconds": 25e-6}, specops=dict(graph=2e-5, eager=4e-5, work=dict(read=1e6))),
    ])  # fmt: skip
    assert "| `a` | s | 20 | 40 | 8 | **10** | **0.5**x only_graph | 1.5x uncaptured |  |" in text
    assert "No \\<peer>." in text and "ended with 1 of its timings" in text
    assert "| `b` | s | 20 | 40 | 8 |  | 3x x | 1.5x x |  |" in text
    assert "| `c` | s | 20 | 40 | 1 | 25 |  |  |  |" in text


def test_the_further_stages_name_tests_that_exist():
    words = [word for commands in stages(Path()).values() for command in commands for word in command]
    paths = {word for word in words if word.startswith("python_tests")}
    assert paths
    assert not [path for path in paths if not (ROOT / path).exists()]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_with_no_gpu_it_stops_before_the_build(tmp_path):
    done = subprocess.run([sys.executable, "-m", "bench.gpu", f"--results={tmp_path}"], cwd=ROOT, capture_output=True)
    assert done.returncode == 1
    assert b"torch sees no GPU" in done.stdout
    assert "setup.py" not in (tmp_path / "log.txt").read_text()
