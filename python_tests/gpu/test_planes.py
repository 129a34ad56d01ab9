"""What the launcher and the compiler make of quantized_attention. test_attention.py checks that its usual cases fit."""

import json

import pytest

from python_tests.gpu.tritons import SHARED_KB, needs_triton


def page_loop(triton, arch, **case):
    [found] = triton.run("python_tests.gpu.planes_code", str(arch), json.dumps(case))
    return found


@pytest.mark.parametrize(("nodes", "bits", "budget"), [(1, 4, 1000), (5, 8, 2400)])
def test_codes_go_from_their_words_to_the_tensor_cores(triton, nodes, bits, budget):
    loop = page_loop(triton, 90, nodes=nodes, bits=bits)["instructions"]
    assert sum(loop.values()) <= budget and loop["BAR"] <= 10
    assert loop["LDG"] == 1  # the next page's number; all else is copied ahead


def test_unaligned_tensors_fit_the_smallest_shared_memory(oldest_triton):
    assert page_loop(oldest_triton, 80, unaligned=True)["shared"] <= SHARED_KB[80] * 1024


@needs_triton
def test_a_table_of_retired_settings_opens_and_changes_nothing(tmp_path, monkeypatch):
    from bench import gpu_shapes
    from specops._triton import launching, tuning

    def planned(table):
        return [(each.grid, each.options) for each in call.plan(launching.Chip(90, 132, table=table))[1]]

    monkeypatch.setattr(tuning, "PATH", tmp_path / "tuning.json")
    call = gpu_shapes.quantized_attention(1, 1, 8, pages=64)
    key = "attend_planes dtype=torch.bfloat16 dim=128 bits=8 pairs=4 heads=8"
    tuning.write(90, {key: dict(BLOCK_M=64, BLOCK_N=32, num_warps=8, num_stages=7, programs_per_sm=4)})
    assert planned(tuning.read(90)) == planned({}) != planned({key: {"stages": 2}})
