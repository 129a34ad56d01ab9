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
    return [prompt.text for prompt in prompts.read_prompts(tmp_path / name)]


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, newline):
    text = newline.join(FORMS[name])
    marked = [("\ufeff" + text + newline).encode(f"utf-{kind}") for kind in ("8", "16-le", "16-be", "32-le")]
    for data in (text.encode(), *marked):
        assert read(tmp_path, name, data) == TEXTS


def test_a_text_prompt_may_start_with_json(tmp_path):
    assert read(tmp_path, "a.txt", b'{"a": 1} is valid?') == ['{"a": 1} is valid?']


def test_only_newlines_end_a_record(tmp_path):
    assert read(tmp_path, "a.jsonl", '"a\u2028b\\n\x85c"'.encode()) == ["a\u2028b\n\x85c"]
