import os
import re
import subprocess
import sys

import pytest

import specops
from bench import demo
from python_tests.decoding.models import greedy, tiny, tokenizer_of, transformers
from specops._messages import inert
from specops.cli.display import Printer
from specops.cli.main import main


@pytest.fixture
def answer(folder, tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return lambda text: inert(tokenizer.decode(greedy(model, tokenizer.encode(text), 20))) + "\n"


@pytest.fixture
def generate(folder, capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(["generate", "--model", folder, "--max-new-tokens", "20", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def test_a_prompt_gives_its_text_and_speed(generate, answer, folder):
    status, out, err = generate("Hello")
    assert (status, out) == (0, answer("<Hello>"))
    assert re.fullmatch(r"\[20 tokens: [\d.]+ tokens a step, [\d.]+ tokens a second\]\n", err)
    assert generate("Hello", "--raw", "--drafter", folder)[1] == answer("Hello")
    assert "1.00 tokens a step" in generate("Hello", "--drafter", "none")[2]


def test_weights_rounds_the_model_and_its_drafter(generate, folder, tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    (result,) = specops.Decoder(model, None, weights="int4").generate([tokenizer.encode("Hello")], 20)
    status, out, _ = generate("Hello", "--raw", "--weights", "int4", "--drafter", folder)
    assert (status, out) == (0, inert(tokenizer.decode(result.tokens)) + "\n")
    assert out != generate("Hello", "--raw")[1]


def test_a_draft_model_may_be_reduced_and_have_another_tokenizer_or_none(generate, answer, folder, tmp_path):
    small, vocab = tmp_path / "small", tmp_path / "vocab.json"
    tiny(vocab_size=4).save_pretrained(small)
    status, out, err = generate("Hello", "--drafter", small)
    assert (status, out) == (0, answer("<Hello>")) and "taken to share the target's tokenizer" in err
    tokenizer_of(["a", "b", "c", "ab"]).save_pretrained(small)
    (tmp_path / "a.txt").write_text("abcc")
    assert main(["vocab", str(tmp_path / "a.txt"), "--model", str(small), "--output", str(vocab)]) == 0
    for flags in (["--match", "text"], ["--vocab", vocab, "--vocab-size", 3]):
        assert generate("Hello", "--drafter", small, *flags)[:2] == (0, answer("<Hello>"))
    assert "was made for another tokenizer" in generate("Hello", "--drafter", folder, "--vocab", vocab)[2]
    assert "are for a draft model" in generate("Hello", "--vocab", vocab)[2]


def test_a_file_gives_each_text_in_turn(generate, answer, tmp_path):
    (tmp_path / "a.txt").write_text("One\nTwo\x1b[2J\n")
    status, out, err = generate("--prompts", tmp_path / "a.txt")
    assert (status, out) == (0, "==> prompt 1 <==\n" + answer("<One>") + "==> prompt 2 <==\n" + answer("<Two\x1b[2J>"))
    assert "[2/2] Two\\x1b[2J\n" in err and "[all 2 prompts: " in err


@pytest.mark.parametrize("narrowest", [("--top-k", 1), ("--top-p", 0), ("--min-p", 1)])
def test_the_sampling_flags_apply(generate, answer, narrowest):
    texts = [generate("Hi", "--temperature", 2, "--seed", seed)[1] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert generate("Hi", "--temperature", 2, *narrowest)[1] == answer("<Hi>")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hi", "--top-p", 7], "top_p must be"),
        (["Hi", "--max-new-tokens", -1], "--max-new-tokens must be"),
        (["Hi", "--model", "./absent"], "./absent is not a folder"),
        (["--prompts", "absent.txt"], "absent.txt"),
        ([" "], "the prompt is empty"),
        (["\udcff"], "not valid Unicode"),
    ],
)
def test_bad_input_is_one_line_and_no_text(generate, arguments, message):
    status, out, err = generate(*arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_a_prompt_too_long_costs_only_itself(generate, answer, tmp_path):
    (tmp_path / "a.txt").write_text("a" * 700 + "\nShort")
    status, out, err = generate("--prompts", tmp_path / "a.txt")
    assert (status, out) == (1, "==> prompt 2 <==\n" + answer("<Short>"))
    assert "line 1: it has 702 tokens" in err and "1 of 2 prompts failed" in err


def test_an_unsupported_model_is_refused_before_its_weights_are_read(generate, tmp_path):
    for config, cause in ((transformers.T5Config(), "is_encoder_decoder"), (transformers.ViTConfig(), "'vit', is not")):
        config.save_pretrained(tmp_path)
        assert cause in generate("Hi", "--model", tmp_path)[2]


def test_damaged_weights_are_an_error_that_names_the_folder(generate, tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    transformers.GPT2Config().save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    status, _, err = generate("Hi", "--model", tmp_path)
    assert status == 1 and f"could not load {tmp_path}" in err


def test_missing_weights_or_tokenizer_are_not_made_up(generate, tokenizer, tmp_path):
    tiny("gpt2").save_pretrained(tmp_path)
    assert "has no tokenizer" in generate("Hi", "--model", tmp_path)[2]
    tokenizer.save_pretrained(tmp_path)
    tiny("gpt2", vocab_size=256).transformer.save_pretrained(tmp_path)
    assert "lacks weights that its model needs, such as lm_head.weight" in generate("Hi", "--model", tmp_path)[2]


def test_with_no_network_it_says_what_to_do(tmp_path):
    command = [sys.executable, "-m", "specops", "generate", "--model", "some/model", "Hi"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    done = subprocess.run(command, env=offline, capture_output=True, text=True)
    assert done.returncode == 1
    assert "hf download some/model" in done.stderr and "Traceback" not in done.stderr


def test_a_character_split_over_tokens_is_shown_whole(tokenizer, capsys):
    printer, tokens = Printer(tokenizer), tokenizer.encode("é 猫!")
    shown = []
    for count in range(1, len(tokens) + 1):
        printer(tokens[:count])
        shown.append(capsys.readouterr().out)
    assert shown == ["", "é", " ", "", "", "猫", "!"]


def test_the_demo_compares_three_ways(folder, capsys, monkeypatch):
    monkeypatch.setattr(demo, "NEW_TOKENS", 8)
    demo.demo(folder)
    out = capsys.readouterr().out
    assert out.count("\n--- ") == 3 * len(demo.PROMPTS)
    assert out.endswith("Ours are exactly the greedy tokens of transformers in float32.\n")
