"""A few of each kind. `python -m bench.architectures` runs every type."""

import contextlib
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import specops
from bench.architectures import PAGE, RIGHT, OffTheFirstBranch, verdict
from bench.tiny_models import CAUSAL_TYPES, tiny_model, tiny_multimodal
from python_tests.decoding.models import greedy, tiny, tokens_of, transformers
from python_tests.ops.test_torch import DEVICES

ATTENTION = (
    "gpt_oss llama4_text gemma3_text gemma4_text deepseek_v3 granitemoe mixtral phi3 ministral3 opt longcat_flash"
)
HYBRIDS = "qwen3_5_text qwen3_5_moe_text granitemoehybrid nemotron_h falcon_h1 lfm2 jamba kimi_linear"
PROMPT = [*range(20, 45)]


def listed(result):
    return re.findall(
        r"`(\S+)`", "".join(re.findall(rf"^\| (?:refused: )?{re.escape(result)} \|.*", PAGE.read_text(), re.M))
    )


@pytest.mark.parametrize("model_type", [*ATTENTION.split(), *HYBRIDS.split()])
def test_it_gives_the_tokens_of_transformers(model_type):
    assert verdict(tiny_model(model_type)) == RIGHT and model_type in listed(RIGHT)


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("model_type", [*ATTENTION.split(), *HYBRIDS.split()])
def test_on_a_gpu_it_gives_those_tokens_and_is_admitted_in_16_bits(model_type, device):
    expected = greedy(model := tiny_model(model_type).to(device), PROMPT, 20)
    assert tokens_of(specops.Decoder(model, OffTheFirstBranch([expected])).generate([PROMPT], 20)) == [expected]
    assert len(specops.Decoder(model.bfloat16()).generate([PROMPT], 20)[0].tokens) == 20


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen2_5_vl", "mistral3", "gemma4", "llama4"])
def test_a_multimodal_checkpoint_takes_text(model_type):
    assert verdict(model := tiny_multimodal(model_type)) == RIGHT
    ids = torch.tensor([[0, 0, *PROMPT[2:]], PROMPT])
    inputs = dict(input_ids=ids, attention_mask=(ids > 0).long(), max_new_tokens=9)
    if model_type in ("qwen3_5", "qwen2_5_vl", "gemma4"):  # as their processors give
        inputs["mm_token_type_ids"] = torch.zeros_like(ids)
    assert torch.equal(model.float().generate(**inputs, custom_generate=specops.generate), model.generate(**inputs))


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("deepseek_v32", "cache.update_compressed_states"),  # an indexer that picks every key of a short text
        ("bloom", "code of its own"),
        ("inkling_text", "takes position_bias"),
        ("kolibri1_1", "mask is changed"),
        ("moshi", "cache follows sliding_window"),
        ("recurrent_gemma", "does not give the logits of its own forward"),
        ("zamba", "a recurrence that our scans do not compute"),
    ],
)
def test_the_rest_are_refused_with_the_reason(model_type, reason):
    found = verdict(tiny_model(model_type))
    assert reason in found and model_type in listed(found)


def test_the_table_has_every_type():
    text = PAGE.read_text().partition("### AutoModelForCausalLM")[2].partition("###")[0]
    assert sorted(re.findall(r"`(\S+)`", text)) == sorted(CAUSAL_TYPES)


def test_what_shows_only_in_a_long_text_is_found_at_admission(monkeypatch):
    layers = specops.Session(tiny_model("llama4_text", attention_chunk_size=8192)).architecture.layers
    assert [layer.chunk for layer in layers] == [8192, 0] * 2
    model = tiny()  # with a rotary switch of a kind that we do not know
    model.model.rotary_emb.register_forward_pre_hook(
        lambda module, args, given: (
            args,
            {"position_ids": given["position_ids"] * (1 + (given["position_ids"].max() > 9999))},
        ),
        with_kwargs=True,
    )
    with pytest.raises(ValueError, match="does not give the logits of its own forward"):
        specops.Session(model)
    transformers.AttentionInterface.register("sparse", transformers.AttentionInterface()["sdpa"])
    (model := tiny()).config._attn_implementation = "sparse"
    with pytest.raises(ValueError, match="attn_implementation='sparse'"):
        specops.Session(model)


@pytest.mark.parametrize("model_type", ["olmoe", "granitemoehybrid", "ernie4_5_moe"])
def test_a_probe_in_16_bits_allows_rounding_but_no_slight_mixing_of_rows(model_type, monkeypatch):
    """As on a GPU, where nothing is widened to float32."""
    monkeypatch.setattr("specops.runtime.runner.in_float32", lambda device: contextlib.nullcontext())
    monkeypatch.setattr("specops.runtime.runner.experts", transformers.integrations.moe.batched_mm_experts_forward)
    monkeypatch.setattr("specops.runtime.admission._is_float32", lambda runner: False)
    model = tiny_model(model_type).bfloat16()
    assert specops.Session(model).architecture.is_proven

    def steered(rows, own=model.lm_head.forward):
        return own(torch.cat([rows[:, :-1], 1.05 * rows[:, -1:]], 1))

    model.lm_head.forward = steered
    with pytest.raises(ValueError, match="does not give the logits of its own forward"):
        specops.Session(model)


def test_the_weights_that_a_tree_reads_grow_with_the_experts_that_it_touches():
    assert specops.Session(tiny()).architecture.weights_read(64) == 1
    model = tiny_model("granitemoe", num_local_experts=8, tie_word_embeddings=False)
    read = specops.Session(model).architecture.weights_read
    whole = sum(weight.numel() for name, weight in model.named_parameters() if "embed" not in name)
    experts = sum(weight.numel() for name, weight in model.named_parameters() if "experts" in name)
    assert 1 == read(1) < read(2) < read(8) < read(4096) == pytest.approx(whole / (whole - experts * 6 / 8))


def cached_shapes(model):
    (session := specops.Session(model)).sync({0: PROMPT})
    return [tuple(cache.shape[2:]) for cache in session.cache.tensors()]


def test_shared_and_latent_caches_are_stored_once():
    assert len(cached_shapes(tiny_model("gemma4_text"))) == 2 * 4  # of 6 layers
    model = tiny_model("deepseek_v3")
    assert cached_shapes(model) == [(1, 16 + 8)] * 4
    model.model.layers[3].self_attn.kv_b_proj.register_forward_hook(lambda module, inputs, output: output.tanh())
    assert cached_shapes(model)[3:] == [(4, 16 + 8), (4, 24)] and verdict(model) == RIGHT


@pytest.mark.parametrize("model_type", ["granitemoe", "gpt_oss", "llama4_text", "nemotron_h", "deepseek_v3", "gpt2"])
def test_no_matrix_is_copied(model_type):
    model, copied = tiny_model(model_type).bfloat16(), []
    large = {each.untyped_storage().data_ptr(): name for name, each in model.named_parameters() if each.numel() > 1024}

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            result = op(*args, **kwargs or {})
            if (
                op.namespace == "aten"
                and isinstance(result, torch.Tensor)
                and args
                and isinstance(args[0], torch.Tensor)
            ):
                source, made = (each.untyped_storage().data_ptr() for each in (args[0], result))
                if source in large and made != source and result.numel() > 1024:
                    copied.append(large[source])
            return result

    with Copies():
        specops.Decoder(model).generate([PROMPT[:5]], 3)
    assert not copied


@pytest.mark.parametrize("model_type", ["gpt_oss", "llama4_text", "gemma4_text", "gemma3n_text", "deepseek_v3"])
def test_the_drafters_that_are_made_of_the_target_run_or_are_refused(model_type):
    expected = greedy(model := tiny_model(model_type), PROMPT, 9)
    drafters = specops.drafters
    for make in (drafters.recent_keys, drafters.attended_keys, drafters.dynamic_exit, specops.dream.DreamDrafter):
        try:
            drafter = make(model)
        except ValueError as error:
            assert make is drafters.dynamic_exit and "cannot be skipped" in str(error)
        else:
            assert tokens_of(specops.Decoder(model, drafter).generate([PROMPT], 9)) == [expected]
