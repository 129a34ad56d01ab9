import json
from collections import Counter

import pytest

import specops
from specops.cli import bench
from specops.cli.main import main
from specops.cli.prompts import Prompt
from specops.comparison import PLAIN, Comparison

RECORDS = [{"prompt": f"Question {number}", "category": "ab"[number % 2]} for number in range(6)]


@pytest.fixture
def run(folder, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, records=RECORDS):
        (tmp_path / "prompts.json").write_text(json.dumps(records))
        capsys.readouterr()
        fixed = ["--model", folder, "--prompts", "prompts.json", "--max-new-tokens", "6", "--seconds", "1e6"]
        return main(["bench", *fixed, *map(str, arguments)]), *capsys.readouterr()

    return run


@pytest.fixture
def rounds(monkeypatch):
    """The requests of each."""
    seen, add = [], Comparison.add_round
    monkeypatch.setattr(Comparison, "add_round", lambda *arguments: seen.append(arguments[1]) or add(*arguments))
    return seen


def test_it_reports_as_a_table_as_json_and_as_a_plot(run, folder, tmp_path):
    pytest.importorskip("matplotlib")
    files = "--json", "out.json", "--plot", "out.png"
    status, out, _ = run("--drafter", "auto", "--drafter", folder, "--batch-size", 2, "--show-answer", *files)
    report = json.loads((tmp_path / "out.json").read_text())
    assert status == 0 and out.endswith(f"\n{report['verdict']['line']}\n") and "3 rounds" in report["verdict"]["line"]
    assert (report["format"], report["version"], report["settings"]["batch_size"]) == ("specops bench", 1, 2)
    plain, itself = report["contenders"][PLAIN], report["contenders"][folder]
    assert plain["counters"]["passes_by_rows"] == {"2": 15} and plain["categories"]["a"]["counters"]["tokens"] == 15
    assert itself["texts"] == {"same": 6, "near-tie": 0, "drawn": 0, "different": 0}
    assert itself["acceptance_by_depth"]["1"] == 1 and "| 100% of" in out and "^^" in out and "\x1b" not in out
    assert itself["speedup_after_first_token"]["ratio"] == pytest.approx(
        itself["tokens_per_second"] / plain["tokens_per_second"]
    )
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG") and "By category" in out
    assert run("--limit", 1, *files)[0] == 0  # it replaces its own files


def test_records_options_count_and_prompts_that_repeat_or_cannot_run_are_left_out(run, rounds):
    records = [{"prompt": "a", "max_tokens": 3, "n": 2}, {"prompt": "b" * 700}, {"prompt": "c", "top_p": 7}]
    status, out, err = run("--temperature", 1.5, records=[*records, *[{"prompt": "d", "temperature": 0.5}] * 3])
    asked = sorted((each.room, each.sampling.temperature) for requests in rounds for each in requests)
    assert status == 0 and asked == [(3, 1.5), (3, 1.5), (6, 0.5)]
    assert "2 of 6 prompts, 2 skipped" in out and "| 3 same |" in out and "Cannot tell" in out
    assert "skipped prompts.json, record 2" in err and "skipped prompts.json, record 3: top_p" in err
    assert run(records=records[1:])[0] == 1


def test_time_ends_it_after_three_rounds_and_a_short_last_batch_is_left_out(run, rounds):
    run("--seconds", 0)
    run("--batch-size", 4)
    assert [*map(len, rounds)] == [1, 1, 1, 4]


def test_an_interrupted_run_reports_the_rounds_that_it_finished(run, rounds, monkeypatch):
    add = bench._add_round

    def interrupted(*arguments):
        if len(rounds) == 2:
            raise KeyboardInterrupt
        return add(*arguments)

    monkeypatch.setattr(bench, "_add_round", interrupted)
    status, out, _ = run()
    assert status == 130 and "2 of 6 prompts" in out


def test_a_wrong_text_is_named_and_fails_the_command(run, monkeypatch):
    class Meddler(specops.Drafter):
        def propose(self, requests):
            return [specops.Draft()] * len(requests)

        def observe_end(self, request):
            request.result.tokens[2] ^= 1

    monkeypatch.setattr(bench, "make_drafter", lambda *_: Meddler())
    status, out, err = run(records=RECORDS[:1])
    assert status == 1 and "Texts differ: 1 of 1" in out and "record 1: with auto, new token 3 is not" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--json prompts.json", "did not write it"),
        ("--plot out.txt", "must name a .png or .svg"),
        ("--json missing/out.json", "not a folder"),
        ("--drafter none", "is always measured"),
        ("--batch-size 0", "--batch-size must"),
        ("--seconds nan", "--seconds must"),
        ("--max-new-tokens 1", "--max-new-tokens must"),
    ],
)
def test_bad_flags_are_refused_before_the_model_loads(run, monkeypatch, arguments, message):
    monkeypatch.delattr(bench, "load_model")
    status, out, err = run(*arguments.split())
    assert (status, out) == (1, "") and message in err


def test_the_sample_spans_a_sorted_file_and_starts_with_each_category_at_its_share():
    prompts = (Prompt("", [], category="rare" if index >= 4000 else "usual") for index in range(5000))
    chosen, count = bench.sample(prompts, 500)
    assert (count, len(chosen)) == (5000, 500) and max(index for index, _ in chosen) > 4900
    for start in range(0, 100, 10):
        assert 1 <= Counter(prompt.category for _, prompt in chosen[start : start + 10])["rare"] <= 3
