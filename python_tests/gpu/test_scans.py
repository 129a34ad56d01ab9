"""What the launchers and the compiler make of the scans."""

import pytest

from python_tests.gpu import scan_cases
from python_tests.gpu.tritons import SHARED_KB, TENSOR_MEMORY, needs_triton

# The most stack bytes for a thread. A scan takes seconds to compile, so only sm_90 gets every form.
TREES = {"mamba1, 32 nodes": 0, "mamba2, 32 nodes": 0, "conv, 32 nodes": 0, "gdn, 32 nodes": 32, "kda, 32 nodes": 320}
SCAN_SPILLS = {
    80: TREES | {"mamba2, widest": 8192},
    90: TREES | {
        "mamba1, prefill": 0, "mamba2, fused": 0, "mamba2, float32": 0, "mamba2, prefill": 64, "gdn, decode": 0,
        "gdn, fused": 64, "gdn, 200 nodes": 256, "gdn, prefill": 256, "mamba2, beside prefills": 64,
    },
    100: TREES,
}  # fmt: skip


@pytest.mark.parametrize("arch", SCAN_SPILLS)
def test_triton_scans_fit(triton, arch):
    cases = triton.compile(scan_cases, arch, SCAN_SPILLS[arch])
    for name, kernel in [(case, each) for case in cases for each in cases[case]]:
        kind, form = name.split(", ")
        assert kernel["stack"] <= SCAN_SPILLS[arch][name], name
        assert kernel["shared"] <= SHARED_KB[arch] * 1024, name
        assert kernel["tensor memory"] <= TENSOR_MEMORY, name
        assert kernel["tensor cores"] == (kind in ("mamba2", "gdn", "kda") and form != "decode"), name
        assert kernel["asynchronous loads"] or kind not in ("mamba2", "gdn") or form != "32 nodes", name


@needs_triton
@pytest.mark.parametrize(
    ("shape", "grid"),
    [
        (dict(), (33, 32, 1)),  # the last request is the padding
        (dict(requests=1), (2, 32, 2)),  # only a small batch computes a head's pairs twice
        (dict(nodes=512, masked=False), (33, 32, 2)),
        (dict(requests=70_000, nodes=1, masked=False, sizes=(2, 1, 16, 16)), (70_001, 2)),
    ],
)
def test_a_scan_is_one_launch(shape, grid):
    assert [launch.grid for launch in scan_cases.launches(90, "gdn", **shape)] == [grid]
