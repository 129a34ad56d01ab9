"""verify, token for token. Its laws are in test_verify_law.py."""

import random

import pytest
import torch

import specops
from python_tests.ops import cases
from python_tests.ops import test_verify_law as law
from python_tests.ops.cases import FLOATS, INF, NAN, bounds, floats, ints
from specops import reference
from specops.reference import noise
from specops.reference.verify import filtered_law

pytestmark = pytest.mark.family("verify")


def favouring(tokens, vocabulary=8):
    return torch.nn.functional.one_hot(torch.tensor(tokens), vocabulary).float()


def run(backend, logits, tokens, parents=None, max_len=None, **options):
    """One request, a chain by default: its tokens, path and status."""
    parents = list(range(-1, len(tokens) - 1)) if parents is None else parents
    arguments = logits, ints(tokens), ints(parents), ints([0, len(tokens)]), max_len or len(tokens)
    emitted, path, lengths, status = backend.verify(*arguments, **options)
    assert (emitted[0, lengths[0] :] == -1).all()
    assert (path[0, lengths[0] :] == -1).all()
    return emitted[0, : lengths[0]].tolist(), path[0, : lengths[0]].tolist(), status.item()


def sampling(requests=1, temperature=1.0, seed=0, position=0):
    return {
        "temperature": floats([temperature] * requests),
        "seeds": torch.arange(requests) + seed,
        "positions": ints([position] * requests),
    }


@pytest.mark.parametrize("parents", [[-1, 2, 1, 0], [-1, 0, 2, 0], [0, 0, 0, 0], [-1, 0, -2, 0]])
def test_a_malformed_tree_emits_nothing(backend, parents):
    assert run(backend, favouring([1] * 4), [0, 1, 1, 1], parents) == ([], [], -2)


def test_the_path_leaves_the_first_branch_and_takes_the_first_of_equal_siblings(backend):
    logits = favouring([2, 0, 4, 0, 7, 0])
    assert run(backend, logits, [0, 1, 2, 2, 4, 7], [-1, 0, 0, 0, 2, -1]) == ([2, 4, 7], [0, 2, 4], 0)


def test_an_impossible_draft_is_never_accepted(backend):
    count = 16 if backend.is_slow else 5000
    logits, parents = floats([[-INF, 0]]).repeat(2 * count, 1), ints([-1, 0] * count)
    for drafts in ({}, dict(drawn="with_replacement", draft_probs=floats([[1, 0]]).repeat(2 * count, 1))):
        arguments = logits, ints([0, 0] * count), parents, bounds([2] * count), 2
        assert backend.verify(*arguments, **sampling(count), **drafts)[0].tolist() == [[1, -1]] * count


def unmix(value):
    """Inverts one step of the key's hash."""
    for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
        value ^= value >> shift ^ value >> 2 * shift
        value = value * pow(factor, -1, 2**64) % 2**64
    return (value - 0x9E3779B97F4A7C15) % 2**64


def test_an_impossible_draft_is_not_accepted_when_the_uniform_is_zero(backend):
    seed = unmix(unmix(unmix(0) ^ (noise.ACCEPT << 32 | 1)))
    assert noise.uniform(noise.stream_key(seed, 0, noise.ACCEPT, 1)) == 0
    options = sampling(seed=seed - 2**64 * (seed >> 63))
    drafts = dict(drawn="with_replacement", draft_probs=floats([[0.5, 0.5]]))
    assert run(backend, floats([[-INF, 0]] * 2), [0, 0], **options, **drafts) == ([1], [0], 0)


@pytest.mark.parametrize("options", [{}, sampling()])
@pytest.mark.parametrize("row", [[0, NAN, 0], [NAN] * 3, [-INF] * 3])
def test_an_unusable_row_never_becomes_a_token(backend, row, options):
    assert run(backend, floats([[0, 99, 0], row]), [0, 1], **options) == ([1], [0], -1)


def test_rows_off_the_path_do_not_matter(backend):
    assert run(backend, floats([[0, 9, 0], [NAN] * 3, [0, 0, 9]]), [0, 2, 1], [-1, 0, 0]) == ([1, 2], [0, 2], 0)


def test_temperature_zero_in_a_mixed_batch(backend):
    for seed in range(0, 12, 2):
        options = sampling(2, seed=seed) | {"temperature": floats([0, 1])}
        tokens, _, _, status = backend.verify(
            floats([[0, 2, 1]] * 2), ints([0, 0]), ints([-1, -1]), ints([0, 1, 2]), 1, **options
        )
        assert (tokens[0, 0], status.tolist()) == (1, [0, 0])


@pytest.mark.parametrize("options", [{}, sampling(temperature=0), sampling() | {"top_k": ints([1])}])
def test_greedy_ties_go_to_the_lowest_id(backend, options):
    logits = torch.full((1, 5000), -1.0)
    logits[0, [4100, 700, 701, 2900]] = floats([0.0, -0.0, 0.0, 0.0])
    assert run(backend, logits, [0], **options)[0] == [700]


def test_output_stops_at_a_stop_token(backend):
    assert run(backend, favouring([5, 2, 7]), [0, 5, 2], stop_tokens=ints([[-1, 2]])) == ([5, 2], [0, 1], 1)


@pytest.mark.parametrize(
    ("limit", "stop", "max_len", "length", "status"),
    [(0, -1, 3, 0, 2), (2, -1, 3, 2, 2), (2, 2, 3, 2, 1), (1, 2, 3, 1, 2), (9, -1, 2, 2, 0), (3, -1, 3, 3, 2)],
)
def test_the_first_reason_to_end_counts(backend, limit, stop, max_len, length, status):
    options = dict(max_len=max_len, max_tokens=ints([limit]), stop_tokens=ints([[stop]]))
    assert run(backend, favouring([5, 2, 7]), [0, 5, 2], **options) == ([5, 2, 7][:length], [0, 1, 2][:length], status)


def test_the_grammar_is_read_for_each_node(backend):
    assert run(backend, floats([[2, 1, 0]] * 2), [0, 0], allowed=ints([[7], [4]]))[0] == [0, 2]
    assert run(backend, floats([[2, 1, 0]] * 2), [0, 0], allowed=ints([[7], [8]])) == ([0], [0], -1)


def test_padding_is_not_accepted(backend):
    assert run(backend, favouring([1, 0, 7, 7, 7]), [3, 1, 0, -1, -1])[0] == [1, 0, 7]


def test_requests_without_nodes_and_bad_bounds(backend):
    logits, nodes = favouring([1, 2]), ints([-1, -1])
    _, _, lengths, status = backend.verify(logits, nodes, nodes, ints([0, 0, 1, 9, 2]), 2)
    assert (lengths.tolist(), status.tolist()) == ([0, 1, 0, 0], [0, 0, -2, -2])
    assert backend.verify(logits[:0], nodes[:0], nodes[:0], ints([0]), 2)[0].shape == (0, 2)


def test_a_draft_row_out_of_range_is_malformed(backend):
    options = dict(drawn="with_replacement", draft_probs=torch.ones(1, 8), draft_rows=ints([1, 0]))
    assert run(backend, favouring([1, 1]), [0, 1], **sampling(), **options) == ([], [], -2)


def test_row_offsets_do_not_wrap(backend):
    logits = cases.untouched(2**31 + 3, torch.bfloat16).as_strided((3, 3), (2**30, 1))
    logits[2] = floats([0, 2, 1])
    assert backend.verify(logits, ints([0] * 3), ints([-1] * 3), ints([0, 1, 2, 3]), 1)[0].tolist() == [[0], [0], [1]]


def test_logits_are_not_overwritten(backend):
    logits = floats([[2, 1, 0]])
    run(backend, logits, [0], **sampling(temperature=0.5), top_k=ints([2]))
    assert logits.tolist() == [[2, 1, 0]]
    assert logits.log_softmax(1)[0, 0].item() == pytest.approx(-0.4076, abs=1e-4)


def test_a_seed_gives_one_text_alone_in_a_batch_and_under_any_fixed_tree(backend):
    def decode(tokens, parents, neighbours):
        text, count = [], len(tokens)
        while len(text) < 12:
            options = sampling(neighbours + 1, seed=7 - neighbours, position=100 + len(text))
            batch = (
                ints(tokens * (neighbours + 1)),
                ints(parents * (neighbours + 1)),
                bounds([count] * (neighbours + 1)),
            )
            emitted, _, lengths, _ = backend.verify(torch.zeros(len(batch[0]), 3), *batch, 3, **options)
            text += emitted[-1, : lengths[-1]].tolist()
        return text[:12]

    alone = decode([0], [-1], 0)
    assert len(set(alone)) > 1
    assert decode([0], [-1], 2) == alone
    assert decode([0, 2, 1, 0, 0, 1], [-1, 0, 0, 0, 1, 2], 0) == alone
    assert decode([0, 1, 2], [-1, 0, 1], 1) == alone


@pytest.mark.parametrize("side", [-1, 1])
def test_a_token_just_inside_or_outside_top_p(backend, side):
    count = 20 if backend.is_slow else 4000
    logits = torch.randn(count, 5).sort(descending=True).values
    edge = logits.softmax(-1)[:, :2].sum(-1)
    roots, ids = torch.full((count,), -1), torch.arange(count)
    batch = dict(tokens=roots, parents=roots, cu_nodes=torch.arange(count + 1), max_len=1, seeds=ids, positions=ids)
    tokens = backend.verify(logits, **batch, temperature=torch.ones(count), top_p=edge + side * 1e-4)[0]
    expected = specops.verify(logits[:, : 3 if side > 0 else 2], **batch, temperature=torch.ones(count))[0]
    assert torch.equal(tokens, expected)


# The law tests need too many samples for the shim. These take their cases, and compare with the CPU kernel instead.
@pytest.mark.parametrize(
    ("p", "q", "child", "options"),
    [
        ([0.5, 0.5], None, 0, {}),
        ([0.1, 0.6, 0.3], [0.6, 0.3, 0.1], None, {}),
        ([0.7, 0.2, 0.1], None, 2, dict(min_p=torch.full((40,), 0.2))),
        ([0.2, 0.3, 0.5], [0.5, 0.5], None, {}),
        ([0.2, 0.3, 0.5], [0.7, 0.3, 0], 2, {}),
        ([INF, 9, INF], None, 1, {}),
    ],
)
def test_the_law_cases_give_the_cpu_kernels_tokens(backend, monkeypatch, p, q, child, options):
    monkeypatch.setattr(law, "SAMPLES", 40)
    children = law.draws(q) if child is None else law.always(child)
    tokens, expected = (law.first_tokens(ops, p, children, q, **options) for ops in (backend, specops))
    assert torch.equal(tokens, expected)


@pytest.mark.parametrize("drawn", ["fixed", "with_replacement", "without_replacement"])
def test_sequences_over_several_steps_are_the_cpu_kernels(backend, drawn):
    def texts(ops):
        torch.manual_seed(0)
        return law.decode(ops, drawn, law.FILTERED, 40)

    assert torch.equal(texts(backend), texts(specops))


def test_the_noise_is_frozen():
    key = noise.stream_key(7, 100, noise.FIXED, 0)
    assert key == 0x856F8D43E20F854C
    assert noise.token_bits(key, torch.tensor([0, 1, 128255])).tolist() == [2109123239, 3648007021, 3035441683]
    assert noise.gumbel(key, torch.tensor([0, 1, 128255])).tolist() == pytest.approx(
        [0.392388, -0.638118, -0.204335], abs=1e-6
    )
    assert noise.stream_key(-1, 2**40, noise.ACCEPT, 3) == 0x3F664C15B19A65A1


def test_seeded_tokens_are_frozen(backend):
    options = sampling(4) | {"seeds": ints([7, 7, -1, 2**62], torch.int64), "positions": ints([100, 101, 0, 5])}
    tokens, *_ = backend.verify(torch.zeros(4, 3000), ints([0] * 4), ints([-1] * 4), bounds([1] * 4), 1, **options)
    assert tokens.flatten().tolist() == [2462, 106, 2923, 2512]


def random_call(seed, vocabulary, requests, most_nodes):
    """Trees whose tokens are likely enough for walks to go deep, under a random half of the controls."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    counts = [rng.choice([0, 1, most_nodes, most_nodes]) for _ in range(requests - 1)] + [most_nodes]
    rows, drawn = sum(counts) + 1, ["fixed", "with_replacement", "without_replacement"][seed % 3]
    likely = torch.randperm(vocabulary)[:3]
    logits = 2 * torch.randn(rows, vocabulary)
    logits[:, likely] = logits.logsumexp(1, keepdim=True) + torch.randn(rows, len(likely))
    logits[torch.rand(logits.shape) < 0.05] = -INF
    logits[-1] = NAN
    tokens = likely[torch.randint(len(likely), (rows,))].int()
    tokens[torch.rand(rows) < 0.1] = rng.choice([-1, vocabulary, vocabulary // 2])
    parents = ints([parent for count in counts for parent in cases.random_parents(count, rng)] + [9])

    def each(*choices):
        return [rng.choice(choices) for _ in counts]

    optional = {
        "top_k": ints(each(0, -1, 1, 2, 7, vocabulary // 2, vocabulary + 1)),
        "top_p": floats(each(1, 0.95, 0.8, 0.5, 0.1, 0)),
        "min_p": floats(each(0, 0.001, 0.1, 1)),
        "stop_tokens": ints([[-1, token] for token in each(-1, -1, int(likely[0]))]),
        "max_tokens": ints(each(0, 2, 99, 99, 99)),
    }
    options = {name: value for name, value in optional.items() if rng.random() < 0.5}
    options |= dict(temperature=floats(each(0, 0.5, 1, 1, 1.5)), positions=ints(each(0, 9, 10**6)))
    options |= dict(seeds=torch.randint(-(2**62), 2**62, (requests,)))
    if drawn != "fixed" and rng.random() < 0.5:
        options["draft_rows"] = torch.randint(-1, rows, (rows,)).int()
    drafts = (logits.nan_to_num(0, neginf=0) + torch.randn(logits.shape)).softmax(1) * 3
    if drawn != "fixed" and rng.random() < 0.5:
        order = torch.randperm(vocabulary)
        drafts, options["draft_columns"] = drafts[:, order], order.argsort().int() - 1
        drafts = drafts[:, 1:]
    options = {name: cases.scattered(value, rng) for name, value in options.items()}
    if rng.random() < 0.4:
        options["allowed"] = cases.spread(cases.pack_bits(torch.rand(rows, vocabulary) < 0.8), rng)
    if drawn != "fixed":
        options |= dict(drawn=drawn, draft_probs=cases.padded_rows(drafts.to(rng.choice(FLOATS)), rng))
    indices = (cases.scattered(tensor, rng) for tensor in (tokens, parents, bounds(counts)))
    return (cases.padded_rows(logits.to(rng.choice(FLOATS)), rng), *indices, rng.choice([3, 8])), options


@pytest.mark.native
@pytest.mark.parametrize("seed", range(36))
def test_random_batches_match_the_reference(backend, seed):
    vocabulary, requests = [(5, 6), (67, 6), (1500, 1), (2600, 3)][seed % 4]
    arguments, options = random_call(seed, vocabulary, requests, 5 if requests == 1 else 7)
    torch.testing.assert_close(backend.verify(*arguments, **options), reference.verify(*arguments, **options))


@pytest.mark.large
@pytest.mark.parametrize("seed", range(6))
def test_real_sizes_match_the_reference(backend, seed):
    arguments, options = random_call(seed, *[(128256, 1), (50257, 5), (300, 400)][seed // 2], 9)
    torch.testing.assert_close(backend.verify(*arguments, **options), reference.verify(*arguments, **options))


@pytest.mark.native
@pytest.mark.parametrize("control", ["temperature", "top_p", "min_p"])
def test_controls_out_of_range_match_the_reference(backend, control):
    logits = torch.randn(7, 50)
    logits[6, [3, 9]] = INF
    options = sampling(7) | {control: floats([NAN, -1, 1e-30, 7, 1e30, INF, 0.7])}
    arguments = logits, ints([0] * 7), ints([-1] * 7), bounds([1] * 7), 1
    torch.testing.assert_close(backend.verify(*arguments, **options), reference.verify(*arguments, **options))


def test_draft_rows_of_minus_one_give_exactly_the_fixed_result(backend):
    arguments, options = random_call(0, 5, 6, 7)
    drafts = dict(draft_probs=torch.ones(1, 5), draft_rows=ints([-1] * len(arguments[0])))
    mixed = backend.verify(*arguments, **options, **drafts, drawn="without_replacement")
    torch.testing.assert_close(mixed, backend.verify(*arguments, **options))


@pytest.mark.large
def test_repeats_neighbours_and_threads_change_no_token(backend):
    logits = torch.randn(3, 151936).bfloat16()
    options = sampling(3) | {"top_p": floats([0.9] * 3)}
    batch = logits, ints([0] * 3), ints([-1] * 3), bounds([1] * 3), 1
    first = backend.verify(*batch, **options)[0]
    assert all(torch.equal(backend.verify(*batch, **options)[0], first) for _ in range(100))
    threads = torch.get_num_threads()
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            alone = {name: value[:1] for name, value in options.items()}
            assert run(backend, logits[:1], [0], **alone)[0] == first[0].tolist()
    finally:
        torch.set_num_threads(threads)


@pytest.mark.large
def test_the_largest_tree_and_one_node_more(backend):
    assert run(backend, favouring([1] * 4096), [1] * 4096) == ([1] * 4096, list(range(4096)), 0)
    assert run(backend, favouring([1] * 4097), [1] * 4097) == ([], [], -2)


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(9, 1, 0), (0, 0.8, 0), (0, 1, 0.1), (20, 0.7, 0.05)])
def test_the_filters_are_those_of_transformers(top_k, top_p, min_p):
    transformers = pytest.importorskip("transformers")
    logits = scores = 2 * torch.randn(1, 200)
    steps = [transformers.TemperatureLogitsWarper(0.7), transformers.TopKLogitsWarper(top_k or 200)]
    for step in (*steps, transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)):
        scores = step(None, scores)
    torch.testing.assert_close(filtered_law(logits[0], 0.7, top_k, top_p, min_p).float(), scores[0].softmax(0))


def test_draft_probs_with_fixed_children_are_refused():
    with pytest.raises(ValueError, match="draft_probs must be None with drawn='fixed'"):
        run(specops, torch.zeros(2, 2), [0, 0], **sampling(), draft_probs=floats([[1, 0]] * 2))
