"""Weights of 8 and 4 bits: their rounding, the ops that take them, and the attention that goes with them."""

import math
import random
import re

import pytest
import torch

import specops
from python_tests.ops import cases
from python_tests.ops.cases import FLOATS, INF, NAN, ints, same_bits
from specops import _library, reference
from specops._library import ops
from specops.reference import dequantize_weight

pytestmark = [pytest.mark.family("quantize_weight"), pytest.mark.native]
each_width = pytest.mark.parametrize("bits", [8, 4])


@pytest.fixture(params=["dots", "no dots"])
def kernel(request, backend):
    """AVX-512 and NEON have a second kernel, for CPUs without a dot product of bytes."""
    _library.native.specops_allow_byte_dots(request.param == "dots")
    yield backend
    _library.native.specops_allow_byte_dots(True)


@pytest.fixture
def threads():
    usual = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(usual)


def quantized(outputs, inputs, bits):
    return specops.quantize_weight(torch.randn(outputs, inputs) / max(inputs, 1) ** 0.5, bits)


def errors(rounded, weight, importance=1):
    """Each row's weighted squared error."""
    return ((dequantize_weight(rounded)[:, : weight.shape[1]].double() - weight).square() * importance).sum(1)


@each_width
def test_the_layout_is_the_documented_one(backend, bits):
    half = 2 ** (bits - 1)
    codes = torch.randint(-half, half, (19, 64))
    scales = torch.tensor([0.5, -4.0]).repeat_interleave(32)
    expected = bytearray()
    for panel in codes.split(16):
        for group, scale in enumerate([b"\x00\x3f", b"\x80\xc0"]):
            expected += scale * len(panel)
            for step in panel[:, 32 * group :][:, :32].split(32 // bits, 1):
                words = step % 256 if bits == 8 else step[:, :4] + 8 + 16 * (step[:, 4:] + 8)
                expected += bytes(words.flatten().tolist())
    expected = torch.frombuffer(expected, dtype=torch.int8).view(19, 2, -1)
    assert torch.equal(dequantize_weight(expected), codes * scales)
    assert torch.equal(backend.linear(127 * torch.eye(64), expected).T, 127 * codes * scales)


@each_width
@pytest.mark.parametrize("dtype", FLOATS)
def test_rounding_matches_the_reference(backend, bits, dtype):
    rng = random.Random(bits)
    for outputs, inputs in [(0, 5), (5, 0), (1, 1), (16, 32), (21, 45), (75, 450)]:
        weight = cases.padded_rows((torch.randn(outputs, inputs) * torch.randn(outputs, 1).exp()).to(dtype), rng)
        importance = cases.spread(torch.randn(inputs).exp(), rng) if outputs % 2 else None
        ours, theirs = (each.quantize_weight(weight, bits, importance) for each in (backend, reference))
        assert ours.shape == theirs.shape and (ours != theirs).sum() <= 0.01 * ours.numel()  # scales may tie
        costs = 1 if importance is None else importance
        torch.testing.assert_close(errors(ours, weight, costs), errors(theirs, weight, costs), rtol=1e-4, atol=0)


@each_width
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_the_search_beats_rounding_to_nearest_at_any_size(backend, bits, size):
    weight, importance, half = torch.randn(256, 32) * size, torch.randn(32).mul(2).exp(), 2 ** (bits - 1)
    scales = weight.gather(1, weight.abs().argmax(1, keepdim=True)).double() / -half
    nearest = ((weight / scales).round().clamp(max=half - 1) * scales - weight).square()
    assert errors(backend.quantize_weight(weight, bits), weight).sum() < 0.95 * nearest.sum()
    plain, weighted = (
        errors(backend.quantize_weight(weight, bits, each), weight, importance) for each in (None, importance)
    )
    assert weighted.sum() < 0.92 * plain.sum()


@each_width
def test_every_tile_shape_matches_the_reference(kernel, bits):
    rng = random.Random(0)
    for rows in [*range(15), 65, 259]:
        edges = rng.choice([0, 1, 32, 45, 130, 200]), rng.choice([0, 1, 16, 31, 48, 97])
        for inputs, outputs in [edges, (rng.randint(33, 100), rng.randint(20, 140))]:
            bias = rng.choice([None, cases.spread(torch.randn(outputs).to(rng.choice(FLOATS)), rng)])
            arguments = cases.padded_rows(torch.randn(rows, inputs), rng), quantized(outputs, inputs, bits), bias
            torch.testing.assert_close(kernel.linear(*arguments), reference.linear(*arguments), atol=2e-5, rtol=1e-5)


@each_width
def test_the_largest_codes_do_not_overflow(kernel, bits):
    weight = torch.tensor([[0], [0x7F], [-0x80], [-1]], dtype=torch.int8).repeat(1, 32 + 64 * bits)  # a panel of each
    weight[:, :32] = torch.ones(16).bfloat16().view(torch.int8)
    x, weight = torch.tensor([[127.0], [-127.0]]).repeat(1, 32), weight.view(64, 1, -1)
    assert torch.equal(kernel.linear(x, weight), x @ dequantize_weight(weight).T)


@each_width
def test_a_rows_bits_depend_on_that_row_alone(kernel, bits, threads):
    x, weight = torch.randn(270, 300) * torch.randn(270, 1).exp(), quantized(501, 300, bits)
    x[7] = NAN
    threads(1)
    alone = torch.stack([kernel.linear(row, weight) for row in x])
    for count, rows in zip([1, 2, 3] * 5, [*range(2, 14), 33, 64, 270], strict=True):
        threads(count)
        chosen = torch.randperm(270)[:rows]
        assert same_bits(kernel.linear(x[chosen], weight).nan_to_num(), alone[chosen].nan_to_num())
    assert same_bits(kernel.linear(x[:5], weight[32:]), alone[:5, 32:].contiguous())


@each_width
def test_zeros_stay_zeros_and_what_is_not_finite_stays_in_its_row_or_column(kernel, bits):
    x, weight = torch.randn(5, 37), torch.randn(19, 37)
    x[0], x[1, 36], x[2, 3], x[3], weight[0], weight[8, 35], weight[17, 1] = 0, NAN, -INF, 1e-44, 0, INF, NAN
    weight[1] = 1e-42
    result = kernel.linear(x, kernel.quantize_weight(weight, bits))
    expected = torch.zeros(5, 19, dtype=torch.bool)
    expected[1:3] = expected[:, 8] = expected[:, 17] = True
    assert torch.equal(~result.isfinite(), expected)
    assert not result.nan_to_num()[[0, 3]].any() and not result.nan_to_num()[:, :2].any()


@each_width
@pytest.mark.parametrize("queries", [1, 7, 100])
def test_a_heads_best_tokens(kernel, bits, queries):
    hidden, weight = torch.randn(queries, 70).bfloat16(), quantized(301, 70, bits)
    allowed = torch.randint(-(2**31), 2**31, (queries, 10), dtype=torch.int32)
    for options in [
        {},
        dict(rows=torch.randperm(301)[:90], bias=torch.randn(301), scale=torch.rand(301)),
        dict(rows=torch.randperm(301)[:200].sort().values, allowed=allowed),
        dict(rows=torch.stack([torch.randperm(302)[:40] - 1 for _ in hidden])),
    ][:: 1 if queries < 100 else 2]:
        found, expected = (each.lm_head_topk(hidden, weight, 5, **options) for each in (kernel, reference))
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


def test_a_layers_projections_may_each_have_their_own_width(backend):
    x, norm, cos = torch.randn(5, 40), torch.ones(40), torch.ones(5, 4)
    normed = ops._before_attention(x, cos, 0 * cos, norm, 1e-6, *[torch.eye(40)] * 3, *[None] * 5)[0].flatten(1)
    for widths in [(4, 4, 4), (8, 32, 4)]:
        sizes = zip((36, 20, 4), widths, strict=True)
        weights = [quantized(outputs, 40, bits) if bits < 32 else torch.randn(outputs, 40) for outputs, bits in sizes]
        biases = [torch.randn(len(weight)) for weight in weights]
        found = ops._before_attention(x, cos, 0 * cos, norm, 1e-6, *weights, *biases, None, None)
        for part, weight, bias in zip(found, weights, biases, strict=True):
            assert torch.equal(part.flatten(1), specops.linear(normed, weight, bias))


@pytest.mark.parametrize("options", [{}, dict(window=70, softcap=30.0), dict(sinks=torch.ones(6), scale=3.0)], ids=str)
def test_invariant_attention_gives_a_node_the_bits_of_its_path(backend, options):
    prefix, parents = 530, cases.random_parents(60, random.Random(1))
    q, (keys, values) = torch.randn(60, 6, 64), torch.randn(2, prefix + 60, 2, 64)

    def attend(op, nodes, seen, mask=None):
        caches = keys[None, seen], values[None, seen]
        return op(
            q[nodes], *caches, ints([[0]]), ints([len(seen) - len(nodes)]), ints([0, len(nodes)]), mask, **options
        )

    tree = [*range(60)], [*range(prefix + 60)], specops.tree_mask(ints(parents), ints([0, 60]), 60)[0]
    out, lse = attend(ops._invariant_attention, *tree)
    torch.testing.assert_close((out, lse), attend(reference.tree_attention, *tree), atol=1e-4, rtol=1e-4)
    for node in range(0, 60, 3):
        path = [node]
        while parents[path[0]] >= 0:
            path.insert(0, parents[path[0]])
        for nodes in (path, path[-1:]):
            alone, _ = attend(ops._invariant_attention, nodes, [*range(prefix), *(prefix + at for at in path)])
            assert torch.equal(alone, out[nodes])


@pytest.mark.parametrize(
    ("dim", "dtype", "cached"),
    [
        *((dim, torch.float32, cached) for dim in (64, 24, 20) for cached in (torch.float32, torch.bfloat16)),
        (64, torch.bfloat16, torch.bfloat16),
    ],
)
def test_invariant_attention_has_the_same_bits_in_every_tile_shape(backend, threads, dim, dtype, cached):
    q, caches = 3 * torch.randn(40, 5, dim).to(dtype), torch.randn(2, 1, 150, 5, dim).to(cached)

    def last(rows):
        return ops._invariant_attention(q[-rows:], *caches, ints([[0]]), ints([150 - rows]), ints([0, rows]))

    together = last(40)
    for rows in range(1, 18):
        threads(1 + rows % 3)
        assert all(same_bits(few, many[-rows:]) for few, many in zip(last(rows), together, strict=True))


ROUNDED = torch.zeros(7, 2, 18, dtype=torch.int8)


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("quantize_weight", (torch.ones(3, 4), 5), "bits must be 8 or 4, got 5"),
        ("quantize_weight", (torch.ones(3, 4).T, 4), "weight must have a last stride of 1, got 4"),
        (
            "quantize_weight",
            (torch.ones(3, 2), 4, torch.tensor([1, math.nan])),
            "importance must be finite and above 0",
        ),
        ("quantize_weight", (torch.ones(3, 2), 4, torch.tensor([1.0, 0])), "importance must be finite and above 0"),
        ("linear", (torch.ones(65), ROUNDED), "weight must have shape [N, ceil(K / 32)=3, bytes], got [7, 2, 18]"),
        ("linear", (torch.ones(64), ROUNDED[..., :17]), "weight must have 34 or 18 bytes a group"),
        ("linear", (torch.ones(64), ROUNDED[::2]), "weight must be contiguous"),
        ("lm_head_topk", (torch.ones(1, 32), ROUNDED, 1), "weight must have shape [N, ceil(K / 32)=1, bytes]"),
    ],
)
def test_a_refusal_names_its_cause(op, arguments, message):
    for door in (specops, reference):
        with pytest.raises(ValueError, match="^" + re.escape(f"specops.{op}: {message}")):
            getattr(door, op)(*arguments)


def test_the_fake_kernels_take_a_quantised_weight():
    x, weight = torch.randn(3, 40), quantized(21, 40, 4)
    torch.library.opcheck(ops.linear.default, (x, weight))
    torch.library.opcheck(ops.lm_head_topk.default, (x, weight, 2))
