import json
import os
import pickle

import pytest
import torch

import specops
from python_tests.decoding.models import tokenizer_of
from specops.vocab.ranking import Ranking

# As the first release of the format wrote it. It must open for ever.
VERSION_1 = """{
"format": "specops-vocab",
"version": 1,
"tokenizer": {"name": "", "size": 9, "sha256": "cfead75fd77ee7485500e80725828301a96fe2c47a59d3dbabb4b95b80868323"},
"size": 3,
"special": 1,
"tokens": [8, 5, 2, 0, 1, 3, 4, 6, 7],
"counts": [0, 7, 4, 0, 0, 0, 0, 0, 0]
}
"""
D2T = torch.tensor([1, 1, 3, 5])  # tokens 1, 2, 5 and 8


@pytest.fixture
def tokenizer():
    tokenizer = tokenizer_of(list("abcdefgh"))
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    return tokenizer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "map"


def test_version_1_is_what_is_written(tokenizer, path):
    Ranking.of(torch.tensor([0, 0, 4, 0, 0, 7, 0, 0, 0]), tokenizer, 3).save(path)
    assert path.read_text() == VERSION_1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens(tokenizer, path, encoding):
    path.write_text(VERSION_1, encoding, newline="\r\n")
    assert specops.load_vocab(path, tokenizer).tolist() == [8, 5, 2]


def test_a_tokenizer_of_the_same_size_with_two_ids_swapped_is_refused(path):
    other = tokenizer_of(list("bacdefgh"))
    other.add_special_tokens({"eos_token": "<end>"})
    path.write_text(VERSION_1)
    with pytest.raises(ValueError, match="was made for another tokenizer"):
        specops.load_vocab(path, other)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(version=2), "has format version 2, and this specops reads 1"),
        (dict(format="other"), "is not a file from `specops vocab`"),
        (dict(tokens=[8, 5, 5, 0, 1, 3, 4, 6, 7]), "is damaged"),
        (dict(tokens=[8.0, 5, 2, 0, 1, 3, 4, 6, 7]), "is damaged"),
        (dict(tokenizer=None), "is damaged"),
        (dict(size=10), "the size must be from 1, which keeps the special tokens, to 9, got 10"),
    ],
)
def test_a_damaged_ranking_is_refused(tokenizer, path, change, message):
    path.write_text(json.dumps(json.loads(VERSION_1) | change))
    with pytest.raises(ValueError, match=message):
        specops.load_vocab(path, tokenizer)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_a_token_map_keeps_its_order_and_when_cut_its_special_tokens(tokenizer, path, kind, zipped):
    torch.save(kind([5, 2, 7, 0, 8]), path, _use_new_zipfile_serialization=zipped)
    assert specops.load_vocab(path, tokenizer).tolist() == [5, 2, 7, 0, 8]
    assert specops.load_vocab(str(path), tokenizer, 3).tolist() == [5, 2, 8]


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_eagle_3s_offsets_become_the_token_ids_of_its_head(tokenizer, tmp_path, name):
    from safetensors.torch import save_file

    checkpoint = {"d2t": D2T, "t2d": torch.zeros(16, dtype=torch.bool), "lm_head.weight": torch.eye(4)}
    (torch.save if name.endswith(".bin") else save_file)(checkpoint, tmp_path / name)
    for place in (tmp_path, tmp_path / name):
        token_ids = specops.load_vocab(place, tokenizer)
        assert specops.lm_head_topk(torch.eye(4), torch.eye(4), 1, token_ids=token_ids)[0].tolist() == [
            [1],
            [2],
            [5],
            [8],
        ]
    with pytest.raises(ValueError, match="in order of id and not of frequency"):
        specops.load_vocab(tmp_path, tokenizer, 2)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ([0, 9], "another tokenizer: it has token 9, and this one 9"),
        ({"d2t": D2T, "t2d": torch.zeros(128256, dtype=torch.bool)}, "another tokenizer: one of 128256 tokens"),
        ({"d2t": torch.tensor([3, 0, 1])}, "lists token 3 more than once"),
        ([], "must list from 1 to"),
        ([0.5], "is not a file from"),
        ({"weight": D2T}, "holds no `d2t`"),
    ],
)
def test_a_map_that_does_not_fit_is_refused(tokenizer, path, stored, message):
    torch.save(stored, path)
    with pytest.raises(ValueError, match=message):
        specops.load_vocab(path, tokenizer)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "a.json"])
@pytest.mark.parametrize("data", [b"", b"1, 2, 3", b"PK\x03\x04 cut", VERSION_1[:99].encode()])
def test_any_other_file_is_refused_by_name(tokenizer, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name} is not a"):
        specops.load_vocab(tmp_path / name, tokenizer)


@pytest.mark.parametrize("save", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))])
def test_a_pickle_is_never_run(tokenizer, path, monkeypatch, save):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(path.with_name("ran")),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    save([MakesAFolder()], path)
    with pytest.raises(ValueError, match="it was not run"):
        specops.load_vocab(path, tokenizer)
    assert not path.with_name("ran").exists()


def test_a_token_that_a_map_lists_twice_counts_once(tokenizer, path):
    torch.save([7, 8, 1, 5, 1, 2], path)
    assert specops.load_vocab(path, tokenizer).tolist() == [7, 8, 1, 5, 2]


def test_a_d2t_may_lead_into_as_much_padding_as_gpt_oss_has(tokenizer, path):
    torch.save({"d2t": torch.tensor([2, 1076]), "t2d": torch.zeros(9 + 1069, dtype=torch.bool)}, path)
    assert specops.load_vocab(path, tokenizer).tolist() == [2, 1077]
