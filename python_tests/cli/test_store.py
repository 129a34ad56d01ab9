"""`specops corpus`, and its file."""

import json
import os
import re
import struct
import zlib

import pytest
import torch

from python_tests.decoding.models import byte_tokenizer, tokenizer_of
from specops.cli.main import main
from specops.drafters import Corpus, corpus_file, load_corpus, save_corpus

DOCUMENTS = [[0, 1, 2], [], [0, 2]]
HEADER = {
    "format": "specops-corpus",
    "version": 1,
    "tokenizer": {"name": "", "size": 3, "sha256": "eaad3d466530532800bf414e231c17b483a04ae8cfd0204384d77be5a5001173"},
}


def file_of(tokens=(0, 1, 2, -1, 0, 2, -1), **changes):
    data = json.dumps(HEADER | changes).encode() + b"\n" + struct.pack(f"<{len(tokens)}i", *tokens)
    return data + struct.pack("<I", zlib.crc32(data))


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "out.corpus"


@pytest.fixture
def run(folder, capsys, path):
    def run(command, *arguments):
        capsys.readouterr()
        return main([command, "--model", folder, *map(str, arguments)]), *capsys.readouterr()

    return run


def documents_in(path):
    data = path.read_bytes().partition(b"\n")[2][:-4]
    return [[token for (token,) in struct.iter_unpack("<i", part)] for part in data.split(b"\xff\xff\xff\xff")[:-1]]


def test_version_1_is_written_and_read(path):
    tokenizer = tokenizer_of(list("abc"))
    assert save_corpus(str(path), iter(DOCUMENTS), tokenizer) == 5
    assert path.read_bytes() == file_of()
    loaded, built = (each.candidates([[0]], 5) for each in (load_corpus(str(path), tokenizer), Corpus(DOCUMENTS)))
    assert all(map(torch.equal, loaded, built)) and sorted(loaded[1][0].tolist()) == [-1, 0, 1, 2, 2]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is not a file from `specops corpus`"),
        (b"Some text.\n", "is not a file from `specops corpus`"),
        (b"[" * 100_000, "is not a file from `specops corpus`"),
        (file_of(version=2), "has format version 2, and this specops reads 1"),
        (file_of(tokenizer=None), "is damaged"),
        (file_of(tokenizer={"name": "x", "size": 9, "sha256": ""}), "for another tokenizer: 'x' with 9 tokens"),
        (file_of([]), "is damaged"),
        (file_of([0, 1]), "is damaged"),
        (file_of([-1, -1]), "is damaged"),
        (file_of([0, -2, -1]), "is damaged"),
        (file_of([2**22, -1]), "is damaged"),
        (file_of([0] * 100 + [-1]), "is over the limit of 100 tokens"),
    ],
    ids=range(12),
)
def test_a_wrong_file_is_refused_by_name(path, monkeypatch, data, message):
    monkeypatch.setattr(corpus_file, "MAX_TOKENS", 100)
    path.write_bytes(data)
    with pytest.raises(ValueError, match=f"out.corpus .*{message}"):
        load_corpus(path, tokenizer_of(list("abc")))


def test_no_cut_and_no_changed_byte_goes_unnoticed(path):
    whole, tokenizer = file_of(), tokenizer_of(list("abc"))
    for at in range(len(whole)):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(data)
            with pytest.raises(ValueError, match=re.escape(str(path))):
                load_corpus(path, tokenizer)


def test_a_failed_save_leaves_the_earlier_file_and_no_other(path):
    def interrupted():
        yield [1] * 100_000
        assert path.read_bytes() == file_of()
        raise KeyboardInterrupt

    tokenizer = tokenizer_of(list("abc"))
    path.write_bytes(file_of())
    for documents, error in ((interrupted(), KeyboardInterrupt), ([[1], [-1]], ValueError), ([], ValueError)):
        with pytest.raises(error):
            save_corpus(path, documents, tokenizer)
        assert path.read_bytes() == file_of() and os.listdir() == [path.name]
    with pytest.raises(FileNotFoundError, match=r"'no/such\.corpus'"):
        save_corpus("no/such.corpus", DOCUMENTS, tokenizer)
    with pytest.raises(TypeError, match="tokenizer must be a transformers tokenizer, got str"):
        save_corpus(path, DOCUMENTS, "a name")


def test_saving_replaces_only_a_corpus(path):
    path.write_text("My thesis")
    with pytest.raises(ValueError, match=r"out\.corpus exists and is not a corpus"):
        save_corpus(path, DOCUMENTS, tokenizer_of(list("abc")))
    assert path.read_text() == "My thesis"


def test_control_tokens_in_the_text_stay_text_unless_it_is_raw(run, path):
    tokenizer = byte_tokenizer(eos_token="<end>")
    tokenizer.save_pretrained("tokenizer")
    (path.parent / "a.txt").write_text("a<end>")
    for more, expected in (([], byte_tokenizer().encode("a<end>")), (["--raw"], tokenizer.encode("a<end>"))):
        assert run("corpus", "a.txt", "--model", "tokenizer", "--output", path, *more)[0] == 0
        assert documents_in(path) == [expected]


def test_a_prompt_that_leaves_no_room_for_its_answer_is_refused_or_skipped(run, path):
    (path.parent / "prompts.txt").write_text("Hello\n" + "a" * 595)
    arguments = "corpus", "--prompts", "prompts.txt", "--max-new-tokens", 4, "--output", path
    status, _, err = run(*arguments)
    assert status == 1 and "line 2: it has 597 tokens, and the model's context holds 600" in err and not path.exists()
    status, _, err = run(*arguments, "--skip-refused")
    assert status == 0 and "skipped 1 of 2 prompts" in err and [*map(len, documents_in(path))] == [4]


def test_each_text_is_a_document(run, path, tokenizer):
    (path.parent / "a.txt").write_text("One\r\ntwo")
    (path.parent / "b.jsonl").write_text('{"id": "x", "turns": ["Three", "four"]}')
    for _ in range(2):  # it replaces its own
        assert run("corpus", "a.txt", "b.jsonl", "--output", path)[:2] == (0, f"16 tokens stored. Wrote {path}\n")
    assert documents_in(path) == [tokenizer.encode(text) for text in ("One\ntwo", "Three", "four")]


def test_a_model_drafts_from_its_own_stored_answers(run, path):
    (path.parent / "prompts.txt").write_text("Hello\nGoodbye")
    run("corpus", "--prompts", "prompts.txt", "--max-new-tokens", 21, "--output", path)
    assert list(map(len, documents_in(path))) == [21, 21]
    arguments = "generate", "Hello", "--max-new-tokens", 21, "--temperature", 0.8, "--seed", 0, "--drafter", "none"
    status, out, err = run(*arguments, "--corpus", path)
    assert (status, out) == run(*arguments)[:2] and float(re.search(r"([\d.]+) tokens a step", err)[1]) > 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["corpus", "--output", "out"], "there is nothing to store"),
        (["corpus", "empty.txt", "--output", "out"], "the files hold no text"),
        (["corpus", "a.txt", "bad.jsonl", "--output", "out"], "bad.jsonl, line 1 is not JSON"),
        (["corpus", "a.txt", "--output", "a.txt"], "a.txt exists and is not a corpus, so it is not replaced"),
        (["generate", "Hi", "--corpus", "a.txt"], "a.txt is not a file from `specops corpus`, which makes one"),
        (["generate", "Hi", "--corpus", "a.txt", "--drafter", "recycle"], "cannot take --corpus"),
        (["generate", "Hi", "--weights", "int8", "--drafter", "self"], "pass only one"),
        (["generate", "Hi", "--match", "text", "--drafter", "self"], "--match is for a draft model"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_written(run, path, arguments, message):
    files = {"a.txt": "Text", "empty.txt": "", "bad.jsonl": "{"}
    for name, text in files.items():
        (path.parent / name).write_text(text)
    status, _, err = run(*arguments)
    assert status == 1 and message in err
    assert {each.name: each.read_text() for each in path.parent.iterdir()} == files
