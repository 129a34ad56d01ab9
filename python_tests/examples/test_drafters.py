"""Each published drafter keeps the text and passes the audit, and drafts what its paper says."""

import copy

import pytest
import torch

import specops
from examples.clasp import Clasp, layers_to_skip
from examples.cs_drafting import Cascade
from examples.dresd import DenseRetrieval
from examples.easyspec import EasySpec
from examples.hierarchy import Hierarchy
from examples.image_compressor import CompressingDrafter
from examples.knn_ssd import NearestDomain
from examples.ouroboros import Ouroboros
from examples.parallel_heads import HeadsDrafter, MaskTokens
from examples.pipeinfer import pipeinfer
from examples.respec import by_batch_size, distill, profile
from examples.seed import seed
from examples.serial_head import SerialDrafter
from python_tests.decoding import test_drafters_audit as audited
from python_tests.decoding.models import Recorder, greedy, prompts, tiny, tokens_of
from specops import Draft, Request, drafters
from specops.testing import audit

SAMPLING = dict(temperature=0.9, top_k=20, repetition_penalty=1.1, seed=5)


def random_head(model):
    layer = torch.nn.Linear(2 * model.config.hidden_size, model.config.hidden_size)
    return lambda inputs, before, positions, mask: mask / mask.sum(1, True) @ layer(torch.cat([inputs, before], 1))


def random_heads(model):
    layer = torch.nn.Linear(2 * model.config.hidden_size, 2 * model.config.hidden_size)
    return lambda row: layer(row).view(2, -1)


DRAFTERS = {
    "ouroboros": lambda model, small, texts: Ouroboros(small, depth=2),
    "hierarchy": lambda model, small, texts: Hierarchy(texts, drafters.Corpus(texts)),
    "dresd": lambda model, small, texts: DenseRetrieval(model, texts, size=4),
    "clasp": lambda model, small, texts: Clasp(1, every=2, length=2, confidence=0),
    "knn_ssd": lambda model, small, texts: NearestDomain(model, [(texts, {"mlp": [1]})], length=2, confidence=0),
    "cs_drafting": lambda model, small, texts: Cascade([small, small], [[1, 1], [1]], copied=2),
    "easyspec": lambda model, small, texts: EasySpec(model, group=2, length=2),
    "serial": lambda model, small, texts: SerialDrafter(model, random_head(model)),
    "compressing": lambda model, small, texts: CompressingDrafter(model, random_head(model)),
    "parallel": lambda model, small, texts: HeadsDrafter(model, random_heads(model)),
    "mixed": lambda model, small, texts: HeadsDrafter(model, random_heads(model), head=random_head(model), serial=1),
    "mask_tokens": lambda model, small, texts: MaskTokens(model, torch.randn(2, model.config.hidden_size), [1]),
}


def drafts_of(model, drafter, batch, count, **options):
    specops.Decoder(model, recorder := Recorder(drafter)).generate(batch, count, **options)
    return recorder.drafts


@pytest.mark.parametrize("name", DRAFTERS)
def test_each_gives_the_plain_text_in_a_batch_that_others_join(name):
    model, small, batch = tiny(num_hidden_layers=4), tiny(seed=1), prompts(3, 20, 9)
    decoder = specops.Decoder(model, DRAFTERS[name](model, small, prompts(30, 40)), max_batch=2)
    for options in ({}, SAMPLING):
        results = decoder.generate(batch, 12, **options)
        assert tokens_of(results) == tokens_of(specops.Decoder(model, None).generate(batch, 12, **options))
        assert sum(each.stats for each in results).draft_tokens


def audit_of(sample):
    """Of a function from seeds to their texts."""
    options = dict(target=[1] * 3, draft=[1] * 3, law=lambda _, text: audited.distribution_after(tuple(text)))
    verifier = lambda step: torch.tensor(sample(step.seeds.tolist()))  # noqa: E731
    return audit(verifier, drawn="fixed", parents=[-1], length=3, samples=300, **options)


@pytest.mark.parametrize("name", DRAFTERS)
def test_each_passes_the_audit(name):
    decoder = specops.Decoder(audited.models()[0], DRAFTERS[name](*audited.models(), [audited.PROMPT]), max_batch=300)
    report = audit_of(lambda seeds: tokens_of(decoder.generate([audited.PROMPT] * 300, 3, temperature=1, seed=seeds)))
    assert report, str(report)


@pytest.mark.parametrize("loop", [seed, pipeinfer])
def test_the_threaded_loops_pass_the_audit(loop):
    def sample(seeds):
        if loop is seed:
            return [each.tokens for first in seeds[::10] for each in seed(*arguments, 10, temperature=1, seed=first)]
        return [pipeinfer(*arguments, 1, temperature=1, seed=each).tokens for each in seeds]

    arguments = *audited.models(), audited.PROMPT, 3
    assert (report := audit_of(sample)), str(report)


@pytest.mark.parametrize("is_same", [False, True])
def test_seed_and_pipeinfer_give_the_plain_text(is_same):
    model, (prompt,) = tiny(), prompts(9)
    small, plain = model if is_same else tiny(seed=1), specops.Decoder(model, None)
    results = seed(model, small, prompt, 15, n=3, **SAMPLING)
    assert tokens_of(results) == tokens_of(plain.generate([prompt], 15, n=3, **SAMPLING))
    assert pipeinfer(model, small, prompt, 15, **SAMPLING).tokens == results[0].tokens
    if is_same:
        assert [each.steps for each in seed(model, small, prompt, 15, temperature=1)] == [3] * 3
        assert pipeinfer(model, small, prompt, 15, length=3, temperature=1).steps <= 6


def test_a_draft_model_may_have_more_tokens_and_no_more_positions_than_the_target():
    model, small = tiny("gpt2", n_positions=64), tiny("gpt2", 1, n_positions=64, vocab_size=200)
    expected = greedy(model, prompt := prompts(56)[0], 9)
    assert specops.Decoder(model, Cascade([small, small], [[3, 3], [3]])).generate([prompt], 9)[0].tokens == expected
    assert pipeinfer(model, small, prompt, 9, 4).tokens == seed(model, small, prompt, 9)[0].tokens == expected


def test_ouroboros_lengthens_a_chain_by_phrases_from_a_rejected_draft():
    model, (prompt,) = tiny(), prompts(5)
    first, second = greedy(model, prompt, 2)
    drafter, request = Ouroboros(model, depth=2), Request(0, prompt, 5, 20)
    drafter.start([request])
    drafter.propose([request])
    drafter.drafts = [Draft([9, second, 7, 8, 1])]  # the target agrees with 7 and 8, and would then give 3
    drafter.observe([[2]], torch.eye(61)[[2, 0, 7, 8, 3, 4]])
    assert drafter.propose([request])[0].paths() == [[first, second, 7, 8, 3]]


def test_the_hierarchy_reads_its_stores_in_order_until_it_has_enough():
    answers, corpus = [[1, 4, 4], [1, 5, 5], [1, 5, 5]], drafters.Corpus([[1, 6, 6]])
    paths = [[3, 1], [2, 1], [5, 5], [4, 4], [6, 6]]
    for count in (1, 3, 7):
        (draft,) = Hierarchy(answers, corpus, count, length=2).propose([Request(0, [1, 2, 1, 3, 1], 5, 9)])
        assert draft.paths() == paths[:count]


def test_dresd_drafts_what_followed_the_same_state():
    model, (prompt, *others) = tiny(), prompts(5, 200, 200)
    answer = greedy(model, prompt, 16)
    drafter = DenseRetrieval(model, [*others, prompt + answer], size=16, phrases=1)
    (result,) = specops.Decoder(model, drafter).generate([prompt], 16)
    assert result.tokens == answer and result.steps == 3


def with_idle_layers(*idle):
    model = tiny(num_hidden_layers=6)
    for layer in idle:
        model.model.layers[layer].self_attn.o_proj.weight.data *= 1e-4
        model.model.layers[layer].mlp.down_proj.weight.data *= 1e-4
    return model


def test_clasp_finds_the_layers_that_do_least():
    model, (prompt,) = with_idle_layers(1, 4), prompts(7)
    (session := specops.Session(model)).sync({0: prompt[:-1]})
    assert layers_to_skip(session, Request(0, prompt, 7, 9), 2) == [1, 4]
    assert specops.Decoder(model, Clasp(2, length=3, confidence=0)).generate([prompt], 13)[0].steps == 3


def test_knn_ssd_takes_the_layers_of_the_nearest_domain():
    model, batch = with_idle_layers(2), [[1] * 9, [2] * 9]
    domains = [([[1] * 5], dict(attention=[2], mlp=[2])), ([[2] * 5], dict(attention=[0, 1], mlp=[3]))]
    good, poor = specops.Decoder(model, NearestDomain(model, domains, 3, 0)).generate(batch, 13)
    assert good.steps == 3 and poor.steps > 6


def test_a_cascades_chain_comes_from_each_model_in_turn():
    model, larger, smaller = (tiny(seed=each) for each in range(3))
    for text, draft in drafts_of(model, Cascade([larger, smaller], [[2, 3], [2]], copied=0), prompts(6), 9)[:3]:
        first = greedy(larger, text, 2)
        assert draft.tokens == first + greedy(smaller, text + first, 3)
    with pytest.raises(ValueError, match="rows of 2 numbers down to 1"):
        Cascade([larger, smaller], [[2, 3]])


def test_easyspec_drafts_as_a_model_whose_attention_layers_share_an_input():
    model, small = tiny(), tiny(seed=1, num_hidden_layers=6)
    changed, inputs = copy.deepcopy(small), {}
    for number, layer in enumerate(changed.model.layers[1:5]):

        def share(norm, given, number=number):
            inputs[number] = given[0]
            return torch.cat([given[0][:, :length], inputs[number // 2 * 2][:, length:]], 1)  # the text is calibrated

        layer.input_layernorm.register_forward_pre_hook(share)
    drafts = drafts_of(model, EasySpec(small, group=2), prompts(6), 12)[:5]
    for text, draft in drafts:
        length = len(text)
        assert draft.tokens == greedy(changed, text, 4, use_cache=False)
    assert any(draft.tokens != greedy(small, text, 4) for text, draft in drafts)


def test_respec_follows_the_shrinking_batch():
    model, drafter = tiny(), specops.ModelDrafter(tiny(seed=1), tree=range(-1, 4))
    assert profile(model, drafter, prompts(3, 4), [1, 2], [3]) == {1: 3, 2: 3}
    decoder = specops.Decoder(model, drafter, controller=by_batch_size({1: 3, 2: 0}))
    _, long = decoder.generate(prompts(3, 4), sampling=[specops.SamplingParams(max_tokens=n) for n in (4, 20)])
    assert [len(step.tokens) for step in long.history[:5]] == [1, 1, 1, 4, 4]


def test_respec_learns_from_the_rollouts_that_have_a_reward():
    model, small = tiny(), tiny(seed=1)
    rollouts = [(prompt, greedy(model, prompt, 12)) for prompt in prompts(4, 5)]
    optimizer = torch.optim.Adam(small.parameters(), 0.01)
    for _ in range(40):
        distill(model, small, optimizer, [(*rollouts[0], 2.0), (*rollouts[1], 0.0)])
    still = torch.optim.SGD(small.parameters(), 0)
    rewarded, other = (distill(model, small, still, [(*each, 1.0)]) for each in rollouts)
    assert rewarded < 0.1 * other
    assert distill(model, small, still, [(*rollouts[0], 3.0), (*rollouts[1], 1.0)]) == pytest.approx(
        0.75 * rewarded + 0.25 * other, rel=1e-4
    )
