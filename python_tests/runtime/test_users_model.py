"""Whatever the user has done to a model counts, at every call, or is refused by name."""

import copy
import functools
import math
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import specops
from python_tests.decoding.models import Oracle, greedy, tiny, tokens_of, transformers
from specops.runtime import admission

PROMPT, NEW = [5, 9, 33, 12, 5, 9, 33, 40], 16


def own_text(model, prompt=PROMPT, **options):
    ids = torch.tensor([prompt])
    output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW, **options)
    return output[0, len(prompt) :].tolist()


def check(model, unlike=None):
    """Through both entry points; and the model works by itself afterwards."""
    expected = own_text(model)
    assert expected != unlike
    (result,) = specops.Decoder(model, Oracle([expected])).generate([PROMPT], NEW)
    assert (result.tokens, result.steps) == (expected, 4)
    assert own_text(model, custom_generate=specops.generate) == own_text(model) == expected


PLAIN = own_text(tiny())
PARTS = [
    "lm_head",
    "model.embed_tokens",
    "model.norm",
    "model.layers.0.mlp.down_proj",
    "model.layers.1",
    "model.rotary_emb",
]


def negated(output):
    return (output[0], -output[1]) if isinstance(output, tuple) else -output


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.parametrize("way", ["hook", "closure", "class"])
def test_what_is_added_to_a_module_runs(name, way, monkeypatch):
    module = (model := tiny()).get_submodule(name)
    if way == "hook":
        module.register_forward_hook(lambda module, inputs, output: negated(output))
    else:
        owner = module if way == "closure" else type(module)
        forward = owner.forward
        monkeypatch.setattr(owner, "forward", functools.wraps(forward)(lambda *a, **k: negated(forward(*a, **k))))
    check(model, unlike=PLAIN if way != "class" else None)


@pytest.mark.parametrize("model_type", ["gpt2", "bamba", "qwen3_next"])
def test_hooks_run_in_other_architectures_and_in_16_bits(model_type):
    model = tiny(model_type).bfloat16()
    unhooked = greedy(model, PROMPT, NEW)
    for name, module in model.named_modules():
        if name.endswith(("proj", "proj_qkvz", "experts")):
            module.register_forward_pre_hook(lambda module, inputs: (inputs[0] * 1.3, *inputs[1:]))
    expected = greedy(model, PROMPT, NEW)
    assert tokens_of(specops.Decoder(model, Oracle([expected])).generate([PROMPT], NEW)) == [expected] != [unhooked]


def test_a_hook_on_every_module_and_a_patched_function_count(monkeypatch):
    def doubled(module, inputs, output):
        return 2 * output if isinstance(module, torch.nn.Linear) else None

    with torch.nn.modules.module.register_module_forward_hook(doubled):
        check(tiny(), unlike=PLAIN)
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", torch.zeros_like)
    check(tiny(), unlike=PLAIN)


@pytest.mark.parametrize("name", ["", "model", "model.layers.0", "model.layers.1.self_attn"])
def test_a_compiled_forward_gives_its_text(name):
    module = (model := tiny()).get_submodule(name)
    module.forward = torch.compile(module.forward, backend="eager")
    with torch.compiler.set_stance("force_eager"):  # only so that the model's own calls are quick
        check(model)
    assert tokens_of(specops.Decoder(torch.compile(model, backend="eager")).generate([PROMPT], NEW)) == [PLAIN]


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "mamba"])
def test_a_kept_decoder_reads_the_present_weights(model_type, assign):
    model, other = (tiny(model_type, seed=seed).bfloat16() for seed in (0, 1))
    decoder = specops.Decoder(model, specops.ModelDrafter(model, tree=range(-1, 4)))
    decoder.generate([PROMPT], NEW)
    model.load_state_dict(other.state_dict(), assign=assign)
    assert decoder.generate([PROMPT], NEW) == [specops.Generation(greedy(other, PROMPT, NEW), 3)]


def test_a_kept_decoder_follows_hooks_types_and_settings():
    decoder = specops.Decoder(model := tiny("mistral"))
    texts, hook = [], mock.Mock(side_effect=lambda module, inputs, output: -output)
    for change in (
        lambda: model.model.layers[0].mlp.register_forward_hook(hook),
        model.model.layers[0].mlp._forward_hooks.clear,
        lambda: setattr(model.config, "sliding_window", 3),
        lambda: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
        model.half,
        lambda: model.resize_token_embeddings(50),
    ):
        change()
        texts.append(greedy(model, PROMPT, NEW))
        assert tokens_of(decoder.generate([PROMPT], NEW)) == texts[-1:]
    assert len(set(map(tuple, texts))) >= 5


def adapted(kind="LoraConfig", base=None, **options):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(base or tiny(), getattr(peft, kind)(task_type="CAUSAL_LM", **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model.eval()


@pytest.mark.parametrize(
    "options",
    [
        dict(target_modules=["q_proj", "down_proj"]),
        dict(target_modules=["v_proj"], use_dora=True),
        dict(target_modules=["embed_tokens", "lm_head"]),
        dict(target_modules=["q_proj"], modules_to_save=["lm_head"]),
        dict(kind="IA3Config"),
    ],
    ids=str,
)
def test_peft_adapters_count(options):
    check(model := adapted(**options), unlike=PLAIN)
    assert own_text(model, custom_generate=specops.generate, decoder=specops.Decoder(model)) == own_text(model)
    assert own_text(tiny(), custom_generate=specops.generate, assistant_model=model) == PLAIN
    assert tokens_of(specops.Decoder(model, specops.drafters.early_exit(model, 1)).generate([PROMPT], NEW)) == [
        own_text(model)
    ]


def test_a_kept_decoder_follows_its_adapter():
    decoder = specops.Decoder(model := adapted(target_modules=["q_proj", "down_proj"]))
    expected = own_text(model)
    assert tokens_of(decoder.generate([PROMPT], NEW)) == [expected]
    with model.disable_adapter():
        assert tokens_of(decoder.generate([PROMPT], NEW)) == [PLAIN]
    for change in (model.merge_adapter, model.unmerge_adapter, model.merge_and_unload):
        change()
        assert tokens_of(decoder.generate([PROMPT], NEW)) == [expected]


@pytest.mark.parametrize(
    ("options", "name"),
    [
        (dict(kind="PromptTuningConfig", num_virtual_tokens=3), "PROMPT_TUNING"),
        (dict(kind="PrefixTuningConfig", num_virtual_tokens=3), "PREFIX_TUNING"),
        (dict(target_modules=["q_proj"], alora_invocation_tokens=[9, 33]), "activated LoRA"),
    ],
)
def test_adapters_that_work_on_whole_sequences_are_refused(options, name):
    kept, generate = specops.Decoder(base := tiny()), functools.partial(own_text, custom_generate=specops.generate)
    model = adapted(base=base, **options)
    for call in (specops.Decoder, generate, functools.partial(generate, decoder=kept)):
        with pytest.raises(ValueError, match=name):
            call(model)


@pytest.mark.filterwarnings("ignore")
def test_what_mixes_rows_is_refused_by_name():
    with pytest.raises(ValueError, match=r"q_proj is quantised \(quantize_dynamic\)"):
        specops.Decoder(torch.ao.quantization.quantize_dynamic(tiny(), {torch.nn.Linear}))
    for steer in (lambda rows: rows / rows.abs().amax(), lambda rows: torch.cat([rows[:, :-1], -rows[:, -1:]], 1)):
        layer = (model := tiny()).model.layers[0]
        layer.forward = lambda *args, own=layer.forward, steer=steer, **kwargs: steer(own(*args, **kwargs))
        with pytest.raises(ValueError, match=r"does not give the logits of its own forward.* on model.layers.0$"):
            specops.Decoder(model)


@pytest.mark.parametrize("rows", [slice(-1, None), slice(8, 9), slice(12, None)], ids=str)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_that_goes_by_place_is_refused_whenever_it_acts(rows, in_place):
    model, strength = tiny(), [0.0]

    def steer(module, inputs, output):
        steered = output if in_place else output.clone()
        steered[:, rows] += strength[0]
        return None if in_place else steered

    model.model.layers[0].register_forward_hook(steer)
    decoder = specops.Decoder(model)
    assert tokens_of(decoder.generate([PROMPT, PROMPT[::-1]], NEW))[0] == PLAIN
    strength[0] = 1.0
    with pytest.raises(ValueError, match=r"the hook on model.layers.0 treats a token by its place"):
        decoder.generate([PROMPT, PROMPT[::-1]], NEW)


@pytest.mark.parametrize("rows", [slice(7, 8), slice(12, None)], ids=str)
@pytest.mark.parametrize("way", ["closure", "class", "global hook"])
@pytest.mark.parametrize("model_type", ["llama", "bamba"])
def test_so_is_a_forward_or_a_global_hook_that_goes_by_a_place_past_the_probe(model_type, way, rows, monkeypatch):
    model, strength = tiny(model_type), [0.0]
    expected, mlp = own_text(model), next(each for each in model.modules() if hasattr(each, "down_proj"))

    def steer(output):
        steered = output.clone()
        steered[:, rows] += strength[0]
        return steered

    if way == "global hook":
        hooks = torch.nn.modules.module._global_forward_hooks
        monkeypatch.setitem(hooks, -1, lambda module, inputs, output: steer(output) if module is mlp else None)
    else:
        forward = (owner := mlp if way == "closure" else type(mlp)).forward
        monkeypatch.setattr(owner, "forward", lambda *args: steer(forward(*args)))
    decoder = specops.Decoder(model)
    assert tokens_of(decoder.generate([PROMPT, PROMPT[::-1]], NEW))[0] == expected
    strength[0] = 1.0
    with pytest.raises(ValueError, match=r"treats a token by its place among the others.*(layers.0|a global hook)"):
        decoder.generate([PROMPT, PROMPT[::-1]], NEW)


def test_a_hook_may_go_by_position_ids_and_one_that_only_looks_is_called_once():
    model, seen = tiny(), []

    def steer(module, args, given):
        return (args[0] + (given["position_ids"] > 9)[..., None],), given

    model.model.layers[1].register_forward_pre_hook(steer, with_kwargs=True)
    check(model, unlike=PLAIN)
    model.model.norm.register_forward_hook(lambda module, inputs, output: seen.append(output.shape[1]))
    decoder = specops.Decoder(model, None)
    seen.clear()
    decoder.generate([PROMPT], 3)
    assert seen == [8, 1, 1]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_that_edits_the_mask_is_refused(in_place):
    def knock_out(module, args, given):
        if (mask := given["attention_mask"]).shape[-1] > 6:
            given["attention_mask"] = mask if in_place else mask.clone()
            given["attention_mask"][..., 2:6] = -1e9
        return args, given

    (model := tiny()).model.layers[0].self_attn.register_forward_pre_hook(knock_out, with_kwargs=True)
    with pytest.raises(ValueError, match="the attention mask is changed"):
        specops.Decoder(model)


def test_patches_after_the_first_use_count(monkeypatch):
    decoder = specops.Decoder(model := tiny("smollm3"))
    model.model.layers[0].self_attn.use_rope = False
    model.model.layers[0].mlp.down_proj.weight.data = model.model.layers[0].mlp.down_proj.weight.T.contiguous().T
    assert tokens_of(decoder.generate([PROMPT], NEW)) == [own_text(model)]
    source = transformers.models.smollm3.modeling_smollm3
    attend = source.eager_attention_forward
    monkeypatch.setattr(source, "eager_attention_forward", lambda own, q, *a, **k: attend(own, 2 * q, *a, **k))
    with pytest.raises(ValueError, match="does not give the logits of its own forward"):
        decoder.generate([PROMPT], NEW)
    (model := tiny()).prepare_inputs_for_generation = functools.partial(model.prepare_inputs_for_generation)
    with pytest.raises(ValueError, match="prepare_inputs_for_generation has been replaced"):
        specops.Decoder(model)


@pytest.mark.filterwarnings("ignore")
def test_a_layer_may_come_twice_and_a_module_may_be_traced():
    model = tiny()
    model.model.layers.append(model.model.layers[0])
    model.config.num_hidden_layers = 3
    expected = own_text(model, use_cache=False)
    assert tokens_of(specops.Decoder(model).generate([PROMPT], NEW)) == [expected]
    model.model.norm = torch.jit.trace(model.model.norm, torch.ones(1, 2, 32))
    assert tokens_of(specops.Decoder(model).generate([PROMPT], NEW)) == [expected]


def test_adapter_names_are_refused_and_leave_no_hook_behind():
    expected = own_text(model := adapted(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="adapter_names"):
        own_text(model, adapter_names=["__base__"], custom_generate=specops.generate)
    assert own_text(model) == expected != PLAIN


@pytest.mark.parametrize("model_type", ["gemma2", "gpt2", "bamba", "mamba"])
def test_hidden_states_are_those_of_transformers_and_leave_the_model_picklable(model_type):
    model = tiny(model_type)
    states = specops.Session(model).sync({0: PROMPT}, hidden=[0, 1, -2, -1]).hidden
    own = pickle.loads(pickle.dumps(model))(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(
        states, torch.stack([own[layer][0] for layer in (0, 1, -2, -1)], 1), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("name", ["auto", "recycle"])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "mamba2", "qwen3_next"])
def test_a_draft_token_that_overflows_spoils_only_its_own_branch(model_type, name):
    expected = own_text(model := tiny(model_type))
    unused = [token for token in range(61) if token not in PROMPT + expected]
    model.get_input_embeddings().weight.data[unused[: 3 if name == "auto" else 20]] = math.inf

    class Spoilt(Oracle):
        def tree(self, right):
            return specops.Draft([*unused[:3], *right], [-1, 0, -1, -1, 3, 4][: 3 + len(right)])

    (result,) = specops.Decoder(model, Spoilt([expected]) if name == "auto" else name).generate([PROMPT], NEW)
    assert result.tokens == expected and (name == "recycle" or result.steps == 4)
    model.get_input_embeddings().weight.data[expected[5]] = math.inf
    with pytest.raises(FloatingPointError, match=f"after {(PROMPT + expected).index(expected[5]) + 1} tokens"):
        specops.Decoder(model, Spoilt([expected])).generate([PROMPT], NEW)


ROTARY = {
    "dynamic": dict(max_position_embeddings=16, rope_parameters=dict(rope_type="dynamic", factor=4.0, rope_theta=1e4)),
    "longrope": dict(
        rope_parameters=dict(
            rope_type="longrope", short_factor=[1.0] * 8, long_factor=[3.0] * 8, original_max_position_embeddings=16,
            factor=4.0, rope_theta=1e4,
        )
    ),
}  # fmt: skip


@pytest.mark.parametrize("kind", ROTARY)
def test_a_rotary_embedding_that_changes_with_length_gives_each_request_its_own_text(kind):
    model, batch = tiny(**ROTARY[kind]), [PROMPT[:2], PROMPT, PROMPT * 2, PROMPT * 5]
    expected = [greedy(model, prompt, 12) for prompt in batch]
    own_text(model, PROMPT * 9)  # which leaves it with the frequencies of a long text
    assert tokens_of(specops.Decoder(model, Oracle(expected)).generate(batch, 12)) == expected


def test_asking_for_hidden_states_leaves_the_layers_fused():
    (model := tiny())(torch.tensor([PROMPT]), output_hidden_states=True)
    assert specops.Session(model).runner.bare


def test_a_model_in_training_runs_as_in_eval_and_is_left_as_it_was():
    model = tiny("gpt2", resid_pdrop=0.5)
    expected = own_text(model)
    before = pickle.dumps(model.train())
    assert tokens_of(specops.Decoder(model).generate([PROMPT], NEW)) == [expected]
    assert all(module.training for module in model.modules()) and len(pickle.dumps(model)) == len(before)
    model(torch.tensor([PROMPT])).logits.sum().backward()


def test_another_thread_still_sees_a_model_in_training():
    model, seen = tiny().train(), set()

    def meanwhile(module, *_):
        with ThreadPoolExecutor() as pool:
            seen.add((module.training, pool.submit(getattr, module, "training").result()))

    model.lm_head.register_forward_hook(meanwhile)
    specops.Decoder(model).generate([PROMPT], 2)
    assert seen == {(False, True)}


@pytest.mark.parametrize("model_type", ["llama", "bamba"])
def test_another_thread_may_run_the_model_in_the_middle_of_a_pass(model_type):
    expected, found = own_text(model := tiny(model_type)), []
    decoder = specops.Decoder(model)

    def meanwhile(*_):
        if threading.current_thread() is threading.main_thread() and len(found) < 4:
            with ThreadPoolExecutor() as pool:
                found.append(pool.submit(own_text, model).result())
                found.append(pool.submit(own_text, model, custom_generate=specops.generate).result())

    model.lm_head.register_forward_hook(meanwhile)
    assert tokens_of(decoder.generate([PROMPT], NEW)) == [expected] and found == [expected] * 4


def test_a_failed_pass_leaves_transformers_as_it_was():
    model = tiny("bamba")
    owners = type(model.config), transformers.models.bamba.modeling_bamba
    decoder, before = specops.Decoder(model), [dict(vars(owner)) for owner in owners]
    with mock.patch.object(specops.runtime.plan.Plan, "attend", side_effect=MemoryError), pytest.raises(MemoryError):
        decoder.generate([PROMPT], NEW)
    assert [dict(vars(owner)) for owner in owners] == before


def test_a_model_is_probed_once_for_each_structure():
    model = tiny()
    with mock.patch.object(admission, "_probe", wraps=admission._probe) as probe:
        for _ in range(2):
            own_text(model, custom_generate=specops.generate)
            model.load_state_dict(copy.deepcopy(model.state_dict()))
        assert probe.call_count == 1
        with model.lm_head.register_forward_hook(lambda *_: None):
            specops.Decoder(model)
        specops.Decoder(model)
        assert probe.call_count == 2
