import json
import subprocess
import sys

import pytest
import torch

import specops
from python_tests.decoding.models import greedy, prompts, tiny, tokens_of
from python_tests.decoding.vision_models import ragged_batch, split, tiny_vision
from python_tests.ops.test_torch import DEVICES
from specops.dream import DreamDrafter, _fitting, _online, _storage


def steps_of(results):
    return sum(result.steps for result in results)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_learning_while_decoding_saves_steps_and_keeps_the_text(temperature, device, tmp_path):
    model, (texts, images) = tiny_vision().to(device), split(ragged_batch())
    weights, options = (
        [each.clone() for each in model.parameters()],
        {"images": images, "temperature": temperature, "seed": 0},
    )
    expected = tokens_of(specops.Decoder(model, None).generate(texts, 16, **options))
    drafter = DreamDrafter(model, learning_rate=0.01, learn_every=8)
    runs = [specops.Decoder(model, drafter, share=True).generate(texts, 16, **options) for _ in range(8)]
    drafter.save(tmp_path)
    runs.append(specops.Decoder(model, DreamDrafter(model, tmp_path)).generate(texts, 16, **options))
    assert all(tokens_of(run) == expected for run in runs)
    assert max(map(steps_of, runs[-2:])) < 0.8 * steps_of(runs[0])
    assert all(map(torch.equal, weights, model.parameters()))


@pytest.mark.parametrize("merged", [False, True])
def test_it_learns_from_the_logits_of_the_accepted_paths(merged, monkeypatch):
    model, texts, seen = tiny(), prompts(5, 30, 11), []
    step = _fitting.Fitter.step
    monkeypatch.setattr(_online, "CONTEXT", 6)
    monkeypatch.setattr(_fitting.Fitter, "step", lambda self, *given: seen.extend(given[0]) or step(self, *given))
    drafter = DreamDrafter(model, learning_rate=0.01, learn_every=10, nodes=40, width=6)
    answers = [text + greedy(model, text, 24) for text in texts]
    corpus = specops.drafters.Corpus(answers)
    decoder = specops.Decoder(
        model, specops.drafters.retrieval(corpus, drafter, prune=False) if merged else drafter, share=True
    )
    steps = sum(steps_of(decoder.generate(texts, 24)) for _ in range(3))
    lessons, tokens = sum(len(example.rows) for example in seen), 3 * 3 * 23
    assert steps < tokens - 20 and (steps if merged else tokens - 10) < lessons <= tokens
    for example in seen:
        torch.testing.assert_close(example.logits, model.lm_head(example.features[example.rows]), atol=1e-4, rtol=0)
        assert 0 < example.rows[0] <= 6


def test_requests_may_sit_steps_out_under_a_controller():
    model, texts = tiny(), prompts(5, 9, 2)

    def limits(step):
        return specops.controllers.Limits([len(request.tokens) % 3 for request in step.requests])

    drafter = DreamDrafter(model, learning_rate=0.01, learn_every=4)
    decoder = specops.Decoder(model, drafter, controller=specops.controllers.Controller(limits=limits))
    assert tokens_of(decoder.generate(texts, 20)) == [greedy(model, text, 20) for text in texts]


@pytest.mark.parametrize("model_type", ["gemma2", "gpt2", "qwen3"])
def test_other_targets_keep_their_text_whatever_mode_torch_is_in(model_type):
    model, texts = tiny(model_type).bfloat16(), prompts(5, 20)
    with torch.inference_mode():
        decoder = specops.Decoder(model, DreamDrafter(model, learning_rate=0.01, learn_every=4, vocab=range(30)))
        assert tokens_of(decoder.generate(texts, 12)) == [greedy(model, text, 12) for text in texts]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: DreamDrafter(tiny("bamba")), "needs attention in every layer"),
        (lambda model: DreamDrafter(tiny()), "made for another model"),
        (lambda model: DreamDrafter(model, loss="l2"), "loss must be one of forward_kl"),
        (lambda model: DreamDrafter(model, learning_rate=-1), "learning_rate must be"),
        (lambda model: DreamDrafter(model, learn_every=0), "learn_every must be from 1 to 4096"),
        (lambda model: DreamDrafter(model, match="text"), "takes no match"),
        (lambda model: DreamDrafter(model, "absent"), "absent holds no drafter"),
        (lambda model: specops.drafters.staged(model, DreamDrafter(model)), "cannot draft for a draft model"),
    ],
)
def test_misuse_is_refused(make, message):
    model = tiny()
    with pytest.raises((TypeError, ValueError), match=message):
        specops.Decoder(model, make(model)).generate(prompts(4), 8)


def test_a_drafter_serves_one_batch_at_a_time():
    model = tiny()
    drafter = DreamDrafter(model)
    first, second = (specops.Decoder(model, drafter).stream(prompts(4), 8) for _ in range(2))
    next(first), next(second)
    with pytest.raises(RuntimeError, match="has since started another batch"):
        next(first)


def test_version_1_has_these_fields_and_tensors(tmp_path):
    """Stored drafters depend on all of this, and on what the network computes from it."""
    DreamDrafter(tiny(), vocab=[3, 5]).save(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()) == {
        "format": "specops-dream", "version": 1, "hidden_size": 32, "vocab_size": 61, "heads": 1, "kv_heads": 1,
        "mlp_size": 64, "window": 512, "cross_attention": True, "image_fraction": 0.5,
    }  # fmt: skip
    network, vocab = _storage.load_drafter(tmp_path)
    blocks = [f"{block}.{part}" for block in ("first", "last") for part in ("qkv", "out", "gate_up", "down")]
    names = {
        f"{name}.{part}" for name in (*blocks, "cross.q", "cross.kv", "cross.out", "out") for part in ("weight", "bias")
    }
    assert vocab.tolist() == [3, 5] and {*network.state_dict()} == names | {"mean", "spread"}

    def waves(like, phase):
        return (torch.arange(like.numel(), dtype=torch.float64).square() * 0.37 + phase).sin().float().view_as(like)

    network.load_state_dict(
        {name: 0.2 * waves(each, len(name)) + (name == "spread") for name, each in network.state_dict().items()}
    )
    rows = torch.empty(6, 32)
    predicted, _ = _fitting.predict(network, [_fitting.Example(waves(rows, 1), waves(rows, 2), torch.tensor([5]))])
    assert predicted[0, :3].tolist() == pytest.approx([-0.704, -0.276, 0.232], abs=1e-3)


def rewritten(**fields):
    def rewrite(folder):
        config = json.loads((folder / "config.json").read_text()) | fields
        (folder / "config.json").write_text(json.dumps({name: value for name, value in config.items() if value != ...}))

    return rewrite


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (rewritten(version=2), "has format version 2, and this specops reads 1"),
        (rewritten(format="other"), "is not a specops-dream file"),
        (rewritten(heads=...), "lacks 'heads'"),
        (rewritten(window="9"), "config.json: window must be a whole number"),
        (rewritten(mlp_size=2**22), "does not fit its config.json: size mismatch"),
        (rewritten(cross_attention=False), "does not fit its config.json: Unexpected key"),
        (rewritten(vocab_size=5), "must hold a vocab of token ids below 5"),
        (rewritten(vocab_size=62), "trained for a model with a hidden size of 32 and 62 tokens"),
        (lambda folder: (folder / "config.json").write_text("{"), "is not JSON"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "is damaged"),
        (lambda folder: (folder / "model.safetensors").unlink(), "if its training was stopped"),
    ],
)
def test_a_damaged_folder_is_refused_with_its_cause(damage, message, tmp_path):
    DreamDrafter(tiny()).save(tmp_path)
    damage(tmp_path)
    with pytest.raises(ValueError, match=message):
        DreamDrafter(tiny(), tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_an_editor_saved_is_read(encoding, tmp_path):
    DreamDrafter(tiny()).save(tmp_path)
    config, path = _storage.read_config(tmp_path), tmp_path / "config.json"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert _storage.read_config(tmp_path) == config


def test_saving_replaces_neither_a_model_nor_another_kind_of_drafter(tmp_path):
    tiny().save_pretrained(tmp_path / "model")
    DreamDrafter(tiny(vocab_size=70)).save(tmp_path / "other")
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    for name, message in (("model", "is not a drafter's"), ("other", "vocab_size 70, not 61")):
        with pytest.raises(ValueError, match=message):
            DreamDrafter(tiny()).save(tmp_path / name)
    assert {path: path.read_bytes() for path in tmp_path.glob("*/*")} == before


def test_neither_the_ops_nor_the_loop_import_the_systems_above_them():
    code = "import sys, specops; specops.Decoder, specops.drafters; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "specops.decoding" in modules and not {"specops.dream", "specops.pipeline"} & {*modules}
