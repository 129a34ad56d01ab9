"""What the launcher and the compiler make of quantized_attention on an H100. test_attention.py checks that it fits."""

from python_tests.gpu.tritons import needs_triton

# A warp's instructions for a page. Its codes are 128 pairs in each thread, for each plane.
BUDGETS = {"planes, 4 bits": 1000, "planes, 5 nodes": 2400}


def test_codes_go_from_their_words_to_the_tensor_cores(triton):
    for name, loop in zip(BUDGETS, triton.run("python_tests.gpu.planes_code", *BUDGETS), strict=True):
        assert sum(loop.values()) <= BUDGETS[name] and loop["BAR"] <= 10, (name, loop)
        assert loop["LDG"] == 1, name  # the next page's number; all else is copied ahead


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
