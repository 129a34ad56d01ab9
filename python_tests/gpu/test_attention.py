"""What the launchers and the compiler make of tree_attention, attention_mass and quantized_attention."""

import collections
import random

import pytest
import torch

from python_tests.gpu import attention_cases
from python_tests.gpu.tritons import SHARED_KB, TENSOR_MEMORY, needs_triton
from python_tests.ops import mass_cases, quantized_cases

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off")

# Tiles of under 64 rows use one tensor instruction on every chip, so the sample has each for one.
ATTENTION = {
    80: ["16 nodes", "float8", "wide", "mla", "widest", "float32, mla"],
    89: ["float8"],
    90: ["16 nodes", "64 nodes", "narrow", "float8", "wide", "mla", "mla, float8", "unaligned"],
    100: ["16 nodes", "float8", "wide"],
    120: ["64 nodes", "narrow", "float32"],
}
MASS = {
    80: ["mass, 32 nodes", "mass, mla", "mass, float32, mla"],
    89: ["mass, float8"],
    90: ["mass, decode", "mass, 32 nodes", "mass, float8", "mass, wide", "mass, unaligned", "mass, float32"],
    100: ["mass, decode", "mass, 32 nodes"],
    120: ["mass, wide"],
}
PLANES = {
    80: ["planes, 8 nodes", "planes, wide", "planes, float32, wide"],
    90: ["planes, 4 bits", "planes, 32 nodes", "planes, float32, narrow"],
    100: ["planes, 32 nodes"],
    120: ["planes, float32"],
}

# For each pair of a row and a key, what MLA takes on sm_90 with mma.sync, in tiles of 32 x 32 on 8 warps.
SHARED_BYTES_TO_BEAT = 475


def fits(kernel, arch):
    return kernel["shared"] <= SHARED_KB[arch] * 1024 and kernel["tensor memory"] <= TENSOR_MEMORY


@pytest.mark.parametrize("arch", ATTENTION)
def test_the_attention_kernels_fit(triton, arch):
    names = triton.names(attention_cases, arch, ATTENTION[arch])
    found = dict(triton.run("python_tests.gpu.attention_code", str(arch), *names))
    assert list(found) == names
    for name, (attend, merge) in found.items():
        assert fits(attend, arch) and fits(merge, arch) and not merge["stack"], name
        assert merge["starts early"] == merge["waits first"] == (arch >= 90) and not attend["starts early"], name
        # A program's place in the schedule may wait in memory while it reads a piece's keys.
        assert attend["stack"] <= 512 and attend["reloads in the loop"] <= 12, name
        assert attend["spills in the loop"] <= (2 if name == "unaligned" else 0), name  # which is slow anyway
        assert attend["tensor cores"] and attend["rounds scores"], name
        assert attend["repeats"] == (2 if name == "mla, float8" and arch != 90 else 1), name
        assert attend["asynchronous loads"] or name in ("unaligned", "float32, mla"), name
    if arch != 90:
        return
    for name, products in [("16 nodes", 128 + 128), ("64 nodes", 128 + 128), ("mla", 576 + 512)]:
        attend = found[name][0]
        assert attend["wgmma"] and attend["multiplications"] == products, name
        assert 8 // attend["warps"] * (attend["shared"] + 1024) <= 228 * 1024, name  # 8 warps on a multiprocessor
    latent = found["mla"][0]
    assert latent["shared bytes with wgmma"] <= SHARED_BYTES_TO_BEAT / 4 and latent["loads first"]


@pytest.mark.parametrize("arch", MASS)
def test_the_mass_kernels_fit(triton, arch):
    for name, kernels in triton.compile(mass_cases, arch, triton.names(mass_cases, arch, MASS[arch])).items():
        assert all(fits(kernel, arch) and not kernel["stack"] for kernel in kernels), name
        assert kernels[0]["tensor cores"], name
        assert kernels[0]["asynchronous loads"] or name in ("mass, unaligned", "mass, float32, mla"), name


@pytest.mark.parametrize("arch", PLANES)
def test_the_two_plane_kernels_fit(triton, arch):
    names = triton.names(quantized_cases, arch, PLANES[arch])
    for name, kernels in triton.compile(quantized_cases, arch, names).items():
        assert all(fits(kernel, arch) and not kernel["stack"] for kernel in kernels), name
        assert kernels[0]["tensor cores"] and kernels[0]["asynchronous loads"] and kernels[0]["rounds scores"], name


def ragged(requests, most_nodes, lengths):
    rng = random.Random(requests)
    return [rng.randint(1, most_nodes) for _ in range(requests)], [int(lengths(rng)) for _ in range(requests)]


def one_long(counts, prefixes, length):
    return counts, [*prefixes[:-3], length, *prefixes[-2:]]


@needs_triton
@interpreted
@pytest.mark.parametrize(
    ("counts", "prefixes", "heads", "options"),
    [
        pytest.param([16], [4096], (32, 8), {}, id="one tree"),
        pytest.param([64] * 9, [4096] * 9, (32, 8), {}, id="a few more tiles than multiprocessors"),
        pytest.param(*ragged(37, 64, lambda rng: 2 ** rng.uniform(4, 14)), (8, 2), {}, id="ragged"),
        pytest.param(*one_long(*ragged(256, 4, lambda rng: rng.uniform(0, 400)), 10**5), (4, 1), {}, id="one long"),
        pytest.param([1] * 9 + [3000], [50_000] * 9 + [0], (4, 1), dict(window=2000), id="a prefill and a window"),
        pytest.param([4] * 5, [30_000, 10, 700, 4000, 90], (16, 1), dict(mla=True), id="mla"),
    ],
)
def test_an_h100_shares_the_work_evenly_and_reads_each_tiles_keys_once(counts, prefixes, heads, options):
    from python_tests.gpu.attention_work import H100, pieces

    launch, found = pieces(counts, prefixes, heads, **options)
    # Keys read, steps multiplied, and keys with a piece's queries and results counted as 64 more.
    for work in (lambda piece: piece.keys, lambda piece: piece.steps, lambda piece: piece.keys + 64):
        by_program = collections.Counter()
        for piece in found:
            by_program[piece.program] += work(piece)
        together = -(-len(by_program) // H100.multiprocessors)  # and the busiest may be the ones that meet
        busiest = sum(amount for _, amount in by_program.most_common(together))
        assert busiest <= 1.25 * by_program.total() / H100.multiprocessors

    read, needed = collections.Counter(), {}
    for piece in found:
        read[piece.tile] += piece.keys
    group, rows = heads[0] // heads[1], launch.options["BLOCK_M"]
    for request, (count, prefix) in enumerate(zip(counts, prefixes, strict=True)):
        for tile, pair in enumerate(range(0, count * group, rows)):
            first = max(prefix + pair // group + 1 - options.get("window", 2**30), 0) // 16 * 16
            end = prefix + min((pair + rows) // group, count)
            needed |= {(request, head, tile): end - first for head in range(heads[1])}
    assert read == needed


@needs_triton
@interpreted
@pytest.mark.parametrize("nudge", [-2, 0, 2])
def test_the_schedules_division_is_exact_though_a_gpus_is_off_by_two_last_bits(monkeypatch, nudge):
    import numpy
    import triton
    import triton.language as tl
    from triton.runtime.interpreter import interpreter_builder as builder

    from specops._triton.schedule_kernels import _quotient

    @triton.jit
    def divide(dividends, divisors, results, quotient: tl.constexpr):
        at = tl.arange(0, 4096)
        tl.store(results + at, quotient(tl.load(dividends + at), tl.load(divisors + at)))

    def rough(left, right):
        return builder.binary_op(left, right, lambda a, b: a / b * numpy.float32(1 + nudge * 2**-23))

    monkeypatch.setattr(builder, "create_fdiv", rough)
    expected, divisors = ((2 ** (bits * torch.rand(4096).double())).long() for bits in (20, 42))
    expected[:2048] = torch.arange(-1024, 1024) % (2**20 + 1)
    for remainders in (0, divisors // 2, divisors - 1):
        divide[(1,)](expected * divisors + remainders, divisors, results := torch.empty_like(expected), _quotient)
        assert results.equal(expected)


@needs_triton
@pytest.mark.parametrize(
    ("shape", "programs"),
    [(dict(nodes=4), 264), (dict(nodes=64), 132), (dict(requests=70_000, nodes=1), 264), (dict(nodes=1, prefix=9), 5)],
)
def test_the_grid_is_what_the_chip_holds_or_the_table_could_fill(shape, programs):
    assert [launch.grid[0] for launch in attention_cases.launches(90, **shape)] == [programs] * 2


@needs_triton
def test_mla_gets_its_own_kernel_on_hopper_unless_the_table_says_not():
    from bench import gpu_shapes
    from specops._triton.launching import Chip

    call = gpu_shapes.attention(1, 4, mla=True, prefix=16)
    table = {f"attend_latent types={(torch.bfloat16,) * 3} pairs=64 heads=1": {"enabled": 0}}
    chips = Chip(90, 132), Chip(90, 132, table=table), Chip(80, 108)
    assert [call.plan(chip)[1][0].options["IS_LATENT"] for chip in chips] == [True, False, False]
