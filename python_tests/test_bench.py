"""The benchmark's own logic. Nothing here depends on a timing."""

import dataclasses
import json
from functools import partial

import pytest
import torch

from bench import contenders, report, results, tables, timing
from bench.case import Rival
from bench.cases.linear import Linear
from bench.rates import Rates, Work
from python_tests.ops.cases import OPS

CPU = torch.device("cpu")


def test_every_op_has_a_main_case_with_a_rival_and_a_tiny_one():
    assert {case.op for case in contenders.CASES if case.main and contenders.rivals_of(case, CPU)} == set(OPS)
    assert {case.op for case in contenders.CASES if case.is_tiny} == set(OPS)
    assert len({(case.op, case.shape(), case.is_tiny) for case in contenders.CASES}) == len(contenders.CASES)


@pytest.mark.parametrize("case", [case for case in contenders.CASES if case.is_tiny], ids=lambda case: case.op)
@torch.inference_mode()
def test_the_plain_rivals_do_our_job(case):
    case = dataclasses.replace(case, requests=2, nodes=4)
    rivals = [rival for rival in case.rivals if "cpu" in rival.devices and rival.applies(case)]
    assert [contenders.checked_job(case, rival, CPU) for rival in rivals]


def test_a_wrong_rival_is_not_timed():
    wrong = Rival("wrong", lambda case, x, weight: partial(torch.mm, x, 1.01 * weight.float().T))
    with pytest.raises(AssertionError, match="not close"):
        contenders.checked_job(Linear(requests=1), wrong, CPU)


def test_the_floor_is_the_slower_of_memory_and_arithmetic():
    rates = Rates(read=10, copied=2, updated=5, flops=100, empty_call=0)
    assert rates.floor(Work(read=10, copied=4, updated=20, flops=600)) == (7, "memory")
    assert rates.floor(Work(read=10, flops=600)) == (6, "arithmetic")


def test_rotated_inputs_are_copies_that_keep_their_aliasing():
    keys = torch.ones(4, 8)
    jobs = timing.rotation(partial(print, keys, end=keys[:, :4]), timing.ROTATED_BYTES // 3 + 1, CPU)
    assert len({job.args[0].data_ptr() for job in jobs}) == 3
    assert all(job.args[0].data_ptr() == job.keywords["end"].data_ptr() for job in jobs)


def test_peak_memory_sees_what_a_job_frees_again():
    assert 60 << 20 < timing.peak_bytes(lambda: torch.ones(16 << 20).sum(), CPU) < 80 << 20


def test_a_run_replaces_only_its_own_rows(tmp_path):
    results.save(CPU, tmp_path, {"ops": {"a": {"seconds": 1 / 3}, "b": {"seconds": 1.0}}})
    path = results.save(CPU, tmp_path, {"ops": {"b": {"seconds": 2.0}}, "calls": {}})
    assert results.load(path)["ops"] == {"a": {"seconds": 0.3333}, "b": {"seconds": 2.0}}
    path.write_text(path.read_text().replace("\n", "\r\n"), "utf-8-sig")
    assert len(results.load(path)["ops"]) == 2


@pytest.mark.parametrize(("text", "cause"), [("{", "not a results"), ("[]", "not a results"), ('{"version": 2}', "2")])
def test_a_file_that_cannot_be_read_is_left_alone(tmp_path, text, cause):
    path = results.save(CPU, tmp_path, {})
    path.write_text(text)
    with pytest.raises(ValueError, match=cause):
        results.save(CPU, tmp_path, {"ops": {}})
    assert path.read_text() == text


def test_a_row_shows_its_misses_and_its_absent_rivals():
    row = json.loads(
        """{"op": "linear", "shape": "a|b", "allowance": 1.5, "floor": 1e-3, "bound": "arithmetic",
        "seconds": {"specops": 2.001e-3, "specops, one thread": 3.6e-3, "slow": 8e-3, "fast": 1e-3},
        "bytes": {"specops": 1048576, "slow": 0, "fast": 0}, "absent": {"peer": "not installed"},
        "rates": {"read": 1e9, "copied": 1e9, "updated": 1e9, "flops": 1e9, "empty_call": 1e-6}}"""
    )
    text = tables.op_tables([row])
    assert "| `linear` | a\\|b | **2** | arithmetic | 1.8 | fast | **0.5** |" in text
    assert "| a\\|b | 2,000 | 1,000 | 1.0 | fast: 0.5x, 0.0; slow: 4x, 0.0; peer: absent |" in text


def test_the_pages_are_drawn_from_the_results():
    paths = list(results.FOLDER.glob("*.json"))
    assert paths
    assert all(path.with_suffix(".md").read_text("utf-8") == report.page(path) for path in paths)
