import collections
import gzip
import json
import os
import shutil
import sys
import tracemalloc

import pytest

import specops
from python_tests.decoding.models import byte_tokenizer, greedy, tokenizer_of, transformers
from specops.cli import corpus, records
from specops.cli.main import main

TEXT = "The café's  cat\n\nsat on “the” mat.\n"


@pytest.fixture
def vocab(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, model=folder):
        capsys.readouterr()
        return main(["vocab", "--model", model, "--output", "out.json", *map(str, arguments)]), *capsys.readouterr()

    return run


def counted(path):
    saved = json.loads(path.read_text())
    return {token: count for token, count in zip(saved["tokens"], saved["counts"], strict=True) if count}


def test_tokens_are_ranked_after_the_special_ones_and_coverage_is_reported(vocab, tmp_path):
    tokenizer = tokenizer_of(list("abcdefgh"))
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.add_tokens(["<tool>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "a.txt").write_text("ccccceeb")
    (tmp_path / "b.jsonl").write_text('{"id": "aaaa", "text": "ee"}')
    status, out, _ = vocab("a.txt", "b.jsonl", "--size", 4, model="tokenizer")
    assert status == 0
    assert out.splitlines() == [
        "10 tokens counted, 3 different ones of 10. Wrote out.json",
        "     size  coverage",
        "        4    90.00%  (the file's size)",
        "       10   100.00%",
    ]
    assert specops.load_vocab("out.json", tokenizer).tolist() == [8, 9, 2, 4]
    assert specops.load_vocab("out.json", tokenizer, 7).tolist() == [8, 9, 2, 4, 1, 0, 3]
    assert "from 2, which keeps the special tokens" in vocab("a.txt", "--size", 1, model="tokenizer")[2]


def test_a_models_own_answers_are_counted(vocab, tmp_path, folder, tokenizer):
    prompts = [f"Hi {number}" for number in range(18)]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    assert vocab("--prompts", "prompts.txt", "--max-new-tokens", 4, "--temperature", 0)[0] == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    answers = [token for prompt in prompts for token in greedy(model, tokenizer.encode(f"<{prompt}>"), 4)]
    assert counted(tmp_path / "out.json") == collections.Counter(answers)


def test_a_ranking_serves_a_model_whose_tokenizer_has_a_special_token_more(vocab, tmp_path, folder):
    shutil.copytree(folder, "model")
    byte_tokenizer(extra_special_tokens=["<more>"]).save_pretrained("model")
    (tmp_path / "a.txt").write_text(TEXT)
    assert vocab("a.txt", model="model")[0] == 0
    assert main(["generate", "Hi", "--model=model", "--drafter=model", "--vocab=out.json", "--max-new-tokens=3"]) == 0


def test_a_terminal_gets_a_progress_bar(vocab, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text(TEXT)
    assert "counting" not in vocab("a.txt")[2]
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "counting:   0%|" in vocab("a.txt")[2]


HALVES = TEXT[:17], TEXT[17:]
RECORDS = [{"id": "x", "text": half} for half in HALVES]
LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
FORMS = {
    "clean.txt": TEXT.encode(),
    "windows.txt": TEXT.replace("\n", "\r\n").encode("utf-8-sig") + b"\x1a",
    "utf16.txt": TEXT.encode("utf-16"),
    "zipped.txt.gz": gzip.compress(TEXT.encode()),
    "lines.jsonl": LINES.encode(),
    "unnamed": f"\n{LINES}\n\n".replace("\n", "\r\n\r\n").encode("utf-16"),
    "strings.JSONL.gz": gzip.compress("\n".join(map(json.dumps, HALVES)).encode()),
    "table.csv": ("id;Text\r\n" + '1;"' + TEXT + '"\r\n').encode("utf-8-sig"),
    "list.json": json.dumps(RECORDS, indent=2).encode(),
    "chat.jsonl": json.dumps({"messages": [{"role": "user", "content": half} for half in HALVES]}).encode(),
    "sharegpt.json": json.dumps([{"conversations": [{"from": "gpt", "value": half} for half in HALVES]}]).encode(),
    "spec_bench.jsonl": json.dumps({"category": "qa", "turns": HALVES}).encode(),
}


def read(path, fields=None):
    with corpus.open_corpus(path, fields) as reader:
        yield from corpus.read_corpus(reader)


@pytest.mark.parametrize("piece", [1, 3, 16, 1 << 14])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_text_wherever_it_is_cut(tmp_path, monkeypatch, name, piece):
    monkeypatch.setattr(corpus, "PIECE", piece)
    (tmp_path / name).write_bytes(FORMS[name])
    assert "".join(read(tmp_path / name)) == TEXT


def test_long_text_is_cut_at_the_ends_of_words(tmp_path):
    (tmp_path / "a.txt").write_text("seven  words\n" * 9000)
    pieces = list(read(tmp_path / "a.txt"))
    assert len(pieces) > 5
    assert all(piece.endswith(("seven", "words")) for piece in pieces[:-1])


def test_records_without_text_are_skipped_with_a_notice(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n\n{"text": null}\n{"turns": []}\n"b"')
    assert list(read(tmp_path / "a.jsonl")) == ["a", "b"]
    assert f"skipped 2 of 4 records for having no text, from {tmp_path / 'a.jsonl'}, line 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text", ["| Input | Output |\n|---|---|\n", "input, output = f(x)\n", '["Dune"](dune.md)\n', '"Hi."\nShe left.\n']
)
def test_prose_and_code_are_not_taken_for_records(tmp_path, text):
    (tmp_path / "a").write_text(text)
    assert list(read(tmp_path / "a")) == [text]


def test_a_field_can_be_named(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "no", "body": ["yes \\ud83d"]}')
    assert list(read(tmp_path / "a.jsonl", ["body"])) == ["yes ?"]


@pytest.mark.parametrize(
    ("start", "text", "end"),
    [("", "x", ""), ("[", '{"text": "%s"},', '""]'), ("", '{"text": "%s"}\n', ""), ("id,text\n", "1,%s\n", "")],
    ids=["one word", "a list on one line", "lines", "a table"],
)
def test_memory_does_not_grow_with_the_file(tmp_path, start, text, end):
    text = text.replace("%s", "x" * 2000)
    (tmp_path / "a").write_text(start + text * (8_000_000 // len(text)) + end)
    next(read(tmp_path / "a"))  # so that imports are not counted
    tracemalloc.start()
    total = sum(map(len, read(tmp_path / "a")))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total > 7_000_000 and peak < 500_000


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'"a"\n\n{"text": "b}\n"c"\n', "a.jsonl, line 3 is not JSON"),
        ("a.jsonl", b'"a"\n{"text": "b', "a.jsonl, line 2 is not JSON: Unterminated string"),
        ("a.jsonl", b'{"body": "b"}\n' * 1000 + b"never read", "a.jsonl has no text under text, content"),
        ("a.jsonl", b'{"text": ' + b"[" * 99_999, "nested too deeply"),
        ("a.jsonl", b'"' + b"x" * 300_000 + b'"', "line 1 is over the limit"),
        ("a.txt", b"PAR1\0\0", "a.txt, line 1 is not UTF-8 text"),
        ("a.txt.gz", gzip.compress(b"text")[:-6], "a.txt.gz is damaged or cut short"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "a.json, line 2 is cut short"),
        ("a.json", b'[{"text": "a"}, {"text": "' + b"x" * 300_000 + b'"}]', "a.json, record 2 is over the limit"),
        ("a.csv", b"id,body\n1,b", "a.csv needs a header that names a column of text"),
        ("a.txt", b"one\n" + "Щи".encode("windows-1251"), "a.txt, line 2 is not UTF-8 text: save it as UTF-8"),
        ("a.txt", b"", "the files hold no text"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_named_and_the_earlier_ranking_stays(vocab, tmp_path, monkeypatch, name, data, message):
    monkeypatch.setattr(records, "MAX_RECORD", 200_000)
    (tmp_path / "good.txt").write_text(TEXT)
    vocab("good.txt")
    (tmp_path / name).write_bytes(data)
    before = (tmp_path / "out.json").read_bytes(), sorted(os.listdir())
    status, _, err = vocab(name)
    assert status == 1 and message in err
    assert ((tmp_path / "out.json").read_bytes(), sorted(os.listdir())) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "there is nothing to count"),
        (["a.txt", "missing.txt"], "No such file or directory: 'missing.txt'"),
        (["."], ". is a folder"),
        (["a.txt", "--output", "a.txt"], "a.txt exists and is not a ranking, so it is not replaced"),
        (["a.txt", "--output", "no/out.json"], "no is not a folder that can be written to"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_loads(vocab, tmp_path, arguments, message):
    (tmp_path / "a.txt").write_text(TEXT)
    status, _, err = vocab(*arguments, model="./absent")
    assert status == 1 and message in err
    assert (tmp_path / "a.txt").read_text() == TEXT
