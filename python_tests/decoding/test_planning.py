import itertools
import math
import random

import pytest
import torch

import specops
from python_tests.decoding.models import greedy, prompts, tiny
from specops.decoding import planning


def worth(parents, acceptance):
    """Expected tokens, and the depth."""
    chances, depths = [1.0], [0]
    for node, parent in enumerate(parents[1:], 1):
        rank = parents[:node].count(parent)
        chances.append(chances[parent] * acceptance[rank] if rank < len(acceptance) else math.nan)
        depths.append(depths[parent] + 1)
    return sum(chances), max(depths)


@pytest.mark.parametrize("seed", range(25))
def test_no_tree_at_all_is_faster_than_the_plan(seed):
    rng = random.Random(seed)
    weights = [rng.random() ** 2 for _ in range(rng.randint(2, 5))]  # a later child may be the likelier
    acceptance, max_depth = [weight / sum(weights) for weight in weights[1:]], rng.randint(1, 6)
    costs = {size: 1 + rng.random() * 0.03 * size for size in (1, *rng.sample(range(2, 9), 3))}
    level = rng.choice([0, 0.02, 0.2])
    speeds = []
    for size in costs:
        for rest in itertools.product(*map(range, range(1, size))):
            tokens, depth = worth([-1, *rest], acceptance)
            speeds += [tokens / (costs[size] + depth * level)] * (depth <= max_depth and not math.isnan(tokens))

    plan = specops.plan_tree(acceptance, costs, level, max_depth=max_depth)
    tokens, depth = worth(plan.parents, acceptance)
    assert plan[1:] == pytest.approx((tokens, costs[len(plan.parents)] + depth * level))
    assert plan.tokens / plan.seconds == pytest.approx(max(speeds))
    assert plan.parents == sorted(plan.parents)


def test_a_drafter_that_cannot_pay_gets_a_lone_root():
    plan = specops.plan_tree([0.5], {1: 1.0, 2: 1.0}, 0.6)
    assert plan == ([-1], 1, 1)
    model = tiny()
    drafter = specops.ModelDrafter(model, tree=plan.parents)
    assert specops.Decoder(model, drafter).generate([[1]], 5) == [specops.Generation(greedy(model, [1], 5), 4)]


def test_the_largest_plan():
    plan = specops.plan_tree([0.6 * 0.39**rank for rank in range(16)], {1024: 1}, 0, max_depth=16)
    assert len(plan.parents) == 1024
    assert plan.tokens == pytest.approx(worth(plan.parents, [0.6 * 0.39**rank for rank in range(16)])[0])


def test_measured_acceptance_is_the_rank_of_the_targets_token(monkeypatch):
    model, small, batch = tiny(vocab_size=12), tiny(seed=1, vocab_size=12), [[1], [2, 3], [4]]
    monkeypatch.setattr(planning.time, "perf_counter", itertools.count().__next__)
    drafter = specops.ModelDrafter(small)
    measured = specops.measure_drafter(model, drafter, batch, 20, max_nodes=9)
    assert measured[1:] == (dict.fromkeys([1, 2, 3, 4, 6, 8], 1), 1)
    ranks = []
    for prompt in batch:
        text, at = prompt + greedy(model, prompt, 20), len(prompt) + 1
        order = small(torch.tensor([text])).logits[0].argsort(descending=True).tolist()
        while at < len(text) - 1:
            ranks.append(order[at - 1].index(text[at]))
            at += 1 + (ranks[-1] < 8)
    assert measured.acceptance == pytest.approx([ranks.count(rank) / len(ranks) for rank in range(8)])
    plan = specops.plan_tree(*measured._replace(draft_seconds=0))
    results = specops.Decoder(model, specops.ModelDrafter(small, tree=plan.parents)).generate(batch, 20)
    assert [result.tokens for result in results] == [greedy(model, prompt, 20) for prompt in batch]


def test_a_drawn_drafter_is_measured_drawn():
    model, options = tiny(), dict(temperature=1.5, top_k=5, max_nodes=2)
    for drawn in (True, False):  # fixed children know the target's noise, and not its filter
        drafter = specops.ModelDrafter(model, tree=[-1], drawn=drawn)
        assert (
            specops.measure_drafter(model, drafter, prompts(4, 2, 3), 20, batch=2, **options).acceptance[0] == 1
        ) == drawn


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.7, 0.6], {1: 1}, 0), "acceptance must sum to at most 1"),
        (([math.nan], {1: 1}, 0), r"acceptance\[0\] must be a finite number"),
        (([], {1: 1}, 0), "the length of acceptance must be from 1 to 64"),
        (([0.5], [1, 2], 0), "verify_seconds must map tree sizes to times"),
        (([0.5], {1025: 1}, 0), "a size in verify_seconds must be from 1 to 1024"),
        (([0.5], {2: 0}, 0), r"verify_seconds\[2\] must be a finite number, above 0"),
        (([0.5], {2: 1}, -1), "draft_seconds must be a finite number, 0 or more"),
        (([0.5], {99: 1}, 0), "no tree of 99 nodes has 1 children a node and 16 levels at most"),
    ],
)
def test_bad_measurements_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        specops.plan_tree(*arguments)
