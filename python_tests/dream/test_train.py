import re
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from python_tests.decoding.vision_models import picture, tiny_vision
from specops.cli import train as cli
from specops.dream._fitting import windowed_attention
from specops.training import run
from specops.training.answers import AnswerFiles
from specops.training.files import read_tensors, sole_use, write_tensors


@pytest.fixture
def flags(files, tmp_path):
    def of(*more, output="out", model="vision"):
        images = ["--images", files / "images", "--no-split"] if model == "vision" else []
        common = ["--prompts", files / "prompts.txt", "--max-new-tokens=8", "--epochs=1", "--output", tmp_path / output]
        return ["train", "--model", files / model, *images, *common, *more]

    return of


def weights_in(folder):
    return read_tensors(folder / "model.safetensors", "specops-dream-weights")[0]


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("model", ["text", "vision"])
def test_training_saves_steps_and_keeps_the_text(model, command, flags, files, tmp_path, monkeypatch):
    monkeypatch.setattr("specops.drafters.published.loader.WithLookups", lambda alone, _: alone)  # which go by timings
    sampling = ["--max-new-tokens", 12, "--temperature", 0]
    asked = ["--image", files / "images/1.png", "--no-split"] if model == "vision" else []
    generate = ["generate", "--model", files / model, "--prompts", files / "prompts.txt", *asked, *sampling]
    text, rates = command(*generate, "--drafter", "none")[1], []
    for epochs in (0, 10):
        options = "--epochs", epochs, "--learning-rate", 0.01, "--answers", tmp_path / "answers"
        status, out, err = command(*flags(*sampling, *options, output=str(epochs), model=model))
        assert status == 0 and out.endswith(f"Wrote {tmp_path / str(epochs)}\n")
        assert ("answering: " in err) == (not epochs)
        assert bool(re.search(r"training: \d+ of \d+ steps, loss", err)) == (epochs > 0)
        status, out, err = command(*generate, "--drafter", tmp_path / str(epochs))
        assert (status, out) == (0, text)
        rates.append(float(re.search(r"all 12 prompts: ([\d.]+)", err)[1]))
    assert rates[1] > 1.2 * rates[0]


@pytest.mark.parametrize(("owner", "name"), [(AnswerFiles, "add"), (run.Run, "_step")])
def test_a_stopped_run_resumes_to_the_very_same_weights(owner, name, command, flags, tmp_path, monkeypatch):
    assert command(*flags("--epochs", 2, output="whole"))[0] == 0
    monkeypatch.setattr(run, "CHECKPOINT_SECONDS", 0)
    real, calls = getattr(owner, name), []

    def interrupted(*arguments):
        calls.append(name)
        if len(calls) == {"add": 2, "_step": 12}[name]:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(owner, name, interrupted)
    assert command(*flags("--epochs", 2))[0] == 130 and not (tmp_path / "out/model.safetensors").exists()
    status, _, err = command(*flags("--epochs", 2))
    assert status == 0
    assert {"add": "resuming after 32 of 36 prompts", "_step": "resuming after 11 of 18 steps"}[name] in err
    assert len(calls) == {"add": 3, "_step": 19}[name]
    assert same(weights_in(tmp_path / "out"), weights_in(tmp_path / "whole"))


KILLED_IN_A_WRITE = """
import os, sys
from specops.cli.main import main
from specops.training import run
run.CHECKPOINT_SECONDS, writes = 0, []
os.fsync = lambda file: writes.append(file) or (len(writes) == 5 and os.kill(os.getpid(), 9))
main(sys.argv[1:])
"""


def test_a_run_killed_while_it_writes_resumes(command, flags, tmp_path):
    arguments = [*map(str, flags("--epochs", 2, model="text"))]
    assert subprocess.run([sys.executable, "-c", KILLED_IN_A_WRITE, *arguments]).returncode == -signal.SIGKILL
    assert len([*tmp_path.glob("out/.specops-*")]) == 1
    status, _, err = command(*arguments)
    assert status == 0 and "resuming after 2 of 6 steps" in err and not [*tmp_path.glob("out/.specops-*")]


def test_each_option_changes_what_is_learnt(command, flags, tmp_path):
    options = [
        ["--seed", 0], ["--seed", 1], ["--no-cross-attention"], ["--inner-weight", 0], ["--image-fraction", 1],
        ["--loss", "reverse_kl"], ["--loss", "tv"], ["--loss", "top_k"], ["--vocab-size", 9], ["--batch", 9],
    ]  # fmt: skip
    for number, own in enumerate(options):
        assert command(*flags(*own, "--answers", tmp_path / "0", output=str(number)))[0] == 0
    learnt = [weights_in(tmp_path / str(number)) for number in range(len(options))]
    assert len({tuple(each["first.out.bias"].tolist()) for each in learnt}) == len(options)
    assert "cross.q.weight" not in learnt[2] and len(learnt[8]["vocab"]) == 9


def test_a_finished_run_is_neither_repeated_nor_replaced(command, flags, files, tmp_path):
    assert command(*flags())[0] == 0
    stamps = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").iterdir()}
    shutil.copytree(files / "images", tmp_path / "moved")
    assert command(*flags("--images", tmp_path / "moved"))[0] == 0
    picture(20, 30, 7).save(tmp_path / "moved/0.png")
    shutil.copytree(files / "vision", tmp_path / "model")
    tiny_vision(num_hidden_layers=4).save_pretrained(tmp_path / "model")
    for other, message in [
        (["--epochs", 2], "epochs 1, not 2"),
        (["--image-fraction", 1], "image_fraction 0.5, not 1.0"),
        (["--images", tmp_path / "moved"], "prompts and images "),
        (["--model", tmp_path / "model"], "settings (model "),
        (["--output", tmp_path / "new", "--answers", tmp_path / "out", "--temperature", 1], "temperature 0.5, not 1.0"),
    ]:
        status, _, err = command(*flags(*other))
        assert status == 1 and message in err
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "out").iterdir()} == stamps
    (tmp_path / "out/checkpoint.safetensors").unlink()
    assert "already holds a drafter" in command(*flags())[2]


def test_two_runs_can_share_only_answers_that_are_finished(command, flags, tmp_path):
    sharing = flags("--answers", tmp_path / "out", output="second")
    with sole_use(tmp_path / "out"):
        assert "is in use by another" in command(*flags())[2]
        assert "is in use by another" in command(*sharing)[2]
    assert command(*flags())[0] == 0
    with sole_use(tmp_path / "out"):
        assert command(*sharing)[0] == 0


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--epochs", -1], "--epochs must be from 0"),
        (["--image-fraction", 2], "--image-fraction must be"),
        (["--learning-rate", "nan"], "--learning-rate must be"),
        (["--max-new-tokens", 1], "--max-new-tokens must be from 2"),
        (["--images", "absent.png"], "absent.png"),
        (["--images", "{files}/text"], "holds no images"),
        (["--images", "{files}/prompts.txt"], "is not an image"),
        (["--model", "{files}/text"], "takes no images"),
        (["--output", "{files}/prompts.txt"], "prompts.txt"),
        (["--output", "{files}/vision"], "config.json exists and is not a drafter's"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(more, message, command, flags, files, tmp_path):
    before = {*files.rglob("*")}
    status, out, err = command(*flags(*(str(each).format(files=files) for each in more)))
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err
    assert {*files.rglob("*"), *tmp_path.rglob("*")} == before


def test_too_many_questions_are_refused(command, flags, monkeypatch):
    monkeypatch.setattr(cli, "MAX_QUESTIONS", 35)
    assert "must be from 1 to 35, got 36" in command(*flags())[2]


@pytest.mark.parametrize("name", ["answers-000000.safetensors", "checkpoint.safetensors"])
def test_a_flipped_bit_in_a_stored_file_is_refused_by_name(name, command, flags, tmp_path):
    assert command(*flags(model="text"))[0] == 0
    whole = (path := tmp_path / "out" / name).read_bytes()
    header_end = 8 + len(whole[8 : 8 + int.from_bytes(whole[:8], "little")].rstrip())
    for at in [*range(0, header_end, 97), *range(header_end + 8, len(whole), len(whole) // 40)]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :])
        with pytest.raises(ValueError, match=name):
            read_tensors(path, "specops-dream-" + name.partition("-")[0].removesuffix(".safetensors"))
    status, _, err = command(*flags(model="text"))
    assert status == 1 and f"{name} is damaged: its checksum is wrong. Remove it" in err
    path.unlink()
    (tmp_path / "out/model.safetensors").unlink()
    assert command(*flags(model="text"))[0] == 0


@pytest.mark.parametrize("change", [{"0.tokens": 1 << 40}, {"0.likely": -9}, {"0.inner": None}])
def test_answers_that_training_cannot_use_are_refused_whatever_their_checksum(change, command, flags, tmp_path):
    assert command(*flags("--epochs", 0, model="text"))[0] == 0
    tensors, fields = read_tensors(path := tmp_path / "out/answers-000000.safetensors", "specops-dream-answers")
    tensors = {name: each + change.get(name, 0) for name, each in tensors.items() if change.get(name, 0) is not None}
    write_tensors(path, "specops-dream-answers", tensors, **fields)
    status, _, err = command(*flags("--epochs", 0, model="text"))
    assert status == 1 and f"{path} is damaged" in err


@pytest.mark.parametrize("length", [1, 7, 8, 9, 16, 29])
def test_attention_in_blocks_is_that_of_a_dense_window(length):
    torch.manual_seed(0)
    qkv = [torch.randn(length, heads, 4, requires_grad=True) for heads in (4, 2, 2)]
    mask = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - 8)
    dense = scaled_dot_product_attention(*(each.transpose(0, 1) for each in qkv), mask, enable_gqa=True).transpose(0, 1)
    blocks, weights = windowed_attention(*qkv, window=8), torch.randn_like(dense)
    torch.testing.assert_close(*([out, *torch.autograd.grad(out, qkv, weights)] for out in (blocks, dense)))


def test_what_attention_keeps_for_the_gradient_is_linear_in_the_length():
    def kept(length):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.numel()), lambda _: None):
            windowed_attention(*(torch.ones(length, 1, 4, requires_grad=True) for _ in "qkv"), window=16)
        return sum(sizes)

    assert 3 * kept(256) < kept(1024) < 5 * kept(256)
