"""The emitted tokens have the target's law. Seeds are fixed, so a pass is a pass every time."""

import itertools

import pytest
import torch

import specops
from python_tests.ops.cases import INF, floats, ints
from specops.reference import noise
from specops.reference.verify import filtered_law

pytestmark = [pytest.mark.family("verify"), pytest.mark.large]

SAMPLES = 200_000
MOST_SIGMAS = 4.5


def sigmas(outcomes, law):
    """How far the frequencies are from `law`: the worst outcome's error, or chi-square's, in standard deviations."""
    expected = torch.as_tensor(law, dtype=torch.float64).flatten() * len(outcomes)
    counts = torch.bincount(outcomes, minlength=len(expected)).double()
    if counts[expected == 0].any():
        return INF
    counts, expected = counts[expected > 0], expected[expected > 0]
    squares, freedom = (counts - expected) ** 2 / expected, len(expected) - 1
    if freedom == 0:
        return 0
    normal = ((squares.sum() / freedom) ** (1 / 3) - 1 + 2 / (9 * freedom)) / (2 / (9 * freedom)) ** 0.5
    return max(normal.item(), (squares / (1 - expected / len(outcomes)))[expected > 50].max().sqrt().item())


def first_tokens(backend, p, children, q=None, **options):
    """`children` is [SAMPLES, siblings], all under the root."""
    nodes = children.shape[1] + 1
    tokens = torch.nn.functional.pad(children, (1, 0)).flatten()
    if q is not None:
        options = dict(drawn="with_replacement", draft_probs=floats(q).expand(len(tokens), -1)) | options
    options |= dict(temperature=torch.ones(SAMPLES), seeds=torch.arange(SAMPLES), positions=torch.full((SAMPLES,), 3))
    tree = ints([-1] + [0] * (nodes - 1)).repeat(SAMPLES), torch.arange(SAMPLES + 1) * nodes
    return backend.verify(floats(p).log().expand(len(tokens), -1), tokens, *tree, 1, **options)[0][:, 0]


def draws(q, siblings=1, replacement=True):
    return torch.multinomial(floats(q).expand(SAMPLES, -1), siblings, replacement)


def always(token):
    return torch.full((SAMPLES, 1), token)


def test_a_fixed_child_is_not_treated_as_sampled(backend):
    assert sigmas(first_tokens(backend, [0.5, 0.5], always(0)), [0.5, 0.5]) < MOST_SIGMAS


def test_the_residual_is_right(backend):
    p, q = [0.1, 0.6, 0.3], [0.6, 0.3, 0.1]
    assert sigmas(first_tokens(backend, p, draws(q), q), p) < MOST_SIGMAS


def test_a_drafter_may_use_the_requests_own_seed_and_position(backend):
    p, q = [0.1, 0.6, 0.3], [0.6, 0.3, 0.1]
    children = first_tokens(backend, q, always(0)[:, :0])[:, None]
    assert sigmas(first_tokens(backend, p, children, q), p) < MOST_SIGMAS


def test_filters_reach_the_drafts_too(backend):
    tokens = first_tokens(backend, [0.7, 0.2, 0.1], always(2), min_p=torch.full((SAMPLES,), 0.2))
    assert sigmas(tokens, [7 / 9, 2 / 9, 0]) < MOST_SIGMAS


def test_unequal_vocabularies(backend):
    p, q = [0.2, 0.3, 0.5], [0.5, 0.5]
    assert sigmas(first_tokens(backend, p, draws(q), q), p) < MOST_SIGMAS


@pytest.mark.parametrize("drawn", ["with_replacement", "without_replacement"])
def test_a_foreign_vocabulary_with_a_column_that_no_token_has(backend, drawn):
    p, q = [0.2, 0.3, 0.4, 0.1], [3, 4, 2, 1]
    children = ints([2, 99, 0, 3]).long()[draws(q, 3, drawn == "with_replacement")]
    tokens = first_tokens(backend, p, children, q, drawn=drawn, draft_columns=ints([2, -1, 0, 3]))
    assert sigmas(tokens, p) < MOST_SIGMAS


def test_a_child_that_the_draft_could_not_draw_counts_as_fixed(backend):
    p, q = [0.2, 0.3, 0.5], [0.7, 0.3, 0]
    assert sigmas(first_tokens(backend, p, torch.cat([always(2), draws(q, 2)], 1), q), p) < MOST_SIGMAS


def test_a_very_confident_draft_without_replacement(backend):
    p, q = [0.1, 0.3, 0.6], [1, 3e-12, 1e-12]
    children = torch.cat([always(0), draws([0, 3, 1])], 1)
    assert sigmas(first_tokens(backend, p, children, q, drawn="without_replacement"), p) < MOST_SIGMAS


def test_infinite_logits_share_the_mass_and_ties_at_an_edge_stay(backend):
    assert sigmas(first_tokens(backend, [INF, 9, INF], always(1)), [0.5, 0, 0.5]) < MOST_SIGMAS
    for cut in (dict(top_k=torch.full((SAMPLES,), 2)), dict(top_p=torch.full((SAMPLES,), 0.5))):
        tokens = first_tokens(backend, [0.25, 0.4, 0.1, 0.25], always(0), **cut)
        assert sigmas(tokens, [0.25 / 0.9, 0.4 / 0.9, 0, 0.25 / 0.9]) < MOST_SIGMAS


def test_a_wide_row_with_a_long_tail(backend):
    p = (torch.arange(1, 601.0) ** -1.2)[torch.randperm(600)]
    assert sigmas(first_tokens(backend, p.tolist(), always(0)), p / p.sum()) < MOST_SIGMAS


def test_the_noise_of_neighbouring_tokens_is_independent():
    key = noise.stream_key(0, 0, noise.FIXED, 0)
    quarters = noise.token_bits(key, torch.arange(3 * 2**17)).view(-1, 3) >> 30
    assert sigmas(quarters @ torch.tensor([16, 4, 1]), torch.full((64,), 1 / 64)) < MOST_SIGMAS


# Whole sequences: a Markov target over four tokens, decoded for as many steps as LENGTH tokens take.
TARGET = floats([[5, 2, 2, 1], [1, 5, 3, 1], [4, 1, 3, 2], [2, 3, 1, 4]]).log()
DRAFT = floats([[2, 5, 1, 2], [1, 4, 1, 4], [6, 2, 1, 1], [2, 3, 1, 4]])
PARENTS = [-1, 0, 0, 0, 1, 1, 2]
LENGTH = 4


def draw_tree(roots, drawn):
    tokens = roots[:, None].repeat(1, len(PARENTS))
    for parent in sorted(set(PARENTS[1:])):
        children = [node for node, above in enumerate(PARENTS) if above == parent]
        q = DRAFT[tokens[:, parent]]
        chosen = q.topk(len(children)).indices if drawn == "fixed" else None
        tokens[:, children] = (
            torch.multinomial(q, len(children), drawn == "with_replacement") if chosen is None else chosen
        )
    return tokens


def decode(backend, drawn, controls, samples, target=TARGET, claimed=None):
    """Each sample's first LENGTH tokens, as one number."""
    text, done = torch.zeros(samples, LENGTH + 1, dtype=torch.int64), torch.zeros(samples, dtype=torch.int64)
    while len(live := (done < LENGTH).nonzero()[:, 0]):
        count = len(live)
        tokens = draw_tree(text[live, done[live]], drawn).flatten()
        options = {name: torch.tensor(value).expand(count) for name, value in controls.items()}
        options |= dict(seeds=live, positions=done[live], max_tokens=LENGTH - done[live], drawn=claimed or drawn)
        if options["drawn"] != "fixed":
            options |= dict(draft_probs=DRAFT, draft_rows=tokens)
        tree = ints(PARENTS).repeat(count), torch.arange(count + 1) * len(PARENTS)
        emitted, _, lengths, _ = backend.verify(target[tokens], tokens, *tree, 3, **options)
        request, step = (emitted >= 0).nonzero().T
        text[live[request], done[live[request]] + 1 + step] = emitted[request, step]
        done[live] += lengths
    return text[:, 1:] @ 4 ** torch.arange(LENGTH - 1, -1, -1)


def sequence_law(controls):
    steps = torch.stack([filtered_law(row, **controls) for row in TARGET])
    texts = torch.tensor([(0, *text) for text in itertools.product(range(4), repeat=LENGTH)])
    return steps[texts[:, :-1], texts[:, 1:]].prod(1)


def worst_sigmas(texts, law):
    """Over whole sequences, and over each position by itself, which sees a small bias sooner."""
    law = law.view([4] * LENGTH)
    places = [sigmas(texts // 4 ** (LENGTH - 1 - i) % 4, law.movedim(i, 0).flatten(1).sum(1)) for i in range(LENGTH)]
    return max(sigmas(texts, law), *places)


PLAIN = {"temperature": 1.0}
FILTERED = {"temperature": 0.8, "top_k": 3, "top_p": 0.85, "min_p": 0.1}


@pytest.mark.parametrize("controls", [PLAIN, FILTERED], ids=["plain", "filtered"])
@pytest.mark.parametrize("drawn", ["fixed", "with_replacement", "without_replacement"])
def test_sequences_over_several_steps_have_the_targets_law(backend, drawn, controls):
    assert worst_sigmas(decode(backend, drawn, controls, SAMPLES), sequence_law(controls)) < MOST_SIGMAS


@pytest.mark.parametrize("drawn", ["fixed", "with_replacement", "without_replacement"])
def test_that_test_catches_a_bias_of_two_percent(drawn):
    biased = TARGET.softmax(1)
    biased[:, 1:] *= ((1 - 1.02 * biased[:, 0]) / (1 - biased[:, 0]))[:, None]
    biased[:, 0] *= 1.02
    texts = decode(specops, drawn, PLAIN, SAMPLES, target=biased.log())
    assert worst_sigmas(texts, sequence_law(PLAIN)) > MOST_SIGMAS


def test_that_test_catches_a_wrong_claim_about_the_drafts():
    texts = decode(specops, "without_replacement", PLAIN, SAMPLES, claimed="with_replacement")
    assert worst_sigmas(texts, sequence_law(PLAIN)) > MOST_SIGMAS
