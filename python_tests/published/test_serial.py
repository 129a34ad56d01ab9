"""EAGLE-3, MTP heads, Gemma 4's assistant and Medusa."""

import contextlib
import copy
import functools
import itertools
import json
import shutil
import textwrap

import pytest
import safetensors.torch
import torch

import specops
from python_tests.decoding.models import Recorder, paths_of, tiny, tokens_of, transformers
from python_tests.published import serial_models
from python_tests.published.serial_models import PROMPTS, SHAPE, assert_drafts_as, eagle3, gemma4, llama, medusa, mtp
from python_tests.published.test_block import of_transformers
from python_tests.runtime.test_graphs import device as device
from python_tests.runtime.test_graphs import with_graphs
from specops import load_drafter
from specops.drafters.published.passes import Passes
from specops.runtime.plan import Plan
from specops.testing import audit

SERIAL = {
    "eagle3": eagle3,
    "qwen3.5": lambda folder: mtp(folder, "qwen3_5_text"),
    "qwen3.5 moe": lambda folder: mtp(folder, "qwen3_5_moe_text"),
    "deepseek": lambda folder: mtp(folder, "deepseek_v3"),
    "glm": lambda folder: mtp(folder, "glm4_moe"),
    "gemma4": gemma4,
    "gemma4 unified": lambda folder: gemma4(folder, "gemma4_unified", clustered=False, num_kv_shared_layers=0),
}
KINDS = ["eagle3", "deepseek", "gemma4", "medusa"]


@pytest.fixture(autouse=True)
def short_prefills(monkeypatch):
    monkeypatch.setattr("specops.drafters.published.serial.MOST_UNREAD", 8)
    monkeypatch.setattr("specops.drafters.published.serial.PREFILL_ROWS", {"cpu": 16, "cuda": 16})


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives a format's target, what `load_drafter` takes, and the reference."""

    @functools.cache
    def make(name):
        torch.manual_seed(0)
        return (SERIAL | {"medusa": medusa})[name](tmp_path_factory.mktemp("drafter"))

    return make


@pytest.mark.parametrize("name", SERIAL)
def test_it_gives_the_states_and_the_trees_of_its_reference(name, made):
    target, source, reference = made(name)
    assert_drafts_as(reference, target, load_drafter(source, target, **SHAPE))


@pytest.mark.parametrize(
    "naming",
    [
        lambda entries: {"eagle_aux_hidden_state_layer_ids": entries},
        lambda entries: {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [each - 1 for each in entries]}},
    ],
)
def test_eagle3_reads_the_layers_that_its_config_names_and_one_further_would_show(naming, tmp_path):
    target, folder, reference = eagle3(tmp_path, [1, 3, 6], **naming([1, 3, 6]))
    assert_drafts_as(reference, target, drafter := load_drafter(folder, target, **SHAPE))
    drafter.observed_layers = [1, 4, 6]
    with pytest.raises(AssertionError, match="not close"):
        assert_drafts_as(reference, target, drafter)


@pytest.mark.parametrize(
    "layout", [{}, dict(prefix="medusa_head."), dict(file="medusa_lm_head.safetensors", own_heads=False)]
)
def test_medusa_drafts_the_likeliest_tree_of_its_heads(layout, tmp_path):
    target, folder, reference = medusa(tmp_path, **layout)
    drafter = load_drafter(folder, target, tree="best", nodes=12)
    for output, text, room, draft, _ in serial_models.drafts_of(drafter, target):
        heads = [each.topk(11) for each in reference(output.hidden_states[-1][0, len(text) - 2])]
        choices = [[*zip(each.indices.tolist(), each.values.tolist(), strict=True)] for each in heads]
        paths = (zip(*path, strict=True) for depth in (1, 2, 3) for path in itertools.product(*choices[:depth]))
        scores = {tokens: sum(logprobs) for tokens, logprobs in paths}
        assert room <= 3 or set(paths_of(draft)) == serial_models.best_paths(scores, room, 12)


def test_medusa_ranks_each_request_under_its_own_noise(made):
    def first_trees(*indices):
        drafter = Recorder(load_drafter(made("medusa")[1], llama(), tree="chain"))
        sampling = [specops.SamplingParams(temperature=2.0 + index) for index in indices]
        specops.Decoder(llama(), drafter).generate([PROMPTS[index] for index in indices], 5, sampling, seed=indices)
        return [draft.tokens for _, draft in drafter.drafts[: len(indices)]]

    assert first_trees(0, 1, 2) == first_trees(0) + first_trees(1) + first_trees(2)


@pytest.mark.parametrize(("name", "generator"), [("deepseek", "MTP"), ("gemma4", "SinglePositionMultiToken")])
def test_generate_takes_it_as_transformers_does_and_drafts_the_same(name, generator, made, monkeypatch):
    target, source, _ = made(name)
    if name == "deepseek":  # transformers looks for the head only at the released model's depth
        monkeypatch.setattr(target, "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.2.*"])
        options = {"use_mtp": True}
    else:
        options = {"assistant_model": loaded(source)}
        options["assistant_model"].generation_config.num_assistant_tokens = 4
    generate = functools.partial(target.generate, torch.tensor(PROMPTS[2:]), max_new_tokens=6)
    kind, theirs = getattr(transformers.generation.candidate_generator, f"{generator}CandidateGenerator"), []
    draft = kind.get_candidates
    monkeypatch.setattr(kind, "get_candidates", lambda *args, **more: theirs.append(draft(*args, **more)) or theirs[-1])
    expected = generate(**options)
    chain = Recorder(load_drafter(source, target, tree="chain", depth=1 if name == "deepseek" else 4))
    assert torch.equal(generate(custom_generate=specops.generate, drafter=chain), expected)
    # After a rejection, their assistant also sees the rejected token's key.
    for (text, ours), (ids, _) in [*zip(chain.drafts, theirs[1:], strict=False)][: 4 if name == "deepseek" else 1]:
        assert text + ours.tokens == ids[0].tolist()
    output = generate(custom_generate=specops.generate, return_dict_in_generate=True, **options)
    first = output.generations[0].history[0]
    assert torch.equal(output.sequences, expected) and chain.drafts[0][1].tokens[0] in first.tokens[1:]


def test_generate_takes_a_dflash_assistant_by_its_speculation_type():
    assistant, _ = of_transformers(llama())
    generate = functools.partial(llama().generate, torch.tensor(PROMPTS[2:]), max_new_tokens=6)
    options = dict(assistant_model=assistant, speculation_type="dflash")
    output = generate(custom_generate=specops.generate, return_dict_in_generate=True, **options)
    chain = Recorder(load_drafter(assistant, llama(), tree="chain"))
    assert torch.equal(output.sequences, generate(custom_generate=specops.generate, drafter=chain))
    assert chain.drafts[0][1].tokens[0] in output.generations[0].history[0].tokens[1:]


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(("name", "tree"), [*zip(KINDS, ["merged", "best", "sampled", "best"], strict=True)])
def test_in_graphs_it_drafts_as_it_does_eagerly_and_a_step_waits_once(name, tree, made, device, monkeypatch):
    monkeypatch.setattr("specops.runtime.graphs.ROWS", (32,))
    monkeypatch.setattr("specops.runtime.request.LIKELY_TOKENS", 64)
    target, source, _ = made(name)
    target, runs = copy.deepcopy(target).to(device), []
    for graphs in (False, True):
        drafter = load_drafter(source, target, tree=tree, nodes=5, **{} if name == "medusa" else {"depth": 2})
        decoder = specops.Decoder(target, drafter, graphs=graphs)
        requests = decoder.admit(PROMPTS, 6, temperature=0.7, seed=1)
        with with_graphs(device) if graphs else contextlib.nullcontext([]) as waited:
            counts = [len(waited) for request, _ in decoder.run(requests) if request.index == 0]
        runs.append([[step[:4] for step in request.result.history] for request in requests])
    passes = getattr(drafter, "drafter", drafter).passes
    assert runs[0] == runs[1] and passes.replays >= 4 and not passes.eager
    assert counts[3] - counts[2] == counts[2] - counts[1] == 1


def test_a_pass_that_waits_for_the_gpu_runs_eagerly():
    passes = Passes(torch.device("cpu"))
    passes.start([9], use_graphs=True)
    plan = Plan.of(passes.cache, {0: ([5], [-1])}, [0], 9)

    def waiting(plan, rows):
        return rows * rows.max().item()

    with with_graphs("cpu"):
        assert [passes.run(waiting, plan, torch.tensor([value])).item() for value in (2.0, 3.0)] == [4, 9]
    assert "waits for the GPU" in passes.eager[waiting] and not passes.replays


@pytest.mark.parametrize("name", KINDS)
def test_16_bit_and_rounded_weights_draft_nearly_the_same(name, made):
    target, source, _ = made(name)
    firsts, narrow = [], copy.deepcopy(target).bfloat16()
    for model, weights in [(copy.deepcopy(narrow).float(), None), (narrow, "int8")]:
        drafter = Recorder(load_drafter(source, model, tree="best", nodes=6, weights=weights))
        specops.Decoder(model, drafter).generate(PROMPTS, 3)
        firsts.append({(len(text), path) for text, draft in drafter.drafts[:3] for path in paths_of(draft)})
    assert len(firsts[0] & firsts[1]) >= 12


def test_sampled_trees_pass_the_audit(tmp_path, monkeypatch):
    monkeypatch.setattr("specops.runtime.session.PREFILL_ROWS", {"cpu": 1 << 15})
    sizes = dict(vocab_size=3, hidden_size=8, intermediate_size=8, num_attention_heads=1, num_key_value_heads=1)
    target, small = tiny(**sizes).requires_grad_(False), tiny(seed=1, num_hidden_layers=1, **sizes)
    tensors = small.model.state_dict() | {"fc.weight": torch.randn(8, 8), "layers.0.hidden_norm.weight": torch.ones(8)}
    tensors |= {f"layers.0.self_attn.{part}_proj.weight": torch.randn(16, 16) / 4 for part in "qkv"}
    tensors |= {"lm_head.weight": torch.randn(2, 8) / 4, "d2t": torch.tensor([0, 1])}  # it never drafts token 1
    config = small.config.to_diff_dict() | {"draft_vocab_size": 2, "eagle_aux_hidden_state_layer_ids": [1]}
    drafter = load_drafter(serial_models.save(tmp_path, config, tensors), target, tree="sampled", nodes=5)

    def verifier(step):
        results = specops.Decoder(target, drafter).generate(
            [[0, 1]] * len(step.seeds), 4, temperature=1, seed=step.seeds
        )
        assert all(result.drawn for result in results) and sum(result.steps for result in results) < 2.8 * len(results)
        return torch.tensor(tokens_of(results))

    after = functools.cache(lambda text: target(torch.tensor([[0, 1, *text]])).logits[0, -1].softmax(0))
    options = dict(target=[1] * 3, draft=[1] * 3, law=lambda _, text: after(tuple(text)))
    assert (report := audit(verifier, drawn="fixed", parents=[-1], length=4, samples=1000, **options)), str(report)


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("eagle3", dict(hidden_size=16), "for a target with a hidden_size of 32, and LlamaForCausalLM has 16"),
        ("eagle3", dict(vocab_size=70), "for a target with a vocab_size of 61"),
        ("eagle3", dict(num_hidden_layers=2), "a layer that it reads must be from 0"),
        ("medusa", dict(hidden_size=16), r"0.0.linear.weight must be \[16, 16\], and is \[32, 32\]"),
        ("medusa", dict(vocab_size=70), r"0.2.weight must be \[70, 32\]"),
        ("gemma4", dict(hidden_size=64, vocab_size=304), "it is for a Gemma 4, and the target is a llama"),
        ("glm", {}, "the target's files are not at ''"),
    ],
)
def test_a_drafter_for_another_target_is_refused_by_name(name, options, reason, made):
    with pytest.raises(ValueError, match=f"the drafter {made(name)[1]} cannot be loaded: .*{reason}"):
        load_drafter(made(name)[1], tiny(**options))


def test_a_target_without_an_mtp_head_is_refused(tmp_path):
    llama().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{tmp_path} has no MTP head$"):
        specops.Decoder(loaded(tmp_path), "mtp")


@pytest.mark.parametrize(
    ("fc", "cause"),
    [
        (lambda fc: fc.to(torch.float8_e4m3fn), "mtp.fc.weight is F8_E4M3, and quantised"),
        (lambda fc: fc[:3].clone(), "a tensor is misshapen"),
        (lambda fc: None, "it lacks .*eh_proj"),
    ],
)
def test_a_damaged_mtp_head_is_refused_with_the_cause(fc, cause, made, tmp_path):
    shutil.copytree(made("qwen3.5")[0].name_or_path, tmp_path, dirs_exist_ok=True)
    tensors = {key: each.clone() for key, each in safetensors.torch.load_file(tmp_path / "model.safetensors").items()}
    tensors["mtp.fc.weight"] = fc(tensors["mtp.fc.weight"])
    kept = {key: each for key, each in tensors.items() if each is not None}
    safetensors.torch.save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=cause):
        load_drafter("mtp", loaded(tmp_path))


@pytest.mark.parametrize("name", ["deepseek", "gemma4"])
def test_a_target_may_have_adapters_on_its_embeddings_and_head(name, made):
    import peft

    target, source, _ = made(name)
    adapted = peft.get_peft_model(copy.deepcopy(target), peft.LoraConfig(target_modules=["lm_head", "embed_tokens"]))
    plain, drafted = (specops.Decoder(adapted, each).generate(PROMPTS, 4) for each in (None, source))
    assert tokens_of(drafted) == tokens_of(plain)
    with pytest.raises(TypeError, match="which takes no top_k"):
        load_drafter(source, target, top_k=4)


def test_a_pickle_is_refused_with_a_way_to_convert_it_that_works(made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(made("medusa")[1] / "config.json", tmp_path)
    torch.save(safetensors.torch.load_file(made("medusa")[1] / "model.safetensors"), "medusa_lm_head.pt")
    with pytest.raises(ValueError, match="never read") as refusal:
        load_drafter(tmp_path, llama())
    lines = textwrap.dedent(str(refusal.value).partition("\n")[2])
    exec(lines, {"torch": torch, "safetensors": safetensors, "PICKLE": "medusa_lm_head.pt"})
    assert load_drafter(tmp_path, llama(), tree="best").depth == 3


def test_a_variant_that_would_be_drafted_wrongly_is_refused(made, tmp_path):
    folder = made("eagle3")[1]
    config, tensors = (
        json.loads((folder / "config.json").read_text()),
        safetensors.torch.load_file(folder / "model.safetensors"),
    )
    for settings, more, reason in [
        ({}, {"mask_hidden": torch.ones(3)}, "such as mask_hidden"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, {}, "use_aux_hidden_state"),
        ({"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}, {}, "is partial"),
    ]:
        with pytest.raises(ValueError, match=reason):
            load_drafter(serial_models.save(tmp_path, config | settings, tensors | more), llama())
