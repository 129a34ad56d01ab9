import itertools
import math

import pytest

import specops
from python_tests.decoding.models import VOCABULARY, Oracle, greedy, prompts, tiny


@pytest.fixture
def ticking(monkeypatch):
    """Each look at the clock takes a second."""
    clock = itertools.count().__next__
    monkeypatch.setattr("specops.drafters.base.perf_counter", clock)
    monkeypatch.setattr("specops.decoding.batch.time", type("time", (), {"perf_counter": clock}))


class RightTwice(Oracle):
    def tree(self, right):
        return specops.Draft([*right[:2], *((token + 1) % VOCABULARY for token in right[2:])])


def test_acceptance_counts_only_the_draft_tokens_that_a_step_reached():
    model, batch = tiny(), prompts(5)
    (result,) = specops.Decoder(model, RightTwice([greedy(model, batch[0], 20)])).generate(batch, 11)
    stats = result.stats  # the prefill's token, three steps of three, and a last one that is cut after its first
    assert (stats.tokens, stats.steps, stats.draft_tokens, stats.accepted_tokens) == (10, 4, 12, 7)
    assert stats.tried_by_depth == {1: 4, 2: 3, 3: 3} and stats.acceptance_by_depth == {1: 1, 2: 1, 3: 0}
    assert stats.tokens_per_step == 2.5 and stats.passes_by_rows == {4: 4} and stats.prompt_tokens == 5


def test_a_sum_counts_each_shared_pass_once(ticking):
    lengths = [specops.SamplingParams(max_tokens=count) for count in (3, 5, 9)]
    results = specops.Decoder(tiny(), None).generate(prompts(2, 3, 4), None, lengths)
    total = sum(result.stats for result in results)
    assert (total.results, total.tokens, total.steps, total.acceptance_by_depth) == (3, 14, 14, {})
    assert total.passes_by_rows == pytest.approx({3: 2, 2: 2, 1: 4})
    assert total.pass_seconds_by_rows == pytest.approx({1: 1, 2: 1, 3: 1})
    assert (total.draft_seconds, total.target_seconds, total.observe_seconds) == pytest.approx((8, 8, 8))
    assert (total.prefill_seconds, total.time_to_first_token) == pytest.approx((1, 1))
    assert str(total) == "1.00 tokens a step, 0.6 tokens a second"


def test_results_without_steps_have_no_rates():
    none, one = (specops.Decoder(tiny()).generate(prompts(2), count)[0].stats for count in (0, 1))
    assert none == specops.Stats() and (none + one).results == 1
    assert math.isnan(one.tokens_per_second) and str(one) == "no steps after the prefill"
