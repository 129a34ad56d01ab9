"""What `load_drafter` reads, and what it refuses."""

import functools
import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

import specops
from python_tests.decoding.models import byte_tokenizer, greedy, tiny, tokens_of
from python_tests.published.blocks import BATCH, layer_fields, saved
from specops.cli.main import main
from specops.dream import DreamDrafter

target = functools.cache(tiny)
PLAIN = dict(speculators_model_type=None, transformer_layer_config=None)


def rewrite(folder, **fields):
    """None takes a field out."""
    config = json.loads((folder / "config.json").read_text()) | fields
    (folder / "config.json").write_text(json.dumps({key: each for key, each in config.items() if each is not None}))


def refusal(folder, model=None, **options):
    with pytest.raises(ValueError) as error:
        specops.load_drafter(folder, model or target(), **options)
    assert str(folder) in str(error.value)
    return str(error.value)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (dict(speculators_model_type="peagle"), "its format is 'peagle'"),
        (dict(PLAIN, architectures=["Gemma4DSparkModel"]), "its format is 'Gemma4DSparkModel'"),
        (dict(PLAIN, architectures=["Own"], auto_map={"AutoModel": "own.Own"}), "Own, whose own code is never run"),
        (dict(PLAIN, architectures=["DFlashDraftModel"], dflash_config=[]), "dflash_config must be a JSON object"),
        (dict(markov_head_type="rnn"), "markov_head_type is 'rnn'"),
        (dict(markov_rank=0), "tensors that its format does not, such as markov_head.markov_w1.weight"),
        (dict(markov_rank=9), "markov_w2.weight must be [61, 9], and is [61, 8]"),
        (dict(speculators_model_type="dflash2"), "lacks the tensor layers.0.attention_conv.base_kernel"),
        (dict(mask_token_id=None), "has no mask_token_id"),
        (dict(mask_token_id=61), "mask_token_id must be from 0 to 60"),
        (dict(block_size=10**9), "block_size must be from 1 to 64"),
        (dict(aux_hidden_state_layer_ids=[0, 3]), "for a target with 3 layers or more, and LlamaForCausalLM has 2"),
        (dict(aux_hidden_state_layer_ids="1"), "must be a list of numbers"),
        (dict(layers=dict(model_type="own")), "no layers of the type 'own'"),
        (dict(layers=dict(rope_parameters=dict(rope_theta=1e4, partial_rotary_factor=0.5))), "is partial"),
        (dict(layers=dict(model_type="mamba")), "its layers have no"),
        (dict(layers=dict(num_hidden_layers=10**9)), "num_hidden_layers must be from 1 to 1024"),
        (dict(layers=dict(hidden_act="gelu")), "only silu"),
        (dict(layers=dict(rms_norm_eps="small")), "config.json is not valid"),
        (dict(layers=dict(rope_parameters=dict(rope_type="dynamic", factor=2.0))), "changes with the length"),
        (dict(layers=dict(rope_parameters=dict(rope_type="own"))), "its rotary embedding is not known"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(fields, cause, tmp_path):
    rewrite(saved(tmp_path, target(), layers=fields.get("layers")), **fields)
    assert cause in refusal(tmp_path)


def test_a_drafter_for_another_target_is_refused(tmp_path):
    saved(tmp_path, target())
    assert "with a vocab_size of 61, and LlamaForCausalLM has 64" in refusal(tmp_path, tiny(vocab_size=64))
    assert "with a hidden_size of 32, and LlamaForCausalLM has 16" in refusal(tmp_path, tiny(hidden_size=16))
    with pytest.raises(ValueError, match="was loaded for another target"):
        specops.Decoder(tiny(num_hidden_layers=3), specops.load_drafter(tmp_path, target())).generate(BATCH, 2)
    fields = layer_fields(target(), architectures=["Qwen3DSparkModel"], target_layer_ids=[0, 1], num_target_layers=36)
    rewrite(tmp_path, **PLAIN, **fields)
    assert "with a num_hidden_layers of 36" in refusal(tmp_path)


def test_no_pickle_and_no_code_is_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    saved(tmp_path, target(), auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Own"})
    (tmp_path / "own.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    torch.save(Marker(), tmp_path / "pytorch_model.bin")
    specops.load_drafter(tmp_path, target())
    (tmp_path / "model.safetensors").unlink()
    assert "pickle" in refusal(tmp_path)
    (tmp_path / "pytorch_model.bin").rename(tmp_path / "model.safetensors")
    assert "is not a safetensors file" in refusal(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_shards_are_read_from_beside_their_index_only(tmp_path):
    whole = specops.load_drafter(saved(tmp_path, target()), target(), tree="best")
    tensors, index = load_file(tmp_path / "model.safetensors"), tmp_path / "model.safetensors.index.json"
    files = {key: f"{number % 2}.safetensors" for number, key in enumerate(tensors)}
    for file in set(files.values()):
        save_file({key: each for key, each in tensors.items() if files[key] == file}, tmp_path / file)
    (tmp_path / "model.safetensors").unlink()
    index.write_text(json.dumps(dict(weight_map=files)))
    assert torch.equal(specops.load_drafter(tmp_path, target(), tree="best").network.fc, whole.network.fc)
    index.write_text(json.dumps(dict(weight_map=files | {"fc.weight": f"../{tmp_path.name}/0.safetensors"})))
    assert "files beside it" in refusal(tmp_path)


def test_a_sharded_drafter_in_the_hubs_cache_needs_no_network(tmp_path, monkeypatch):
    (snapshot := tmp_path / "models--some--drafter/snapshots" / ("0" * 40)).mkdir(parents=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    expected = specops.load_drafter(saved(snapshot, target()), target(), tree="best").network.fc.clone()
    shard = (snapshot / "model.safetensors").rename(snapshot / "0.safetensors")
    index = dict(weight_map=dict.fromkeys(load_file(shard), shard.name))
    (snapshot / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: pytest.fail("it asked the Hub"))
    assert torch.equal(specops.load_drafter("some/drafter", target(), tree="best").network.fc, expected)


def test_a_folder_does_not_take_one_of_our_names_and_needs_a_target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("auto")
    assert specops.Decoder(target()).generate(BATCH[:1], 3)[0].tokens == greedy(target(), BATCH[0], 3)
    with pytest.raises(ValueError, match="'mtp' needs the target here"):
        specops.drafters.retrieval(specops.drafters.Corpus(BATCH), "mtp")
    with pytest.raises(ValueError, match="cannot draft for a draft model"):
        specops.drafters.staged(target(), saved(tmp_path, target()))


def test_a_folder_must_hold_a_config_in_any_of_jsons_encodings(tmp_path):
    assert "is not a folder" in refusal(tmp_path / "absent")
    assert "has no config.json" in refusal(tmp_path)
    text = (config := saved(tmp_path, target()) / "config.json").read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        config.write_text(text.replace(", ", ",\r\n"), encoding)
        assert specops.load_drafter(tmp_path, target()).observed_layers == [0, 2]
    config.write_text(text[:-1])
    assert "is not JSON" in refusal(tmp_path)


@pytest.mark.parametrize("option", [dict(tree="drawn"), dict(nodes=0), dict(weights="fp8"), dict(top_k=65)])
def test_a_bad_option_is_named(option, tmp_path):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        specops.load_drafter(saved(tmp_path, target()), target(), **option)


def test_on_a_cpu_the_default_drafter_is_rounded_and_the_target_is_not(tmp_path):
    def bytes_a_group(decoder):
        return decoder._drafter.drafter.head.weight.shape[2:]

    folder = saved(tmp_path, target())
    assert bytes_a_group(specops.Decoder(target(), folder)) == (34,)
    assert bytes_a_group(specops.Decoder(target(), specops.load_drafter(folder, target(), weights=None))) == ()
    assert specops.Decoder(target(), folder, weights="int4")._drafter.drafter.network.fc.shape[2] == 18
    assert target().lm_head.weight.dtype == torch.float32


def test_a_dream_folder_is_merged_with_lookups(tmp_path):
    DreamDrafter(target()).save(tmp_path)
    drafter = specops.load_drafter(tmp_path, target(), nodes=9)
    results = specops.Decoder(target(), drafter).generate(BATCH, 6)
    assert type(drafter.drafter) is DreamDrafter and len(results[0].history[0].tokens) == 9
    assert tokens_of(results) == [greedy(target(), prompt, 6) for prompt in BATCH]


def test_the_commands_take_a_published_drafter(tmp_path, capsys):
    (model := tiny(vocab_size=256)).save_pretrained(folder := tmp_path / "model")
    byte_tokenizer().save_pretrained(folder)
    flags, texts = ["--model", str(folder), "--max-new-tokens", "6", "--drafter"], []
    for drafter in ("none", saved(tmp_path, model)):
        assert main(["generate", "Hello", *flags, str(drafter)]) == 0
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1]
    (tmp_path / "prompts.txt").write_text("One\nTwo\n")
    assert main(["bench", "--prompts", str(tmp_path / "prompts.txt"), "--seconds", "0", *flags, str(tmp_path)]) == 0
    rewrite(tmp_path, speculators_model_type="peagle")
    assert main(["generate", "Hello", *flags, str(tmp_path)]) and "its format is 'peagle'" in capsys.readouterr().err
