"""The decoding benchmark's own logic. Nothing here depends on a timing."""

import json
import math

import pytest

import specops
from bench import figures, llama_cpp_rival, precisions, report, results, spec_bench, tables
from python_tests.decoding.models import byte_tokenizer, greedy, tiny
from specops.runtime.result import Cost, Step


def answer(*steps):
    """Each step is a count of tokens and its seconds."""
    history = [Step([0], [-1], [0], [0] * count, Cost(1, 1, time / 4, time / 2, time / 4)) for count, time in steps]
    return [specops.Generation([0] * (1 + sum(count for count, _ in steps)), history=history)]


def test_each_task_is_set_against_the_rivals_best_setting():
    def answers(*seconds):
        names = "plain", "self", "int4", "Q4_0", "Q4_0, lookup", "Q4_K_M", "Q8_0"
        return {name: answer((4, each)) for name, each in zip(names, seconds, strict=True)}

    rounds = [("qa", answers(8, 4, 1, 2, 3, 4, 1), {}), ("rag", answers(6, 5, 2, 4, 1.5, 3, 1), {})]
    sections = spec_bench.decoding_rows("m", "greedy", rounds)
    gains = sections["decoding"]["m, greedy"]["ratios"]["int4 over the best of Q4_0 and Q4_K_M"]
    assert {task: gain[0] for task, gain in gains.items()} == pytest.approx({"qa": 2, "rag": 0.75, "all": 1.5})
    worst = sections["figures"]["m: self over plain, greedy, worst task"]
    assert (worst["value"][0], worst["note"], worst["least"]) == (pytest.approx(1.2), "rag, 1 of the prompts", 1.3)


def test_a_run_of_auto_alone_keeps_a_table_of_its_own():
    sections = spec_bench.decoding_rows("m", "greedy", [("qa", dict(plain=answer((4, 2)), auto=answer((4, 1))), {})])
    assert [*sections["decoding"]] == ["m, greedy, auto alone"]
    assert sections["figures"]["m: auto over plain, greedy, worst task"]["value"][0] == pytest.approx(2)


def test_one_answer_has_an_interval_and_the_ratio_of_its_totals():
    ours, theirs = (figures.token_seconds(each) for each in (answer((3, 1), (1, 1), (5, 1)), answer(*[(1, 1)] * 3)))
    gain = figures.speedup([ours], [theirs])
    assert gain.low < gain.ratio == pytest.approx(3) and gain.high > 3
    assert math.isnan(figures.speedup([[]], [theirs]).ratio)


@pytest.mark.parametrize(
    ("value", "target", "cells"),
    [
        ((1.7, 1.6, 1.8), dict(least=1.6), "at least 1.6 | 1.70 (1.60 to 1.80) | met |"),
        ((1.5, 1.4, 1.7), dict(least=1.6), "| **missed**, within the noise |"),
        (1.2, dict(most=1.1), "at most 1.1 | 1.20 | **missed** |"),
        (math.nan, dict(most=1.1), "|  | not measured |"),
    ],
)
def test_a_figure_stands_beside_its_target(value, target, cells):
    assert cells in tables.all_tables({"figures": figures.figure("m", "gain", value, **target)})


def test_a_run_saves_each_part_and_shares_prefills(tmp_path, monkeypatch):
    tiny(vocab_size=256).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    records = [{"category": task, "turns": [f"Why {task}, and how so?"]} for task in ("qa", "rag")]
    (questions := tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, records)))
    monkeypatch.setattr(precisions, "TEXT_TOKENS", 16)
    seen, take_turns = [], spec_bench.take_turns
    monkeypatch.setattr(spec_bench, "take_turns", lambda *given: seen.append(take_turns(*given)) or seen[-1])
    flags = f"{questions} --model {tmp_path} --new-tokens 6 --job-tokens 4 --results {tmp_path / 'results'}"
    flags += " --contenders auto int8 transformers --parts decoding batches kl"
    spec_bench.run(spec_bench.parser().parse_args(flags.split()))
    (path,) = (tmp_path / "results").iterdir()
    assert len(results.load(path)["figures"]) == 7 and "| auto over plain | " in report.page(path)
    ours = [each for answers in seen for name in ("plain", "auto", "int8") for each in answers.get(name, ())]
    assert {each.prompt_tokens - each.cached_tokens for each in ours} == {1}


def test_llama_cpp_decodes_our_model_with_and_without_lookup(tmp_path):
    pytest.importorskip("llama_cpp", reason="llama-cpp-python is installed only for the benchmark")
    model, prompt = tiny(vocab_size=8), [1, 2, 3, 1, 2]
    plain, expected = specops.Decoder(model, None), greedy(model, prompt, 40)
    with llama_cpp_rival.Worker(llama_cpp_rival.gguf_file(model, "F16", tmp_path), 64) as worker:
        for looked_up in (0, 3):
            (request,) = plain.admit([prompt], 40)
            list(llama_cpp_rival.LlamaCpp(worker, looked_up).run([request]))
            assert request.result.tokens == expected and (request.result.steps < 39) == bool(looked_up)
