"""kv_quantize and quantized_attention, against the paper's formulas and the documented layout."""

import random

import pytest
import torch

import specops
from python_tests.ops.cases import FLOATS, INF, NAN, bounds, ints, nan_caches, padded_rows, scattered, untouched
from python_tests.ops.test_attention import TOLERANCE
from specops.quantized import empty_planes
from specops.reference.quantized import dequantize, quantize

quantizing, attending = pytest.mark.family("kv_quantize"), pytest.mark.family("quantized_attention")
large = pytest.mark.large


def written(backend, keys, values):
    """The page that holds one group, `[128, Hkv, D]`."""
    planes = empty_planes(1, *keys.shape[1:])
    backend.kv_quantize(keys[None], values[None], planes, ints([[0]]), ints([0]))
    return planes


def as_in_the_paper(x, along):
    """The values at 4 and at 8 bits, the scales, and where rounding is too close to a tie to call."""
    x = x.double()
    z = x.amin(along, keepdim=True)
    s = (x.amax(along, keepdim=True) - z) / 15
    upper = ((x - z) / s).round()
    residue = 16 * ((x - z) / s - upper)
    tied = (residue.abs() > 8 - 1e-4) | ((residue % 1 - 0.5).abs() < 1e-4)
    return z + s * upper, z + s * (upper + residue.round().clamp(-8, 7) / 16), s, tied


@quantizing
def test_the_planes_hold_the_papers_values_within_its_bound(backend):
    keys = torch.randn(128, 2, 48) * torch.randn(48).exp() + 5 * torch.randn(48)  # channels differ, as in real keys
    values = torch.randn(128, 2, 48) * torch.randn(128, 1, 1).exp()
    planes = written(backend, keys, values)
    for side, (x, along) in enumerate([(keys, 0), (values, 2)]):
        *expected, scale, tied = as_in_the_paper(x, along)
        assert tied.float().mean() < 1e-3
        for bits, wanted, bound in zip((4, 8), expected, (1 / 2, 1 / 16), strict=True):
            read = dequantize(planes, 48, bits)[side][0]
            assert ((read - wanted) / scale)[~tied].abs().max() < 1e-5
            assert 0.95 * bound < ((read - x) / scale).abs().max() < bound + 1e-5


@quantizing
def test_the_layout_is_frozen(backend):
    tokens, channels = torch.arange(128.0)[:, None, None], torch.arange(16.0)
    keys = (tokens + channels) % 16 * 2 + channels  # scale 2, and each channel's zero is its number
    values = (tokens + 3 * channels) % 16 * 4 - tokens
    keys[1, 0, 0] += 2 * 3 / 16
    values[1, 0, 0] -= 4 * 2 / 16
    scales, codes = written(backend, keys, values)[0, 0].split([288, 1024])
    assert scales.view(torch.float32).tolist() == [*[2] * 16, *range(16), *[4] * 128, *range(0, -128, -1)]
    upper_keys, upper_values, lower_keys, lower_values = (codes.long() & 0xFFFFFFFF).view(4, 256)
    assert upper_keys[[0, 1, 128]].tolist() == [0x76543210, 0x87654321, 0xFEDCBA98]
    assert upper_values[[0, 1, 16]].tolist() == [0x76543210, 0xA9876543, 0xFEDCBA98]
    assert lower_keys[:3].tolist() == [0x88888888, 0x8888888B, 0x88888888]
    assert lower_values[:2].tolist() == [0x88888868, 0x88888888]


@quantizing
@pytest.mark.parametrize(
    ("dim", "page_size", "layout", "dtype"),
    [(16, 1, "hnd", FLOATS[0]), (80, 48, "fused", FLOATS[1]), pytest.param(256, 200, "nhd", FLOATS[2], marks=large)],
)
def test_paged_groups_get_the_same_bits_everywhere_and_other_pages_none(backend, dim, page_size, layout, dtype):
    rng, each = random.Random(dim), -(-128 // page_size)
    caches = nan_caches(layout, 2 * each + 1, page_size, 2, dim, dim, dtype)
    table, groups = torch.randperm(2 * each + 1)[1:].view(2, each), torch.randn(2, 2, 128, 2, dim).to(dtype)
    for cache, rows in zip(caches, groups, strict=True):
        cache[table[:, torch.arange(128) // page_size], torch.arange(128) % page_size] = rows
    arena = torch.full((2, 4, 66 * dim + 256 + 3), 77, dtype=torch.int32)
    expected, table = arena.clone(), torch.cat([table[:1], table[:1] * 0 + 10**9, table[1:]]).int()
    expected.transpose(0, 1)[[3, 1], :, 1:-2] = quantize(*groups)
    targets = scattered(ints([3, -1, 1]), rng)
    backend.kv_quantize(*caches, arena.transpose(0, 1)[..., 1:-2], scattered(table, rng), targets)
    assert torch.equal(arena, expected)


@quantizing
def test_a_constant_group_is_exact_and_one_that_is_not_finite_reads_as_nan(backend):
    keys, values = torch.randn(2, 128, 1, 16)
    keys[:, 0, 0], keys[:, 0, 1], keys[:, 0, 2], values[5] = 3.5, 0, keys[:, 0, 2] * 1e-39, -2
    keys[70, 0, 3], keys[0, 0, 4], values[9, 0, 15], values[127, 0, 0] = NAN, INF, NAN, -INF
    planes = written(backend, keys, values)
    for bits in (4, 8):
        read_keys, read_values = (side[0, :, 0] for side in dequantize(planes, 16, bits))
        assert (read_keys[:, :3] - keys[:, 0, :3]).abs().max() < 1e-37
        assert read_values[5].tolist() == [-2] * 16
        assert read_keys.isnan().sum(0).tolist() == [128 * (channel in (3, 4)) for channel in range(16)]
        assert read_values.isnan().sum(1).tolist() == [16 * (token in (9, 127)) for token in range(128)]


def plain_attention(q, planes, table, counts, cu_nodes, bits, **options):
    """tree_attention on the values that the pages stand for, with a request for each row."""
    owners = torch.searchsorted(cu_nodes[1:].contiguous(), torch.arange(len(q)), right=True)
    prefixes = torch.where(owners < len(table), 128 * counts.clamp(min=0), -1)
    caches = (side.contiguous() for side in dequantize(planes, q.shape[2], bits, torch.float32))
    batch = table[owners.clamp(max=len(table) - 1)], prefixes, torch.arange(len(q) + 1)
    return specops.tree_attention(q.float(), *caches, *batch, torch.zeros(len(q), 0).int(), **options)


@attending
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("dim", "heads", "nodes", "pages", "dtype", "options"),
    [
        (16, (1, 1), [2, 0, 1], 3, FLOATS[0], dict(softcap=2.0)),
        (80, (6, 2), [7], 2, FLOATS[2], dict(scale=0.2)),
        (144, (2, 1), [2], 1, torch.float32, {}),  # a GPU's warps take such heads in two runs
        pytest.param(64, (3, 3), [1, 2, 3, 4, 5], 20, FLOATS[0], {}, marks=large),
        pytest.param(128, (8, 2), [1, 30], 9, FLOATS[1], {}, marks=large),
        pytest.param(256, (2, 1), [1, 0, 9], 2, FLOATS[0], dict(scale=-1.0), marks=large),
    ],
)
def test_attention_is_plain_attention_on_the_dequantised_values(
    backend, bits, dim, heads, nodes, pages, dtype, options
):
    rng, rows = random.Random(dim), sum(nodes)
    planes = quantize(*torch.randn(2, pages + 1, 128, heads[1], dim) + torch.randn(dim))
    planes[pages] = -1  # NaN
    table = ints([[*rng.sample(range(pages), pages), 10**9] for _ in nodes])
    counts = ints([pages, *(rng.choice([pages, rng.randint(1, pages)]) for _ in range(rows - 2)), -3, 10**9, 1])
    q = torch.randn(rows + 2, heads[0], dim).to(dtype)
    q[rows - 1 :] = NAN
    expected = plain_attention(q.nan_to_num(), planes, table, counts, bounds(nodes), bits, **options)
    indices = (scattered(each, rng) for each in (table, counts, bounds(nodes)))
    out, lse = backend.quantized_attention(padded_rows(q, rng), planes, *indices, bits=bits, **options)
    tolerance = TOLERANCE[dtype] * (4 if "scale" in options and dtype == torch.float32 else 1)  # scores of 100
    assert out.dtype == dtype
    torch.testing.assert_close((out.float(), lse), expected, atol=tolerance, rtol=tolerance)
    assert lse[rows - 1 :].tolist() == [[value] * heads[0] for value in (-INF, 0, 0)]


def check_one_request(backend, q, planes, counts, bits):
    batch = torch.arange(len(planes))[None], ints(counts), ints([0, len(q)])
    out, lse = backend.quantized_attention(q, planes, *batch, bits=bits)
    expected, tolerance = plain_attention(q, planes, *batch, bits), TOLERANCE[q.dtype]
    torch.testing.assert_close((out.float(), lse), expected, atol=tolerance, rtol=tolerance)


@attending
@pytest.mark.parametrize(("nodes", "pages", "dim"), [(20, 11, 64), (2, 19, 48)], ids=["few splits", "many splits"])
def test_a_gpus_splits_take_several_pages_each(backend, nodes, pages, dim):
    keys, values = torch.randn(2, pages, 128, 1, dim) + torch.randn(2, pages, 1, 1, dim)
    counts = [pages - row % pages for row in range(nodes)]
    check_one_request(backend, torch.randn(nodes, 2, dim).half(), quantize(keys, values), counts, 8)


@attending
@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("bits", [4, 8])
def test_an_outlier_or_an_offset_costs_the_rest_of_its_group_no_precision(backend, bits, dtype):
    keys, values = torch.randn(2, 1, 128, 1, 16)
    keys[0, 0, 0, :8], keys[..., 8], keys[..., 9] = -300, 5, keys[..., 9] + 100
    values[..., 0], values[0, 5] = 300, 2
    q = torch.randn(4, 2, 16) * 3
    q[..., :8] = q[..., :8].abs()  # so that the outlier gets no weight
    check_one_request(backend, q.to(dtype), quantize(keys, values), [1] * 4, bits)


@attending
@pytest.mark.filterwarnings("ignore:All-NaN")  # from Triton's interpreter
def test_a_nan_in_the_keys_spoils_only_the_rows_that_see_its_page(backend):
    keys, values = torch.randn(2, 2, 128, 1, 16)
    keys[1, 7, 0, 3] = NAN
    q, batch = torch.randn(2, 1, 16).bfloat16(), (ints([[0, 1]]), ints([1, 2]), ints([0, 2]))
    out, lse = backend.quantized_attention(q, quantize(keys, values), *batch)
    assert out.isnan().sum((1, 2)).tolist() == [0, 16] and lse.isnan().flatten().tolist() == [False, True]


@attending
@pytest.mark.native
def test_a_split_that_a_row_does_not_see_adds_nothing_to_it(backend):
    if not backend.is_gpu:
        pytest.skip("the splits are a GPU's")
    keys, values = torch.randn(2, 2, 128, 1, 16)
    values[1, 7, 0, 3] = NAN
    batch = ints([[0, 1]]), ints([1, 2]), ints([0, 2])
    out, _ = backend.quantized_attention(torch.randn(2, 1, 16), quantize(keys, values), *batch)
    assert out.isnan().sum((1, 2)).tolist() == [0, 16]


@attending
@pytest.mark.parametrize(("dim", "share"), [(64, 0.297), (128, 0.281)])
def test_the_drafter_needs_under_30_percent_of_the_16_bit_bytes(backend, dim, share):
    keys, values = torch.randn(2, 1, 128, 1, dim).bfloat16()
    planes, q, batch = quantize(keys, values), torch.randn(1, 2, dim), (ints([[0]]), ints([1]), ints([0, 1]))
    upper = planes[..., : 34 * dim + 256].clone()
    assert round(upper.nbytes / (keys.nbytes + values.nbytes), 3) == share < 0.3
    out, _ = backend.quantized_attention(q, upper, *batch, bits=4)
    torch.testing.assert_close(out, plain_attention(q, planes, *batch, 4)[0], atol=2e-5, rtol=0)


@attending
def test_empty_batches_and_caches(backend):
    planes, table, q = empty_planes(0, 1, 16), torch.zeros(1, 0).int(), torch.ones(1, 1, 16)
    backend.kv_quantize(*torch.zeros(2, 0, 128, 1, 16), planes, ints([[5]]), ints([-1]))
    assert backend.quantized_attention(q[:0], planes, table, ints([]), ints([0, 0]))[0].shape == (0, 1, 16)
    out, lse = backend.quantized_attention(q, planes, table, ints([0]), ints([0, 1]))
    assert (out.abs().max().item(), lse.item()) == (0, -INF)


@attending
@pytest.mark.native
def test_a_page_past_two_billion_words(backend):
    if backend.name == "cuda":
        pytest.skip("the copy would take 8 GB")
    planes = untouched(2**31 + 1312, torch.int32).as_strided((3, 1, 1312), (2**30, 1312, 1))
    backend.kv_quantize(*torch.full((2, 1, 128, 1, 16), 3.0), planes, ints([[0]]), ints([2]))
    out, _ = backend.quantized_attention(torch.ones(1, 1, 16), planes, ints([[2]]), ints([1]), ints([0, 1]))
    torch.testing.assert_close(out, torch.full_like(out, 3))


def test_the_thread_count_does_not_change_the_bits():
    planes, usual, outs = quantize(*torch.randn(2, 3, 128, 2, 32)), torch.get_num_threads(), []
    q, batch = torch.randn(2, 4, 32), (torch.arange(50)[None] % 3, ints([50, 41]), ints([0, 2]))
    for threads in (1, 3, usual):
        torch.set_num_threads(threads)
        outs.append(specops.quantized_attention(q, planes, *batch)[0])
    assert torch.equal(outs[0], outs[1])
