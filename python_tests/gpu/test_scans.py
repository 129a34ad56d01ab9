"""What the launchers and the compiler make of the scans."""

import pytest

from python_tests.gpu import scan_cases, timed_scans
from python_tests.gpu.tritons import SHARED_KB, TENSOR_MEMORY, needs_triton

MATRIX_FORMS = ("mamba2", "gdn", "kda")
TREES = [f"{kind}, 32 nodes" for kind in scan_cases.SCAN_SIZES]
MAIN = [*TREES, "mamba2, fused", "gdn, fused"]

# The most stack bytes for a thread. A scan takes seconds to compile, so only sm_90 gets every form.
SPILLS = {
    80: dict.fromkeys(TREES, 0) | {"gdn, 32 nodes": 32, "kda, 32 nodes": 32, "mamba2, widest": 8192},
    90: dict.fromkeys(MAIN, 0) | {
        "mamba1, prefill": 0, "mamba2, prefill": 64, "mamba2, float32": 0, "mamba2, beside prefills": 64,
        "gdn, decode": 0, "gdn, 200 nodes": 64, "gdn, 300 nodes": 32, "gdn, prefill": 64, "kda, tiny": 32,
        "conv, 16 taps": 0,
    },
    100: dict.fromkeys(["mamba1, 32 nodes", "conv, 32 nodes"], 0) | dict.fromkeys(TREES[1:4], 64),
    120: {"gdn, 32 nodes": 64},
}  # fmt: skip


@pytest.mark.parametrize("arch", SPILLS)
def test_triton_scans_fit(triton, arch):
    from bench.gpu_binaries import occupancy

    cases = dict(triton.run("python_tests.gpu.inspecting", scan_cases.__name__, str(arch), *SPILLS[arch]))
    for name, most in SPILLS[arch].items():
        kind, form = name.split(", ")
        for kernel in cases[name]:
            assert kernel["stack"] <= most, name
            assert kernel["shared"] <= SHARED_KB[arch] * 1024 and kernel["tensor memory"] <= TENSOR_MEMORY, name
            assert kernel["tensor cores"] == (kind in MATRIX_FORMS and form not in ("decode", "300 nodes")), name
            assert kernel["waits"] == kernel["starts early"], name
        if name in MAIN and kind in MATRIX_FORMS:
            relate, multiply = cases[name]
            assert multiply["asynchronous loads"], name
            # Every product of the second kernel is of a block of the state's rows, so none makes a pair or an inverse.
            rows = 128 if kind == "kda" and arch in (90, 100) else 64
            assert ({*relate["product rows"]}, {*multiply["product rows"]}) == ({32}, {rows}), name
            if arch == 90:
                assert occupancy(32 * multiply["warps"], multiply["registers"], multiply["shared"])[1] >= 0.25, name
        if name == "mamba1, 32 nodes":  # A lies as the state does, so no step goes through shared memory
            assert cases[name][0]["shared"] == 0


def test_no_scan_that_the_short_run_times_spills(triton):
    for name, kernels in triton.compile(timed_scans, 90, [*timed_scans.COMPILED]).items():
        assert not any(kernel["stack"] for kernel in kernels), name


@needs_triton
@pytest.mark.parametrize(
    ("kind", "shape", "grids"),
    [
        ("mamba2", dict(), [(33, 8, 1), (33, 64, 1)]),  # the last request is the padding
        ("gdn", dict(), [(33, 16, 1), (33, 32, 2)]),
        ("gdn", dict(requests=1, nodes=64, fused=True), [(2, 16, 2), (2, 32, 2)]),
        ("gdn", dict(requests=1, nodes=4096, masked=False), [(2, 16, 75), (2, 32, 2)]),
        ("kda", dict(sizes=(32, 16, 128, 128)), [(33, 32, 1), (33, 32, 1)]),  # its pairs hold a head's decays
        ("kda", dict(nodes=33), [(33, 32, 2), (33, 32, 2)]),
        ("gdn", dict(requests=70_000, nodes=1, masked=False, sizes=(2, 1, 16, 16)), [(70_001, 2, 1)]),
        ("gdn", dict(requests=1, nodes=257), [(2, 256, 2)]),  # the pairs would outgrow the inputs
    ],
)
def test_pairs_are_made_once_a_group(kind, shape, grids):
    assert [launch.grid for launch in scan_cases.launches(90, kind, **shape)] == grids


@needs_triton
@pytest.mark.parametrize(
    ("shape", "parts"),
    [
        (dict(requests=32), 1),
        (dict(requests=4), 3),
        (dict(requests=1), 8),
        (dict(requests=1, nodes=7), 1),
        (dict(requests=1, fused=True), 1),
        (dict(requests=1, masked=False), 1),
    ],
)
def test_programs_share_a_walk_only_while_the_chip_has_room(shape, parts):
    assert [launch.grid[1:] for launch in scan_cases.launches(90, "mamba1", **shape)] == [(160, parts)]
