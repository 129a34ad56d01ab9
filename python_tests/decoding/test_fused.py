import pytest
import torch

from python_tests.decoding.models import prompts, tiny
from specops._library import ops
from specops.decoding import fused
from specops.runtime.runner import Runner

pytestmark = [pytest.mark.family("linear"), pytest.mark.native]

ODD_SIZES = dict(hidden_size=44, intermediate_size=53, head_dim=22)  # no multiple of any vector


def check(model, is_fused, length=19):
    runner, (prompt,) = Runner(model), prompts(length)
    assert bool(runner.fused) == is_fused
    runner.observed_layers = [0, 1, -1]
    with torch.inference_mode():
        logits, states = runner.read(PagedCache(runner.device, [length]), {0: (0, prompt)})
        expected = model.float()(torch.tensor([prompt]), output_hidden_states=True)
    torch.testing.assert_close(logits, expected.logits[0, -1:], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(states, torch.cat(expected.hidden_states).transpose(0, 1), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("model_type", fused.MODEL_TYPES)
def test_fused_layers_give_the_states_of_transformers(backend, model_type):
    check(tiny(model_type, **ODD_SIZES).bfloat16(), is_fused=True)


def test_a_prefill_that_takes_threads(backend, monkeypatch):
    monkeypatch.setattr("specops.decoding.runner.PREFILL_ROWS", {"cpu": 512})
    check(tiny("qwen3", hidden_size=256, intermediate_size=300, head_dim=64, initializer_range=0.05), True, length=150)


def test_llama_has_no_window_whatever_its_config_says():
    check(tiny(sliding_window=3), is_fused=True)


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
    for op, arguments in [(ops._before_attention.default, before), (ops._after_attention.default, after)]:
        torch.library.opcheck(op, arguments)
        for at, tensor in enumerate(arguments):
            if torch.is_tensor(tensor):
                for wrong in (tensor.double(), tensor[..., :-1]):
                    with pytest.raises(ValueError, match="must"):
                        op(*arguments[:at], wrong, *arguments[at + 1 :])
