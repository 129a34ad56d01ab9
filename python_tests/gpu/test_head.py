"""What the launcher and the compiler make of lm_head_topk."""

import pytest

from python_tests.gpu import head_cases
from python_tests.gpu.tritons import SHARED_KB, TENSOR_MEMORY, needs_triton

MAIN = ["head, 10 queries", "head, 64 queries"]
# In the sample, sm_90 gets every case, and each other chip those that its own instructions or limits bear on.
ELSEWHERE = {
    80: [*MAIN, "head, float8", "head, float32 queries"],
    89: ["head, float8, wide"],
    100: ["head, 64 queries", "head, 64 queries, sampled", "head, float8, wide"],
    120: MAIN,
}
SELECTING = {"tt.reduce", "tt.scan", "tt.store", "arith.maxnumf"}


@pytest.mark.parametrize("arch", SHARED_KB)
def test_the_head_kernels_fit_and_select_nothing_while_they_stream(triton, arch):
    names = triton.names(head_cases, arch, ELSEWHERE.get(arch, list(head_cases.COMPILED)))
    cases = dict(triton.run("python_tests.gpu.inspecting", head_cases.__name__, str(arch), *names))
    for name in names:
        summarise, select = cases[name]
        assert summarise["stack"] <= (0 if name in MAIN else 32) and not select["stack"], name
        assert summarise["shared"] <= SHARED_KB[arch] * 1024 and summarise["tensor memory"] <= TENSOR_MEMORY, name
        assert summarise["tensor cores"], name
        is_early = arch >= 90 and head_cases.COMPILED[name].get("queries", 10) <= 16
        assert select["starts early"] == select["waits first"] == is_early, name
        _, depth = summarise["loops"]  # over tiles and over their depth, so none is left to select in
        assert not SELECTING & {*depth}, name
        assert "ttg.async_copy_global_to_local" in depth or name == "head, unaligned", name
    if arch == 90:
        from bench.gpu_binaries import occupancy

        for name in MAIN:  # all 256 programs are resident at once
            summarise = cases[name][0]
            assert occupancy(32 * summarise["warps"], summarise["registers"], summarise["shared"])[0] >= 2, name


@needs_triton
@pytest.mark.parametrize(
    ("shape", "grid"),
    [
        (dict(queries=1), (1, 256)),
        (dict(queries=64), (1, 256)),
        (dict(queries=64, candidates=128_256), (1, 251)),  # one block of queries, so each weight is read once
        (dict(queries=10, candidates=8192), (1, 128)),
        (dict(queries=8, by_query=True), (8, 32)),
    ],
)
def test_the_head_takes_two_launches(shape, grid):
    summarise, select = head_cases.launches(90, **shape)
    assert (summarise.grid, select.grid) == (grid, (shape["queries"],))


@needs_triton
def test_many_queries_take_turns_in_a_bounded_workspace():
    selects = head_cases.launches(90, queries=70_000, depth=16)[1::2]
    assert sum(launch.grid[0] for launch in selects) == 70_000
    assert len({launch.args[0].data_ptr() for launch in selects}) == 1
    assert selects[0].args[0].nbytes <= 64 << 20
