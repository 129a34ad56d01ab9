import pytest
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import specops
from python_tests.decoding.models import OPTIONS, greedy, prompts, tiny, tokens_of
from python_tests.ops.test_torch import DEVICES
from specops.decoding import replay

MODEL_TYPES = [name for name in OPTIONS if name != "qwen3_next"]


@pytest.fixture(autouse=True)
def gpu_sized_trees(monkeypatch):
    monkeypatch.setitem(replay.ROWS, "cpu", 60)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_requests_that_end_apart_give_the_tokens_of_transformers(model_type, device, monkeypatch):
    monkeypatch.setattr(replay, "CAPTURED_TOKENS", 9)
    model, batch = tiny(model_type).to(device), prompts(1, 21, 7)
    whole = [greedy(model, prompt, 30) for prompt in batch]
    stop = whole[0][4]
    expected = [tokens[: tokens.index(stop) + 1] if stop in tokens else tokens for tokens in whole]
    assert tokens_of(specops.Decoder(model, "recycle").generate(batch, 30, stop_tokens=[stop])) == expected
    plain, recycled = (
        specops.Decoder(model, name).generate(batch, 9, temperature=0.7, seed=1) for name in (None, "recycle")
    )
    assert tokens_of(recycled) == tokens_of(plain)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "bamba"])
def test_the_recorded_ops_alone_decode_the_text(model_type, monkeypatch):
    """As a graph would: no Python runs again, and no value may reach the host while it is recorded."""
    captures = []

    def record(step, device):
        mode = FakeTensorMode(allow_non_fake_inputs=True)
        with mode:
            captures.append(make_fx(lambda: step(), tracing_mode="real", _allow_non_fake_inputs=True)())
        return captures[-1]

    monkeypatch.setattr(replay, "capture", record)
    model, batch = tiny(model_type, vocab_size=9), [[1, 2, 3], [4]]
    options = dict(temperature=0.5, seed=[3, 4], frequency_penalty=0.05)
    results = specops.Decoder(model, "recycle").generate(batch, 60, **options)
    assert tokens_of(results) == tokens_of(specops.Decoder(model, None).generate(batch, 60, **options))
    assert len(captures) == 1
    assert sum(result.steps for result in results) < 90  # the table is learnt inside the graph


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("qwen3_next", {}, "experts"),
        ("llama", dict(rope_parameters=dict(rope_type="dynamic", factor=2.0, rope_theta=1e4)), "a dynamic rotary"),
    ],
)
def test_a_model_that_waits_for_the_host_is_refused(model_type, options, cause):
    with pytest.raises(ValueError, match=f"cannot run a model with {cause}"):
        specops.Decoder(tiny(model_type, **options), "recycle")


def test_a_grammar_is_refused():
    xgrammar = pytest.importorskip("xgrammar")
    grammar = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(["a"], vocab_size=61)).compile_regex("a+")
    with pytest.raises(ValueError, match="cannot follow a grammar"):
        specops.Decoder(tiny(), "recycle").stream([[1]], 3, grammar=grammar)
