"""The throughput model, against what can be worked out by hand."""

import itertools
import re
import types

import pytest
import torch

from bench.pipeline_delays import Setting, Turns
from python_tests.pipeline.schedules import alone
from specops.pipeline import Profile, _measuring, _profile
from specops.pipeline._engine import ModelEngine
from specops.pipeline._stage import Job
from specops.runtime.loading import load_model


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(_profile, "TOKENS", 100)


@pytest.mark.parametrize(("rate", "window"), [(0.5, 1), (0.8, 4), (0.9, 8)])
def test_with_a_fast_drafter_it_gives_pipespecs_formula(rate, window):
    has_drafts = rate / (1 - rate ** (window + 1) + rate)
    expected = 1 - has_drafts + has_drafts * (1 - rate ** (window + 1)) / (1 - rate)
    assert Profile([0.01, 1], {(0, 1): rate}).predict(window=window) == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize(
    ("profile", "options", "expected"),
    [
        (Profile([0.25], {}), {}, 4),
        (Profile([0.1, 0.5], {(0, 1): 0}), {}, 2),  # wrong drafts cost nothing
        (Profile([2, 0.5], {(0, 1): 1}), {}, 2),  # nor does a slow drafter
        (Profile([0.3, 1], {(0, 1): 1}), dict(window=8), 1 / 0.3),  # PEARL at its best: the drafter never rests
        (Profile([0.01, 1], {(0, 1): 1}, [0, 0.25]), dict(window=4), 5 / 2),
        (Profile([0.01, 0.1, 1], {(0, 1): 1, (1, 2): 1}), dict(window=4), 5),
        (Profile([0.01, 0.1, 1], {(0, 1): 0, (1, 2): 0, (0, 2): 1}), dict(stages=[0, 2], window=2), 3),
    ],
)
def test_it_gives_the_speeds_that_are_plain_to_see(profile, options, expected, monkeypatch):
    monkeypatch.setattr(_profile, "TEXTS", 1)
    assert profile.predict(**options) == pytest.approx(expected, rel=0.02)


def test_with_every_correction_foreseen_each_pass_has_a_full_window(monkeypatch):
    monkeypatch.setattr(_profile, "TEXTS", 4)
    profile = Profile([0.01, 1], {(0, 1): 0.6}, runner_up=1)
    assert profile.predict(window=3, branches=8) == pytest.approx((1 - 0.6**4) / 0.4, rel=0.05)


def test_a_pair_that_is_not_given_agrees_as_the_product_of_those_between(brief):
    skipping = Profile([0.1, 0.3, 1], {(0, 1): 0.5, (1, 2): 0.75}).predict([0, 2])
    assert skipping == Profile([0.1, 1], {(0, 1): 0.375}).predict()


@pytest.mark.parametrize(
    ("seconds", "rates", "stages"),
    [
        ([0.05, 0.3, 1], (0.8, 0.9, 0.6), (0, 1, 2)),
        ([0.1, 0.9, 1], (0.9, 0.9, 0.85), (0, 2)),
        ([0.1, 0.2, 1], (0.0, 0.9, 0.0), (1, 2)),
        ([0.1, 0.2, 1], (0.9, 0.05, 0.05), (2,)),
    ],
)
def test_it_picks_the_stages_that_pay(seconds, rates, stages, brief):
    profile = Profile(seconds, dict(zip([(0, 1), (1, 2), (0, 2)], rates, strict=True)), [0, 0.005, 0.05])
    pick = profile.pick()
    assert (pick.stages, pick.branches) == (stages, 0)
    assert pick.tokens_a_second == profile.predict(stages, window=pick.window)


def test_it_picks_a_smaller_window_for_dear_drafts_and_branches_for_an_idle_drafter(brief):
    dear, free = (Profile([0.03, 1], {(0, 1): 0.7}, [0, cost], 0.8).pick() for cost in (0.25, 0))
    assert dear.window < free.window
    assert free.branches


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Profile([], {}), "the length of seconds must be from 1 to 8"),
        (lambda: Profile([0], {}), "each of seconds must be a finite number, above 0"),
        (lambda: Profile([float("nan")], {}), "each of seconds"),
        (lambda: Profile([1, 2], [0.5]), "acceptance must map pairs"),
        (lambda: Profile([1, 2, 3], {(0, 1): 0.5, (0, 2): 0.5}), "[(0, 1), (1, 2)] among them"),
        (lambda: Profile([1, 2], {(0, 1): 0.5, (1, 0): 0.5}), "i < j < 2"),
        (lambda: Profile([1, 2], {(0, 1): 80}), "each rate must be a finite number, 0 or more, up to 1"),
        (lambda: Profile([1], {}, [0, 0]), "the length of per_draft"),
        (lambda: Profile([1], {}, [-1]), "each of per_draft"),
        (lambda: Profile([1, 2], {(0, 1): 0.5}).predict([0]), "end with the last one, 1"),
        (lambda: Profile([1, 2], {(0, 1): 0.5}).predict([1, 0]), "stages must rise"),
        (lambda: Profile([1], {}).predict(window=0), "window must be from 1 to 64"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()


def test_it_measures_the_rates_that_transformers_shows_and_the_times_that_the_clock_does(folders, plain, monkeypatch):
    clock, advance, threads = [0.0], ModelEngine.advance, torch.get_num_threads()

    def timed(engine, text, drafts):
        clock[0] += 1000 if not engine.session.tokens else torch.get_num_threads() + len(drafts) / 8
        return advance(engine, text, drafts)

    monkeypatch.setattr(ModelEngine, "advance", timed)
    monkeypatch.setattr(_measuring, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    profile = Profile.measure(folders, [[1, 2, 3]], 24, threads=[1, 3, 2])
    assert (profile.seconds, profile.per_draft, torch.get_num_threads()) == ([1, 3, 2], [1 / 8] * 3, threads)

    text = torch.tensor([[1, 2, 3, *plain.generate([[1, 2, 3]], 24)[0].tokens]])
    best = [load_model(folder)(text).logits[0, 2:-1].topk(2).indices for folder in folders]
    pairs = {(i, j): best[i] == best[j][:, :1] for i, j in itertools.combinations(range(3), 2)}
    assert profile.acceptance == pytest.approx({pair: hits[:, 0].float().mean().item() for pair, hits in pairs.items()})
    hits = torch.cat([*pairs.values()])
    assert 0 < profile.runner_up == pytest.approx(hits[~hits[:, 0], 1].float().mean().item())
    with pytest.raises(ValueError, match="nothing to time"):
        Profile.measure(folders, [[1, 2, 3]], 1)


def test_the_benchmarks_rival_takes_turns_at_its_best():
    job, passes = Job(1, [0], 2001, 1), []
    assert Turns(Setting((10, 100), (0.8,), 1), job).run((0, 1), (4,), passes.append) == alone(job)
    assert 2000 / sum(passes) == pytest.approx((1 - 0.8**5) / 0.2 / (0.04 + 0.108), rel=0.05)
    assert Turns(Setting((10, 10, 100), (0.0, 1.0), 1), Job(1, [0], 27, 1)).best() == ((1, 2), (12,))
