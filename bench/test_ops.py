"""Every case, with each of its contenders."""

import dataclasses

import pytest
import torch

from bench import rates, timing
from bench.contenders import CASES, checked_job, our_job, rivals_of
from bench.results import ONE_THREAD, OURS

MOST_CPU_FLOPS = 5e10


def pytest_generate_tests(metafunc):
    device, pairs = metafunc.config.device, []
    for case in CASES:
        alone = [ONE_THREAD] * (case.main and device.type == "cpu")
        rivals = () if case.is_tiny else rivals_of(case, device)
        pairs += [(case, each) for each in (OURS, *alone, *rivals) if device.type in case.devices]
    ids = [
        f"{case.op}, {case.shape()}{', main' * case.main}{', tiny' * case.is_tiny}: {getattr(each, 'name', each)}"
        for case, each in pairs
    ]
    metafunc.parametrize(("case", "contender"), pairs, ids=ids)


@pytest.fixture
def threads():
    usual = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(usual)


def test_op(benchmark, device, sections, threads, case, contender):
    with device:
        work, name = case.work(), getattr(contender, "name", contender)
    if case.stored_bytes() > timing.memory_budget(device) or (device.type == "cpu" and work.flops > MOST_CPU_FLOPS):
        pytest.skip("too large for this device")
    benchmark.group = f"{case.op}, {case.shape()}"
    about = dict(op=case.op, shape=case.shape(), allowance=case.allowance if case.main else None)
    row = sections["calls" if case.is_tiny else "ops"].setdefault(
        benchmark.group, about | {"seconds": {}, "bytes": {}, "absent": {}}
    )
    if isinstance(contender, str):
        job = our_job(case, device)
    elif reason := contender.absence():
        row["absent"][name] = reason
        pytest.skip(reason)
    else:
        job = checked_job(case, contender, device)
    row["bytes"][name] = timing.peak_bytes(job, device)
    jobs = timing.rotation(job, work.touched, device)
    if name == OURS:
        now = rates.measure(device)
        row["floor"], row["bound"] = now.floor(work)
        row["rates"] = dataclasses.asdict(now)
    if name == ONE_THREAD:
        threads(1)
    row["seconds"][name] = timing.seconds_a_call(benchmark, jobs, device, getattr(contender, "capturable", True))
