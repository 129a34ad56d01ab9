import pytest
import torch

import specops
from python_tests.decoding.models import prompts, tiny
from python_tests.ops.every_form import call_of
from specops._library import ops
from specops.runtime.architecture import FUSED_EXPERT_TYPES, FUSED_TYPES
from specops.runtime.fused import FusedLayer

pytestmark = [pytest.mark.family("linear"), pytest.mark.native]

ODD_SIZES = dict(hidden_size=44, intermediate_size=53, head_dim=22)  # no multiple of any vector


def check(model, is_fused, length=19):
    session, (prompt,) = specops.Session(model), prompts(length)
    assert bool(session.architecture.fused) == is_fused
    with torch.inference_mode():
        logits, states, _ = session.sync({0: prompt}, hidden=[0, 1, -1])
        expected = model.float()(torch.tensor([prompt]), output_hidden_states=True)
    torch.testing.assert_close(logits, expected.logits[0, -1:], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(states, torch.cat(expected.hidden_states).transpose(0, 1), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("model_type", FUSED_TYPES)
def test_fused_layers_give_the_states_of_transformers(backend, model_type):
    check(tiny(model_type, **ODD_SIZES).bfloat16(), is_fused=True)


EXPERTS = {
    "granitemoe": dict(num_local_experts=5, embedding_multiplier=3.0, residual_multiplier=0.3, logits_scaling=6.0),
    "mixtral": dict(num_local_experts=5, sliding_window=7),
    "qwen3_moe": dict(num_experts=5, moe_intermediate_size=19, mlp_only_layers=[0], norm_topk_prob=False),
}


def with_experts(model_type):
    model = tiny(model_type, **ODD_SIZES, **EXPERTS[model_type], num_key_value_heads=2, num_experts_per_tok=3)
    model.set_experts_implementation("eager")  # torch's grouped product refuses these sizes
    return model


@pytest.mark.parametrize("model_type", FUSED_EXPERT_TYPES)
def test_fused_experts_give_the_states_of_transformers(model_type):
    check(model := with_experts(model_type).bfloat16(), is_fused=True)
    model.lm_head.register_forward_hook(lambda *_: None)  # the model's own forward now calls the layers
    check(model, is_fused=True)


def test_experts_follow_their_routers_settings_and_hooks():
    model = with_experts("qwen3_moe")
    check(model, is_fused=True)
    router = model.model.layers[1].mlp.gate
    router.top_k, router.norm_topk_prob = 2, True
    check(model, is_fused=True)
    router.register_forward_hook(lambda module, inputs, output: (*output[:2], 4 - output[2]))
    check(model, is_fused=False)


def test_a_nan_stays_in_its_row_of_fused_experts(backend):
    _, arguments = call_of("_experts_after_attention")
    arguments["x"][1, 3] = torch.nan
    assert ops._experts_after_attention(**arguments).isnan().sum(1).tolist() == [0, 8, 0]


@pytest.mark.parametrize("rows", [[], [18], [7, 0, 7]], ids=str)
@pytest.mark.parametrize("skip", [[], [(-1, "attention")]], ids=["whole", "skip"])
@pytest.mark.parametrize("make", [tiny, lambda: with_experts("granitemoe")], ids=["dense", "experts"])
def test_the_last_layer_finishes_only_the_rows_that_need_logits(make, skip, rows, monkeypatch):
    def after_attention(layer, x, *others):
        counts.append(len(x))
        return whole(layer, x, *others)

    session, trees = specops.Session(make()), {0: specops.Draft(prompts(19)[0])}
    expected, whole, counts = session.forward(trees, skip=skip).logits[rows], FusedLayer.after_attention, []
    monkeypatch.setattr(FusedLayer, "after_attention", after_attention)
    torch.testing.assert_close(session.forward(trees, rows=rows, skip=skip).logits, expected, atol=1e-4, rtol=1e-4)
    assert counts[-2:] == [19, len(rows)]


def test_a_prefill_that_takes_threads(backend, monkeypatch):
    monkeypatch.setattr("specops.runtime.session.PREFILL_ROWS", {"cpu": 512})
    check(tiny("qwen3", hidden_size=256, intermediate_size=300, head_dim=64, initializer_range=0.05), True, length=150)


@pytest.mark.parametrize("options", [dict(attention_bias=True), dict(mlp_bias=True), dict(hidden_act="gelu")], ids=str)
def test_a_model_with_more_to_it_keeps_its_own_forward(options):
    check(tiny(**options), is_fused=False)


def test_hooks_and_swapped_modules_still_run():
    model = tiny()
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)
    check(model, is_fused=False)
    for name in ("mlp", "mlp.act_fn", "input_layernorm"):
        model = tiny()
        model.model.layers[1].set_submodule(name, torch.nn.Tanh())
        check(model, is_fused=False)


def test_wrong_arguments_are_refused():
    x, table, norm, weight = torch.ones(3, 8), torch.ones(3, 4), torch.ones(8), torch.ones(8, 8)
    before = [x, table, table, norm, 1e-6, weight, weight, weight, None, norm, None, table[0], None]
    after = [x, x.view(3, 2, 4), norm, 1e-6, weight, weight, weight, weight]
    experts = [*after[:6], torch.ones(8, 6, 8), torch.ones(8, 8, 3), 2, True, 1.0]
    with pytest.raises(ValueError, match="choices must be"):
        ops._experts_after_attention(*experts[:8], 9, *experts[9:])
    calls = {ops._before_attention: before, ops._after_attention: after, ops._experts_after_attention: experts}
    for op, arguments in calls.items():
        torch.library.opcheck(op.default, arguments)
        for at, tensor in enumerate(arguments):
            if torch.is_tensor(tensor):
                for wrong in (tensor.double(), tensor[..., :-1]):
                    with pytest.raises(ValueError, match="must"):
                        op(*arguments[:at], wrong, *arguments[at + 1 :])
