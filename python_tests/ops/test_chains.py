"""Prefill chunks beside trees: a flagged request gives what it would alone, with no mask or path."""

import itertools
import random

import pytest
import torch

import specops
from python_tests.ops import cases
from python_tests.ops.cases import bounds, ints, spread
from python_tests.ops.recurrent_cases import KINDS, RECURRENCES, Layer, assert_near, commit, paths_of, trees_of

TREE = [-1, 0, 0, 1, 2]
COUNTS, FLAGS = [5, 37, 0, 5, 3], [0, 1, 1, 0, 1]  # one chain is longer than the mask is wide
ROWS = sum(COUNTS) + 2
IS_CHAIN = torch.tensor([*FLAGS, 0]).bool().repeat_interleave(torch.tensor([*COUNTS, 2]))
SIZES = (1, 1, 16, 19)


def flags(dtype=torch.bool):
    return spread(ints(FLAGS) * (256 if dtype == torch.int64 else 1), random.Random(0)).to(dtype)


def mask_with_junk():
    """The trees' bits. The chains' rows hold patterns that no tree has."""
    mask = trees_of([[-1] * count if flag else TREE for count, flag in zip(COUNTS, FLAGS, strict=True)], None, 2, 5)[
        "mask"
    ]
    return mask.masked_fill(IS_CHAIN[:, None], 0x7FFF0002)


def in_two_calls(run, slots):
    """`run(slots, flagged)` with first the trees and then the chains as padding."""
    return [run(slots.masked_fill(flags() != flagged, -1), flagged) for flagged in (False, True)]


@pytest.mark.family("tree_mask")
@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.int64])
def test_depths_count_up_a_chain_of_any_length(backend, dtype):
    parents = ints([*TREE, *[99] * 37, *TREE, 99, 99, 99, 99, 99])
    mask, depth = backend.tree_mask(parents, bounds(COUNTS), 5, chain=flags(dtype))
    assert depth.tolist() == [0, 1, 1, 2, 2, *range(37), 0, 1, 1, 2, 2, 0, 1, 2, 0, 0]
    assert mask.flatten().tolist() == [1, 3, 5, 11, 21, *[0] * 37, 1, 3, 5, 11, 21, 0, 0, 0, 0, 0]


@pytest.mark.family("tree_attention")
@pytest.mark.parametrize(("window", "dtype"), [(0, torch.bool), (9, torch.int64)])
def test_attention(backend, window, dtype):
    batch = cases.paged_batch(COUNTS, [40, 3, 0, 0, 70], 4, random.Random(0), padding=2)
    q, caches, mask = (
        torch.randn(ROWS, 2, 16),
        cases.nan_caches("hnd", batch.pages, 4, 1, 16, 16, torch.float32),
        mask_with_junk(),
    )
    for cache in caches:
        batch.fill(cache)

    def alone(prefix_lens, flagged):
        paged = batch.block_table, prefix_lens, batch.cu_nodes
        return specops.reference.tree_attention(q, *caches, *paged, None if flagged else mask, window=window)

    expected = tuple(map(torch.add, *in_two_calls(alone, batch.prefix_lens)))
    results = backend.tree_attention(q, *caches, *batch.arguments, mask, window=window, chain=flags(dtype))
    torch.testing.assert_close(results, expected)


@pytest.mark.family("tree_attention")
@pytest.mark.native
def test_a_chain_past_its_pages_raises_on_the_cpu(backend):
    arguments = (
        torch.ones(5, 1, 1),
        *torch.ones(2, 1, 4, 1, 1),
        ints([[0]]),
        ints([0]),
        ints([0, 5]),
        torch.ones(5, 1).int(),
    )
    if backend.is_gpu:
        assert backend.unchecked("tree_attention", *arguments, chain=ints([1]))[0].eq(1).all()
    else:
        with pytest.raises(ValueError, match="request 0"):
            backend.tree_attention(*arguments, chain=ints([1]))


@pytest.mark.family("tree_attention")
@pytest.mark.large
def test_a_chunk_may_be_longer_than_any_tree(backend):
    parents, cu_nodes, chain = ints([-1, 0, 0, *[0] * 5000]), ints([0, 3, 5003]), ints([0, 1])
    mask, _ = specops.tree_mask(parents, cu_nodes, 3, chain=chain)
    cache = torch.arange(5000.0).view(1, -1, 1, 1)
    out, _ = backend.tree_attention(
        torch.zeros(5003, 1, 1), cache, cache, ints([[0], [0]]), ints([0, 0]), cu_nodes, mask, chain=chain
    )
    torch.testing.assert_close(
        out.flatten(), torch.cat([torch.tensor([0, 0.5, 1]), torch.arange(5000) / 2]), rtol=1e-4, atol=0
    )


SLOTS = ints([4, 2, 3, 0, 1])


@pytest.mark.family("ssm_tree_scan")
@pytest.mark.parametrize(("kind", "newest"), [*itertools.product(KINDS, [0]), ("gdn", 4), ("conv", 4)])
def test_scans(backend, kind, newest):
    layer, batch, mask = (
        Layer(kind, ROWS, SIZES, slots=5),
        dict(cu_nodes=bounds(COUNTS), newest=newest),
        mask_with_junk(),
    )
    parts = in_two_calls(
        lambda slots, flagged: layer.expected(slots=slots, mask=None if flagged else mask, **batch), SLOTS
    )
    assert_near(layer.scan(backend, slots=SLOTS, mask=mask, chain=flags(), **batch), sum(parts), torch.float32)


def runs():
    """The chains' paths are junk, and narrower than their lengths."""
    return dict(path=paths_of([[0, 2, 4], [99], [], [0, 1], [-5]])["path"], lengths=ints([3, 36, 0, 2, 3]))


def committed_alone(layer):
    layer = layer.changed()
    in_two_calls(
        lambda slots, flagged: commit(
            specops.reference,
            [layer],
            slots=slots,
            cu_nodes=bounds(COUNTS),
            **runs() | ({"path": None} if flagged else {}),
        ),
        SLOTS,
    )
    return layer.state


@pytest.mark.family("ssm_commit")
@pytest.mark.parametrize("kind", KINDS)
def test_commits(backend, kind):
    layer = Layer(kind, ROWS, SIZES, slots=5)
    expected = committed_alone(layer)
    commit(backend, [layer], slots=SLOTS, cu_nodes=bounds(COUNTS), **runs(), chain=flags())
    assert_near(layer.state, expected, torch.float32)


@pytest.mark.family("ssm_commit_scan")
@pytest.mark.parametrize("kind", RECURRENCES[1:3])
def test_a_request_may_change_kind_between_two_steps(backend, kind):
    last, layer = Layer(kind, ROWS, SIZES, slots=5), Layer(kind, 15, SIZES)
    layer.fixed, layer.state = last.fixed, committed_alone(last)
    batch = trees_of([[-1, 0, 0]] * 5, SLOTS.tolist()) | dict(chain=ints([1, 0, 0, 0, 1]))
    expected, state = layer.expected(**batch), layer.state
    layer.state = last.state
    arguments = layer.fused_arguments(last, **batch, **runs(), last_starts=bounds(COUNTS)[:-1], last_chain=flags())
    assert_near(getattr(backend, f"{layer.family}_commit_scan")(**arguments), expected, torch.float32)
    assert_near(layer.state, state, torch.float32)


@pytest.mark.family("verify")
@pytest.mark.parametrize("drawn", [None, "token", "traversal"])
@pytest.mark.parametrize("long", [37, 5000])
def test_verify_samples_a_chunks_last_row_as_a_lone_root(backend, drawn, long):
    counts = [5, long, 0, 5, 3]
    cu_nodes, rows = bounds(counts), sum(counts)
    is_read = torch.ones(rows, dtype=torch.bool)
    is_read[5 : 4 + long] = is_read[-3:-1] = False
    logits = torch.randn(rows, 3).masked_fill(~is_read[:, None], torch.nan)
    tokens, parents = torch.randint(3, (rows,)), torch.cat([ints(TREE), ints([99] * long), ints(TREE), ints([-7] * 3)])
    skipped = ints([0, long - 1, 0, 0, 2])
    for seed in range(4):
        options = dict(temperature=torch.ones(5), seeds=torch.arange(5) + 5 * seed, frequency_penalty=torch.ones(5))
        if drawn:
            options |= dict(drawn="with_replacement", rule=drawn, draft_probs=torch.rand(5, 5, 3))
        prefixes = ints([4, 9, 0, 2, 7])
        found = backend.verify(logits, tokens, parents, cu_nodes, 3, positions=prefixes, chain=flags(), **options)
        alone = logits[is_read], tokens[is_read], ints([*TREE, -1, *TREE, -1]), bounds([5, 1, 0, 5, 1]), 3
        emitted, path, *others = specops.verify(*alone, positions=prefixes + skipped, **options)
        path[:, 0] += skipped.int()
        torch.testing.assert_close(found, (emitted, path, *others), rtol=0, atol=0)
        assert found[2][[1, 2, 4]].tolist() == [1, 0, 1]


@pytest.mark.family("kv_compact")
def test_compaction_leaves_a_chunk_where_it_is(backend):
    cache, paths = torch.arange(8.0).view(2, 4, 1), (ints([[0, 2], [3, -1]]), ints([2, 1]))
    backend.kv_compact([cache], ints([[0], [1]]), ints([0, 0]), *paths, chain=torch.tensor([False, True]))
    assert cache.flatten().tolist() == [0, 2, 2, 3, 4, 5, 6, 7]
