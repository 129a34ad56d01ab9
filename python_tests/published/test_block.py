"""DFlash, DFlash 2 and DSpark. `make peers` compares them with their authors' packages."""

import functools
import json

import pytest
import torch

import specops
from python_tests.decoding.models import Recorder, greedy, paths_of, tiny, tokens_of, transformers
from python_tests.published.blocks import BATCH, BLOCK, Steered, assert_drafts_like, layer_fields, randomise, saved
from python_tests.runtime.test_graphs import decode, device, waits_in_each_step  # noqa: F401
from specops.controllers import Controller, Limits
from specops.drafters.published import layer
from specops.testing import audit

SLIDING = dict(layer_types=["sliding_attention", "full_attention"], use_sliding_window=True, sliding_window=6)
TINIEST = dict(vocab_size=3, hidden_size=8, intermediate_size=8, num_attention_heads=1, num_key_value_heads=1)
HYBRID = dict(
    layer_types=["linear_attention", "full_attention", "linear_attention"], num_hidden_layers=3, head_dim=16,
    linear_num_key_heads=1, linear_num_value_heads=2, linear_key_head_dim=8, linear_value_head_dim=8,
)  # fmt: skip


@functools.cache
def target():
    return tiny(num_hidden_layers=3)


def of_transformers(model):
    """Its DFlash, and that one's forward."""
    fields = layer_fields(model, **SLIDING, block_size=BLOCK, mask_token_id=5, target_layer_ids=[1, 0])
    config = transformers.MuseGlimmerAssistantConfig(**fields, bos_token_id=None, eos_token_id=None, pad_token_id=None)
    assistant = randomise(transformers.MuseGlimmerAssistantModel(config))

    def authors(text, states):
        block = model.get_input_embeddings()(torch.tensor([[text[-1], 5, 5, 5]]))
        cache = transformers.cache_utils.DFlashCache(config=config)
        cache.set_previous_accepted_tokens(len(text) - 1)
        hidden = assistant(block, torch.cat([states[2], states[1]], 2), cache=cache).last_hidden_state[0]
        return hidden, model.lm_head(hidden[1:]).argmax(1).tolist()

    return assistant, authors


def test_it_drafts_as_transformers_dflash_does_unless_a_layer_index_is_off_by_one(tmp_path):
    assistant, authors = of_transformers(target())
    assistant.save_pretrained(tmp_path)
    assert_drafts_like(authors, specops.load_drafter(tmp_path, target(), tree="chain"), target())
    assistant.config.target_layer_ids = [2, 0]
    with pytest.raises(AssertionError, match="Tensor-likes are not close"):
        assert_drafts_like(authors, specops.load_drafter(assistant, target(), tree="chain"), target())


def drafts_of(folder, model=None, **options):
    """The hidden states and the drafts of some steps."""
    model = model or target()
    steered = Steered(specops.load_drafter(folder, model, **{"tree": "best"} | options), [[7] * 9] * 3)
    specops.Decoder(model, steered).generate(BATCH, 6)
    return [hidden for _, hidden, _ in steered.seen], [paths_of(draft) for *_, draft in steered.seen]


def test_deepspecs_format_counts_its_layers_from_the_first_ones_output(tmp_path):
    hidden, paths = drafts_of(saved(tmp_path, target(), aux_hidden_state_layer_ids=[1, 3]))
    fields = layer_fields(target(), architectures=["Qwen3DSparkModel"], target_layer_ids=[0, 2], num_target_layers=3)
    (tmp_path / "config.json").write_text(json.dumps(fields | dict(block_size=BLOCK, mask_token_id=2, markov_rank=8)))
    own, own_paths = drafts_of(tmp_path)
    assert own_paths == paths and all(map(torch.equal, own, hidden))


@pytest.mark.parametrize("kind", ["dspark", "dflash2"])
def test_the_layers_that_a_gpu_runs_equal_the_fused_ones(kind, tmp_path, monkeypatch):
    folder = saved(tmp_path, target(), kind)
    fused, _ = drafts_of(folder)
    monkeypatch.setattr(layer, "is_fused", lambda x: False)
    monkeypatch.setattr(layer.functional, "linear", lambda x, weight, bias: x @ weight.float().T)
    torch.testing.assert_close(drafts_of(folder)[0], fused, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_it_borrows_a_quantised_head_and_can_be_rounded_itself(weights, tmp_path):
    folder, rounded = saved(tmp_path, target(), "dflash"), specops.quantize_model(target(), weights, head=weights)
    hidden, paths = drafts_of(folder, rounded, tree="chain")
    assert [own[0][0] for own in paths if own] == [
        int(rounded.lm_head(rows[1]).argmax()) for rows, own in zip(hidden, paths, strict=True) if own
    ]
    exact, own = torch.cat(drafts_of(folder)[0]), torch.cat(drafts_of(folder, weights=weights)[0])
    assert 0 < (own - exact).norm() / exact.norm() < {"int8": 0.1, "int4": 0.7}[weights]


def test_a_reduced_head_and_a_vocab_leave_only_the_tokens_that_both_have(tmp_path):
    _, paths = drafts_of(saved(tmp_path, target(), rows=[3, 9, 20, 41, 60]), vocab=[1, 9, 41, 60])
    assert {path[-1] for own in paths for path in own} == {9, 41, 60}


@pytest.mark.parametrize("tree", ["merged", "best", "sampled"])
def test_trees_keep_to_their_nodes_and_to_each_requests_depth(tree, tmp_path):
    drafter = Recorder(specops.load_drafter(saved(tmp_path, target(), rows=[*range(6)]), target(), tree=tree, nodes=24))
    limits = Controller(limits=lambda step: Limits(depth=[1 + each.index % 2 for each in step.requests]))
    specops.Decoder(target(), drafter, controller=limits).generate(BATCH[:2], 5, temperature=1.0, seed=0)
    assert [max(map(len, paths_of(draft))) for _, draft in drafter.drafts[:2]] == [1, 2]
    assert max(len(draft.tokens) for _, draft in drafter.drafts) == 23


@pytest.mark.parametrize("tree", ["merged", "best", "chain"])
def test_fixed_trees_leave_a_seeds_text_as_it_is_and_follow_its_noise(tree, tmp_path):
    """At this temperature the noise alone decides, so the drafter must foresee nearly every token."""
    drafter = specops.load_drafter(saved(tmp_path, target()), target(), tree=tree, nodes=5)
    ours, plain = (
        specops.Decoder(target(), each).generate(BATCH, 16, temperature=300.0, seed=4) for each in (drafter, None)
    )
    assert tokens_of(ours) == tokens_of(plain)
    assert sum(result.steps for result in ours) < (15 if tree == "chain" else 27)


@pytest.mark.parametrize(("model_type", "kind"), [("llama", "dspark"), ("qwen3_5_text", "dflash")])
def test_sampled_trees_pass_the_audit(model_type, kind, tmp_path, monkeypatch):
    monkeypatch.setattr("specops.runtime.session.PREFILL_ROWS", {"cpu": 1 << 15})
    model, prompt = tiny(model_type, **TINIEST | (HYBRID if model_type != "llama" else {})), [0, 1, 2, 2, 1]
    drafter = specops.load_drafter(saved(tmp_path, model, kind), model, tree="sampled", nodes=6)

    @functools.cache
    def distribution(text):
        with torch.no_grad():
            return model(torch.tensor([[*prompt, *text]])).logits[0, -1].softmax(0)

    def verifier(step):
        results = specops.Decoder(model, drafter).generate(
            [prompt] * len(step.seeds), 4, temperature=1, seed=step.seeds
        )
        assert all(each.drawn for each in results) and sum(each.steps for each in results) < 2 * len(results)
        assert any(len({*each.history[0].parents}) < len(each.history[0].parents) for each in results)
        return torch.tensor(tokens_of(results))

    options = dict(target=[1] * 3, draft=[1] * 3, law=lambda _, text: distribution(tuple(text)))
    report = audit(verifier, drawn="fixed", parents=[-1], length=4, samples=1000, **options)
    assert report, str(report)


def test_sampled_trees_go_through_qwen3_5s_hybrid_layers(tmp_path):
    """Each token's log-probability depends on the recurrent states that all earlier commits have left."""
    model = tiny("qwen3_5_text", **HYBRID, intermediate_size=48, num_key_value_heads=2)
    drafter = specops.load_drafter(saved(tmp_path, model), model, tree="sampled", nodes=48, top_k=61)
    results = specops.Decoder(model, drafter).generate(BATCH, 14, temperature=3.0, seed=1, logprobs=0)
    paths = [step.path for result in results for step in result.history]
    assert any(len(path) > 2 and path != [*range(len(path))] for path in paths) and results[0].drawn
    for prompt, result in zip(BATCH, results, strict=True):
        logits = model(torch.tensor([prompt + result.tokens])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(1)[range(14), result.tokens]
        torch.testing.assert_close(torch.tensor(result.logprobs), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("kind", "tree"), [("dflash2", "best"), ("dspark", "sampled")])
def test_its_passes_are_graphs_that_draft_as_it_does_eagerly(kind, tree, device, tmp_path):  # noqa: F811
    model = tiny().to(device)
    folder = saved(tmp_path, model, kind, layers=SLIDING)
    ours, eager = (Recorder(specops.load_drafter(folder, model, tree=tree)) for _ in range(2))
    results = decode(specops.Decoder(model, ours), BATCH, 6, temperature=0.8, seed=2)
    assert tokens_of(results) == tokens_of(
        specops.Decoder(model, eager, graphs=False).generate(BATCH, 6, temperature=0.8, seed=2)
    )
    assert [draft.tokens for _, draft in ours.drafts] == [draft.tokens for _, draft in eager.drafts]
    assert ours.drafter.passes.replays >= 4 and not eager.drafter.passes.replays


@pytest.mark.parametrize("tree", ["merged", "sampled"])
def test_a_step_waits_for_the_gpu_once(tree, device, tmp_path):  # noqa: F811
    model = tiny().to(device)
    drafter = specops.load_drafter(saved(tmp_path, model, rows=[*range(3, 50)]), model, tree=tree)
    assert waits_in_each_step(specops.Decoder(model, drafter)) == {1}


def test_a_decoder_takes_a_folder_for_samples_of_one_prompt_and_for_a_conversation(tmp_path):
    decoder, chat = specops.Decoder(target(), str(saved(tmp_path, target()))), specops.Conversation()
    (first,) = decoder.generate(BATCH[1:2], 8, conversation=chat)
    results = decoder.generate([prompt := [*BATCH[1], *first.tokens, 4]], 8, conversation=chat, n=2, temperature=1e-4)
    assert tokens_of(results) == [greedy(target(), prompt, 8)] * 2 and results[0].cached_tokens
