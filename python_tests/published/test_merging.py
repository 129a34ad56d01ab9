"""A drafter's candidates with lookups, under a clock of our own."""

import functools
from types import SimpleNamespace

import pytest
import torch

import specops
from python_tests.decoding.models import VOCABULARY, Recorder, greedy, paths_of, prompts, tiny, tokens_of
from specops.drafters import Corpus, auto, retrieval
from specops.drafters.base import NoDrafter
from specops.drafters.published import merging
from specops.drafters.shapes import Grown

(PROMPT,), LENGTH = prompts(9), 150


@functools.cache
def model_and_answer():
    model = tiny(num_hidden_layers=1)
    return model, greedy(model, PROMPT, LENGTH + 4)


class Foresight(NoDrafter):
    """A chain of the right tokens, or of wrong ones, each at that chance."""

    depth = 4

    def __init__(self, chance, is_right=True):
        self.chance, self.is_right, self.calls = chance, is_right, 0

    def candidates(self, requests, depth, nodes):
        self.calls += 1
        right = torch.tensor([model_and_answer()[1][len(each.result.tokens) :][:depth] for each in requests])
        tokens = torch.nn.functional.pad((right + (not self.is_right)) % VOCABULARY, (1, 0))
        places = torch.arange(depth + 1).expand_as(tokens)
        return Grown((self.chance**places).log(), tokens, places - 1)


def decoded(drafter, count=LENGTH):
    model, answer = model_and_answer()
    results = specops.Decoder(model, drafter).generate([PROMPT], count)
    assert tokens_of(results) == [answer[:count]]
    return results[0]


@pytest.mark.parametrize(
    ("chance", "expected"), [(0.99, [(9,), (9, 9), (9, 9, 9)]), (0.001, [(4,), (4, 5), (4, 5, 1)])]
)
def test_the_likelier_source_gets_the_nodes(chance, expected):
    class Nines(Foresight):
        def candidates(self, *arguments):
            grown = super().candidates(*arguments)
            return Grown(grown.scores, 9 * (grown.parents >= 0), grown.parents)

    drafter, text = merging.WithLookups(Nines(chance), nodes=4), [1, 2, 3, 4, 5] * 3 + [1, 2, 3]
    drafter.attach(specops.Session(model_and_answer()[0]))
    drafter.start(requests := [specops.Request(0, text, len(text), 9)])
    assert paths_of(drafter.propose(requests)[0]) == expected


@pytest.mark.parametrize("has_corpus", [False, True])
def test_lookups_follow_the_text_and_share_nodes_with_the_drafter(has_corpus):
    merged = merging.WithLookups(Foresight(0.5), nodes=12)
    drafter = Recorder(retrieval(Corpus([PROMPT + model_and_answer()[1]]), merged, nodes=9) if has_corpus else merged)
    decoded(drafter, 60)
    assert all(len({*paths_of(draft)}) == len(draft.tokens) for _, draft in drafter.drafts)
    # With a useless drafter, what has come once is found again.
    steps = decoded(merging.WithLookups(Foresight(1e-3, is_right=False), nodes=12)).steps
    assert steps < 0.9 * LENGTH


@pytest.fixture
def timed(monkeypatch):
    """Decodes where a step takes a second and `row` for each row, and the network takes `draft`."""

    def run(network, row, draft):
        now, candidates = [0.0], network.candidates

        class Timed(merging.WithLookups):
            def observe(self, emitted, logits):
                now[0] += 1 + row * len(logits)
                super().observe(emitted, logits)

        def slow_candidates(*arguments):
            now[0] += draft
            return candidates(*arguments)

        network.candidates = slow_candidates
        monkeypatch.setattr(merging, "perf_counter", lambda: now[0])
        monkeypatch.setattr(auto, "time", SimpleNamespace(perf_counter=lambda: now[0]))  # for the steps of a rest
        return decoded(Timed(network))

    return run


def test_trees_are_as_large_as_their_rows_are_cheap(timed):
    cheap, dear = (timed(Foresight(0.5), row, 0.01).history[-12:-2] for row in (0.001, 2.0))
    assert min(len(step.tokens) for step in cheap) >= 5 and sum(len(step.tokens) for step in dear) < 25


@pytest.mark.parametrize(("chance", "draft", "rests"), [(0.7, 0.1, False), (0.02, 0.1, True), (0.7, 30.0, True)])
def test_a_network_rests_if_it_takes_more_time_than_it_saves(chance, draft, rests, timed):
    steps = timed(network := Foresight(chance, is_right=chance > 0.5), 0.05, draft).steps
    assert network.calls < 0.5 * steps if rests else network.calls >= steps - 1


def test_a_rest_grows_with_each_loss_and_ends_with_a_gain_or_half_the_batch():
    rest, lengths = merging.Rest(), []
    for saved in (0.0, 0.0, 2.0, 0.0):
        for _ in range(merging.TRIAL_STEPS):
            rest.record(4, saved, 1.0)
        lengths.append(sum(rest.goes_on(4) for _ in range(99)))
    assert lengths == [12, 64, 0, 12]
    rest.steps_left = 9
    assert rest.goes_on(3) and not rest.goes_on(2)


@pytest.mark.parametrize(("batch", "rests"), [(4, False), (8, True)])
def test_where_rows_are_dear_the_network_starts_with_a_rest(batch, rests):
    model, answer = model_and_answer()
    decoder = specops.Decoder(model, merging.WithLookups(network := Foresight(0.5)))
    results = decoder.generate([PROMPT] * batch, 4)
    assert (network.calls == 0) == rests and all(each.tokens == answer[:4] for each in results)


def test_a_joining_request_ends_a_rest_only_if_no_other_is_running():
    drafter = merging.WithLookups(network := Foresight(0.5))
    first, second, third = (specops.Request(index, PROMPT.copy(), len(PROMPT), 9) for index in range(3))
    drafter.attach(specops.Session(model_and_answer()[0]))
    drafter.start([first])
    drafter._rest = merging.Rest()
    drafter._rest.steps_left = 99
    drafter.join([second])
    drafter.propose([first, second])
    assert network.calls == 0
    drafter.observe_end(first)
    drafter.observe_end(second)
    drafter.join([third])
    drafter.propose([third])
    assert network.calls == 1


def test_a_drafter_that_two_decoders_share_says_so():
    model, drafter = model_and_answer()[0], merging.WithLookups(Foresight(0.5), nodes=2)
    next(stream := specops.Decoder(model, drafter).stream([PROMPT], 9))
    specops.Decoder(model, drafter).generate([PROMPT], 2)
    with pytest.raises(RuntimeError, match="give each Decoder one of its own"):
        next(stream)
