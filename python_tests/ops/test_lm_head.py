import math
import random

import pytest
import torch

import specops
from python_tests.ops import cases
from python_tests.ops.cases import FLOAT8, FLOATS, INF, NAN, floats, ints
from specops import reference

pytestmark = pytest.mark.family("lm_head_topk")


def head(backend, scores, k, **options):
    """One query whose scores are these: its tokens, probabilities, normaliser and entropy."""
    entropy = torch.zeros(1)
    tokens, logprobs, lse = backend.lm_head_topk(floats([[1]]), floats(scores)[:, None], k, entropy=entropy, **options)
    return tokens[0].tolist(), logprobs[0].exp().tolist(), lse.item(), entropy.item()


def test_reduced_ids_are_mapped(backend):
    tokens, probabilities, lse, entropy = head(backend, [0, 2, 1], 2, token_ids=ints([5, 9, 7]))
    assert tokens == [9, 7]
    assert (*probabilities, lse, entropy) == pytest.approx((0.66524, 0.24473, 2.40761, 0.83240), abs=1e-5)


def test_global_ids_do_not_index_a_shard(backend):
    arguments = floats([[1]]), torch.tensor([3.0, 0, 0, 0, NAN])[:4, None], 2
    if backend.is_gpu:
        for outside in (4, -9, 2**40):
            assert backend.unchecked("lm_head_topk", *arguments, rows=torch.tensor([0, outside]))[2].item() == 3
    else:
        with pytest.raises(ValueError, match=r"rows\[1\] must be from 0 to 3, got 4"):
            backend.lm_head_topk(*arguments, rows=ints([0, 4]))


def test_the_earlier_candidate_wins_a_tie(backend):
    rows = torch.randperm(1500)
    assert head(backend, [-0.0, 0.0] * 750, 64, rows=rows)[0] == rows[:64].tolist()


def test_rising_scores_each_displace_the_last(backend):
    assert head(backend, [i / 8 for i in range(700)], 33)[0] == list(range(699, 666, -1))


@pytest.mark.native
@pytest.mark.parametrize(("period", "step_levels"), [(70, 5), (5000, 5), (5000, 10)])
def test_the_best_are_found_in_any_step_of_a_gpus_selection(backend, monkeypatch, period, step_levels):
    if backend.name == "triton":  # short steps, of which the tiles need two; or long ones, which overhang a tile
        from triton.language import constexpr

        monkeypatch.setattr("specops._triton.lm_head_kernels.STEP_LEVELS", constexpr(step_levels))
        monkeypatch.setattr("specops._triton.lm_head_kernels.STEP", constexpr(2**step_levels))
        monkeypatch.setattr("specops._triton.launching.Chip.settings", lambda *args, **_: args[2] | {"BLOCK_N": 32})
    scores = (torch.arange(1300) % period).float()
    assert head(backend, scores.tolist(), 16)[0] == scores.argsort(descending=True, stable=True)[:16].tolist()


@pytest.mark.parametrize(
    ("scores", "tokens", "probabilities", "lse", "entropy"),
    [
        ([0, NAN, 1], [-1, -1, -1], [0, 0, 0], NAN, NAN),
        ([NAN, -INF, -INF], [-1, -1, -1], [0, 0, 0], NAN, NAN),
        ([-INF, -INF, -INF], [-1, -1, -1], [0, 0, 0], -INF, 0),
        ([-INF, 3, -INF], [1, -1, -1], [1, 0, 0], 3, 0),
        ([5, INF, INF], [1, 2, -1], [0.5, 0.5, 0], INF, math.log(2)),
        ([-3e38, 3e38, -INF], [1, 0, -1], [1, 0, 0], 3e38, 0),
    ],
)
def test_scores_that_are_not_finite(backend, scores, tokens, probabilities, lse, entropy):
    results = head(backend, [0, 0, 0], 3, bias=floats(scores))
    assert results[0] == tokens
    assert (*results[1], *results[2:]) == pytest.approx((*probabilities, lse, entropy), nan_ok=True, abs=1e-6, rel=1e-6)


def test_a_nan_spoils_only_the_queries_that_score_it(backend):
    weight, hidden = torch.randn(300, 256), torch.randn(4, 256)  # enough to be shared among threads
    weight[200, 7] = hidden[3, 0] = NAN
    scored = torch.ones(4, 300, dtype=torch.bool)
    scored[1:, 200] = False
    tokens, _, lse = backend.lm_head_topk(hidden, weight, 5, allowed=cases.pack_bits(scored))
    assert (tokens == -1).sum(1).tolist() == [5, 0, 0, 5]
    assert lse.isnan().tolist() == [True, False, False, True]


@pytest.mark.parametrize("temperature", [0, -1, NAN])
def test_a_temperature_that_is_not_above_0_is_greedy(backend, temperature):
    keys = dict(temperature=floats([temperature]), seeds=ints([3]), positions=ints([0]))
    assert head(backend, [0, 0.2, 0.1], 3, **keys) == head(backend, [0, 0.2, 0.1], 3)


def test_extreme_temperatures_do_not_overflow(backend):
    keys = dict(seeds=ints([7]), positions=ints([100]))  # tokens 0 and 1 get the noise 0.39 and -0.64
    assert head(backend, [900, 901], 2, temperature=floats([1e-38]), **keys)[:2] == ([1, 0], [1, 0])
    assert head(backend, [900, 901], 2, temperature=floats([INF]), **keys)[:2] == ([0, 1], pytest.approx([0.5, 0.5]))


def test_the_first_token_is_the_one_that_verify_emits(backend):
    hidden, weight, token_ids = torch.randn(20, 16), torch.randn(300, 16) / 3, torch.randperm(300)
    keys = dict(temperature=torch.rand(20) * 2, seeds=torch.randint(-(2**63), 2**63 - 1, (20,)))
    keys["positions"] = torch.randint(9999, (20,))
    logits, zeros = (hidden @ weight.T)[:, token_ids.argsort()], torch.zeros(20).int()
    emitted = specops.verify(logits, zeros, zeros - 1, torch.arange(21), 1, **keys)[0]
    assert torch.equal(backend.lm_head_topk(hidden, weight, 1, token_ids=token_ids, **keys)[0], emitted)
    assert (emitted[:, 0] != logits.argmax(1)).sum() > 8


def test_shards_merge_through_the_normaliser_and_the_noise(backend):
    hidden, weight, ids = torch.randn(3, 16), torch.randn(200, 16) / 3, torch.arange(200)
    keys = dict(temperature=floats([0, 0.7, 2]), seeds=ints([1, 2, 3]), positions=ints([4, 5, 6]))
    noise = torch.zeros(2, 3, 4)
    shards = [
        backend.lm_head_topk(hidden, weight[part], 4, token_ids=part, noise=own, **keys)
        for part, own in zip(ids.chunk(2), noise, strict=True)
    ]
    lse = torch.logaddexp(shards[0][2], shards[1][2])
    logprobs = torch.cat([logprobs + (own - lse)[:, None] for _, logprobs, own in shards], 1)
    best = (logprobs + torch.cat([*noise], 1)).topk(4).indices
    merged = torch.cat([shard[0] for shard in shards], 1).gather(1, best), logprobs.gather(1, best), lse
    torch.testing.assert_close(merged, backend.lm_head_topk(hidden, weight, 4, **keys))


@pytest.mark.parametrize("dtype", [torch.int8, FLOAT8])
def test_every_8_bit_code_has_its_value(backend, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    hidden, rows = torch.eye(48)[torch.arange(256) % 48].bfloat16(), torch.arange(256)
    weight = (hidden * rows[:, None]).to(torch.uint8).view(dtype)
    _, _, lse = backend.lm_head_topk(hidden, weight, 1, rows=rows[:, None], scale=torch.full((256,), 0.5))
    torch.testing.assert_close(lse, codes.float() / 2, rtol=0, atol=0, equal_nan=True)


def test_no_queries(backend):
    results = backend.lm_head_topk(torch.zeros(0, 8), torch.zeros(5, 8), 2)
    assert [result.shape for result in results] == [(0, 2), (0, 2), (0,)]


def test_row_offsets_do_not_wrap(backend):
    weight = cases.untouched(2**31 + 16, torch.bfloat16).as_strided((3, 16), (2**30, 1))
    weight[2] = 1
    assert backend.lm_head_topk(torch.ones(1, 16).bfloat16(), weight, 1, rows=ints([0, 2]))[0].item() == 2


def random_call(rng, queries, all_rows, depth):
    """Small whole numbers, whose sums are exact: so there are many ties, and no near ones."""
    stored = rng.choice([*FLOATS, torch.bfloat16, torch.int8, FLOAT8])
    hidden = torch.randint(-3, 4, (queries, depth)).to(rng.choice([*FLOATS, stored if stored in FLOATS else FLOATS[1]]))
    weight = torch.randint(-3, 4, (all_rows, depth)).to(stored)
    options = dict(
        rows=rng.choice([
            torch.randperm(all_rows)[: rng.randint(1, all_rows)].int(),
            torch.randint(-1, all_rows, (min(queries, 200), rng.randint(1, all_rows)), dtype=torch.int32),
        ]),
        token_ids=(torch.randperm(all_rows) * 3).int().masked_fill(torch.rand(all_rows) < 0.1, -1),
        bias=(torch.randint(-8, 8, (all_rows,)) / 4).where(torch.rand(all_rows) > 0.1, -INF).to(rng.choice(FLOATS)),
        scale=(2.0 ** torch.randint(-6, -3, (all_rows,))).to(rng.choice(FLOATS)),
        temperature=floats(rng.choices([0, 0.25, 0.7, 1, 2], k=queries)),
    )  # fmt: skip
    options = {
        name: v for name, v in options.items() if rng.random() < 0.6 or (name == "scale" and stored.itemsize == 1)
    }
    if "temperature" in options and rng.random() < 0.7:
        options |= dict(seeds=torch.randint(-99, 99, (queries,)).int(), positions=torch.randint(99, (queries,)).int())
    options = {name: cases.scattered(value, rng) for name, value in options.items()}
    if rng.random() < 0.4:  # whole groups of tokens, as a router would choose
        tokens = 2 * all_rows if "token_ids" in options else all_rows
        groups = (torch.rand(queries, tokens // 70 + 1) < rng.choice([0.1, 0.7])).repeat_interleave(70, 1)[:, :tokens]
        options["allowed"] = cases.spread(cases.pack_bits(groups & (torch.rand(queries, tokens) < 0.9)), rng)
    if stored != torch.int8:
        unread = ~torch.isin(torch.arange(all_rows), options.get("rows", torch.arange(all_rows)))
        weight = cases.padded_rows(weight.float().masked_fill(unread[:, None], NAN).to(stored), rng)
    k = min(rng.choice([1, 3, 10, 64]), options["rows"].shape[-1] if "rows" in options else all_rows)
    return (cases.padded_rows(hidden, rng), weight, k), options


def check(backend, rng, arguments, options):
    def call(ops):
        shape = len(arguments[0]), arguments[2]
        outs = dict(entropy=cases.spread(torch.zeros(shape[:1]), rng), noise=cases.spread(torch.zeros(shape), rng))
        return *ops.lm_head_topk(*arguments, **options, **outs), *outs.values()

    results, expected = call(backend), call(reference)
    # Only noise can bring two scores within a rounding of each other, and then they may change places.
    swapped = (results[0] != expected[0]).any(1)
    assert swapped.sum() <= ("seeds" in options) * (1 + len(swapped) // 20)
    torch.testing.assert_close(results[1] + results[4], expected[1] + expected[4], atol=1e-4, rtol=1e-5)
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(result[~swapped], wanted[~swapped], atol=1e-4, rtol=1e-5)
    assert backend.is_slow or all(map(cases.same_bits, results, call(backend)))


@pytest.mark.native
@pytest.mark.parametrize("seed", range(1, 30))
def test_random_calls_match_the_reference(backend, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    queries, all_rows = rng.choice([1, 2, 5, 12, 13, 20, 70]), rng.choice([1, 31, 200, 1100])
    arguments, options = random_call(rng, queries, all_rows, rng.choice([1, 33, 64, 150, 400]))
    check(backend, rng, arguments, options)


@pytest.mark.large
def test_many_queries_with_long_lists_of_their_own_match_the_reference(backend):
    test_random_calls_match_the_reference(backend, 0)


@pytest.mark.native
@pytest.mark.parametrize("dtype", FLOATS)
def test_long_rows_are_summed_in_pieces(backend, dtype):
    hidden, weight = (torch.randint(-3, 4, (rows, 1107)).bfloat16() for rows in (23, 37))
    rng = random.Random(0)
    check(backend, rng, (cases.padded_rows(hidden.to(dtype), rng), cases.padded_rows(weight / 64, rng), 3), {})


@pytest.mark.native
def test_the_widest_tile_matches_the_reference(backend):
    hidden, weight = (torch.randint(-3, 4, (rows, 64)).bfloat16() for rows in (70, 1100))
    check(backend, random.Random(0), (hidden, weight / 16, 3), dict(rows=torch.randperm(1100)))


@pytest.mark.native
def test_queries_that_take_turns_in_a_gpus_workspace_match_the_reference(backend, monkeypatch):
    if backend.is_gpu:
        monkeypatch.setattr("specops._triton.lm_head.WORKSPACE_BYTES", 1)
    hidden, weight = (torch.randint(-3, 4, (rows, 16)).bfloat16() for rows in (3, 2500))
    options = dict(rows=torch.rand(3, 2500).argsort(), temperature=floats([0.5, 1, 2]))
    check(backend, random.Random(0), (hidden, weight / 16, 5), options)


@pytest.mark.large
@pytest.mark.parametrize(
    ("queries", "all_rows", "depth"),
    [*((queries, 700, 4200) for queries in range(1, 14)), (10, 128_256, 32), (64, 32_768, 64), (200, 3000, 576)],
)
def test_real_sizes_match_the_reference(backend, queries, all_rows, depth):
    rng = random.Random(queries)
    check(backend, rng, *random_call(rng, queries, all_rows, depth))


@pytest.mark.parametrize("stored", FLOATS)
def test_float32_queries_keep_their_precision(backend, stored):
    hidden, weight = torch.randn(3, 300), torch.randn(100, 300).to(stored)
    exact = (hidden.double() @ weight.double().T).log_softmax(1).topk(10)
    tokens, logprobs, _ = backend.lm_head_topk(hidden, weight, 10)
    assert torch.equal(tokens, exact.indices)
    torch.testing.assert_close(logprobs.double(), exact.values, atol=2e-4, rtol=0)
