"""The table of launch settings, and the sweep that writes it: in Triton's interpreter, with a made-up clock."""

import json
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from bench import gpu_shapes, gpu_tune
from python_tests.backends import patching_once
from specops._triton import launching, tuning

CPU = torch.device("cpu")
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off")
small_scan = partial(gpu_shapes.scan, requests=1, nodes=3, sizes=(1, 1, 64, 16))
CALLS = {
    "attend": partial(gpu_shapes.attention, 1, 4, prefix=2048, heads=(2, 1)),
    "weigh": partial(gpu_shapes.mass, 1, 4, prefix=2048, heads=(2, 1)),
    "attend_planes": partial(gpu_shapes.quantized_attention, 1, 1, 4, pages=16, heads=(2, 1)),
    "summarise": partial(gpu_shapes.head, 2, rows=1536, depth=64),
    "multiply": partial(small_scan, "gdn", fused=True),
    "walk": partial(small_scan, "mamba1"),
    "convolve": partial(gpu_shapes.scan, "conv", requests=1, nodes=32, sizes=(1, 1, 2048, 3)),
}


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "PATH", tmp_path / "tuning.json")
    launching.find_chip.cache_clear()
    yield tuning.PATH
    launching.find_chip.cache_clear()


def planned(call, chip=None):
    launching.find_chip.cache_clear()
    return [(launch.grid, launch.options) for launch in call.plan(chip or launching.find_chip(CPU))[1]]


def key_for(call):
    trial = gpu_tune.Trial(80, 8, interpreted=True)
    call.plan(trial)
    return trial.asked["key"]


@pytest.mark.parametrize("kernel", CALLS)
def test_planners_obey_each_setting(kernel):
    call = CALLS[kernel]()
    if kernel == "multiply":  # a chain with so many groups that the programs for each depend on the setting
        call = gpu_shapes.scan("gdn", requests=1, nodes=64, sizes=(16, 16, 128, 16))
        call.arguments["mask"] = None
    default = planned(call)
    for name, values in tuning.CHOICES[kernel].items():
        plans = []
        for value in (values[0], values[-1]):
            tuning.write(80, {key_for(call): {name: value}})
            plans.append(planned(call))
        assert plans[0] != plans[1], name
    tuning.write(80, {})
    assert planned(call) == default


def test_an_entry_holds_for_its_own_shape_and_architecture():
    call, other = CALLS["walk"](), small_scan("mamba1", sizes=(1, 1, 64, 8))
    before = planned(call), planned(other)
    tuning.write(90, {key_for(call): {"num_warps": 4}})
    assert planned(call) == before[0]
    tuning.write(80, {key_for(call): {"num_warps": 2}})
    assert (planned(call)[0][1]["num_warps"], planned(other)) == (2, before[1])
    assert tuning.read(90) == {key_for(call): {"num_warps": 4}}


def holding(table):
    return json.dumps({"version": 1, "architectures": {"sm_90": table}})


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ('{"version": 1, "archi', "JSONDecodeError"),
        ("[]", "TypeError"),
        ('{"version": 1}', "architectures"),
        ('{"version": 2}', "version 2, and this specops reads version 1"),
        (holding({"walk": 3}), "AttributeError"),
        (holding({"walk": {"num_warps": 3}}), "num_warps cannot be 3"),
        (holding({"walk": {"num_warps": 2.0}}), "num_warps cannot be 2.0"),
        (holding({"walk": {"BLOCK_M": 16}}), "BLOCK_M cannot be 16"),
    ],
)
def test_a_bad_file_is_named_and_left_alone(path, text, why):
    path.write_text(text)
    for use in (partial(launching.find_chip, CPU), partial(tuning.write, 80, {})):
        with pytest.raises(RuntimeError, match=f"tuning.json .*{why}.*Delete it"):
            use()
    assert path.read_text() == text


def test_a_failed_write_keeps_the_old_table(path, monkeypatch):
    def fill_disk(descriptor):
        raise OSError("full")

    tuning.write(80, {"walk": {"num_warps": 2}})
    monkeypatch.setattr("os.fsync", fill_disk)
    with pytest.raises(OSError, match="full"):
        tuning.write(80, {})
    assert (tuning.read(80), list(path.parent.iterdir())) == ({"walk": {"num_warps": 2}}, [path])


def sweep(calls, measure, seconds=60):
    with patching_once():
        return gpu_tune.sweep(calls, CPU, seconds, 2, measure)


@interpreted
def test_the_sweep_combines_winners_and_the_planner_uses_them(monkeypatch):
    def clock(launches):
        return launches[-1].options["FORM"].block_rows.value / launches[-1].options["num_warps"]

    monkeypatch.setitem(tuning.CHOICES, "multiply", {"block_rows": (32, 64), "num_warps": (2, 4, 8)})
    [search] = sweep({"tiny": CALLS["multiply"]}, clock)
    assert tuning.read(80) == {search.key: {"block_rows": 32, "num_warps": 8}}
    assert clock(search.call.plan(launching.Chip(80, 8, table=tuning.read(80)))[1]) == 4
    assert "| 16000000.0 | 4000000.0 |" in gpu_tune.report([search])


@interpreted
@pytest.mark.parametrize("fault", ["none", "does not compile", "writes nothing", "wrong", "small gain", "no time"])
def test_the_sweep_stores_only_a_sound_winner(fault, monkeypatch):
    run = launching.Launch.run

    def faulty_run(launch):
        if launch.options["num_warps"] != 8 or fault != "writes nothing":
            run(launch)
        if launch.options["num_warps"] == 8 and fault == "wrong":
            launch.args[4][0] *= 1.1

    def refuse(*_, **__):
        raise RuntimeError("out of shared memory")

    def clock(launches):
        return 1 if launches[0].options["num_warps"] == 4 else 0.99 if fault == "small gain" else 0.5

    monkeypatch.setitem(tuning.CHOICES, "convolve", {"num_warps": (4, 8)})
    monkeypatch.setattr(launching.Launch, "run", faulty_run)
    if fault == "does not compile":
        monkeypatch.setattr("specops._triton.conv_kernels.convolve.warmup", refuse)
    sweep({"tiny": partial(small_scan, "conv", sizes=(1, 1, 64, 3))}, clock, seconds=0 if fault == "no time" else 60)
    assert list(tuning.read(80).values()) == [{"num_warps": 8}] * (fault == "none")
