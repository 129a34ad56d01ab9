import json

import pytest

from specops.cli import prompts

TEXTS = ["Où est le café?", "{not JSON} \u201cquoted\u201d"]
FORMS = {
    "a.txt": TEXTS,
    "a.jsonl": [json.dumps(text, ensure_ascii=False) for text in TEXTS],
    "a.JSONL": [json.dumps({"prompt": text}) for text in TEXTS],
    "a.json": json.dumps([TEXTS[0], {"prompt": TEXTS[1]}], indent=2).split("\n"),
    "questions": [json.dumps({"question_id": 1, "turns": [text, "And then?"]}) for text in TEXTS],
}


def read(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    return prompts.read_prompts(tmp_path / name)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, newline):
    text = newline.join(FORMS[name])
    marked = [("\ufeff" + text + newline).encode(f"utf-{kind}") for kind in ("8", "16-le", "16-be", "32-le")]
    for data in (text.encode(), text.encode("windows-1252"), *marked):
        assert read(tmp_path, name, data) == TEXTS


def test_a_guessed_encoding_is_announced(tmp_path, capsys):
    read(tmp_path, "a.txt", "café".encode("windows-1252"))
    assert "read as Windows-1252" in capsys.readouterr().err


def test_a_text_prompt_may_start_with_json(tmp_path):
    assert read(tmp_path, "a.txt", b'{"a": 1} is valid?') == ['{"a": 1} is valid?']


def test_only_newlines_end_a_record(tmp_path):
    assert read(tmp_path, "a.jsonl", '"a\u2028b\\n\x85c"'.encode()) == ["a\u2028b\n\x85c"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "holds no prompts"),
        (b'"a"\r\n\r\n{"prompt": "b', "line 3 is not JSON"),
        (b'{"text": "a"}', "line 1 must be a string"),
        (b'["a",\n3]', "record 2 must be a string"),
        (b'["a",\n"b" "c"]', "line 2 is not JSON"),
        (b'{"turns": []}', "line 1 must be a string"),
        (b'{"prompt": ""}', "line 1 must be a string"),
        (b"[" * 90_000, "line 1 is n"),
        ('"a"'.encode("utf-16-le"), "save it as UTF-8"),
        (b"a" * 100_001, "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, monkeypatch, data, message):
    monkeypatch.setattr(prompts, "MAX_BYTES", 100_000)
    with pytest.raises(ValueError, match=message):
        read(tmp_path, "a.jsonl", data)
