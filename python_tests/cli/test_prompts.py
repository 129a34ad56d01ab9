"""Files of prompts, as people save them and as data sets ship them."""

import csv
import gzip
import io
import json
import os
import sys
from pathlib import Path

import pytest

from specops.cli import records
from specops.cli.prompts import read_prompts

TEXTS = ["Où est le café, s'il vous plaît?", '{not JSON}; "quoted"']


def table(rows, delimiter=",", **options):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return text.getvalue().splitlines()


ROWS = [["ID", " Prompt ", "Notes"], *([number, text, ""] for number, text in enumerate(TEXTS))]
FORMS = {
    "a.txt": TEXTS,
    "a.jsonl": [json.dumps(text, ensure_ascii=False) for text in TEXTS],
    "a.JSONL": [json.dumps({"prompt": text}) for text in TEXTS],
    "list.json": json.dumps([TEXTS[0], {"prompt": TEXTS[1]}], indent=2).split("\n"),
    "line.json": [json.dumps(TEXTS)],
    "objects.json": [line for text in TEXTS for line in json.dumps({"prompt": text}, indent=2).split("\n")],
    "chats.jsonl": [json.dumps([{"role": "user", "content": text}]) for text in TEXTS],
    "a.csv": table(ROWS),
    "a.tsv": table(ROWS, "\t"),
    "semicolons.csv": ["sep=;", *table(ROWS, ";", quoting=csv.QUOTE_ALL), ";;"],
    "titled.csv": ["Prompt,,", ",,", *table(ROWS)],
    "joined.csv": table([*ROWS[:2], ROWS[0], ROWS[2]]),
    "one column.csv": table([["question"], *zip(TEXTS)], ";"),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(name, data):
        Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return [*read_prompts(Path(name))]

    return read


def texts(prompts):
    return [prompt.text for prompt in prompts]


def said(*turns):
    return [{"role": role, "content": content} for role, content in zip(turns[::2], turns[1::2], strict=True)]


@pytest.mark.parametrize("name", FORMS)
def test_a_file_reads_the_same_however_it_was_saved_and_whatever_its_name(read, name):
    for newline in ("\n", "\r\n", "\r", "\n\n"):
        text = newline.join(FORMS[name])
        marked = [("\ufeff" + text + newline).encode(f"utf-{kind}") for kind in ("8", "16-le", "16-be", "32-le")]
        for data in (text.encode(), *marked):
            assert texts(read(name, data)) == texts(read("unnamed", data)) == TEXTS
            assert texts(read(f"{name}.gz", gzip.compress(data))) == TEXTS


@pytest.mark.parametrize(("name", "pack"), [("a.txt", bytes), ("list.json", gzip.compress), ("a.csv", bytes)])
def test_standard_input_is_read_and_left_open(monkeypatch, name, pack):
    source, sink = os.pipe()
    os.write(sink, pack("\n".join(FORMS[name]).encode()))
    os.close(sink)
    with open(source) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        prompts = [*read_prompts(Path("-"))]
        assert texts(prompts) == TEXTS and prompts[0].place.startswith("standard input, ") and not pipe.closed


def test_prompts_come_before_the_file_is_read_to_its_end(tmp_path):
    (tmp_path / "a.json").write_text("[" + '"Hi",\n' * 50 + "broken")
    assert next(read_prompts(tmp_path / "a.json")).text == "Hi"


@pytest.mark.parametrize(
    "line", ['{"a": 1} is valid?', '["a"] is a list?', "[INST] Hi", "Question, if I may ask", '"Hi", he said']
)
def test_a_line_of_text_may_start_like_something_else(read, line):
    assert texts(read("a", f"{line}\nMore")) == [line, "More"]


@pytest.mark.parametrize("piece", [17, 18, 19, 23, 999])
def test_half_an_emoji_in_a_json_list_is_read_as_in_json_lines(tmp_path, monkeypatch, piece):
    monkeypatch.setattr(records, "PIECE", piece)
    texts = ["\\ud83d\\\ud83d🙂" * 9, "hi \ud83d x", "hi \ud83dA", "\ude00", "\ud83d🙂"]
    (path := tmp_path / "a.json").write_text(json.dumps([{"prompt": text} for text in texts]).replace("A", "\\u0041"))
    with records.open_records(path, []) as reader:
        assert [record.value["prompt"] for record in reader.records()] == texts


def test_a_title_that_has_a_columns_name_is_not_the_header(read):
    table = "Survey,,\nQuestion,Translate these,\nid,prompt,notes\n1,a b c,x\n2,question,y\n"
    assert texts(read("a.csv", table)) == ["a b c", "question"]


def test_only_newlines_end_a_record(read):
    assert texts(read("a.jsonl", '"a\u2028b\\n\x85c"')) == ["a\u2028b\n\x85c"]


def test_a_table_has_cells_of_several_lines_and_options(read):
    rows = [
        ["prompt", "Max Tokens", "temperature", "stop", "logprobs", "type"],
        ["def f():\n    pass\n", "20.0", "0,7", "1", "TRUE", "question"],
        ["B", "1.000", "", '["a", "b"]'],
    ]
    first, second = read("a.csv", "\r\n".join(table(rows, ";")))
    assert (first.text, first.place, second.place) == (rows[1][0], "a.csv, line 2", "a.csv, line 5")
    assert repr(first.options) == repr({"temperature": 0.7, "stop": "1", "max_tokens": 20, "logprobs": True})
    assert second.options == {"stop": ["a", "b"], "max_tokens": "1.000"}  # one or a thousand: not guessed


SHAREGPT = [{"from": who, "value": text} for who, text in zip(["human", "gpt"] * 2, "QARB", strict=True)]
PARTS = [{"type": "text", "text": "Q"}, {"type": "text", "text": "R"}]
SHAPES = {
    "HumanEval": ({"task_id": "T/0", "prompt": "\ndef f():\n", "test": "x"}, "T/0", said("user", "\ndef f():\n"), {}),
    "GSM8K": ({"question": "Q", "answer": "A"}, None, said("user", "Q"), {}),
    "Alpaca": ({"instruction": "Q", "input": "R", "output": "A", "text": "x"}, None, said("user", "Q\n\nR"), {}),
    "Alpaca alone": ({"instruction": "Q", "input": "", "output": "A"}, None, said("user", "Q"), {}),
    "Spec-Bench": ({"question_id": 0, "category": "qa", "turns": ["Q", "R"]}, 0, said("user", "Q"), {}),
    "ShareGPT": ({"id": "a_0", "conversations": SHAREGPT}, "a_0", said("user", "Q", "assistant", "A", "user", "R"), {}),
    "parts": ({"messages": said("user", PARTS, "assistant", None)}, None, said("user", "Q\nR"), {}),
    "options": (
        {"prompt": "Q", "system": "S", "temperature": 0.5, "seed": 2**64 - 1, "top_p": None},
        None, said("system", "S", "user", "Q"), {"temperature": 0.5, "seed": 2**64 - 1},
    ),
    "a batch of chats": (
        {"custom_id": "r", "body": {"model": "m", "messages": said("developer", "S", "user", "Q"), "max_tokens": 9}},
        "r", said("system", "S", "user", "Q"), {"max_tokens": 9},
    ),
    "a batch of responses": (
        {"body": {"instructions": "S", "input": "Q", "text": {"format": {"type": "json_object"}}}},
        None, said("system", "S", "user", "Q"),
        {"response_format": {"type": "json_object", "json_schema": {"type": "json_object"}}},
    ),
}  # fmt: skip


@pytest.mark.parametrize("shape", SHAPES)
def test_the_records_of_public_data_sets(read, shape):
    record, *expected = SHAPES[shape]
    for text in (json.dumps(record), json.dumps([record], indent=4)):
        (prompt,) = read("a", text)
        assert repr([prompt.id, prompt.messages, prompt.options]) == repr(expected)
        assert prompt.category == record.get("category")


def test_conversations_in_which_the_user_says_nothing_are_skipped_with_a_notice(read, capsys):
    prompts = read("a.json", json.dumps([{"conversations": each} for each in (SHAREGPT, [], SHAREGPT[1:2])]))
    assert len(prompts) == 1 and "skipped 2 conversations" in capsys.readouterr().err


def test_images_keep_their_places_in_a_chat(read):
    parts = [PARTS[0], {"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "image"}]
    (prompt,) = read("a", json.dumps({"messages": said("user", parts), "images": ["b.png"]}))
    assert prompt.images == (Path("a.png"), Path("b.png"))
    assert [part["type"] for part in prompt.messages[0]["content"]] == ["text", "image", "image"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", " \n", " holds no prompts"),
        ("a.jsonl", '"a"\r\n\r\n{"prompt": "b', ", line 3 is not JSON"),
        ("a.jsonl", '{"body": "a"}', ", line 1: it has no prompt"),
        ("a.jsonl", '{"turns": []}', ', line 1: its "turns" is empty'),
        ("a.jsonl", '{"prompt": " "}', ', line 1: its "prompt" is empty'),
        ("a.jsonl", '{"messages": [{"role": "|><|system", "content": "a"}]}', ", line 1: a message's role must be"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "audio"}]}]}', ", line 1: a message's cont"),
        ("a.jsonl", '{"url": "/v1/embeddings", "body": {"input": "a"}}', ", line 1: it asks for an embedding"),
        ("a.jsonl", '["a", "b"]\n["c", "d"]', ", line 1: a message must be an object"),
        ("a", '["a",\n3]', ', record 2: its "prompt" must be a string'),
        ("a", '["a",\n"b" "c"]', ", line 2 is not JSON"),
        ("a", '["a",\n"b"', ", line 2 is cut short"),
        ("a", "[{'prompt': 'a'}]", ", line 1 is not JSON"),
        ("a", '["a", 1e99999999999999999999]', ", line 1 has a number that is too long"),
        ("a.json", "[" * 90_000, ", line 1 is nested too deeply"),
        ("a.csv", "One\nTwo", " needs a header"),
        ("a.csv", "1,Why?,maths\n2,How?,question", " needs a header"),
        ("a.csv", "id,prompt\n1,Hello, world", ", line 2 has more cells than the header"),
        ("a.csv", 'id,prompt\n1,"Hello\n2,world', ", line 2 is not a row of a table"),
        ("a.csv", "prompt,Prompt\na,b", ", line 1 has two columns named prompt"),
        ("a.csv", "prompt,text\n,b", ', line 2: its "prompt" is empty'),
        ("a.txt", b"One\n" + "Щи".encode("windows-1251"), ", line 2 is not UTF-8 text: save it as UTF-8"),
        ("a.txt", "é\n".encode() * 9000 + b"caf\xe9", ", line 9001 is not UTF-8"),
        ("a.xlsx", b"PK\3\4\x14\0\0\0", ", line 1 is not UTF-8"),
        ("a.txt", "One".encode("utf-16")[:-1], " is damaged or cut short"),
        ("a.gz", gzip.compress(b"One")[:-3], " is damaged or cut short"),
        ("a.txt", "a\n" + "a" * 100_001, ", line 2 is over the limit"),
    ],
    ids=range(27),
)
def test_a_bad_file_is_refused_with_its_line(read, monkeypatch, name, data, message):
    monkeypatch.setattr(records, "MAX_RECORD", 100_000)
    with pytest.raises(ValueError) as error:
        read(name, data)
    assert str(error.value).startswith(name + message)
