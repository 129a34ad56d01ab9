"""A pipeline takes a decoder's options, and gives its results."""

import json

import pytest

import specops
from python_tests.decoding.models import byte_tokenizer, tiny
from python_tests.pipeline.watching import TIMEOUT
from specops import SamplingParams
from specops.pipeline import Pipeline


def test_every_option_gives_the_last_models_own_result(folders, tmp_path):
    pytest.importorskip("xgrammar")
    model, tokenizer = tiny(vocab_size=260, eos_token_id=256), byte_tokenizer(eos_token="</s>")
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path)
    decoder = specops.Decoder(model, None, tokenizer=tokenizer)
    letters = [tokenizer.convert_tokens_to_ids(letter) for letter in "abc"]
    sampling = [
        SamplingParams(1.0, n=2, logprobs=2, frequency_penalty=0.3),
        SamplingParams(1.0, stop_strings=["ab", "cc"], min_tokens=4, logit_bias=dict.fromkeys(letters, 30)),
        SamplingParams(1.0, json_schema={"type": "array", "items": {"type": "boolean"}, "maxItems": 2}),
        SamplingParams(max_tokens=0),
    ]
    expected = decoder.generate(batch := [[1, 2, 3], [4], [5, 6], [7]], 20, sampling, seed=1)
    with Pipeline([folders[0], tmp_path], patience=TIMEOUT) as pipeline:
        results = pipeline.generate(batch, 20, sampling, seed=1)
        with pytest.raises(ValueError, match="a pipeline takes no conversation"):
            pipeline.generate(batch, 1, conversation=specops.Conversation())
    for ours, theirs in zip(results, expected, strict=True):
        for name in ("tokens", "text", "finish_reason", "stop_reason", "prompt", "sample"):
            assert getattr(ours, name) == getattr(theirs, name)
        assert [token for step in ours.history for token in step.emitted] == ours.tokens[1:]
    assert results[1].logprobs == pytest.approx(expected[1].logprobs, abs=1e-3)
    assert results[1].top_logprobs == [pytest.approx(top, abs=1e-3) for top in expected[1].top_logprobs]
    assert results[2].stop_reason in ("ab", "cc") and isinstance(json.loads(results[3].text), list)
