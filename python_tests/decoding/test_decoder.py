import pytest
import torch

import specops
from python_tests.decoding.models import OPTIONS, VOCABULARY, Oracle, greedy, prompts, tiny, tokens_of
from python_tests.ops.test_torch import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", OPTIONS)
def test_a_ragged_batch_gives_the_tokens_of_transformers(model_type, device):
    model, batch = tiny(model_type).to(device), prompts(1, 40, 7)
    expected = [greedy(model, prompt, 25) for prompt in batch]
    assert len(set(expected[1])) > 5
    for drafter, steps in [(None, 24), (Oracle(expected), 6), ("auto", None)]:
        results = specops.Decoder(model, drafter).generate(batch, 25)
        assert tokens_of(results) == expected
        assert steps is None or [result.steps for result in results] == [steps] * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_type", ["qwen2", "gemma2", "gpt2", "mamba", "bamba", "qwen3_next"])
def test_16_bit_weights_are_read_in_place_and_give_the_float32_logits(model_type, dtype):
    class Watcher(specops.Drafter):
        def propose(self, requests):
            self.text = [*requests[0].tokens, 5, 6]
            return [specops.Draft([5, 6])]

        def observe(self, emitted, logits):
            self.logits = logits

    model, watcher = tiny(model_type).to(dtype), Watcher()
    decoder = specops.Decoder(model, watcher)
    model.get_output_embeddings().weight.data.neg_()  # a copy would miss this
    decoder.generate(prompts(20), 2)
    expected = model.float()(torch.tensor([watcher.text])).logits[0, -3:]
    torch.testing.assert_close(watcher.logits, expected, atol=1e-4, rtol=1e-4)


def test_the_model_is_left_as_it_was():
    model, ids = tiny().bfloat16().train(), torch.tensor(prompts(9))
    before = repr(model), model.config.to_json_string(), model(ids).logits
    stream = specops.Decoder(model).stream(prompts(5), 9)
    next(stream)
    assert (repr(model), model.config.to_json_string(), model.training) == (*before[:2], True)
    assert torch.equal(model(ids).logits, before[2])
    assert model(ids).logits.requires_grad


SAMPLING = dict(temperature=1.3, top_k=30, top_p=0.95, min_p=0.01)


def test_a_seed_gives_one_text_whatever_the_drafter_and_the_batch():
    model, batch = tiny(), prompts(6, 6, 11)
    batch[1] = batch[0]
    expected = tokens_of(specops.Decoder(model, None).generate(batch, 30, seed=[1, -2, 2**64 - 1], **SAMPLING))
    assert expected[0] != expected[1]
    for drafter in ("auto", Oracle(expected), tiny(seed=1)):
        assert tokens_of(specops.Decoder(model, drafter).generate(batch, 30, seed=[1, -2, -1], **SAMPLING)) == expected
    assert tokens_of(specops.Decoder(model).generate(batch[:2], 30, seed=[-2] * 2, **SAMPLING)) == [expected[1]] * 2


def test_requests_end_on_their_own_stop_tokens():
    model, batch = tiny(), prompts(4, 9, 5)
    whole = [greedy(model, prompt, 30) for prompt in batch]
    stops = [whole[0][0], whole[1][6]]
    expected = [run[: next((i + 1 for i, token in enumerate(run) if token in stops), 30)] for run in whole]
    decoder = specops.Decoder(model, Oracle(whole))
    assert tokens_of(decoder.generate(batch, 30, stop_tokens=stops)) == expected
    model.generation_config.eos_token_id = stops
    assert tokens_of(decoder.generate(batch, 30)) == expected
    assert tokens_of(decoder.generate(batch, 30, stop_tokens=[])) == whole


def test_nothing_to_do_and_tensor_prompts():
    decoder = specops.Decoder(tiny())
    assert decoder.generate([], 5) == []
    assert decoder.generate([[1]], 0) == [specops.Generation([], 0)]
    assert decoder.generate(torch.tensor([[1, 2]]), 1) == [specops.Generation(greedy(tiny(), [1, 2], 1), 0)]


def test_a_stream_yields_each_step_as_it_is_made():
    model, batch = tiny(), prompts(5)
    expected = greedy(model, batch[0], 9)
    decoder = specops.Decoder(model, Oracle([expected]))
    assert list(decoder.stream(batch, 9)) == [(0, expected[:1]), (0, expected[1:5]), (0, expected[5:])]
    assert batch == prompts(5)
    abandoned = decoder.stream(batch, 9)
    next(abandoned)
    assert tokens_of(decoder.generate(batch, 9)) == [expected]
    with pytest.raises(RuntimeError, match="started another batch"):
        next(abandoned)


def test_gpt2_decodes_to_its_last_position_under_deeper_trees():
    class Deep(specops.Drafter):
        def propose(self, requests):
            return [specops.Draft([1] * 9)]

    model, batch = tiny("gpt2", n_positions=16), prompts(10)
    assert tokens_of(specops.Decoder(model, Deep()).generate(batch, 7)) == [greedy(model, batch[0], 7)]
    with pytest.raises(ValueError, match="the model's 16 positions"):
        specops.Decoder(model).generate(batch, 8)


def test_nan_logits_are_an_error():
    model = tiny()
    model.get_input_embeddings().weight.data[7] = torch.nan
    with pytest.raises(FloatingPointError, match=r"prompts\[1\] hold a NaN"):
        specops.Decoder(model).generate([[1], [7]], 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tiny("bloom"), "BloomForCausalLM is not supported: it mixes tokens by code of its own"),
        (lambda: tiny().model, "LlamaModel is not a causal language model"),
        (lambda: tiny("gpt2", add_cross_attention=True), "add_cross_att"),
        (lambda: tiny().double(), "got torch.float64"),
        (lambda: tiny().to("meta"), "must be on the CPU or on one CUDA device"),
        (lambda: "gpt2", "expected a transformers causal language model, got str"),
    ],
)
def test_an_unsupported_model_is_refused_by_name(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        specops.Decoder(make())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(prompts="Hello"), "prompts must be a list of token-id lists, got str"),
        (dict(prompts=[1, 2]), r"prompts\[0\] must be a list of token ids, got int"),
        (dict(prompts=[[1], []]), r"prompts\[1\] must hold at least one token"),
        (dict(prompts=[[1, VOCABULARY]]), r"prompts\[0\]\[1\] must be from 0 to 60, got 61"),
        (dict(max_new_tokens=-1), "max_new_tokens must be from 0"),
        (dict(max_new_tokens=2.5), "max_new_tokens must be a whole number"),
        (dict(temperature=-1), "temperature must be"),
        (dict(temperature=float("nan")), "temperature must be"),
        (dict(top_p=90), "top_p must be a finite number, 0 or more, up to 1, got 90"),
        (dict(top_k=0.5), "top_k must be a whole number"),
        (dict(seed=[1, 2]), "one for each of the 1 prompts, got 2"),
        (dict(stop_tokens=["."]), r"stop_tokens\[0\] must be a whole number"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        specops.Decoder(tiny()).stream(**dict(prompts=[[1]], max_new_tokens=3) | change)


@pytest.mark.parametrize(
    ("drafts", "message"),
    [
        ([], "a list of 1 drafts"),
        ([[1, 2]], "specops.Draft objects, got list"),
        ([specops.Draft([VOCABULARY])], r"Draft.tokens\[0\] must be from 0 to 60"),
        ([specops.Draft([1, 2], [-1, 1])], r"Draft.parents\[1\] must be from -1 to 0, got 1"),
        ([specops.Draft([1, 2], [-1])], "one entry for each of the 2 tokens"),
        ([specops.Draft([1], None, (torch.ones(1, 3), torch.ones(1, 3)))], r"each \[1 \+ len\(tokens\)=2, k\], got"),
        ([specops.Draft([1] * 4096)], "must be from 0 to 4095"),
    ],
)
def test_bad_drafts_are_refused(drafts, message):
    class Bad(specops.Drafter):
        def propose(self, requests):
            return drafts

    with pytest.raises((TypeError, ValueError), match=message):
        specops.Decoder(tiny(), Bad()).generate([[1]], 3)


def test_a_batch_may_mix_drawn_and_fixed_drafts():
    class Mixed(specops.Drafter):
        def propose(self, requests):
            certain = [(torch.full((2, k), 3), torch.ones(2, k)) for k in (1, 4)]
            return [specops.Draft([3], None, (None, *certain)[request.index]) for request in requests]

    model, batch, options = tiny(vocab_size=5), [[1]] * 3, dict(temperature=2.0)
    plain, *drawn = specops.Decoder(model, Mixed()).generate(batch, 40, seed=[0] * 3, **options)
    assert plain.tokens == specops.Decoder(model, None).generate([[1]], 40, seed=0, **options)[0].tokens
    assert drawn[0] == drawn[1] and drawn[0].tokens != plain.tokens and drawn[0].steps < 39


def test_an_unknown_drafter_is_refused():
    with pytest.raises(ValueError, match="drafter must be"):
        specops.Decoder(tiny(), "eagle")


@pytest.mark.parametrize("device", DEVICES)
def test_the_repetition_penalty_gives_the_tokens_of_transformers(device):
    model, batch = tiny().to(device), prompts(9, 1, 30)
    answers = [greedy(model, prompt, 40, repetition_penalty=1.5) for prompt in batch]
    assert answers[0] != greedy(model, batch[0], 40)
    results = specops.Decoder(model, Oracle(answers)).generate(batch, 40, repetition_penalty=1.5)
    assert tokens_of(results) == answers
    assert results[0].steps < 15


def test_presence_and_frequency_penalties_count_the_output_alone():
    model, (prompt,), answer = tiny(), prompts(20), []
    for _ in range(30):
        counts = torch.bincount(torch.tensor(answer, dtype=torch.int64), minlength=VOCABULARY)
        answer.append(
            int((model(torch.tensor([prompt + answer])).logits[0, -1] - 0.5 * counts - (counts > 0) * 0.3).argmax())
        )
    # The first request ends at once, so the second is found only through its slot.
    first, stop = next((t, token) for t in range(VOCABULARY) if (token := greedy(model, [t], 1)[0]) not in answer)
    options = dict(presence_penalty=0.3, frequency_penalty=0.5, stop_tokens=[stop])
    results = specops.Decoder(model, Oracle([[], answer])).generate([[first], prompt], 30, **options)
    assert tokens_of(results) == [[stop], answer]


@pytest.mark.parametrize("name", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
@pytest.mark.parametrize("value", [float("nan"), -1e9, "1"])
def test_a_bad_penalty_is_refused(name, value):
    with pytest.raises(ValueError, match=f"{name} must be a number above"):
        specops.Decoder(tiny(), None).generate([[1]], 5, **{name: value})
