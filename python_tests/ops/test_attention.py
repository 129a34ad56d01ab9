import math
import random

import pytest
import torch

from python_tests.ops import cases
from python_tests.ops.cases import FLOAT8, FLOATS, INF, NAN, floats, ints
from python_tests.ops.test_kv_cache import BAD_BATCHES, refuses_values
from specops import reference

pytestmark = pytest.mark.family("tree_attention")

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def average(backend, values, prefixes, cu_nodes, mask, q=None, **options):
    """Zero queries, so a row gives the mean of the positions that it sees; position n holds `values[n]`."""
    cache = floats(values).view(1, -1, 1, 1)
    q = torch.zeros(cu_nodes[-1], 1, 1) if q is None else q
    mask = None if mask is None else ints(mask)[:, None]
    table = ints([[0]] * len(prefixes))
    out, lse = backend.tree_attention(q, cache, cache, table, ints(prefixes), ints(cu_nodes), mask, **options)
    return out.flatten().tolist(), lse.flatten().tolist()


def test_the_window_follows_depth_not_slot(backend):
    assert average(backend, range(5), [2], [0, 3], [1, 3, 5], window=2)[0] == pytest.approx([1.5, 2.5, 3])


@pytest.mark.parametrize("mask", [[1], None])
def test_unwritten_slots_do_not_leak(backend, mask):
    assert average(backend, [0, 1, NAN, NAN], [1], [0, 1], mask)[0] == pytest.approx([0.5])


def test_nodes_and_prefix_that_no_row_sees_do_not_leak(backend):
    assert average(backend, [NAN, 1, NAN, 3, NAN], [2], [0, 1], [2], window=2)[0] == pytest.approx([2])


def test_a_row_that_sees_nothing_gives_zero_or_its_sink(backend):
    assert average(backend, [NAN], [0], [0, 1], [0]) == ([0], [-INF])
    assert average(backend, [NAN], [0], [0, 1], [0], sinks=floats([1.5])) == ([0], pytest.approx([1.5]))


def test_graph_padding_gives_zeros(backend):
    out, lse = average(backend, range(4), [1, 1], [0, 1, 1], [1, -1, -1, -1], floats([0, NAN, NAN, NAN]).view(4, 1, 1))
    assert (out[1:], lse[1:]) == ([0, 0, 0], [0, 0, 0])
    assert (out[0], lse[0]) == pytest.approx((0.5, math.log(2)))


def test_page_offsets_do_not_wrap(backend):
    cache = cases.untouched(2**31 + 4, torch.float16).as_strided((3, 4, 1, 1), (2**30, 1, 1, 1))
    cache[2, :, 0, 0] = torch.arange(4)
    out, _ = backend.tree_attention(torch.zeros(1, 1, 1).half(), cache, cache, ints([[2]]), ints([1]), ints([0, 1]))
    assert out.item() == 0.5


def test_pages_behind_the_window_may_be_gone(backend):
    cache = torch.arange(4.0).view(2, 2, 1, 1)
    arguments = torch.zeros(1, 1, 1), cache, cache, ints([[-1, 10**9, 0, 1]]), ints([6]), ints([0, 1])
    assert backend.tree_attention(*arguments, window=3)[0].item() == pytest.approx(1)


def test_every_float8_code_is_decoded(backend):
    codes = torch.arange(256).to(torch.uint8)
    values = codes[codes & 0x7F != 0x7F].view(FLOAT8).view(1, 1, 1, -1)
    arguments = torch.zeros(1, 1, 16).half(), torch.zeros(1, 1, 1, 16, dtype=FLOAT8), values
    out, _ = backend.tree_attention(*arguments, ints([[0]]), ints([0]), ints([0, 1]))
    assert torch.equal(out.flatten().float(), values.flatten().float())


def test_huge_scores_do_not_overflow(backend):
    keys = floats([-3e4, 3e4, 2e4]).view(1, 3, 1, 1)
    out, lse = backend.tree_attention(floats([[[10]]]), keys, keys / 1e4, ints([[0]]), ints([2]), ints([0, 1]))
    assert (out.item(), lse.item()) == pytest.approx((3, 3e5))


def test_an_empty_batch(backend):
    cache = torch.zeros(0, 4, 1, 8)
    out, lse = backend.tree_attention(torch.zeros(0, 2, 8), cache, cache, torch.zeros(0, 3).int(), ints([]), ints([0]))
    assert (out.shape, lse.shape) == ((0, 2, 8), (0, 2))


def make_mask(kind, batch, rng):
    if kind == "causal":
        return None
    if kind == "tree":
        parents = [parent for count in batch.counts for parent in cases.random_parents(count, rng, forest=True)]
        parents += [0] * (batch.rows - len(parents))
        return reference.tree_mask(ints(parents), batch.cu_nodes, max(batch.counts))[0]
    counts = ints([count for count in batch.counts for _ in range(count)] + [99] * (batch.rows - sum(batch.counts)))
    width = max(batch.counts)
    return cases.pack_bits((torch.rand(batch.rows, width) < 0.4) & (torch.arange(width) < counts[:, None]))


def check(backend, batch, rng, kind, heads, dims, dtype, stored=None, layout="nhd", **options):
    k_cache, v_cache = cases.nan_caches(layout, batch.pages, batch.page_size, heads[1], *dims, stored or dtype)
    batch.fill(v_cache)
    batch.fill(k_cache)
    q = torch.randn(batch.rows, heads[0], dims[0]).to(dtype)
    q[sum(batch.counts) :] = NAN
    mask = make_mask(kind, batch, rng)
    mask = None if mask is None else cases.spread(mask, rng)
    arguments = cases.padded_rows(q, rng), k_cache, v_cache, *batch.arguments, mask
    out, lse = backend.tree_attention(*arguments, **options)
    expected_out, expected_lse = reference.tree_attention(*arguments, **options)
    torch.testing.assert_close(out, expected_out, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])
    torch.testing.assert_close(lse, expected_lse, atol=1e-4, rtol=1e-5)


@pytest.mark.native
@pytest.mark.parametrize("seed", range(36))
def test_random_batches_match_the_reference(backend, seed):
    rng = random.Random(seed)
    batch = cases.random_paged_batch(rng, rng.choice([3, 9, 40]), rng.choice([6, 70, 300]))
    heads = rng.choice([(1, 1), (2, 2), (6, 2), (8, 1)])
    dims = rng.choice([(8, 8), (64, 64), (80, 80), (37, 19), (128, 128)])
    dtype = FLOATS[seed % 3]
    options = {
        "scale": 0.2,
        "window": rng.choice([1, 5, 37, 150]),
        "softcap": rng.choice([1.5, 30.0]),
        "sinks": cases.spread(torch.randn(heads[0]), rng),
        "k_scale": torch.rand(heads[1]) + 0.5,
        "v_scale": torch.tensor(0.75),
    }
    options = {name: value for name, value in options.items() if rng.random() < 0.4}
    stored, layout = rng.choice([dtype, dtype, FLOAT8, FLOATS[seed % 2]]), rng.choice(["nhd", "hnd", "fused", "mla"])
    check(backend, batch, rng, ["tree", "causal", "any"][seed // 3 % 3], heads, dims, dtype, stored, layout, **options)


@pytest.mark.native
@pytest.mark.parametrize(
    ("dims", "layout", "dtype", "stored"),
    [
        ((256, 256), "nhd", torch.float16, None),
        ((192, 128), "fused", torch.float16, None),
        ((576, 512), "mla", torch.float16, None),
        ((576, 512), "mla", torch.float16, FLOAT8),
        ((576, 512), "mla", torch.float32, None),
        ((150, 300), "hnd", torch.float32, FLOAT8),
    ],
)
def test_wide_heads(backend, dims, layout, dtype, stored):
    rng = random.Random(0)
    check(backend, cases.paged_batch([5, 1], [270, 3], 16, rng), rng, "tree", (4, 1), dims, dtype, stored, layout)


@pytest.mark.native
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("dims", [(64, 128), (38, 20), (37, 64)])
def test_every_number_of_rows_has_a_tile(backend, dims, dtype):
    rng = random.Random(0)
    counts = [3, 9] if backend.is_slow else [*range(1, 14), 17, 24, 25, 33, 49, 70]
    batch = cases.paged_batch(counts, [rng.randint(40, 110) for _ in counts], 7, rng)
    check(backend, batch, rng, "tree", (1, 1), dims, dtype, scale=-0.1, k_scale=floats([1.5]), softcap=9.0)


@pytest.mark.native
@pytest.mark.parametrize("layout", ["nhd", "hnd"])
@pytest.mark.parametrize(("kv_heads", "prefix"), [(5, 100), (19, 100), (7, 400)])
def test_few_rows_take_heads_together(backend, kv_heads, prefix, layout):
    """In teams of unequal sizes, with and without splits. Each head has its own scales."""
    if backend.is_slow:
        pytest.skip("only the CPU's kernels do")
    rng, heads = random.Random(0), (2 * kv_heads, kv_heads)
    batch = cases.paged_batch([1, 4], [prefix, 3], 16, rng)
    options = dict(k_scale=torch.rand(kv_heads) + 0.5, v_scale=torch.rand(kv_heads) + 0.5, sinks=torch.randn(heads[0]))
    check(backend, batch, rng, "tree", heads, (64, 64), torch.float32, layout=layout, **options)


@pytest.mark.native
@pytest.mark.parametrize("window", [0, 700])
def test_a_long_prefix_is_split_and_merged(backend, window):
    rng = random.Random(0)
    batch = cases.paged_batch([3, 1], [1500, 2], 16, rng, padding=1)
    check(backend, batch, rng, "tree", (2, 1), (16, 16), torch.float16, window=window, sinks=floats([3, -INF]))


@pytest.fixture
def hopper(backend, monkeypatch):
    """Has the interpreter run what an H100 would, on fewer multiprocessors, with NaN in every workspace."""

    def pretend(multiprocessors):
        if backend.name == "triton":
            from specops._triton import launching

            monkeypatch.setattr(launching, "find_chip", lambda _: launching.Chip(90, multiprocessors, interpreted=True))
            torch.use_deterministic_algorithms(True)  # which fills what `empty` gives

    yield pretend
    torch.use_deterministic_algorithms(False)


@pytest.mark.native
@pytest.mark.parametrize(
    ("multiprocessors", "kind", "counts", "prefixes", "heads", "options"),
    [
        (40, "tree", [5, 1], [6000, 9], (4, 1), dict(sinks=floats([9, 0, -INF, 1]))),  # more parts than one merge step
        (7, "any", [70, 0, 45, 66], [300, 5, 0, 21], (14, 2), dict(window=150, keep_first=20)),  # four lanes
        (5, "causal", [500, 1], [7, 900], (3, 1), dict(window=300)),  # tiles that cost more and more, up to a limit
        (3, "tree", [2, *[0] * 600, 3, 1], [400, *[9] * 600, 500, -1], (2, 2), {}),  # five chunks of requests
    ],
)
def test_programs_share_tiles(backend, hopper, multiprocessors, kind, counts, prefixes, heads, options):
    hopper(multiprocessors)
    rng = random.Random(0)
    batch = cases.paged_batch(counts, prefixes, 32, rng, padding=2)
    check(backend, batch, rng, kind, heads, (16, 16), torch.bfloat16, **options)


@pytest.mark.native
@pytest.mark.parametrize(
    ("kind", "page_size", "dtype", "stored", "options"),
    [
        ("tree", 64, torch.bfloat16, None, {}),
        ("any", 3, torch.float16, None, dict(window=150, keep_first=5, softcap=2.0, sinks=floats(range(16)))),
        ("causal", 8, torch.bfloat16, FLOAT8, dict(k_scale=floats([0.5]), v_scale=floats([2]))),
    ],
)
def test_the_latent_kernel(backend, hopper, monkeypatch, kind, page_size, dtype, stored, options):
    def run_latent(launch):
        assert launch.options.get("IS_LATENT", True)
        launch.kernel[launch.grid](*launch.args, **launch.options)

    hopper(5)
    monkeypatch.setattr(cases, "padded_rows", lambda rows, rng: rows)  # unaligned queries get the general kernel
    if backend.name == "triton":
        monkeypatch.setattr("specops._triton.launching.Launch.run", run_latent)
    rng = random.Random(0)
    batch = cases.paged_batch([6, 1, 2], [270, 3, -1], page_size, rng, padding=1)
    check(backend, batch, rng, kind, (16, 1), (576, 512), dtype, stored, "mla", **options)


def test_a_gpu_rounds_weights_to_the_nearest_bfloat16(backend, hopper):
    """The values nearly cancel, so the result shows how the second weight was rounded: down, or up, or not at all."""
    hopper(1)
    for score, value in [(-0.5, 155), (-0.75, 121)]:
        keys, values = (floats(each).bfloat16().view(1, 2, 1, 1) for each in ([0, score], [-value, 256]))
        arguments = torch.ones(1, 1, 1).bfloat16(), keys, values, ints([[0]]), ints([1]), ints([0, 1])
        weight = torch.tensor(score).exp()
        used = weight.bfloat16().float() if backend.is_gpu else weight
        expected = (256 * used - value) / (1 + weight)
        assert backend.tree_attention(*arguments)[0].item() == pytest.approx(expected.item(), rel=0.01, abs=1e-6)


@pytest.mark.native
def test_a_drafter_passes_only_its_newest_level(backend):
    rng = random.Random(0)
    batch = cases.paged_batch([70], [20], 8, rng)
    caches = cases.nan_caches("nhd", batch.pages, 8, 1, 16, 16, torch.float32)
    for cache in caches:
        batch.fill(cache)
    q, mask = torch.randn(70, 2, 16), make_mask("tree", batch, rng)
    whole, _ = reference.tree_attention(q, *caches, *batch.arguments, mask)
    level, _ = backend.tree_attention(q[66:], *caches, batch.block_table, batch.prefix_lens, ints([0, 4]), mask[66:])
    torch.testing.assert_close(level, whole[66:])


@pytest.mark.large
@pytest.mark.parametrize(
    ("kind", "counts", "prefixes", "heads", "dims"),
    [
        ("tree", [32, 4, 1], [4096, 900, 2500], (32, 8), (128, 128)),
        ("causal", [700, 90], [0, 333], (6, 2), (64, 64)),
        ("tree", [4096], [10], (1, 1), (16, 16)),
        ("causal", [1] * 300, list(range(300)), (4, 2), (32, 32)),
    ],
)
def test_real_sizes(backend, kind, counts, prefixes, heads, dims):
    rng = random.Random(0)
    check(backend, cases.paged_batch(counts, prefixes, 16, rng), rng, kind, heads, dims, torch.bfloat16)


def test_the_reference_equals_sdpa_along_each_path():
    parents = [-1, 0, 0, 2, 1]
    keys, values, q = torch.randn(1, 8, 2, 16), torch.randn(1, 8, 2, 16), torch.randn(5, 4, 16)
    mask, _ = reference.tree_mask(ints(parents), ints([0, 5]), 5)
    out, _ = reference.tree_attention(q, keys, values, ints([[0]]), ints([3]), ints([0, 5]), mask)
    for node, path in enumerate([[0], [0, 1], [0, 2], [0, 2, 3], [0, 1, 4]]):
        seen = [0, 1, 2] + [3 + i for i in path]
        k, v = (cache[0, seen].transpose(0, 1) for cache in (keys, values))
        expected = torch.nn.functional.scaled_dot_product_attention(q[node, :, None], k, v, enable_gqa=True)
        torch.testing.assert_close(out[node], expected[:, 0])


@pytest.mark.parametrize(("change", "message"), BAD_BATCHES)
def test_bad_values_raise_on_the_cpu_and_stay_in_bounds_on_a_gpu(backend, monkeypatch, change, message):
    values = dict(block_table=[[0], [1]], prefix_lens=[0, 0], cu_nodes=[0, 2, 4]) | change
    cache = torch.full((4, 4, 1, 1), NAN)[1:3].fill_(1)
    arguments = torch.ones(4, 1, 1), cache, cache, *(ints(value) for value in values.values())
    with refuses_values(backend, monkeypatch, message):
        backend.tree_attention(*arguments)
    if backend.is_gpu:
        monkeypatch.delenv("SPECOPS_CHECK")
        out, _ = backend.unchecked("tree_attention", *arguments)
        assert "cu_nodes" in change or not out.isnan().any()
