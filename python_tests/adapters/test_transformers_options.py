"""Logits processors along the accepted path, and specops' own request options, under `model.generate`."""

import json

import pytest
import torch

import specops
from python_tests.adapters.test_transformers import (
    BATCH,
    ENDS,
    MODEL,
    NEW,
    ONE,
    PAD,
    PLAIN,
    STRINGS,
    TOKENIZER,
    WIDTH,
    Streamer,
    new_tokens,
    ours,
    theirs,
)
from python_tests.decoding.models import VOCABULARY, Oracle, byte_tokenizer, prompts, tiny, tokens_of, transformers
from specops import SamplingParams

PROMPTS = prompts(4, WIDTH, 1)
DICT = dict(return_dict_in_generate=True)
SCORED = dict(output_scores=True, output_logits=True, **DICT)


def steps_of(output):
    return [result.steps for result in output.generations]


class Stateful:
    """Goes by its count of calls and by each row's place, and writes to the scores that it is given."""

    def __init__(self):
        self.calls = []

    def __call__(self, input_ids, scores):
        self.calls.append((input_ids.tolist(), scores.clone()))
        for row in range(len(scores)):
            scores[row, (len(self.calls) + row) % 3 :: 3] -= 2
        return scores


def stops_the_first_row(input_ids, scores):
    return (torch.arange(3) == 0) & (input_ids.shape[1] == WIDTH + 2)


@pytest.mark.parametrize("outputs", [DICT, SCORED], ids=["tokens", "scores"])
def test_a_callers_processor_gets_the_calls_of_transformers_and_speculates(outputs):
    end = new_tokens(theirs(logits_processor=[Stateful()], repetition_penalty=1.3))[1][6]
    options = dict(repetition_penalty=1.3, eos_token_id=end, stopping_criteria=[stops_the_first_row], **outputs)
    expected = theirs(logits_processor=[their := Stateful()], **options)
    # It must run the rows together, though the decoder would not.
    decoder = specops.Decoder(MODEL, Oracle(new_tokens(expected.sequences)), max_batch=1)
    output = ours(logits_processor=[own := Stateful()], decoder=decoder, **options)
    assert [ids for ids, _ in own.calls] == [ids for ids, _ in their.calls]
    assert [len(result.tokens) for result in output.generations] == [2, 7, NEW]
    assert steps_of(output) == [1, 2, 4]
    rows = slice(None) if outputs is SCORED else 2  # otherwise the rows that are over get zeros
    for (_, scores), (_, wanted) in zip(own.calls, their.calls, strict=True):
        torch.testing.assert_close(scores[rows], wanted[rows], atol=1e-4, rtol=0)
    for name in output:
        torch.testing.assert_close(output[name], expected[name], atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["llama", "mamba2"])
@pytest.mark.parametrize("option", [{}, dict(no_repeat_ngram_size=2, repetition_penalty=1.2)], ids=["plain", "n-grams"])
def test_scores_and_logits_are_those_of_transformers_and_rows_keep_their_own_speeds(model_type, option):
    def criterion(input_ids, scores):
        seen.append(len(scores))
        return stops_the_first_row(input_ids, scores)

    model, seen = tiny(model_type), []
    options = dict(max_new_tokens=37, eos_token_id=VOCABULARY, stopping_criteria=[criterion], **option, **SCORED)
    expected, answers = theirs(model, **options), new_tokens(theirs(model, max_new_tokens=37, **option))
    output = ours(model, drafter=Oracle([answers[0], [], answers[2]]), **options)
    assert list(output) == ["sequences", "scores", "logits"] and seen == [*range(1, 38)] * 2
    for name in output:
        torch.testing.assert_close(output[name], expected[name], atol=2e-4, rtol=0)
    assert steps_of(output) == [1, 36, 9]


@pytest.mark.parametrize("mode", [False, True])
def test_processors_run_in_the_callers_mode_so_the_output_can_be_trained_on(mode):
    def watch(input_ids, scores):
        modes.add((torch.is_inference_mode_enabled(), torch.is_grad_enabled()))
        return scores

    modes = set()
    with torch.inference_mode(mode):
        output = ours(logits_processor=[watch], max_new_tokens=3, **SCORED)
    assert modes == {(mode, False)}
    assert {each.is_inference() for each in (output.sequences, *output.scores, *output.logits)} == {mode}


class TopKLogitsWarper(transformers.TopKLogitsWarper):
    """A subclass may do anything, whatever its name."""

    def __call__(self, input_ids, scores):
        return -scores


def processing(*processors):
    return dict(logits_processor=list(processors))


@pytest.mark.parametrize(
    "options",
    [
        dict(prefix_allowed_tokens_fn=lambda row, ids: [*range((row + len(ids)) % 4, VOCABULARY, 4)]),
        processing(TopKLogitsWarper(3)),
        processing(transformers.TopKLogitsWarper(3, filter_value=50.0)),
        processing(transformers.TopKLogitsWarper(3), transformers.RepetitionPenaltyLogitsProcessor(9.0)),
        processing(transformers.RepetitionPenaltyLogitsProcessor(0.4)),  # it counts the padding
        processing(transformers.MinLengthLogitsProcessor(WIDTH + 9, ENDS)),
        processing(transformers.SuppressTokensAtBeginLogitsProcessor(ENDS, WIDTH + 2)),
        processing(transformers.LogitNormalization(), transformers.RepetitionPenaltyLogitsProcessor(1.2, 0))
        | {"inputs": ONE},
        dict(sequence_bias={(9,): torch.nan}, remove_invalid_values=True, suppress_tokens=ENDS),
    ],
)
def test_processors_that_verify_cannot_do_are_called(options):
    expected = theirs(**options)
    assert new_tokens(expected) != PLAIN[: len(expected)]
    output = ours(drafter=Oracle(new_tokens(expected)), **options, **DICT)
    assert torch.equal(output.sequences, expected) and set(steps_of(output)) == {4}


def test_what_verify_can_do_is_not_called(monkeypatch):
    monkeypatch.setattr(transformers.LogitsProcessorList, "__call__", None)
    options = dict(repetition_penalty=1.2, bad_words_ids=[[4]], min_new_tokens=2, eos_token_id=1, suppress_tokens=[2])
    ours(do_sample=True, temperature=0.7, top_p=0.9, min_p=0.1, sequence_bias={(5,): 1.0}, **options)


def test_a_seed_gives_one_text_whatever_the_drafter_and_the_path():
    options = dict(do_sample=True, temperature=0.6, top_p=0.9, repetition_penalty=1.2, seed=5, **DICT)
    expected = ours(drafter=None, **options).sequences
    unfiltered = dict(repetition_penalty=1.0, top_p=1.0, top_k=0)
    drawn = specops.ModelDrafter(MODEL, tree=[-1, 0, 0, 1], drawn=True)
    for path in (dict(output_scores=True), dict(output_logits=True), processing(lambda ids, scores: scores)):
        assert torch.equal(ours(drafter=drawn, **options, **path).sequences, expected)
        output = ours(drafter=specops.ModelDrafter(MODEL, tree=[-1, 0, 1, 2]), **options | unfiltered, **path)
        assert steps_of(output) == [4] * 3  # the model foresees its own samples


def test_a_nan_in_a_rejected_branch_costs_no_call_and_one_on_the_path_raises():
    model, unused = tiny(), min({*range(VOCABULARY)} - {*sum(PLAIN + PROMPTS, [PAD])})
    model.get_input_embeddings().weight.data[unused] = torch.inf

    class Spoiling(specops.Drafter):
        def propose(self, requests):
            right = [PLAIN[each.index][len(each.result.tokens)] for each in requests]
            return [specops.Draft([unused, token], [-1, -1]) for token in right]

    def watch(input_ids, scores):
        widths.append(input_ids.shape[1])
        return scores

    widths = []
    assert new_tokens(ours(model, drafter=Spoiling(), **processing(watch))) == PLAIN
    assert widths == [*range(WIDTH, WIDTH + NEW)]
    with pytest.raises(FloatingPointError, match="the model's logits"):
        ours(model, drafter=Spoiling(), sequence_bias={(PLAIN[0][0], unused): 99.0}, **processing(watch))
    for options in (processing(lambda ids, scores: scores / (ids.shape[1] < 12) * 0), dict(no_repeat_ngram_size=1)):
        with pytest.raises(FloatingPointError, match="hold a NaN, or allow no token"):
            ours(max_new_tokens=VOCABULARY, **options)


def test_xgrammars_processor_and_a_schema_give_the_text_of_transformers():
    xgrammar = pytest.importorskip("xgrammar.contrib.hf").xgr
    tokenizer, model = byte_tokenizer(eos_token="<end>"), tiny(vocab_size=257)
    schema = {"type": "array", "items": {"enum": ["yes", "perhaps"]}, "minItems": 2, "maxItems": 3}
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(tokenizer))
    grammar = compiler.compile_json_schema(json.dumps(schema), any_whitespace=False)
    options = dict(max_new_tokens=50, eos_token_id=256)
    expected = theirs(model, **processing(xgrammar.contrib.hf.LogitsProcessor(grammar)), **options)
    for way in (
        processing(xgrammar.contrib.hf.LogitsProcessor(grammar)),
        dict(grammar=grammar),
        dict(sampling=SamplingParams(json_schema=schema), eos_token_id=None, **processing(lambda ids, scores: scores)),
    ):
        drafter = Oracle([[*row, PAD] for row in new_tokens(expected)])
        output = ours(model, drafter=drafter, tokenizer=tokenizer, **options | way, **DICT)
        assert torch.equal(output.sequences, expected)
        assert all(len(json.loads(each.text)) > 1 and each.steps < len(each.tokens) / 3 for each in output.generations)


@pytest.mark.parametrize("path", [{}, dict(output_logits=True), processing(lambda ids, scores: scores)])
def test_each_prompt_has_its_own_options_as_in_the_decoder(path):
    sampling = [
        SamplingParams(temperature=0.8, top_k=9, presence_penalty=1.0, frequency_penalty=0.5, max_tokens=NEW + 4),
        SamplingParams(stop_strings=STRINGS[1], stop_tokens=[], repetition_penalty=1.0, logprobs=2),
        SamplingParams(logit_bias={7: 30.0}, stop_tokens=[7], min_tokens=5),
    ]
    shared = dict(repetition_penalty=1.4, stop_tokens=[PLAIN[1][1]])
    filled = [SamplingParams(**shared | each.given()) for each in sampling]
    expected = specops.Decoder(MODEL, None, tokenizer=TOKENIZER).generate(PROMPTS, NEW, filled, seed=3)
    assert [each.stop_reason for each in expected] == [None, STRINGS[1], 7]
    options = dict(repetition_penalty=1.4, eos_token_id=PLAIN[1][1], tokenizer=TOKENIZER, **path, **DICT)
    output = ours(sampling=sampling, seed=3, drafter=Oracle([expected[0].tokens, PLAIN[1], [7] * 9]), **options)
    assert new_tokens(output.sequences) == [(each.tokens + [PAD] * 99)[: NEW + 4] for each in expected]
    for result, wanted in zip(output.generations, expected, strict=True):
        for name in ("tokens", "text", "finish_reason", "stop_reason"):
            assert getattr(result, name) == getattr(wanted, name)
    assert output.generations[1].logprobs == pytest.approx(expected[1].logprobs, abs=1e-4)


@pytest.mark.parametrize("path", [{}, processing(lambda ids, scores: scores)])
def test_a_row_may_want_no_tokens(path):
    output = ours(sampling=[SamplingParams(max_tokens=count) for count in (0, 2, 1)], **path, **DICT)
    assert new_tokens(output.sequences) == [[PAD, PAD], PLAIN[1][:2], [PLAIN[2][0], PAD]]
    assert [each.finish_reason for each in output.generations] == ["length"] * 3


def test_a_result_ends_where_transformers_criteria_stop_its_row():
    options = dict(stop_strings=STRINGS[1], tokenizer=TOKENIZER, stopping_criteria=[stops_the_first_row], **DICT)
    results = ours(drafter=Oracle(PLAIN), sampling=SamplingParams(logprobs=1), **options).generations
    assert tokens_of(results) == [PLAIN[0][:2], PLAIN[1][:7], PLAIN[2]]
    assert [(len(each.logprobs), len(each.top_logprobs)) for each in results] == [(2, 2), (7, 7), (NEW, NEW)]
    reasons = [(each.finish_reason, each.stop_reason) for each in results]
    assert reasons == [("cancelled", None), ("stop", STRINGS[1]), ("length", None)]
    assert results[1].text == TOKENIZER.decode(PLAIN[1][:5])


def test_samples_share_one_prefill_however_they_are_asked_for():
    options = dict(seed=[1, 2, 3], repetition_penalty=1.2, no_repeat_ngram_size=2, **DICT)
    output = ours(do_sample=True, top_k=0, num_return_sequences=2, **options)
    assert [each.cached_tokens for each in output.generations] == [0, 4, 0, WIDTH, 0, 1]
    assert [(each.prompt, each.sample) for each in output.generations] == [divmod(row, 2) for row in range(6)]
    assert torch.equal(ours(sampling=SamplingParams(temperature=1, n=2), **options).sequences, output.sequences)


@pytest.mark.parametrize("end", [dict(max_new_tokens=6), dict(max_time=-1.0)], ids=["length", "criterion"])
def test_the_second_turn_reads_only_its_new_tokens(end):
    first = ours(inputs=ONE, conversation=(conversation := specops.Conversation()), **end)
    second = {"input_ids": torch.cat([first, ONE["input_ids"]], 1)}
    second["attention_mask"] = torch.ones_like(second["input_ids"])
    output = ours(inputs=second, conversation=conversation, **DICT)
    assert torch.equal(output.sequences, theirs(inputs=second))
    assert output.generations[0].cached_tokens == first.shape[1] - 1


@pytest.mark.parametrize("limit", [dict(max_batch=2), dict(cache_bytes=1)], ids=["max_batch", "cache_bytes"])
@pytest.mark.parametrize("option", [{}, dict(no_repeat_ngram_size=2, **SCORED)], ids=["plain", "scores"])
def test_rows_that_wait_for_room_hold_nothing_up(limit, option):
    options = dict(stop_strings=STRINGS, tokenizer=TOKENIZER, eos_token_id=ENDS[1], **DICT | option)
    expected = theirs(streamer=(their_stream := Streamer()), **options)
    output = ours(streamer=(stream := Streamer()), decoder=specops.Decoder(MODEL, Oracle(PLAIN), **limit), **options)
    assert stream.calls == their_stream.calls
    assert max(step.cost.requests for each in output.generations for step in each.history) == limit.get("max_batch", 1)
    for name in output:
        torch.testing.assert_close(output[name], expected[name], atol=1e-4, rtol=0)


def test_by_default_no_row_waits_while_a_criterion_could_stop_the_others():
    inputs = {name: value.repeat(100, 1) for name, value in BATCH.items()}
    assert set(steps_of(ours(inputs=inputs, max_time=-1.0, drafter=None, **DICT))) == {0}


def test_an_empty_static_cache_is_accepted():
    cache = transformers.StaticCache(MODEL.config, WIDTH + NEW)
    assert new_tokens(ours(cache=cache)) == new_tokens(theirs(cache=cache)) == PLAIN
