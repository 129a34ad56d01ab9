"""A fused layer's Triton kernels: run on a GPU or else under the interpreter, and compiled for each chip."""

import copy

import pytest
import torch

import specops
from python_tests.backends import on_gpu
from python_tests.decoding.models import Oracle, greedy, prompts, tiny, tokens_of
from python_tests.gpu import layer_cases
from python_tests.gpu.tritons import needs_triton
from specops.runtime import fused
from specops.runtime.architecture import FUSED_TYPES

pytestmark = [needs_triton, pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")]

HAS_GPU = torch.cuda.is_available()
on_each_device = pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.skipif(HAS_GPU, reason="with a GPU, the interpreter is off")),
        pytest.param("cuda", marks=pytest.mark.skipif(not HAS_GPU, reason="no GPU")),
    ],
)
SMALL = dict(width=44, inner=1030, kv_heads=2, group=3, dim=22, page=4)


@pytest.mark.parametrize(
    "case",
    [
        dict(nodes=(2, 0, 5, 1), prefixes=(3, 9, 6, -1), spare=2, head_norms=True, dtype=torch.float32),
        dict(nodes=(3,), prefixes=(0,), group=1, dim=16, page=3, is_rotary=False, dtype=torch.float16),
        dict(nodes=(1, *[0] * 130, 2), prefixes=(5,) * 132, spare=1, dtype=torch.bfloat16),
    ],
    ids=["ragged and padded", "no rotary", "many requests"],
)
@on_each_device
def test_the_kernels_give_their_references_and_write_only_their_slots(case, device):
    from specops._triton.launching import launch

    tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 3e-2}[case["dtype"]]
    for planner, arguments in layer_cases.calls(**SMALL | case):
        expected = layer_cases.REFERENCES[planner](*(copies := copy.deepcopy(arguments)))
        results = on_gpu(launch, planner, *arguments) if device == "cuda" else launch(planner, *arguments)
        torch.testing.assert_close(
            (results, arguments), (expected, copies), atol=tolerance, rtol=tolerance, equal_nan=True
        )


@pytest.fixture
def gpu_layers(monkeypatch):
    monkeypatch.setitem(fused.BODIES, "cpu", fused.GpuBody)


def small(model_type):
    return tiny(model_type, hidden_size=44, intermediate_size=53, head_dim=22, num_key_value_heads=1)


@pytest.mark.parametrize("model_type", FUSED_TYPES)
@on_each_device
def test_the_layers_give_the_states_of_transformers(model_type, device, gpu_layers):
    session, (prompt,) = specops.Session(model := small(model_type).to(device)), prompts(9)
    assert isinstance(session.runner.bare, fused.GpuBody)
    with torch.inference_mode():
        logits, states, _ = session.sync({0: prompt}, hidden=[0, 1, -1])
        expected = model(torch.tensor([prompt], device=device), output_hidden_states=True)
    torch.testing.assert_close(logits, expected.logits[0, -1:], atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(states, torch.cat(expected.hidden_states).transpose(0, 1), atol=1e-3, rtol=1e-3)


@on_each_device
def test_skipped_halves_and_isolated_nodes_are_as_on_a_cpu(device, monkeypatch):
    model, found = small("qwen3"), []
    model.model.embed_tokens.weight.data[3] = torch.inf
    for place, body in (("cpu", fused.FusedBody), (device, fused.GpuBody)):
        monkeypatch.setitem(fused.BODIES, "cpu", body)
        session = specops.Session(model.to(place))
        assert type(session.runner.bare) is body
        passes = [dict(skip=[(0, "attention"), (1, "mlp")], hidden=[1]), dict(skip=[(0, "mlp"), (1, "attention")])]
        found.append([session.forward({0: specops.Draft([1, 2])}, **options)[:2] for options in passes])
        found[-1].append(session.forward({0: specops.Draft([1, 3, 2], [-1, 0, 0])}, isolate=True).logits)
    assert found[1][-1].isfinite().all(1).tolist() == [True, False, True]
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3, equal_nan=True, check_device=False)


@on_each_device
def test_trees_decode_through_them(device, gpu_layers):
    model, batch = small("llama").to(device), prompts(1, 3)
    expected = [greedy(model, prompt, 6) for prompt in batch]
    assert tokens_of(specops.Decoder(model, Oracle(expected)).generate(batch, 6)) == expected


def test_the_layer_kernels_fit(triton):
    """Each is one round of loads, so these must be wide, and enough warps resident to keep the memory busy."""
    kernels = triton.run(layer_cases.__name__)
    assert {arch for arch, *_ in kernels} == {80, 90, 100, 120}
    for *case, kernel in kernels:
        assert not kernel["stack"] and kernel["shared"] <= 8192, case
        assert kernel["starts early"] == kernel["waits first"] == (case[0] >= 90), case
        assert (kernel["16-byte loads"] and kernel["registers"] <= 64) or case[1].startswith("odd"), case


def test_nothing_compiles_after_the_first_token(newest_triton):
    """While the batch shrinks, and its trees take every size."""
    for counts in newest_triton.run("python_tests.gpu.streamed"):
        assert counts["before"] >= 4 and not counts["late"] and counts["captures"] >= 1, counts
