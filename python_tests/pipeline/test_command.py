"""`specops pipeline` and `Pipeline`, with tiny saved models."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from python_tests.decoding.models import byte_tokenizer, tiny, tokenizer_of
from python_tests.pipeline.watching import TIMEOUT, Errors, children_of, is_alive, only_on_loopback, until
from specops import Decoder
from specops.cli import pipeline as command
from specops.cli.main import main
from specops.pipeline import Pipeline, Profile, _pipeline, _setup
from specops.pipeline._setup import make_setups
from specops.runtime.loading import load_model

TORCHRUN = dict(
    TORCHELASTIC_RUN_ID="run", TORCHELASTIC_RESTART_COUNT="0", RANK="0", WORLD_SIZE="3", LOCAL_WORLD_SIZE="3",
    MASTER_ADDR="127.0.0.1", MASTER_PORT="1",
)  # fmt: skip


def flags(folders):
    return [word for folder in folders for word in ("--model", folder)]


@pytest.fixture
def prompts_file(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("one\ntwo\nthree\n")
    return str(path)


@pytest.fixture
def launches(monkeypatch):
    """Stops the command where it would start its stages, and keeps what it would have started."""
    calls = []

    def front(*arguments):
        calls.append(arguments)
        raise ChildProcessError("not started")

    monkeypatch.setattr(command, "Front", front)
    monkeypatch.setattr(_pipeline.Front, "__init__", lambda self, *arguments: front(*arguments))
    return calls


def test_three_processes_print_what_the_last_model_does(folders, prompts_file, capfd):
    options = ["--prompts", prompts_file, "--max-new-tokens=40", "--temperature=0.8", "--top-k=9", "--seed=7"]
    options += ["-n=2", "--stop=e", "--stop=7", "--presence-penalty=0.5", "--min-new-tokens=9"]
    assert main(["generate", "--model", folders[-1], "--drafter", "none", *options]) == 0
    expected, before = capfd.readouterr().out, children_of(os.getpid())
    assert main(["pipeline", *flags(folders), "--branches", "2", "--patience", "100", *options]) == 0
    out, err = capfd.readouterr()
    assert out == expected
    assert "[all 3 prompts: " in err
    assert "specops:" not in err
    assert {*children_of(os.getpid())} <= {*before}


def test_under_torchrun_a_drafting_stage_dies_and_the_text_goes_on(folders, prompts_file, tmp_path, capfd):
    options = ["--prompts", prompts_file, "--max-new-tokens", "40"]
    main(["generate", "--model", folders[-1], "--drafter", "none", *options])
    expected = capfd.readouterr().out.encode()
    # The agent's own store would listen on every interface, so it meets itself in a file and shares none.
    torchrun = [
        sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1",
        "--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path / 'meeting'}",
        f"--log-dir={tmp_path}", "-m", "specops", "pipeline", *flags(folders[1:]), "--patience=100", *options,
    ]  # fmt: skip
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": "1"}
    (reading, writing), errors = os.pipe(), Errors(capfd)
    filler = b"." * fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ)
    os.write(writing, filler)  # so the run waits in its first text
    with subprocess.Popen(torchrun, env=environment, stdout=writing) as agent, open(reading, "rb") as out:
        os.close(writing)
        try:
            until(lambda: "[1/3]" in errors or agent.poll() is not None)
            ranks = children_of(agent.pid)
            stages = [stage for rank in ranks for stage in children_of(rank)]
            assert only_on_loopback([agent.pid, *ranks, *stages]), errors.text
            os.kill(stages[0], signal.SIGKILL)
            until(lambda: f"stage 0 ({folders[1]}) died of signal 9" in errors)
            assert out.read() == filler + expected
            agent.wait(TIMEOUT)
        finally:
            agent.terminate()
    assert agent.returncode == 0
    assert not any(map(is_alive, ranks + stages))


def test_pick_starts_the_stages_that_the_measurements_favour(folders, launches, monkeypatch, capsys):
    measure = Profile.measure

    def with_set_times(*arguments, **options):
        return Profile([0.1, 2, 1], measure(*arguments, **options).acceptance, [0, 0, 0.01])

    monkeypatch.setattr(Profile, "measure", with_set_times)
    main(["pipeline", "hi", *flags(folders), "--pick", "--max-new-tokens=24", *(f"--threads={n}" for n in (1, 2, 3))])
    ((setups, window, branches),), err = launches, capsys.readouterr().err
    assert [(setup.models[setup.index], setup.threads) for setup in setups] == [(folders[0], 1), (folders[2], 3)]
    assert f"[picked stages 0, 2 with --window {window} --branches {branches}: " in err
    assert re.search(
        r"stage 0 .*: 100.0 ms a pass, 0.0 ms a draft, \d+% agreed by stage 1, \d+% agreed by stage 2", err
    )


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["--model", "./nowhere"], {}, "./nowhere is not a folder"),
        (["--device", "tpu"], {}, "a device must be cpu, cuda or cuda:N, got 'tpu'"),
        (["--device", "cuda:99"], {}, "cannot run on cuda:99"),
        (["--device", "cpu"] * 3, {}, "devices must be one for all stages, or one for each of the 2, got 3"),
        (["--backend", "nccl"], {}, "NCCL needs every stage on a GPU"),
        (["--backend", "nccl", "--device", "cuda"], {}, "NCCL needs a different GPU for each stage"),
        (["--model", "any"] * 7, {}, "the number of models must be from 1 to 8, got 9"),
        (["--window", "0"], {}, "window must be from 1 to 64"),
        (["--branches", "17"], {}, "branches must be from 0 to 16"),
        (["--threads", "0"], {}, "threads must be from 1"),
        (["--patience", "nan"], {}, "patience must be a finite number of seconds above 0"),
        (["--top-p", "2"], {}, "top_p must be a finite number"),
        (["--pick", "--branches", "0"], {}, "--pick chooses the window and the branches"),
        (["--pick"], TORCHRUN, "cannot run under torchrun"),
        ([], TORCHRUN, "torchrun started 3 ranks for 2 models"),
        ([], TORCHRUN | {"RANK": "first"}, "torchrun's other variables are not"),
    ],
)
def test_bad_flags_are_refused_before_any_stage_starts(
    arguments, environment, message, folders, launches, monkeypatch, capsys
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert main(["pipeline", "hi", *flags(folders[1:]), *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not launches


def test_models_that_do_not_go_together_are_refused(folders, launches, tmp_path):
    foreign, recurrent, sister = (shutil.copytree(folders[0], tmp_path / name) for name in "abc")
    tokenizer_of(["a", "b", "ab"]).save_pretrained(foreign)
    tiny("mamba").save_pretrained(recurrent)
    byte_tokenizer(eos_token="</s>").save_pretrained(sister)
    with pytest.raises(ValueError, match="have different tokenizers"):
        Pipeline([foreign, folders[-1]])
    with pytest.raises(ValueError, match="is recurrent, so it cannot be rolled back"):
        Pipeline([recurrent, folders[-1]])
    with pytest.raises(TypeError, match="models must be names or folders"):
        Pipeline([tiny()])
    with pytest.raises(TypeError, match="models must be a list"):
        Pipeline(folders[0])
    assert not launches
    with pytest.raises(ChildProcessError, match="not started"):
        Pipeline([sister, recurrent], window=7, branches=3, patience=2)
    assert [(setups[-1].patience, *shape) for setups, *shape in launches] == [(2, 7, 3)]


@pytest.mark.parametrize(
    ("cores", "devices", "shares"),
    [(8, ["cpu"] * 3, [2, 3, 3]), (2, ["cpu"] * 3, [1, 1, 1]), (8, ["cpu", "cuda"], [7, 1]), (8, ["cuda"], [1])],
)
def test_stages_share_torchs_threads(cores, devices, shares, monkeypatch):
    monkeypatch.setattr(_setup.torch, "get_num_threads", lambda: cores)
    assert [setup.threads for setup in make_setups(["any"] * len(devices), devices, None)] == shares


@pytest.mark.parametrize(
    ("devices", "carrier"),
    [
        pytest.param(["cpu", "cuda", "cuda"], "gloo", id="cuda-beside-cpu"),
        pytest.param(["cuda:0", "cuda:1"], "nccl", id="cuda-nccl"),
    ],
)
def test_stages_on_gpus_give_the_last_ones_text_and_outlast_a_drafter(devices, carrier, folders, capfd):
    if torch.cuda.device_count() < (needed := 1 + (carrier == "nccl")):
        pytest.skip(f"no GPU: this needs {needed}")
    plain, prompts = Decoder(load_model(folders[-1], "cuda"), None), [[1, 2, 3], [*range(200)]]
    before = children_of(os.getpid())
    with Pipeline(folders[-len(devices) :], devices=devices, backend=carrier, branches=2, patience=TIMEOUT) as pipeline:
        stages = sorted({*children_of(os.getpid())} - {*before})
        for options in ({}, dict(temperature=0.8, seed=3), {}):
            expected, results = (each.generate(prompts, 200, **options) for each in (plain, pipeline))
            assert [result.tokens for result in results] == [result.tokens for result in expected]
            if options:
                assert "specops:" not in capfd.readouterr().err
                assert only_on_loopback(stages)
                os.kill(stages[0], signal.SIGKILL)
    assert not any(map(is_alive, stages))
