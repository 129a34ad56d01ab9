"""The parts of `python -m bench.gpu_table`, against figures worked out by hand."""

import pytest
import torch

pytest.importorskip("triton")

from bench import gpu_binaries, gpu_launches, gpu_shapes, gpu_table
from bench.gpu_traffic import MODELS, traffic
from python_tests.backends import CPU_ONLY
from python_tests.ops.cases import OPS
from python_tests.ops.loss_cases import INNER_OPS
from specops._triton.launching import Chip


@pytest.mark.parametrize(
    ("threads", "registers", "shared", "blocks"),
    [(256, 128, 0, 2), (256, 129, 0, 1), (32, 168, 0, 12), (128, 32, 76 << 10, 2), (32, 16, 0, 32), (256, 16, 0, 8)],
)
def test_occupancy(threads, registers, shared, blocks):
    assert gpu_binaries.occupancy(threads, registers, shared) == (blocks, blocks * threads / 2048)


@pytest.mark.parametrize(
    ("sass", "load", "tensor"),
    [
        ("LDG.E.U16 R2, desc[UR4][R2.64] ; LDS.128 R4, [R0] ; STG.E.128 [R2.64], R4 ;", 2, []),
        ("@P0 LDG.E.CONSTANT R2, [R2.64] ; HMMA.16816.F32.BF16 R4, R8, R12, R4 ;", 4, ["HMMA"]),
        ("LDG.E.64 R2, [R2] ; LDGSTS.E.BYPASS.128 [R0], [R2.64] ; HGMMA.64x64x16.F32 R24 ;", 16, ["HGMMA"]),
    ],
)
def test_instructions(sass, load, tensor):
    assert gpu_binaries.instructions(sass) == {"load": load, "tensor": tensor}


def test_attention_counts_keys_read_again_and_its_workspace():
    call = gpu_shapes.attention(1, 16, mla=True, prefix=176, heads=(2, 1))
    results, launches = call.plan(Chip(80, 132))
    assert launches[0].options["BLOCK_M"] == 16  # two tiles of rows, each with the keys for two programs
    keys, q, out, lse, indices = 192 * 576 * 2, 32 * 576 * 2, 32 * 512 * 2, 32 * 4, 4 * (12 + 1 + 2 + 16)
    least = keys + q + out + lse + indices
    assert traffic(call, results, launches) == (least + keys + q + 2 * 2 * (2 * out + lse), least)


def test_the_shims_records_name_the_kernel(shim):
    [(op, _, [launch], (moved, least))] = gpu_launches.describe({"": gpu_shapes.CUDA_CALLS["Gated DeltaNet"]})
    assert (op, launch["grid"], launch["threads"]) == ("delta_commit", (32, 64, 1), 128)
    assert gpu_binaries.plain_name(launch["symbol"]) == "recurrent_commit_kernel<(Decay)0, true>"
    assert launch["shared"] == 4 * 8 * (3 * 256 + 4)
    assert 2 * 32 * 32 * 128 * 128 * 4 < least < moved < 1.1 * least  # the state, in and out


def test_the_page_has_every_gpu_op():
    page = (gpu_table.ROOT / "docs/results/gpu-kernels.md").read_text().partition(gpu_table.START)[2]
    ops = OPS + INNER_OPS
    on_gpu = {op for op in ops if torch._C._dispatch_has_kernel_for_dispatch_key(f"specops::{op}", "CUDA")}
    listed = {op for op in ops if f"| `{op}` |" in page}
    assert on_gpu - {*CPU_ONLY} <= listed == set(MODELS)


def test_only_the_marked_section_is_rewritten(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"before\n{gpu_table.START}old\n{gpu_table.END}after\n")
    gpu_table.rewrite(page, "new\n")
    assert page.read_text() == f"before\n{gpu_table.START}\nnew\n\n{gpu_table.END}after\n"
    page.write_text(f"before\n{gpu_table.START}no end\n")
    with pytest.raises(SystemExit, match="needs the lines"):
        gpu_table.rewrite(page, "new\n")
