"""Requests are admitted as there is room, and join as others end."""

import itertools
import random

import pytest

import specops
from python_tests.decoding.models import prompts, tiny, tokens_of
from python_tests.decoding.watching import pair
from python_tests.runtime.pretended_gpu import pretended_gpu
from specops import SamplingParams, _host, controllers, drafters
from specops.dream import DreamDrafter

BATCH = prompts(3, 18, 5, 1, 9, 4)
SAMPLING = [
    SamplingParams(0.8, max_tokens=12, frequency_penalty=0.5, repetition_penalty=1.2),
    SamplingParams(max_tokens=3, begin_suppress_tokens=range(50)),
    SamplingParams(1.0, top_k=4, max_tokens=5, n=2),
    SamplingParams(max_tokens=1),
    SamplingParams(0.5, max_tokens=6, logit_bias={7: 2.0}, begin_suppress_tokens=[7]),
    SamplingParams(max_tokens=0),
]
DRAFTERS = {
    "none": lambda model, small: None,
    "auto": lambda model, small: "auto",
    "recycle": lambda model, small: "recycle",
    "a reduced head": lambda model, small: specops.ModelDrafter(small, vocab=range(20)),
    "staged": lambda model, small: drafters.staged(small),
    "retrieval": lambda model, small: drafters.retrieval(drafters.Corpus(BATCH), small),
    "attended keys": lambda model, small: drafters.attended_keys(model, 8),
    "staged, with attended keys": lambda model, small: drafters.staged(small, drafters.attended_keys(small, 8)),
    "an assistant's keys": lambda model, small: drafters.attended_keys(model, 8, assistant=small),
    "dynamic exit": lambda model, small: drafters.dynamic_exit(model),
    "dream": lambda model, small: DreamDrafter(model),
    "dream, learning": lambda model, small: DreamDrafter(model, learning_rate=1e-3, learn_every=4),
}


def alone(model):
    decoder = specops.Decoder(model, None)
    each_alone = (decoder.generate([BATCH[at]], None, SAMPLING[at], seed=[at]) for at in range(len(BATCH)))
    return tokens_of(itertools.chain(*each_alone))


def batch_sizes(results):
    return [[step.cost.requests for step in result.history] for result in results]


@pytest.mark.parametrize("name", DRAFTERS)
def test_those_that_join_get_the_texts_that_they_would_alone(name):
    model, small = pair()
    for share in (False, True):
        decoder = specops.Decoder(model, DRAFTERS[name](model, small), max_batch=2, share=share)
        requests = decoder.admit(BATCH, None, SAMPLING, seed=range(6))
        order = [request.index for request, _ in decoder.run(requests)]
        assert tokens_of(results := [request.result for request in requests]) == alone(model)
        assert max(itertools.chain(*batch_sizes(results))) == 2
        assert {0, 1} & {*order[order.index(2) :]}  # it did not wait for the whole batch


@pytest.mark.parametrize("model_type", ["llama", "bamba"])
def test_the_order_of_admission_changes_no_text_under_graphs_and_controllers(model_type):
    model, small = pair(model_type)
    target = controllers.Controller(limits=lambda step: controllers.Limits(depth=2), reads_target=True)
    for options in ({}, {"controller": target}):
        decoder = specops.Decoder(model, small, max_batch=3, **options)
        requests = decoder.admit(BATCH, None, SAMPLING, seed=range(6))
        with pretended_gpu():
            list(decoder.run(random.Random(len(options)).sample(requests, len(requests))))
        assert [request.result.tokens for request in requests] == alone(model)
        assert decoder.graphs.replays and not decoder.graphs.eager


def test_a_drafter_with_start_and_no_join_gets_whole_batches():
    class Released(specops.ModelDrafter):
        def start(self, requests):
            super().start(requests)
            batches.append([request.index for request in requests])

    (model, small), batches = pair(), []
    for options in ({}, {"controller": controllers.Controller()}):
        decoder = specops.Decoder(model, Released(small), max_batch=3, **options)
        assert tokens_of(decoder.generate(BATCH, None, SAMPLING, seed=range(6))) == alone(model)
    assert batches == [[0, 1, 2], [3, 4, 5]] * 2
    specops.Decoder(model, Released(small)).generate([[1]] * 300, 1)
    assert batches[4:] == [[*range(300)]]


@pytest.mark.parametrize("name", ["only a root", "staged, with attended keys"])
def test_a_drafter_that_has_nothing_to_rehearse_runs_on_a_gpu(name):
    model, small = pair()
    drafter = DRAFTERS[name](model, small) if name in DRAFTERS else specops.ModelDrafter(small, tree=[-1])
    with pretended_gpu():
        results = specops.Decoder(model, drafter, max_batch=2).generate(BATCH, None, SAMPLING, seed=range(6))
    assert tokens_of(results) == alone(model)


@pytest.mark.parametrize("model_type", ["llama", "bamba"])
def test_the_cache_stays_within_its_bytes_and_a_lone_request_always_runs(model_type):
    class Measuring(specops.Drafter):
        def attach(self, session):
            self.session = session

        def propose(self, requests):
            cache = self.session.cache
            held.append(sum(each.nbytes for each in (*cache.tensors(), *cache.states.values())))
            return [specops.Draft([1, 2])] * len(requests)

    model, batch, held = tiny(model_type), prompts(*[9] * 8), []
    expected = tokens_of(specops.Decoder(model, Measuring()).generate(batch, 20))
    half, held[:] = max(held) // 2, []
    results = specops.Decoder(model, Measuring(), cache_bytes=half).generate(batch, 20)
    assert tokens_of(results) == expected and max(held) <= half and 1 < max(batch_sizes(results)[0]) < 8
    results = specops.Decoder(model, None, cache_bytes=1).generate(batch[:2], 20)
    assert tokens_of(results) == expected[:2] and batch_sizes(results) == [[1] * 19] * 2


def test_an_endless_source_is_read_only_as_there_is_room():
    decoder, taken = specops.Decoder(tiny(), max_batch=2), []

    def source():
        for index in itertools.count():
            taken.append(index)
            yield from decoder.admit([[index % 61]], 3, first_index=index)

    ended = itertools.islice((request for request, _ in decoder.run(source()) if not request.room), 9)
    assert len({request.index for request in ended}) == 9 and len(taken) <= 11
    with pytest.raises(ValueError, match="two requests have the index 0"):
        list(decoder.run(decoder.admit([[1]], 2) + decoder.admit([[2]], 2)))


@pytest.mark.parametrize("group", [_host.SHARED, 5])
def test_the_lookups_forget_ended_texts_and_keep_running_ones(group):
    def first_draft_token(sequence):
        grower.grow([sequence], [1], 1)
        return grower.keep(1)[0][0]

    grower = _host.TreeGrower()
    grower.start()
    grower.end_sequence(grower.add_sequence([1, 2, 3, 4], 4, 0, 0, group))
    running, asking = (grower.add_sequence(text, len(text), 0, 0, group) for text in ([7, 8, 9, 7, 8], [1, 2, 3]))
    assert first_draft_token(asking) == ([4] if group == _host.SHARED else [])
    grower.end_sequence(grower.add_sequence([*range(10, 70_000)], 1, 0, 0, group))
    assert (first_draft_token(asking), first_draft_token(running)) == ([], [9])
