import collections
import math
import random

import pytest
import torch

from python_tests.decoding.models import prompts, tiny
from specops import Decoder, Draft, Drafter, _host
from specops.drafters.auto import AutoDrafter
from specops.drafters.tree_size import TRIAL_SHARE, TreeSizer
from specops.ops.verify import verify
from specops.runtime.request import Request
from specops.runtime.sampling import SamplingParams


def grower_of(*sequences, grower=None):
    grower = grower or _host.TreeGrower()
    grower.start()
    for tokens in sequences:
        grower.add_sequence(tokens, len(tokens), 0.0, 0, _host.SHARED)
    return grower


def best(grower, count, sequence=0, depth=99):
    grower.grow([sequence], [depth], count)
    return grower.keep(count)[0]


def test_a_long_match_in_the_prompt_is_followed():
    assert best(grower_of([*range(30), *range(20)]), 4) == ([20, 21, 22, 23], [-1, 0, 1, 2])


def test_an_old_long_match_beats_many_new_short_ones():
    assert best(grower_of([*range(9), 50, *[8, 60] * 500, *range(9)]), 1) == ([50], [-1])


def test_other_samples_are_matched_but_not_earlier_batches():
    grower = grower_of([1, 2, 3], [1, 2, 3, 4, 5])
    assert best(grower, 2) == ([4, 5], [-1, 0])
    assert best(grower_of([1, 2, 3], grower=grower), 2) == ([], [])


def test_the_output_is_matched():
    grower = grower_of([9])
    best(grower, 0)
    grower.observe([[1, 2, 3, 1, 2]], [[]], [[]])
    assert best(grower, 1) == ([3], [-1])


def test_draft_tokens_after_a_rejected_node_are_recycled_in_later_batches():
    grower = grower_of([7], [1, 2, 1])
    grower.grow([0, 1], [9, 9], 1)
    assert grower.keep(1) == [([], []), ([2], [-1])]
    grower.observe([[8], [5]], [[8], [5], [41, 40]], [[1.0], [1.0], [0.2, 0.8]])
    assert best(grower_of([2], grower=grower), 9) == ([40, 41], [-1, -1])


def test_after_a_new_token_come_its_runners_up_and_what_followed_those():
    grower = grower_of([5, 6, 1, 2, 1])
    assert best(grower, 1) == ([2], [-1])
    grower.observe([[2, 9]], [[2, 30], [9, 40, 5]], [[0.9, 0.1], [0.5, 0.3, 0.2]])
    assert sorted(best(grower, 9, depth=1)[0]) == [5, 6, 40]
    grower.rewind(0, 6, [8])
    assert best(grower, 9) == ([], [])


def test_a_source_that_keeps_failing_loses_trust():
    grower, chances = _host.TreeGrower(), []
    for step in range(500):
        a, b, c = range(3 * step, 3 * step + 3)
        chances += grower_of([a, b, c, a, b], grower=grower).grow([0], [1], 1)
        grower.observe([[9999]], [[], []], [[], []])
    assert chances[-1] < chances[0] / 3


@pytest.mark.parametrize("seed", range(5))
def test_any_number_of_the_best_nodes_form_trees_within_their_depths(seed):
    rng = random.Random(seed)
    grower = grower_of(*([rng.randrange(4) for _ in range(60)] for _ in range(3)))
    chances = grower.grow([2, 0, 1], [3, 0, 9], 50)
    assert chances == sorted(chances, reverse=True) and 0 < chances[-1] < chances[0] < 1
    count = rng.randint(10, 50)
    trees = grower.keep(count)
    assert sum(len(tokens) for tokens, _ in trees) == count
    for (tokens, parents), limit in zip(trees, [3, 0, 9], strict=True):
        depths = {-1: 0}
        for node, parent in enumerate(parents):
            depths[node] = depths[parent] + 1
        assert max(depths.values()) <= limit
        assert len(set(zip(tokens, parents, strict=True))) == len(tokens)


def test_calls_out_of_order_raise():
    grower = grower_of([1])
    with pytest.raises(IndexError):
        grower.grow([1], [1], 1)
    with pytest.raises(ValueError, match="a run for each tree"):
        grower.observe([[1]], [[]], [[]])


def test_a_sampled_draft_uses_the_noise_that_verify_will():
    """Four equally likely tokens: only the noise can tell which comes next."""
    hits = 0
    for seed in range(40):
        drafter, request = (
            AutoDrafter(),
            Request(0, [9, 0, 9, 1, 9, 2, 9, 3, 7, 9], 10, 2, SamplingParams(1, 0, 1, 0), seed),
        )
        drafter.start([request])
        root, controls = torch.tensor([-1]), dict(seeds=torch.tensor([seed]), positions=torch.tensor([9]))
        token = verify(torch.zeros(1, 4), root, root, torch.tensor([0, 1]), 1, temperature=torch.ones(1), **controls)[0]
        hits += drafter.propose([request])[0].tokens[0] == token.item()
    assert hits == 40


CHANCES = [0.6 / rank for rank in range(1, 1024)]


def usual_rows(sizer, cost, roots=1, steps=400, chances=CHANCES):
    """The commonest step size on a simulated machine."""
    sizes = []
    for _ in range(steps):
        sizes.append(roots + sizer.choose(roots, chances[: sizer.most_rows(roots) - roots]))
        sizer.record(sizes[-1], cost(sizes[-1]))
    return collections.Counter(sizes[steps // 2 :]).most_common(1)[0][0]


@pytest.mark.parametrize(
    ("cost", "roots", "rows"),
    [
        (lambda rows: rows, 1, 1),  # every row costs a whole step: no speculation
        (lambda rows: max(rows, 8), 1, 8),
        (lambda rows: max(rows, 256), 1, 256),
        (lambda rows: max(rows, 8), 20, 20),  # the batch alone fills the machine
        (lambda rows: rows, 2000, 2000),
    ],
)
def test_the_tree_grows_until_rows_start_to_cost(cost, roots, rows):
    assert usual_rows(TreeSizer(), cost, roots) == rows


def test_a_large_batch_finds_free_rows_where_none_were_expected():
    assert 48 <= usual_rows(TreeSizer(), lambda rows: max(rows, 64), 20) <= 64


def test_a_machine_whose_speed_wanders_costs_little():
    def cost(rows):
        return math.hypot(6, rows - 1)

    tokens = seconds = 0
    for rng in map(random.Random, range(8)):
        sizer, slowness = TreeSizer(), 0
        for _ in range(150):
            count = sizer.choose(1, CHANCES[: sizer.most_rows(1) - 1])
            slowness = 0.9 * slowness + rng.gauss(0, 0.08)
            sizer.record(1 + count, cost(1 + count) * math.exp(slowness + rng.gauss(0, 0.1)))
            tokens, seconds = tokens + 1 + sum(CHANCES[:count]), seconds + cost(1 + count)
    assert tokens / seconds > 0.965 * max((1 + sum(CHANCES[:count])) / cost(1 + count) for count in range(9))


def test_a_slow_first_step_of_each_size_is_not_held_against_it():
    seen = set()
    assert usual_rows(TreeSizer(), lambda rows: max(rows, 32) if rows in seen else seen.add(rows) or 1e4) >= 24


def test_the_size_follows_a_machine_that_changes():
    sizer = TreeSizer()
    assert usual_rows(sizer, lambda rows: rows) == 1
    assert usual_rows(sizer, lambda rows: max(rows / 16, 1), steps=1200) == 16


def test_sure_draft_tokens_get_a_larger_tree_than_poor_ones():
    sizer = TreeSizer()
    usual = usual_rows(sizer, lambda rows: 10 + rows)
    assert sizer.choose(1, [0.01] * 15) == 0 < usual - 1 < sizer.choose(1, [0.9] * 15) == 15


@pytest.mark.parametrize("roots", [8, 20])
def test_a_short_job_loses_little_to_trials_where_every_row_costs(roots):
    sizer, tokens, seconds = TreeSizer(), 0, 0
    for _ in range(32):
        count = sizer.choose(roots, CHANCES[: sizer.most_rows(roots) - roots])
        sizer.record(roots + count, roots + count)
        tokens, seconds = tokens + roots + sum(CHANCES[:count]), seconds + roots + count
    assert tokens / seconds > 0.985


def test_noise_in_the_timings_earns_trials_no_credit():
    sizer, rng = TreeSizer(), random.Random(0)
    for _ in range(400):
        sizer.stake = 0.05
        sizer.record(2, math.exp(rng.gauss(0, 0.1)))
    assert sizer.credit < 2 * 400 * TRIAL_SHARE


def test_a_node_that_would_barely_pay_is_left_out():
    def tree(row_cost):
        drafter.sizer.cost, drafter.sizer.tokens, drafter.sizer.seconds = lambda rows: 1 + row_cost * (rows - 1), 1, 1
        return drafter.propose([request])[0].tokens

    drafter, request = AutoDrafter(), Request(0, [1, 2, 3, 1, 2], 5, 2)
    drafter.start([request])
    drafter.sizer.roots, (chance,) = 1, drafter.likeliest_tree(request, 1).values
    assert tree(0.9 * chance) == []
    assert tree(0.7 * chance) == [3]


def test_the_first_tree_is_smaller_where_its_rows_would_touch_more_experts():
    dense, sparse = TreeSizer(), TreeSizer()
    sparse.expect("cpu", lambda rows: rows**0.6)
    assert sparse.choose(1, CHANCES[:3]) < dense.choose(1, CHANCES[:3]) == 3


def sizer_with_experts(cost):
    """A second row should read 41% more weights. It has credit for any trial."""
    sizer = TreeSizer()
    sizer.expect("cpu", math.sqrt)
    for rows in [1, 2] * 8:
        sizer.record(rows, cost(rows))
    sizer.credit = 1.0
    return sizer


def test_drafts_that_cannot_pay_for_more_experts_get_no_trial_and_earn_none():
    sizer = sizer_with_experts(math.sqrt)
    assert usual_rows(sizer, math.sqrt, steps=1, chances=[0.38, 0.37, 0.36]) == 1
    assert (sizer.credit, sizer.rate) == (1.0, pytest.approx(1, rel=0.05))
    assert usual_rows(sizer, math.sqrt, steps=1, chances=[0.9]) == 2
    assert sizer.credit > 1.0


def test_experts_that_were_timed_as_cheap_do_not_keep_poor_drafts_out():
    assert sizer_with_experts(lambda rows: 1.0).choose(1, [0.25]) == 1


def test_stalls_do_not_keep_good_drafts_out_for_ever_in_a_model_with_experts():
    assert usual_rows(sizer_with_experts(lambda rows: rows), math.sqrt, steps=2000, chances=[0.8]) == 2


def test_rows_go_to_the_request_that_will_end_last_unless_others_may_join():
    def sizes():
        return [len(draft.tokens) for draft in drafter.propose(batch)]

    texts = ([*range(first, first + 30)] * 2 for first in (0, 100, 200))
    batch = [Request(index, next(texts), 60, room) for index, room in enumerate([8, 30, 8])]
    drafter = AutoDrafter()
    drafter.sizer.choose = lambda roots, chances: 3
    drafter.start(batch)
    assert sizes() == [1, 1, 1]
    for request in batch:
        request.is_last_wave = True
    assert sizes() == [0, 3, 0]


def test_it_looks_ever_less_often_in_a_batch_where_no_row_pays_and_still_follows_the_texts():
    batch = [Request(index, [1, 2, 3] * 2, 6, 99) for index in range(3)]
    drafter, looked = AutoDrafter(), []
    drafter.sizer.choose = lambda roots, chances: looked.append(step) or setattr(drafter.sizer, "roots", roots) or 0
    drafter.start(batch)
    for step in range(30):
        running = batch[: 3 if step < 26 else 1]
        assert not any(draft.tokens for draft in drafter.propose(running))
        drafter.observe([[10 + step % 20]] * len(running), torch.zeros(len(running), 40))
        for request in running:
            request.extend([10 + step % 20])
    assert looked == [0, 2, 6, 14, 23, 26, 27, 28, 29]
    assert drafter.likeliest_tree(batch[0], 3).tokens == [20, 21, 22]
    drafter.pause_left = 5
    drafter.join(new := [Request(9, [1, 2, 1], 3, 9)])  # whose speed must not show the others' texts
    drafter.propose(new)
    assert len(looked) == 10


def test_a_short_last_wave_spends_less_on_trials():
    def credit(room):
        batch, drafter = [Request(index, [1], 1, room) for index in range(2)], AutoDrafter()
        batch[0].is_last_wave = True
        drafter.worths(batch, [0.5, 0.5])
        for _ in range(10):
            drafter.sizer.record(2, 1.0)
        return drafter.sizer.credit

    assert 0 < 3 * credit(32) < credit(500)


def test_the_last_wave_begins_when_no_request_is_left_to_fill_the_batch():
    class Watching(Drafter):
        can_join = True

        def propose(self, requests):
            seen[tuple(request.index for request in requests)] = {request.is_last_wave for request in requests}
            return [Draft()] * len(requests)

    seen, sampling = {}, [SamplingParams(max_tokens=most) for most in (2, 4, 4, 8)]
    Decoder(tiny(), Watching(), max_batch=3).generate(prompts(2, 2, 2, 2), None, sampling)
    assert seen == {(0, 1, 2): {False}, (1, 2, 3): {False}, (3,): {True}}


def test_no_request_is_worth_less_for_drafts_that_all_have_or_for_a_far_limit():
    worths = TreeSizer().worths
    assert worths([30] * 3, [0.9] * 3) == pytest.approx([1] * 3)
    assert worths([900, 1000], [0.2, 0.2]) == pytest.approx([1] * 2)
    assert worths([30] * 3, [0.9, 0.2, 0.2])[0] < 0.5
