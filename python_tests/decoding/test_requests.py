"""Each request's own options, and what its result says."""

import json
import random

import pytest
import torch

import specops
from python_tests.decoding.models import Oracle, byte_tokenizer, greedy, prompts, tiny, tokenizer_of, tokens_of
from python_tests.decoding.watching import rows_read
from specops import SamplingParams
from specops.runtime.text import first_stop

WORDS = [*"abcdefgh", *(one + other for one in "abcdefg" for other in "abcdefgh")][:61]


@pytest.fixture(scope="module")
def model():
    return tiny()


def test_each_request_has_its_own_length_and_says_why_it_ended(model):
    batch = prompts(3, 5, 4, 2)
    whole = [greedy(model, prompt, 9) for prompt in batch]
    stop = whole[1][4]
    sampling = [SamplingParams(**each) for each in ({"max_tokens": 2}, {"stop_tokens": [stop]}, {}, {"max_tokens": 0})]
    results = specops.Decoder(model, Oracle(whole)).generate(batch, 9, sampling)
    assert tokens_of(results) == [whole[0][:2], whole[1][: whole[1].index(stop) + 1], whole[2], []]
    reasons = [(each.finish_reason, each.stop_reason, each.prompt_tokens, each.text) for each in results]
    assert reasons == [
        ("length", None, 3, None),
        ("stop", stop, 5, None),
        ("length", None, 4, None),
        ("length", None, 2, None),
    ]


def test_a_cancelled_request_says_so_whether_it_ran_or_waited(model):
    decoder = specops.Decoder(model, None, max_batch=2)
    for _ in decoder.run(requests := decoder.admit(prompts(3, 5, 2), 6)):
        requests[0].room = requests[2].room = 0
    outcomes = [(len(each.result.tokens), each.result.finish_reason) for each in requests]
    assert outcomes == [(1, "cancelled"), (6, "length"), (0, "cancelled")]


def test_a_stop_string_ends_the_text_as_in_transformers_however_the_tokens_came(model):
    tokenizer, (prompt,) = tokenizer_of(WORDS), prompts(6)
    whole = greedy(model, prompt, 24)
    text = tokenizer.decode(whole)
    for start in range(2, 30, 3):
        stops = ["zz", text[start : start + 3]]
        length = next(end for end in range(25) if stops[1] in tokenizer.decode(whole[:end]))
        for drafter in (None, Oracle([whole])):
            decoder = specops.Decoder(model, drafter, tokenizer=tokenizer)
            (result,) = decoder.generate([prompt], 24, stop_strings=stops, logprobs=0)
            assert (result.tokens, result.text) == (whole[:length], text[: text.index(stops[1])])
            assert (result.finish_reason, result.stop_reason, len(result.logprobs)) == ("stop", stops[1], length)
            streamed = [token for _, run in decoder.stream([prompt], 24, stop_strings=stops) for token in run]
            assert streamed == result.tokens


def test_a_stop_string_waits_for_min_tokens_and_may_come_from_the_checkpoint():
    model, tokenizer, (prompt,) = tiny(), tokenizer_of(WORDS), prompts(6)
    whole = greedy(model, prompt, 24)
    model.generation_config.stop_strings = letter = WORDS[whole[0]][0]
    later = next(place for place in range(3, 24) if letter in WORDS[whole[place]])
    decoder = specops.Decoder(model, Oracle([whole] * 2), tokenizer=tokenizer)
    results = decoder.generate([prompt] * 2, 24, [SamplingParams(), SamplingParams(min_tokens=3)])
    assert tokens_of(results) == [whole[:1], whole[: later + 1]]
    assert results[1].text == tokenizer.decode(whole[:later]) + WORDS[whole[later]].partition(letter)[0]


def test_stop_strings_are_found_across_characters_that_tokens_split():
    tokenizer, rng = byte_tokenizer(extra_special_tokens=["<end>"]), random.Random(0)
    for _ in range(60):
        parts = rng.choices(["a", "é", "語", "🙂", "\n", "<end>"], k=14)
        stop, tokens = "".join(parts[rng.randrange(12) :][:2]), tokenizer.encode("".join(parts))
        known, found = 0, None
        while not found:
            known, found = (end := known + rng.randint(1, 5)), first_stop(tokenizer, [stop], tokens[:end], known)
        starts = ("".join(parts[:end]) for end in range(15))
        read = next(each for each in starts if stop in each or stop in each.replace("<end>", ""))
        before = (read if "<end>" in stop else read.replace("<end>", "")).removesuffix(stop)
        assert found == (len(tokenizer.encode(read)), stop, before.replace("<end>", ""))


def test_special_tokens_are_no_part_of_the_text_that_a_stop_string_is_sought_in():
    tokenizer = byte_tokenizer(extra_special_tokens=["<end>"])
    tokens = tokenizer.encode("a<end>be" + "<end>" * 20 + "nd!")
    assert first_stop(tokenizer, ["end"], tokens[:4], 0) is None
    for known in (0, 25):
        assert first_stop(tokenizer, ["end", "!<end>"], tokens, known) == (26, "end", "ab")


@pytest.mark.parametrize("model_type", ["llama", "bamba"])
def test_log_probabilities_are_the_models_own(model_type):
    model, batch = tiny(model_type), prompts(4, 7, 2)
    sampling = [SamplingParams(0.7, top_k=3, repetition_penalty=1.3, logprobs=count) for count in (2, None, 70)]
    answers = tokens_of(specops.Decoder(model, None).generate(batch, 9, sampling, seed=0))
    results = specops.Decoder(model, Oracle(answers)).generate(batch, 9, sampling, seed=0)
    assert results[1].logprobs is results[1].top_logprobs is None
    for prompt, result, count in zip(batch[::2], results[::2], (2, 61), strict=True):
        expected = model(torch.tensor([prompt + result.tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
        assert result.logprobs == pytest.approx(expected[range(9), result.tokens].tolist(), abs=1e-3)
        for top, row in zip(result.top_logprobs, expected, strict=True):
            assert top == pytest.approx(
                dict(zip(*(each.tolist() for each in row.topk(count)[::-1]), strict=True)), abs=1e-3
            )
            assert [*top.values()] == sorted(top.values(), reverse=True)


@pytest.mark.parametrize("model_type", ["llama", "bamba"])
def test_samples_share_one_prefill_and_are_as_if_alone(model_type):
    model, batch = tiny(model_type), prompts(21, 6)
    decoder, sampling = specops.Decoder(model, None), [SamplingParams(1.0, n=3), SamplingParams(1.0)]
    requests = decoder.admit(batch, 6, sampling, seed=5)
    alone = [decoder.generate([each.tokens], 6, temperature=1, seed=[each.seed])[0].tokens for each in requests]
    with rows_read() as rows:
        results = decoder.generate(batch, 6, sampling, seed=5)
    assert tokens_of(results) == alone and len({*map(tuple, alone)}) == 4
    assert sum(rows) == 21 + 6 + 4 * 5
    assert [(each.prompt, each.sample, each.cached_tokens) for each in results] == [
        (0, 0, 0),
        (0, 1, 21),
        (0, 2, 21),
        (1, 0, 0),
    ]
    assert tokens_of(decoder.generate(batch, 6, temperature=1, seed=5)) == alone[::3]


@pytest.mark.parametrize("model_type", ["llama", "bamba"])
def test_samples_that_wait_for_room_share_it_too(model_type):
    model, batch = tiny(model_type), prompts(21, 6)
    expected = tokens_of(specops.Decoder(model, None).generate(batch, 4, temperature=1, n=5, seed=0))
    with rows_read() as rows:
        results = specops.Decoder(model, None, max_batch=2).generate(batch, 4, temperature=1, n=5, seed=0)
    assert tokens_of(results) == expected and sum(rows) == 21 + 6 + 10 * 3


def test_a_json_schema_holds_for_its_request_alone():
    pytest.importorskip("xgrammar")
    pydantic = pytest.importorskip("pydantic")
    tokenizer, model = byte_tokenizer(eos_token="</s>"), tiny(vocab_size=260, eos_token_id=256)

    class Answer(pydantic.BaseModel):
        is_sure: bool

    colour = {"type": "object", "properties": {"colour": {"enum": ["red", "grün"]}}, "required": ["colour"]}
    sampling = [SamplingParams(1.0, json_schema=each) for each in (colour, json.dumps(colour), Answer, None)]
    results = specops.Decoder(model, tokenizer=tokenizer).generate([[5]] * 4, 30, sampling, seed=0)
    assert all(json.loads(each.text) in ({"colour": "red"}, {"colour": "grün"}) for each in results[:2])
    assert Answer.model_validate_json(results[2].text) and results[2].finish_reason == "stop"
    assert not results[3].text.startswith("{")
    (unlisted,) = specops.Decoder(model, tokenizer=tokenizer).generate(
        [[5]], 9, json_schema={"type": "object", "required": ["zip"]}
    )
    assert unlisted.text.startswith('{"zip": ')
    either = {"oneOf": [{"type": "boolean"}, {"type": "null"}]}
    (result,) = specops.Decoder(model, tokenizer=tokenizer).generate([[5]], 9, json_schema=either)
    assert result.text in ("true", "false", "null")


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"city": "string"}, "'city'"),
        ({"name": "x", "schema": {"type": "boolean"}}, "'name'"),
        ({"type": "json_object"}, "'type'"),
        ({"allOf": [{"type": "object"}, {"type": "object"}]}, "'allOf'"),
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, "'uniqueItems'"),
        ({"$defs": {"a": {"type": "number", "multipleOf": 3}}, "$ref": "#/$defs/a"}, "'multipleOf'"),
        ({"anyOf": [{"type": "integer"}], "minimum": 3}, "'minimum'"),
        ({"type": "string", "pattern": "a+", "maxLength": 2}, "'maxLength'"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "'oneOf'"),
        ({"type": "object", "properties": 3}, "cannot be compiled"),
    ],
)
def test_a_schema_that_would_not_be_enforced_is_refused(model, schema, named):
    pytest.importorskip("xgrammar")
    with pytest.raises(ValueError, match=f"json_schema .*{named}"):
        specops.Decoder(model, tokenizer=byte_tokenizer(eos_token="</s>")).admit([[5]], 3, json_schema=schema)


@pytest.mark.parametrize(("rope", "context"), [({}, 16), ({"rope_type": "linear", "factor": 2.0}, 32)])
def test_a_prompt_past_the_context_is_refused(rope, context):
    decoder = specops.Decoder(tiny(max_position_embeddings=16, rope_parameters={"rope_theta": 1e4} | rope), None)
    assert len(decoder.generate([[1] * context], 3, logprobs=False)[0].tokens) == 3
    with pytest.raises(ValueError, match=f"has {context + 1} tokens, and the model's context holds {context}"):
        decoder.admit([[1] * (context + 1)], 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(stop_strings="a"), "stop_strings needs the model's tokenizer"),
        (dict(json_schema={}), "json_schema needs the model's tokenizer"),
        (dict(stop_strings=["a", ""]), "stop_strings must be up to 256 strings of 1 to 1024"),
        (dict(stop_strings=[3]), "stop_strings must be"),
        (dict(json_schema="{"), "json_schema is not JSON"),
        (dict(json_schema=[]), "json_schema must be a JSON object"),
        (dict(n=0), "n must be from 1"),
        (dict(logprobs=257), "logprobs must be from 0 to 256"),
        (dict(max_tokens=-1), "max_tokens must be from 0"),
        (dict(max_new_tokens=None), "pass max_new_tokens, or max_tokens"),
        (dict(conversation=[[1]]), "conversation must be a specops.Conversation, got list"),
    ],
)
def test_a_bad_option_is_refused_by_name(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        specops.Decoder(model).generate([[1]], **dict(max_new_tokens=2) | options)
