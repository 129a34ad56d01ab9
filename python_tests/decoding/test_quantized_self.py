"""`drafter="self"`: a 4-bit copy drafts on the target's own cache."""

import itertools

import pytest

import specops
from python_tests.decoding.models import Recorder, greedy, paths_of, prompts, tiny, tokens_of
from specops import SamplingParams, controllers, drafters
from specops.drafters import auto, rounded

BATCH = prompts(9, 2, 21)
WIDE = dict(hidden_size=64, intermediate_size=96)


@pytest.fixture
def machine(monkeypatch):
    """A clock that only passes move: by these seconds, and a little for each row."""
    seconds, now, forward = {"copy": 0.25, "target": 1.0, "row": 0.01}, [0.0], specops.Session.forward

    def timed(session, plan, **options):
        now[0] += seconds["copy" if session.runner.is_quantized else "target"] + seconds["row"] * len(plan.tokens)
        seconds["passes"] = seconds.get("passes", 0) + session.runner.is_quantized
        return forward(session, plan, **options)

    monkeypatch.setattr(specops.Session, "forward", timed)
    for module in (auto, rounded):
        monkeypatch.setattr(module, "time", type("Time", (), {"perf_counter": lambda: now[0]}))
    return seconds


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2", "gpt2"])
def test_the_text_is_the_unrounded_models_in_far_fewer_steps(model_type, machine):
    model = tiny(model_type, **WIDE, initializer_range=0.1)
    expected = [greedy(model, prompt, 40) for prompt in BATCH]
    assert tokens_of(specops.Decoder(model, None, weights="int4").generate(BATCH, 40)) != expected
    results = specops.Decoder(model, "self", max_batch=2).generate(BATCH, 40)
    assert tokens_of(results) == expected and sum(result.steps for result in results) < 60


def test_a_seed_gives_plain_decodings_samples_and_the_copy_foresees_them(machine):
    model, sampling = (
        tiny(**WIDE, initializer_range=0.05),
        [SamplingParams(1.0, n=2), SamplingParams(), SamplingParams(0.6)],
    )
    results = specops.Decoder(model, "self", max_batch=1).generate(BATCH, 30, sampling, seed=1)
    assert tokens_of(results) == tokens_of(specops.Decoder(model, None).generate(BATCH, 30, sampling, seed=1))
    assert results[0].steps < 12


def test_a_draft_holds_the_copys_own_chain_and_runners_up(machine):
    model = tiny(**WIDE)
    copy, recorder = specops.quantize_model(model, "int4", head="int4"), Recorder(drafters.quantized_self(model))
    specops.Decoder(model, recorder).generate([[5]], 30)
    text, first = recorder.drafts[0]
    (own,) = specops.Decoder(copy, None).generate([text], 1)
    assert first.tokens[0] == own.tokens[0]
    assert any(draft.parents.count(-1) > 1 for _, draft in recorder.drafts)
    assert all(len({*paths_of(draft)}) == len(draft.tokens) for _, draft in recorder.drafts)


def test_it_stops_using_a_copy_that_is_no_faster(machine):
    decoder = specops.Decoder(tiny(**WIDE), "self")
    machine["copy"] = 1.3
    decoder.generate([[5]], 40, temperature=3.0, seed=0)
    machine["passes"] = 0
    (result,) = decoder.generate([[6]], 40, temperature=3.0, seed=0)
    assert 4 * machine["passes"] < result.steps


def test_lookups_spare_the_copy_most_passes_on_a_text_that_repeats(machine):
    model = tiny(**WIDE, initializer_range=0.02, tie_word_embeddings=True)
    model.model.norm.weight.data *= 20  # so that it is sure
    (result,) = specops.Decoder(model, "self").generate([[5]], 100)
    assert len({*result.tokens}) < 9 and result.steps < 20 and machine["passes"] < 25


def test_the_copy_does_not_decode_past_a_stop_token(machine):
    model, options = tiny(**WIDE, initializer_range=0.05), dict(temperature=5.0, seed=1)
    (plain,) = specops.Decoder(model, None).generate([[5]], 12, **options)
    (result,) = specops.Decoder(model, "self").generate([[5]], 12, stop_tokens=[plain.tokens[1]], **options)
    assert result.tokens == plain.tokens[:2] and machine["passes"] == 1


def test_limits_hold(machine):
    limits = controllers.Controller(lambda step: controllers.Limits(depth=2, nodes=4, budget=5))
    results = specops.Decoder(tiny(**WIDE), "self", controller=limits).generate(BATCH, 12)
    steps = [*itertools.chain(*(result.history for result in results))]
    assert max(len(step.tokens) for step in steps) <= 4 and max(len(step.path) for step in steps) == 3


def test_what_it_cannot_draft_for_is_refused_by_name():
    with pytest.raises(ValueError, match="it has recurrent layers"):
        specops.Decoder(tiny("bamba"), "self")
    with pytest.raises(ValueError, match=r'"self" drafts with a 4-bit copy .* is quantised already'):
        specops.Decoder(specops.quantize_model(tiny(**WIDE), "int8"), "self")
    with pytest.raises(ValueError, match="pass only one"):
        specops.Decoder(tiny(**WIDE), "self", weights="int8")
    with pytest.raises(ValueError, match=r"pass specops\.drafters\.quantized_self"):
        drafters.retrieval(drafters.Corpus(BATCH), "self")
