"""Models with weights of 8 and 4 bits."""

import copy
import gc
import weakref

import pytest
import torch

import specops
from bench.tiny_models import tiny_model
from python_tests.decoding.models import prompts, tiny, tokens_of
from specops import drafters, reference
from specops.dream import DreamDrafter
from specops.runtime.architecture import FUSED_TYPES
from specops.runtime.quantized_layers import QuantizedLinear

WIDE = dict(hidden_size=128, intermediate_size=200, head_dim=32, initializer_range=0.1)


def logits_of(model, prompt):
    with torch.no_grad():
        return model(torch.tensor([prompt])).logits[0].float()


def distance(one, other):
    return float((one - other).norm() / other.norm())


@pytest.mark.parametrize("model_type", [*FUSED_TYPES, "gemma2", "gpt2", "mamba", "mamba2"])
def test_the_rounded_model_is_near_the_model_and_our_pass_near_its_own(model_type):
    model, (prompt,) = tiny(model_type, initializer_range=0.1), prompts(12)
    expected = logits_of(model, prompt)
    for weights, least, most in [("int8", 1e-4, 0.03), ("int4", 0.01, 0.3)]:
        rounded = specops.quantize_model(model, weights)
        own, session = logits_of(rounded, prompt), specops.Session(rounded)
        assert least < distance(own, expected) < most
        assert bool(session.runner.bare) == (model_type in FUSED_TYPES)
        assert distance(session.forward({0: specops.Draft(prompt)}).logits, own) < 0.03
        assert all(cache.dtype == torch.bfloat16 for cache in session.cache.tensors())
        session.cache.layers = {
            at: tuple(map(torch.Tensor.float, caches)) for at, caches in session.cache.layers.items()
        }
        assert distance(session.forward({0: specops.Draft(prompt)}).logits, own) < 0.005


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_token_has_the_same_logits_to_the_bit_in_any_tree_or_batch(weights):
    rounded, (prompt, other) = specops.quantize_model(tiny("qwen3", **WIDE).bfloat16(), weights), prompts(150, 9)
    plain, tree = specops.Session(rounded), specops.Session(rounded)
    expected = torch.cat([plain.sync({0: prompt[:end]}).logits for end in range(141, 151)])
    tree.sync({0: prompt[:140], 1: other})
    tokens = [token for right in prompt[140:] for token in (right, 1)]
    draft = specops.Draft(tokens[:1] + tokens[2:], [-1, 0, 0, *(node for node in range(1, 17, 2) for _ in "ab")])
    logits = tree.forward({0: draft, 1: specops.Draft(other)}).logits
    assert torch.equal(logits[[0, *range(1, 19, 2)]], expected)


def test_every_drafter_gives_the_rounded_models_own_text():
    model, small, texts = tiny(**WIDE, num_hidden_layers=4), tiny(seed=1), prompts(40, 5)
    options = dict(max_new_tokens=24, temperature=0.7, seed=3)
    plain = specops.Decoder(model, None, weights="int4")
    rounded, expected = plain.model, tokens_of(plain.generate(texts, **options))
    assert expected != tokens_of(specops.Decoder(model, None).generate(texts, **options))
    for drafter in ("auto", small):
        assert tokens_of(specops.Decoder(model, drafter, weights="int4").generate(texts, **options)) == expected
    for drafter in (drafters.searched_layers(rounded), drafters.dynamic_exit(rounded), DreamDrafter(rounded)):
        assert tokens_of(specops.Decoder(rounded, drafter).generate(texts, **options)) == expected


@pytest.mark.parametrize("vocab", [None, [*range(3, 58)]])
def test_a_rounded_copy_drafts_well_for_the_model(vocab):
    model, texts = tiny(**WIDE), prompts(9)
    drafter = specops.ModelDrafter(model, weights="int8", vocab=vocab)
    (result,) = specops.Decoder(model, drafter).generate(texts, 30)
    assert drafter._runner.is_quantized and result.steps < 15
    assert [result.tokens] == tokens_of(specops.Decoder(model, None).generate(texts, 30))


def test_the_users_model_is_left_as_it_was_and_its_hooks_still_count():
    model, (prompt,) = tiny(tie_word_embeddings=True, initializer_range=0.1), prompts(7)
    model.model.layers[0].mlp.down_proj.register_forward_hook(lambda module, inputs, output: 9 * output)
    before, modules, expected = copy.deepcopy(model.state_dict()), [*model.modules()], logits_of(model, prompt)
    state = torch.get_rng_state()
    decoder = specops.Decoder(model, weights="int4")
    assert torch.equal(torch.get_rng_state(), state)
    decoder.generate([prompt], 4)
    assert distance(logits_of(decoder.model, prompt), expected) < 0.3
    decoder.model.half().generation_config.repetition_penalty = 1.7
    assert model.generation_config.repetition_penalty != 1.7
    assert [*model.modules()] == modules and not any(module._forward_pre_hooks for module in modules)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(logits_of(model, prompt), expected)


def test_the_copy_keeps_the_weights_of_its_moment_and_cannot_be_saved(tmp_path):
    model, (prompt,) = tiny(), prompts(7)
    expected = logits_of(rounded := specops.quantize_model(model, "int8"), prompt)
    model.load_state_dict(tiny(seed=1).state_dict())
    assert torch.equal(logits_of(rounded, prompt), expected)
    with pytest.raises(ValueError, match="save the original"):
        rounded.save_pretrained(tmp_path)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_tied_head_is_rounded_though_the_embedding_reads_its_type(in_place):
    rounded = specops.quantize_model(tiny("gemma2", tie_word_embeddings=True), "int8", in_place=in_place)
    assert isinstance(rounded.lm_head, QuantizedLinear)


def test_sharp_attention_is_admitted_with_its_16_bit_cache():
    model = tiny_model("gemma4_text")
    session = specops.Session(specops.quantize_model(model, "int8"))
    session.sync({0: [1, 2, 3]})
    cached = sum(each[0, 0].nbytes for each in session.cache.tensors())
    assert cached == session.architecture.token_bytes == specops.Session(model).architecture.token_bytes // 2


def test_a_rounded_hybrid_does_not_magnify_what_a_tree_changes():
    rounded, (prompt,) = specops.quantize_model(tiny("qwen3_5_text", initializer_range=0.1), "int8"), prompts(200)
    plain, tree = specops.Session(rounded), specops.Session(rounded)
    expected = torch.cat([plain.sync({0: prompt[:end]}).logits for end in range(1, 201)])
    torch.testing.assert_close(tree.forward({0: specops.Draft(prompt)}).logits, expected, atol=1e-3, rtol=0)


def test_in_place_lets_go_of_each_matrix_and_gives_the_same_weights():
    model = tiny()
    expected = specops.quantize_model(model, "int4")
    gc.collect()
    old = weakref.ref(model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    assert old() is not None
    gc.disable()  # a cycle would hold every matrix until the end
    try:
        assert specops.quantize_model(model, "int4", in_place=True) is model and old() is None
    finally:
        gc.enable()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    layers = [module for module in model.modules() if isinstance(module, QuantizedLinear)]
    assert [layer.weight.shape[2] for layer in layers] == [18] * 14 + [34]  # the head keeps 8 bits


def test_a_large_input_has_its_weights_rounded_with_more_care():
    model = tiny(**WIDE)
    layer = model.model.layers[0]
    layer.input_layernorm.weight.data[5] = 40
    rounded = specops.quantize_model(model, "int4").model.layers[0].self_attn.q_proj.weight
    errors = (reference.dequantize_weight(rounded) - layer.self_attn.q_proj.weight).square().mean(0)
    assert errors[5] < 0.3 * errors.mean()


def test_what_cannot_be_rounded_is_refused_with_the_cause():
    import peft

    replaced, rounded = tiny(), specops.quantize_model(tiny(), "int8")
    replaced.model.forward = replaced.model.forward
    for model, message in [
        (rounded, "q_proj is quantised already"),
        (replaced, "the forward of model has been replaced"),
        (peft.get_peft_model(tiny(), peft.LoraConfig()), "merge_and_unload"),
        (tiny("mixtral", intermediate_size=48, num_key_value_heads=2), "not in plain linear layers, such as .*experts"),
        (tiny().to("meta"), "these weights are for a CPU"),
    ]:
        with pytest.raises(ValueError, match=message):
            specops.Decoder(model, weights="int8")
    with pytest.raises(ValueError, match='weights must be "int8" or "int4", got 4'):
        specops.Decoder(tiny(), weights=4)
    with pytest.raises(ValueError, match=r"the draft model: .* not in plain linear layers"):
        specops.Decoder(tiny(), tiny("mixtral", intermediate_size=48, num_key_value_heads=2), weights="int8")
    assert specops.Decoder(tiny(), rounded, weights="int4")._drafter._runner.model is rounded
    with pytest.raises(TypeError, match="takes no weights"):
        drafters.searched_layers(tiny(), weights="int4")
    with pytest.raises(ValueError, match="cannot learn through a quantised head"):
        DreamDrafter(rounded, learning_rate=1e-3)
    replaced.config.quantization_config = {"quant_method": "gptq"}
    with pytest.raises(ValueError, match="quantization_config set, and not to one of torchao's"):
        specops.Decoder(replaced)
