"""What a call does when it is told nothing."""

import collections
import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import specops
from python_tests.decoding.models import Oracle, Recorder, byte_tokenizer, greedy, paths_of, prompts, tiny, tokens_of
from python_tests.decoding.watching import bigram
from specops import SamplingParams, drafters
from specops.drafters.tree_size import TreeSizer
from specops.dream import DreamDrafter

PROMPT = [5, 9, 33, 12, 5, 9, 33, 40]
RELEASED = (9, 39, 34, 44, 37, 34, 18, 51, 18, 51, 45, 37, 24, 16, 45, 37)  # by 61c73b9, for seed=1


def texts(decoder, batch, count=16, *sampling, **options):
    return [tuple(tokens) for tokens in tokens_of(decoder.generate(batch, count, *sampling, **options))]


def test_without_a_seed_every_sample_is_fresh_and_torchs_seed_repeats_them():
    decoder, runs = specops.Decoder(tiny()), []
    for _ in range(2):
        torch.manual_seed(7)
        runs.append(texts(decoder, [PROMPT] * 4, temperature=1) + texts(decoder, [PROMPT] * 4, temperature=1))
    assert runs[0] == runs[1] and len(set(runs[0])) == 8


def test_greedy_decoding_and_admission_leave_torchs_generator_alone():
    model, state = tiny(), torch.get_rng_state()
    specops.Decoder(model).generate([PROMPT], 4)
    assert torch.equal(state, torch.get_rng_state())


def test_one_number_gives_each_prompt_a_stream_and_the_first_keeps_its_text():
    decoder = specops.Decoder(tiny())
    one, two = (texts(decoder, [PROMPT] * 3, temperature=1, seed=seed) for seed in (1, 2))
    assert len({*one, *two}) == 6 and one[:1] * 2 == texts(decoder, [PROMPT] * 2, temperature=1, seed=[1, 1])
    assert one[0] == RELEASED


@pytest.mark.parametrize("seed", [None, 5])
def test_prompts_of_one_length_roll_a_die_independently(seed):
    batch = [[a, b] for a in range(6) for b in range(6)] * 20
    rolls = collections.Counter(texts(specops.Decoder(bigram(torch.ones(6, 6))), batch, 1, temperature=1, seed=seed))
    assert len(rolls) == 6 and all(80 < count < 160 for count in rolls.values())


@pytest.mark.parametrize(
    "setting",
    [
        dict(repetition_penalty=1.5),
        dict(suppress_tokens=[*range(30)], begin_suppress_tokens=[*range(55)]),
        dict(bad_words_ids=[[token] for token in range(30)]),
        dict(sequence_bias=[[[7], 3.0]]),
        dict(eos_token_id=[*range(30)], min_new_tokens=5),
    ],
    ids=lambda setting: "-".join(setting),
)
@pytest.mark.parametrize("drafter", ["auto", "recycle"])
def test_options_left_out_come_from_the_generation_config(setting, drafter):
    plain = greedy(model := tiny(), PROMPT, 16)
    decoder = specops.Decoder(model, drafter)
    model.generation_config.update(**setting, do_sample=True, temperature=5.0)
    assert tokens_of(decoder.generate([PROMPT], 16)) == [greedy(model, PROMPT, 16)] != [plain]
    off = dict(repetition_penalty=1, suppress_tokens=[], begin_suppress_tokens=[], logit_bias={}, stop_tokens=[])
    for options in (off, {"sampling": SamplingParams(**off)}, {"use_generation_config": False}):
        assert tokens_of(decoder.generate([PROMPT], 16, **options)) == [plain]


def test_the_checkpoints_filters_apply_once_a_temperature_is_given():
    decoder, options = specops.Decoder(model := tiny()), dict(temperature=3.0, seed=1)
    unfiltered, filtered = (texts(decoder, [PROMPT], **options, **more) for more in ({}, dict(top_k=5, top_p=0.8)))
    model.generation_config.update(do_sample=True, top_k=5, top_p=0.8)
    assert texts(decoder, [PROMPT], **options) == filtered != unfiltered
    assert texts(decoder, [PROMPT], **options, top_k=0, top_p=1) == unfiltered


@pytest.mark.parametrize(
    ("setting", "temperature"),
    [
        (dict(no_repeat_ngram_size=2), 0),
        (dict(bad_words_ids=[[1, 2]]), 0),
        (dict(num_beams=2), 0),
        (dict(typical_p=0.5), 1),
    ],
)
def test_a_generation_config_that_cannot_be_honoured_is_refused(setting, temperature):
    (model := tiny()).generation_config.update(do_sample=True, **setting)
    with pytest.raises(ValueError, match=f"generation config sets {min(setting)}="):
        specops.Decoder(model).generate([PROMPT], 4, temperature=temperature)
    assert not temperature or specops.Decoder(model).generate([PROMPT], 4)


def test_each_prompt_may_have_its_own_options():
    each = [
        SamplingParams(0.9, top_k=7, logit_bias={3: 2.0, 4: 1.0}),
        SamplingParams(frequency_penalty=1.0, begin_suppress_tokens=range(50), stop_tokens=range(40), min_tokens=6),
        SamplingParams(),
    ]
    plain = specops.Decoder(model := tiny(), None)
    alone = [[*texts(plain, [PROMPT], 16, sampling, seed=4)[0]] for sampling in each]
    assert tokens_of(specops.Decoder(model, Oracle(alone)).generate([PROMPT] * 3, 16, each, seed=[4] * 3)) == alone
    with pytest.raises(TypeError, match="there is no option 'temprature'"):
        plain.generate([PROMPT], 1, temprature=1)


LEARNERS = {
    "auto": lambda model: specops.drafters.named.make_drafter("auto"),
    "dream": lambda model: DreamDrafter(model, learning_rate=0.02, learn_every=4),
    "staged": lambda model: drafters.staged(model, passes=1),
    "retrieval": lambda model: drafters.retrieval(drafters.Corpus(prompts(99))),
    "searched": lambda model: drafters.searched_layers(model, 0.5, confidence=0, tree=range(-1, 2)),
    "dynamic exit": lambda model: drafters.dynamic_exit(model, tree=range(-1, 2)),
    "prompt tokens": lambda model: specops.ModelDrafter(model, vocab=range(5), tree=range(-1, 2)),
}


@pytest.mark.parametrize("name", LEARNERS)
def test_what_a_drafter_learns_from_a_prompt_serves_no_other(name, monkeypatch):
    monkeypatch.setattr(TreeSizer, "choose", lambda self, roots, chances: len(chances))
    monkeypatch.setattr(TreeSizer, "most_rows", lambda self, roots: 1024)
    model = tiny(num_hidden_layers=4, seed=2).requires_grad_(False)
    for depth, layer in enumerate(model.model.layers[1:]):
        layer.mlp.down_proj.weight *= 0.3**depth * 0.2
        layer.self_attn.o_proj.weight *= 0.3**depth * 0.2
    other = [1, *PROMPT, *greedy(model, PROMPT, 12)]
    controller = specops.controllers.Controller(lambda step: specops.controllers.Limits(nodes=4))

    def drafts(*batches, share=False):
        recorder = Recorder(LEARNERS[name](model))
        decoder = specops.Decoder(model, recorder, controller=controller, share=share)
        for batch in batches:
            recorder.drafts.clear()
            decoder.generate(batch, 50)
        return [
            (text, {*paths_of(draft)} if draft.parents else [*draft.tokens])
            for text, draft in recorder.drafts
            if text[0] == PROMPT[0] and len(text) < 54
        ]

    alone = drafts([PROMPT])
    assert drafts([PROMPT], [PROMPT]) == drafts([other, PROMPT]) == alone
    assert drafts([other, PROMPT], [other, PROMPT], share=True) != alone


def test_recycling_serves_only_a_prompt_and_its_samples_unless_shared(monkeypatch):
    monkeypatch.setattr("specops.drafters.recycling.MOST_NODES", 3)
    monkeypatch.setitem(drafters.recycling.FREE_ROWS, "cpu", 60)
    model = bigram(torch.eye(30).roll(1, 1) + 0.01)  # it counts

    def steps(*batches, share=False):
        decoder = specops.Decoder(model, "recycle", share=share)
        return [decoder.generate(batch, 20)[-1].steps for batch in batches][-1]

    assert steps([[3]]) == steps([[3]], [[3]]) == steps([[8], [3]]) == 19
    assert max(steps([[3]], [[3]], share=True), steps([[8], [3]], share=True)) < 15


def test_only_equal_prompts_are_samples_of_each_other():
    decoder = specops.Decoder(tiny())
    groups = [request.group for _ in range(2) for request in decoder.admit([[1, 2], [1, 3], [1, 2]], 1)]
    assert groups[0] == groups[2] and len(set(groups)) == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_torchs_default_type_changes_nothing(dtype):
    model, small = tiny("gemma2"), tiny(seed=1)
    options = dict(temperature=0.9, seed=3, repetition_penalty=1.003, frequency_penalty=0.301, logit_bias={2: 0.301})
    expected = texts(specops.Decoder(model, None), prompts(9, 4), 30, **options)
    corpus, tree = drafters.Corpus(prompts(99)), dict(tree=[-1, 0, 0, 1])
    torch.set_default_dtype(dtype)
    try:
        for drafter in (
            "auto", "recycle", small, specops.ModelDrafter(small, **tree), drafters.retrieval(corpus, small),
            drafters.staged(small), drafters.dynamic_exit(model), drafters.attended_keys(model, 8),
            DreamDrafter(model, learning_rate=0.01, learn_every=4),
        ):  # fmt: skip
            assert texts(specops.Decoder(model, drafter), prompts(9, 4), 30, **options) == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_second_end_token_does_not_end_a_json_string():
    xgrammar = pytest.importorskip("xgrammar")
    tokenizer = byte_tokenizer(eos_token="</s>", extra_special_tokens=["<|end|>"])
    ends = tokenizer.convert_tokens_to_ids(["</s>", "<|end|>"])
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=len(tokenizer))
    grammar = xgrammar.GrammarCompiler(info).compile_json_schema({"type": "string"})
    model = tiny(vocab_size=len(tokenizer), eos_token_id=ends)
    bias = {ends[1]: 30.0, tokenizer.convert_tokens_to_ids('"'): 20.0}
    (result,) = specops.Decoder(model).generate([PROMPT], 30, grammar=grammar, logit_bias=bias)
    assert json.loads(tokenizer.decode(result.tokens[:-1])) == "" and result.tokens[-1] == ends[1]


def test_threads_that_share_a_decoder_each_get_their_own_text():
    model, batch = tiny(), prompts(*range(3, 11))
    decoder = specops.Decoder(model, tiny(seed=1))
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda prompt: decoder.generate([prompt], 12)[0].tokens, batch)]
    assert results == [greedy(model, prompt, 12) for prompt in batch]


@pytest.mark.parametrize("model_type", ["llama", "bamba"])
@pytest.mark.parametrize("drafter", ["auto", "recycle", None])
def test_a_calls_cache_and_a_dropped_model_are_freed_without_the_collector(drafter, model_type):
    model, made, sync = tiny(model_type), [], specops.Session.sync

    def watched(session, *arguments, **options):
        made.append(weakref.ref(session.cache))
        return sync(session, *arguments, **options)

    decoder = specops.Decoder(model, drafter)
    gc.collect()
    gc.disable()
    try:
        with mock.patch.object(specops.Session, "sync", watched):
            decoder.generate([PROMPT], 9)
        assert [each() for each in made] == [None]
        alive = weakref.ref(model)
        del model, decoder
        assert alive() is None
    finally:
        gc.enable()
