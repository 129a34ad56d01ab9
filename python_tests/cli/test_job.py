"""`specops generate` on files: the records, their options, and resuming."""

import fcntl
import io
import json
import os
import select
import shutil
import sys
from pathlib import Path

import pytest
import torch

from python_tests.decoding.models import greedy, tiny, tokenizer_of, transformers
from specops import Decoder
from specops.cli import answer_file, job
from specops.cli.main import main
from specops.runtime.request import Request

LETTERS = [*'abcdefghlrstu<>|{}":, $', "ab", "cd"]
END, LENGTH = LETTERS.index("$"), 12
CONFIG = dict(vocab_size=len(LETTERS), max_position_embeddings=64, eos_token_id=END)
WORDS = [first + second for first in "abcdef" for second in "gh"]
SAMPLED = "--temperature", 1.5, "--seed", 3


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tokenizer_of(LETTERS)
    tokenizer.add_special_tokens({"eos_token": "$"})
    tokenizer.chat_template = "<{% for message in messages %}{{ message.content }}|{% endfor %}>"
    return tokenizer


@pytest.fixture(scope="module")
def model():
    return tiny(**CONFIG)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model, tokenizer):
    path = tmp_path_factory.mktemp("model")
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(records):
    Path("in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def strictly(text):
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


@pytest.fixture
def generate(folder, capfd):
    def run(*flags, output=("--output", "out.jsonl")):
        capfd.readouterr()
        words = ["--model", folder, "--prompts", "in.jsonl", "--max-new-tokens", LENGTH, *output, *flags]
        return main(["generate", *map(str, words)]), *capfd.readouterr()

    return run


@pytest.fixture
def answers(generate):
    def run(records, *flags, status=0):
        save(records)
        got, out, err = generate(*flags, output=("--output", "-"))
        assert got == status, err
        return strictly(out)

    return run


@pytest.fixture
def python(model, tokenizer):
    """The results of the same request in Python, by itself and without drafts."""
    decoder = Decoder(model, None, tokenizer=tokenizer)
    return lambda text, **options: decoder.generate([tokenizer.encode(f"<{text}|>")], LENGTH, **options)


def test_each_prompt_has_its_record_in_order_though_later_ones_end_first(answers, model, tokenizer):
    limits = [LENGTH, 1, 0, 5] * 3
    records = [{"task_id": f"t/{word}", "prompt": word, "max_tokens": n} for word, n in zip(WORDS, limits, strict=True)]
    got = answers([*records, "a", {"id": float("nan"), "prompt": "a"}], "--batch-size", 3)
    assert [(each["index"], each["id"]) for each in got] == [*enumerate([*(f"t/{word}" for word in WORDS), 12, "NaN"])]
    for word, limit, record in zip(WORDS, limits, got, strict=False):
        prompt = tokenizer.encode(f"<{word}|>")
        tokens = greedy(model, prompt, limit) if limit else []
        reasons = ("stop", END) if END in tokens else ("length", None)
        assert (record["text"], record["error"]) == (tokenizer.decode(tokens, skip_special_tokens=True), None)
        assert (record["finish_reason"], record["stop_reason"]) == reasons
        assert (record["prompt_tokens"], record["completion_tokens"]) == (len(prompt), len(tokens))


OPTIONS = [
    (["--top-k", 2], {"top_k": 2}, dict(top_k=2)),
    (["--top-p", 0.3], {"top_p": 0.3}, dict(top_p=0.3)),
    (["--min-p", 0.5], {"min_p": 0.5}, dict(min_p=0.5)),
    (["--temperature", 0], {"temperature": 0}, dict(temperature=0)),
    (["--repetition-penalty", 9], {"repetition_penalty": 9}, dict(repetition_penalty=9)),
    (["--presence-penalty", -3], {"presence_penalty": -3}, dict(presence_penalty=-3)),
    (["--frequency-penalty", -1], {"frequency_penalty": -1}, dict(frequency_penalty=-1)),
    (["--logit-bias", "3=4", "--logit-bias", "5=3"], {"logit_bias": {"3": 4, "5": 3}}, dict(logit_bias={3: 4, 5: 3})),
    (["--max-new-tokens", 2], {"max_completion_tokens": 2}, dict(max_tokens=2)),
    (["--min-new-tokens", 12], {"min_tokens": 12}, dict(min_tokens=12)),
    (["--ignore-eos"], {"ignore_eos": True}, dict(stop_tokens=[])),
    (["--stop", "c", "--stop", "g"], {"stop": ["c", "g"]}, dict(stop_strings=["c", "g"])),
    (["--stop-token", 2], {"stop_token_ids": [2]}, dict(stop_tokens=[2, END])),
    (["--seed", 4], {"seed": 4}, dict(seed=4)),
    (["-n", 2], {"n": 2}, dict(n=2)),
]


def texts_of(record):
    return [sample["text"] for sample in record["samples"]]


def test_a_flag_and_a_records_option_mean_what_pythons_does(answers, python):
    base, flags = dict(temperature=1.5, seed=3, n=12), [*SAMPLED, "-n", 12]
    plain = [result.text for result in python("ag", **base)]
    records = answers([{"body": {"model": "any", "prompt": "ag", "seed": 3} | own} for _, own, _ in OPTIONS], *flags)
    for (more, _, options), record in zip(OPTIONS, records, strict=True):
        results = python("ag", **base | options)
        assert texts_of(record) == [result.text for result in results] != plain, options
        assert record["completion_tokens"] == sum(len(result.tokens) for result in results)
        assert answers(["ag"], *flags, *more)[0]["samples"] == record["samples"], more


def test_a_records_system_prompt_replaces_the_flags(answers, python):
    got = answers(["a", {"prompt": "a", "system": "hh"}], "--system", "gg")
    assert [record["text"] for record in got] == [python(text)[0].text for text in ("gg|a", "hh|a")]
    assert got[0]["text"] != got[1]["text"]


def test_a_schema_comes_from_the_flag_or_the_record(answers):
    pytest.importorskip("xgrammar")
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    Path("schema.json").write_text(json.dumps({"const": "abc"}), encoding="utf-8-sig")
    formats = [{"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}, None, {"type": "text"}]
    records = [{"prompt": "a", "response_format": each} for each in [*formats, {"type": "json_object"}]]
    own, flag, free, any_object = answers(records, "--json-schema", "schema.json", "--max-new-tokens", 20)
    assert json.loads(own["text"]) in ({"a": True}, {"a": False}) and flag["text"] == '"abc"'
    assert free["text"] == answers(["a"], "--max-new-tokens", 20)[0]["text"] and any_object["text"].startswith("{")


def test_logprobs_are_the_models_own(answers, model, tokenizer):
    asked = [{"logprobs": True, "top_logprobs": 3}, {"logprobs": 3}, {"logprobs": True}, {}, {"logprobs": False}]
    *got, off = answers([{"prompt": "ag"} | each for each in asked], "--logprobs", 2, "--ignore-eos")
    assert "logprobs" not in off
    for record, count in zip(got, (3, 3, 0, 2), strict=True):
        tokens = [entry["token_id"] for entry in record["logprobs"]]
        rows = model(torch.tensor([tokenizer.encode("<ag|>") + tokens])).logits[0, -LENGTH - 1 : -1].log_softmax(-1)
        for entry, row in zip(record["logprobs"], rows, strict=True):
            assert [each["token_id"] for each in entry["top_logprobs"]] == row.topk(count).indices.tolist()
            for each in [entry, *entry["top_logprobs"]]:
                assert each["logprob"] == pytest.approx(row[each["token_id"]].item(), abs=1e-4)
                assert each["token"] == LETTERS[each["token_id"]]


def test_minus_infinity_is_written_as_json(answers, monkeypatch):
    extend = Request.extend
    monkeypatch.setattr(Request, "extend", lambda self, run, _, top: extend(self, run, [-torch.inf] * len(run), top))
    assert {entry["logprob"] for entry in answers(["a"], "--logprobs", 0)[0]["logprobs"]} == {-9999}


def test_a_bad_record_is_named_and_costs_only_itself(generate, python):
    bad = {
        "tokens, and the model's context holds 64": {"prompt": "g" * 100},
        'its "prompt" is empty': {"prompt": " ", "ID": "blank"},
        "max_tokens must be a whole number": {"max_tokens": "many"},
        "n must be a whole number": {"n": True},
        "temperature must be": {"temperature": float("nan")},
        "seed must be from": {"seed": 2**70},
        "logit_bias must map": {"logit_bias": {"a": 1}},
        "list(logit_bias)[0] must be from": {"logit_bias": {"999": 1}},
        "stop_token_ids[0] must be from": {"stop_token_ids": [999]},
        "stop_strings must be": {"stop": [1]},
        "not valid Unicode": {"stop": "\ud800"},
        "more than max_tokens": {"min_tokens": 99},
        "both max_tokens and max_new_tokens": {"max_tokens": 1, "max_new_tokens": 2},
        "top_logprobs needs logprobs": {"logprobs": False, "top_logprobs": 2},
        "response_format must have": {"response_format": {"type": "grammar"}},
        "tool_choice cannot": {"tool_choice": "required"},
        "tools cannot": {"tools": [{"name": "f"}]},
        "best_of cannot": {"best_of": 3},
        "reasoning_effort cannot": {"body": {"prompt": "a", "reasoning_effort": "high"}},
    }
    save(["a", *({"prompt": "a"} | record for record in bad.values()), {"prompt": "a", "best_of": 1, "answer": 7}])
    for _ in ("new", "resumed"):
        status, _, err = generate()
        assert status == 1 and f"{len(bad)} of {len(bad) + 2} prompts failed" in err
    first, *failed, last = strictly(Path("out.jsonl").read_text())
    assert first["text"] == last["text"] == python("a")[0].text and failed[1]["id"] == "blank"
    for line, (message, record) in enumerate(zip(bad, failed, strict=True), 2):
        assert record["error"].startswith(f"in.jsonl, line {line}: ") and message in record["error"]
        assert record["text"] is record["finish_reason"] is None


def test_a_bad_flag_is_no_records_fault(generate):
    save(WORDS)
    status, _, err = generate("--logit-bias", "999=1")
    assert status == 1 and "the options: list(logit_bias)" in err and not Path("out.jsonl").read_text()
    assert "--logprobs needs --output" in generate("--logprobs", 1, output=())[2]
    save([{"prompt": "a", "logprobs": True}])
    assert "logprobs need --output" in generate(output=())[2]


def test_records_that_expect_sampling_are_told_once_that_there_is_none(generate):
    save([{"prompt": "a", "n": 2, "temperature": 0}, "a", {"prompt": "a", "n": 2}, {"prompt": "a", "top_p": 0.5}])
    err = generate(output=())[2]
    assert err.count("greedy") == 1 and "line 3 has no temperature" in err
    assert "greedy" not in generate("--temperature", 1, output=())[2]


def test_an_answer_ends_with_the_context(answers):
    (record,) = answers(["g" * 55], "--ignore-eos")
    assert (record["prompt_tokens"], record["completion_tokens"], record["finish_reason"]) == (58, 6, "length")


@pytest.mark.parametrize("drafter", ["auto", "a model"])
def test_nan_logits_cost_only_their_own_answers(answers, folder, drafter):
    poisoned, path = transformers.AutoModelForCausalLM.from_pretrained(folder), shutil.copytree(folder, "poisoned")
    poisoned.model.embed_tokens.weight.data[LETTERS.index("s")] = torch.nan
    poisoned.save_pretrained(path)
    words = [*WORDS[:5], "s", *WORDS[5:]]
    flags = [*SAMPLED, "--ignore-eos", "--batch-size", 4, "--drafter", "auto" if drafter == "auto" else folder]
    clean, got = answers(words, *flags), answers(words, *flags, "--model", path, status=1)
    for word, expected, record in zip(words, clean, got, strict=True):
        if "s" in word + expected["text"][:-1]:
            assert "hold a NaN" in record["error"] and record["text"] is None
        else:
            assert record["text"] == expected["text"]
    assert 2 <= sum(bool(record["error"]) for record in got) <= len(words) - 4


def test_a_seeded_job_gives_one_file_whatever_the_batch_and_wherever_it_was_killed(generate, model, tokenizer):
    save([{"prompt": word, "n": 1 + number % 3} for number, word in enumerate(WORDS)])
    assert generate(*SAMPLED, "--batch-size", 1, "--drafter", "none")[0] == 0
    whole = (path := Path("out.jsonl")).read_bytes()
    prompts = [tokenizer.encode(f"<{word}|>") for word in WORDS]
    results = Decoder(model, tokenizer=tokenizer).generate(prompts, LENGTH, temperature=1.5, seed=3)
    assert [record["text"] for record in strictly(whole.decode())] == [result.text for result in results]
    end = whole.index(b"\n", len(whole) // 2)
    for batch_size, length in enumerate([0, 5, 45, 100, end - 1, end, end + 1, end + 2, len(whole) - 1, len(whole)], 2):
        path.write_bytes(whole[:length])
        assert generate(*SAMPLED, "--batch-size", batch_size)[0] == 0
        assert path.read_bytes() == whole, length


def test_a_resumed_job_keeps_its_unseeded_answers_and_may_move_and_grow(generate, folder, monkeypatch):
    save(WORDS[:4])
    generate("--temperature", 2)
    before = Path("out.jsonl").read_text()
    Path("words").write_text("\n".join(WORDS))
    with Path("words").open() as words:
        monkeypatch.setattr(sys, "stdin", words)
        status, _, err = generate("--temperature", 2, "--prompts", "-", "--model", shutil.copytree(folder, "moved"))
    after = Path("out.jsonl").read_text()
    assert status == 0 and "wrote 8 records" in err
    assert after.startswith(before) and [record["index"] for record in strictly(after)] == [*range(12)]


def test_zeros_that_a_power_cut_left_are_dropped(generate):
    save(WORDS[:3])
    generate()
    whole = Path("out.jsonl").read_bytes()
    for cut in (whole.index(b"\n"), whole.index(b"\n") + 1, whole.index(b"\n") + 9, len(whole) - 9):
        Path("out.jsonl").write_bytes(whole[:cut] + bytes(99))
        assert generate()[0] == 0 and Path("out.jsonl").read_bytes() == whole


def test_a_program_may_wait_for_each_answer_before_it_asks_again(generate, monkeypatch):
    reading, writing = os.pipe()
    write, unasked = answer_file.AnswerFile.write, WORDS[:3]

    def ask():
        os.write(writing, json.dumps({"prompt": unasked.pop()}).encode() + b"\n") if unasked else os.close(writing)

    class Impatient(io.FileIO):
        def readinto(self, buffer):
            assert select.select([self], [], [], 0)[0], "it would wait for ever"
            return super().readinto(buffer)

    monkeypatch.setattr(answer_file.AnswerFile, "write", lambda *given: write(*given) or ask())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(Impatient(reading))))
    ask()
    assert generate("--prompts", "-")[0] == 0 and len(strictly(Path("out.jsonl").read_text())) == 3


def test_another_jobs_file_is_left_as_it_is(generate, folder):
    def refuses(message, content, *flags):
        path.write_bytes(content)
        status, _, err = generate(*flags)
        assert status == 1 and message in err and path.read_bytes() == content

    save(WORDS[:3])
    generate()
    lines = (path := Path("out.jsonl")).read_bytes().splitlines(keepends=True)
    torn = b"".join(lines)[:-9]
    for flags in (["--seed", 1], ["--system", "a"], ["--raw"], ["--max-new-tokens", 5], ["--ignore-eos"]):
        refuses("line 1 was made with other flags", torn, *flags)
    refuses("line 1 was made with other flags", torn, "--weights", "int8")
    tiny(seed=1, **CONFIG).save_pretrained(trained := shutil.copytree(folder, "trained"))
    refuses("line 1 came from another model", torn, "--model", trained)
    refuses("line 1 is damaged", lines[0][:-9], "--raw")
    refuses("line 2 is damaged", lines[0] + lines[1][:-9] + lines[2])
    refuses("line 2 answers another prompt", lines[0] + lines[2])
    for content in (b"notes", b"\n", b'{"text": "a"}\n', lines[0] + b"notes", lines[0].replace(b": 1,", b": 2,", 1)):
        refuses("is not from this release", content)
    for changed in ("b", {"prompt": WORDS[1], "seed": 1}, {"prompt": WORDS[1], "id": 1}):
        save([WORDS[0], changed, WORDS[2]])
        refuses("line 2 answers another prompt than in.jsonl, line 2", torn)
    save(WORDS[:1])
    refuses("line 2 is past the last", torn)
    with path.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        refuses("is being written by another run", b"")
    os.symlink("in.jsonl", "link.jsonl")
    assert "holds the prompts" in generate("--output", "link.jsonl")[2]


def test_a_full_disk_leaves_whole_lines(generate, monkeypatch):
    def write(descriptor, data, write=os.write):
        if os.fstat(descriptor).st_size > 500:
            raise OSError(28, "No space left on device")
        return write(descriptor, data[:7])

    save(WORDS)
    monkeypatch.setattr(answer_file.os, "write", write)
    status, _, err = generate()
    assert status == 1 and "No space left on device: 'out.jsonl'" in err
    assert [record["index"] for record in strictly(Path("out.jsonl").read_text())] == [0, 1]


def test_a_damaged_file_is_refused_early_or_else_answered_up_to_the_damage(generate, monkeypatch):
    Path("in.jsonl").write_text('"a"\n' * 12 + '{"prompt": \n"b"\n')
    status, _, err = generate()
    assert status == 1 and "line 13 is not JSON" in err and not Path("out.jsonl").exists()
    monkeypatch.setattr(job, "COUNTING_SECONDS", -1)
    status, _, err = generate()
    assert status == 1 and "line 13 is not JSON" in err and len(strictly(Path("out.jsonl").read_text())) == 12


def test_a_slow_first_answer_holds_back_few_and_samples_share_a_prefill(answers, monkeypatch):
    admitted, written, admit, write = [], [], Decoder.admit, answer_file.AnswerFile.write
    monkeypatch.setattr(job, "BATCHES_AHEAD", 2)
    monkeypatch.setattr(Decoder, "admit", lambda *a, **k: admitted.append(admit(*a, **k)) or admitted[-1])
    monkeypatch.setattr(answer_file.AnswerFile, "write", lambda *a: written.append(len(admitted)) or write(*a))
    quick = [{"prompt": "b", "max_tokens": 1}] * 30
    records = [{"prompt": "a", "max_tokens": 40}, *quick, {"prompt": "c"}, {"prompt": "d", "n": 3}]
    assert len(answers(records, "--batch-size", 3, "--drafter", "none", "--ignore-eos")) == 33
    assert written[0] == 1 + 2 * 3 + 1  # the check of the flags, two batches, and the one that waits
    assert [request.result.cached_tokens for request in admitted[-1]] == [0, 4, 4]


def test_the_screen_tells_answers_apart_and_shows_no_part_of_a_stop_string(generate, answers):
    flags = [*SAMPLED, "--ignore-eos", "--logit-bias", f"{END}=-inf", "-n", 2]
    texts = [record["text"] for record in answers(WORDS, *flags)]
    records = [{"id": word, "prompt": word, "stop": text[3:8]} for word, text in zip(WORDS, texts, strict=True)]
    expected = answers(records, *flags)
    assert all(record["stop_reason"] == text[3:8] for record, text in zip(expected, texts, strict=True))
    shown = "".join(
        f"==> prompt {record['index'] + 1}, id {record['id']}, sample {number} <==\n{text}\n"
        for record in expected
        for number, text in enumerate(texts_of(record), 1)
    )
    for more in ([], ["--batch-size", 5]):
        assert generate(*flags, *more, output=())[:2] == (0, shown)
