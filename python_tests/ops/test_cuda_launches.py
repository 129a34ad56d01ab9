"""How the CUDA kernels fill a chip, at sizes too large to emulate: the shim records the launches and runs nothing."""

import math

import pytest
import torch

import specops
from python_tests.ops import cases
from python_tests.ops.cases import VOCABULARY, bounds, ints
from python_tests.ops.recurrent_cases import Layer, commit
from specops._library import native

SMS = 132  # an H100


def blocks(shim):
    return [math.prod(grid) for grid, _ in shim.launches()]


def verify(requests, nodes, logits=None, **options):
    rows = requests * nodes
    logits = torch.zeros(1, VOCABULARY).expand(rows, -1) if logits is None else logits
    parents = (torch.arange(nodes) - 1).clamp(max=0).repeat(requests)
    tokens = torch.arange(nodes).repeat(requests)
    return specops.verify(logits, tokens, parents, bounds([nodes] * requests), nodes, **options)


def teams(shim):
    """For each launch, how many teams it has, and how many blocks each."""
    return [(count // size, size) for count, size in zip(blocks(shim), shim.cluster_sizes(), strict=True)]


@pytest.mark.parametrize(
    ("arch", "requests", "nodes", "expected"),
    [
        (90, 1, 1, [(1, 16)]),
        (90, 1, 5, [(5, 16), (1, 1)]),  # every node at once, then a walk
        (90, 1, 64, [(1, 16)]),
        (90, 8, 64, [(8, 16)]),
        (90, 15, 64, [(15, 8)]),  # 15 clusters of 16 do not fit at once
        (90, 64, 32, [(64, 4)]),
        (90, 4096, 32, [(4096, 1)]),
        (120, 8, 64, [(8, 8)]),
        (80, 1, 64, [(64, 1), (1, 1)]),
        (80, 8, 64, [(8, 1)]),
    ],
)
def test_verify_takes_the_largest_clusters_that_run_at_once(shim, arch, requests, nodes, expected):
    shim.configure(dry_run=True, arch=arch, multiprocessors=SMS)
    verify(requests, nodes)
    assert teams(shim) == expected


@pytest.mark.parametrize(("largest", "multiprocessors"), [("1", 101), ("8", 102), ("3", 103)])
def test_the_environment_can_limit_clusters(shim, monkeypatch, largest, multiprocessors):
    monkeypatch.setenv("SPECOPS_MAX_CLUSTER", largest)
    shim.configure(dry_run=True, multiprocessors=multiprocessors)  # a new device, as it is read once for each
    if largest == "3":
        with pytest.raises(ValueError, match="SPECOPS_MAX_CLUSTER must be 1, 2, 4, 8 or 16, got 3"):
            verify(1, 1)
    else:
        verify(1, 1)
        assert teams(shim) == [(1, int(largest))]


@pytest.mark.parametrize("rule", ["token", "traversal", "kseq"])
@pytest.mark.parametrize(("requests", "nodes"), [(1, 5), (1, 1024), (64, 32)])
def test_all_of_verifys_options_take_at_most_two_kernels(shim, rule, requests, nodes):
    ones, ids = torch.ones(requests), torch.arange(requests)
    options = dict.fromkeys(["temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty"], ones)
    options |= dict.fromkeys(["seeds", "positions", "top_k", "slots", "min_tokens"], ids)
    options |= dict(stop_tokens=ids[:, None], bias_tokens=ids[:, None], bias_values=ones[:, None])
    options |= dict(drawn="with_replacement", rule=rule, draft_logits=torch.zeros(1, 9).expand(requests * nodes, -1))
    shim.configure(dry_run=True, multiprocessors=SMS)
    verify(requests, nodes, **options)
    assert len(blocks(shim)) <= 2
    assert all(size > 1 for size in shim.cluster_sizes()[: 2 if rule == "traversal" else 1])


@pytest.mark.parametrize("arch", [80, 86, 90, 120])
@pytest.mark.parametrize("op", ["verify", "draw_children", "token_logprobs", "token_stats", "verify_relaxed"])
def test_the_graph_tests_calls_launch_clusters_where_there_are_any(shim, op, arch):
    shim.configure(dry_run=True, arch=arch, multiprocessors=SMS)
    getattr(specops, op)(**cases.examples(torch.bfloat16, VOCABULARY)[op])
    assert shim.cluster_sizes()[-1] == {90: 16, 120: 8}.get(arch, 1)


@pytest.mark.parametrize("rule", ["token", "traversal"])
def test_a_stream_with_part_of_the_chip_gets_smaller_clusters(shim, rule):
    logits, outcomes = torch.randn(3, 2048), []
    keys = dict(temperature=torch.ones(1), seeds=ints([5]), positions=ints([0]))
    keys |= dict(drawn="without_replacement", draft_logits=torch.randn(3, 2048))
    for multiprocessors in (6, 1):
        shim.configure(multiprocessors=6)
        native.shim_narrow_stream(multiprocessors)
        results = *verify(1, 3, logits, rule=rule, **keys), *specops.draw_children(logits, 2)
        outcomes.append((results, shim.cluster_sizes()))
        assert native.shim_last_error() == 0  # or torch would report it at its next launch
    torch.testing.assert_close(outcomes[0][0], outcomes[1][0], rtol=0, atol=0)
    assert [sizes for _, sizes in outcomes] == [[size, size if rule == "traversal" else 1, size] for size in (4, 2)]


@pytest.mark.parametrize("on_gpu", [True, False])
def test_verify_reads_only_the_walked_rows(shim, on_gpu):
    logits = torch.zeros(4, 5, 1024)
    logits[:, :, 3] = 1
    shim.configure(enabled=on_gpu)
    with shim.forbidding([request[node] for request in logits for node in (1, 2, 4)]):
        _, path, _, _ = verify(4, 5, logits.flatten(0, 1))
    assert path.tolist() == [[0, 3, -1, -1, -1]] * 4


def test_a_whole_model_is_compacted_in_one_launch(shim):
    caches = list(cases.untouched(64 * 16 * 1024, torch.bfloat16).view(64, 1, 16, 8, 128))
    shim.configure(dry_run=True, multiprocessors=SMS)
    zeros = torch.zeros(256, 8).int()
    specops.kv_compact(caches, zeros, zeros[:, 0], zeros, zeros[:, 0])
    assert shim.launches() == [((256, 64, 1), 128)]


@pytest.mark.parametrize(
    ("kind", "count", "sizes", "grids"),
    [
        ("gdn", 36, (32, 16, 128, 128), [(2, 32, 36)]),  # Qwen3-Next
        ("mamba2", 64, (80, 1, 64, 128), [(2, 80, 54), (2, 80, 10)]),  # Mamba-2 2.7B
        ("mamba1", 24, (1, 1, 1536, 16), [(2, 12, 24)]),
        ("conv", 64, (1, 1, 5376, 3), [(2, 11, 64)]),
    ],
)
def test_a_whole_model_is_committed_in_a_launch_or_two(shim, kind, count, sizes, grids):
    layer = Layer(kind, 1, sizes, slots=1)
    states = cases.untouched(count * layer.state.numel(), torch.float32).view(count, *layer.state.shape)
    layers = [layer.changed(state=lambda _, own=own: own) for own in states]
    shim.configure(dry_run=True, multiprocessors=SMS)
    commit(specops, layers, slots=ints([0, -1]), cu_nodes=ints([0, 1, 1]), path=None, lengths=ints([1, 0]))
    assert [grid for grid, _ in shim.launches()] == grids


@pytest.mark.parametrize(("requests", "packers"), [(8, 8), (100_000, 2 * SMS)])
def test_a_tree_is_selected_in_two_launches_and_grown_or_merged_in_one(shim, requests, packers):
    zeros = torch.zeros(requests, 1).int()
    roots = zeros.float(), zeros, zeros - 1
    shim.configure(dry_run=True, multiprocessors=SMS)
    specops.tree_select(*roots, 4, batch_budget=9)
    specops.tree_grow(*roots, zeros, zeros, zeros, zeros.float(), 1)
    specops.tree_merge(*roots, *roots)
    assert blocks(shim) == [requests, packers, requests, requests]


@pytest.mark.parametrize(("requests", "packers"), [(8, 8), (70_000, 2 * SMS)])
def test_a_blocks_rows_are_made_at_once_and_only_for_depths_that_a_tree_can_reach(shim, requests, packers):
    zeros, table = torch.zeros(1, 1, 1).int().expand(requests, 15, 17), torch.zeros(1, 8)
    shim.configure(dry_run=True, multiprocessors=SMS)
    specops.block_tree(zeros[:, 0, 0], zeros, zeros.float(), 3, predecessors=table, successors=table)
    assert [grid for grid, _ in shim.launches()] == [(requests, 2, 2), (requests, 1, 1), (packers, 1, 1)]


def test_batches_past_65535_fit_the_grid(shim):
    rows = 100_000
    shim.configure(dry_run=True, multiprocessors=SMS)
    zeros, cu_nodes, cache = torch.zeros(rows, 1).int(), torch.arange(rows + 1), torch.zeros(1, 1, 1, 8)
    specops.tree_mask(zeros[:, 0], cu_nodes, 1)
    specops.kv_append(cache[0].expand(rows, 1, 8), None, cache, None, zeros, zeros[:, 0], cu_nodes)
    specops.kv_compact([cache], zeros, zeros[:, 0], zeros, zeros[:, 0])
    verify(rows, 1)
    for kind in ("mamba2", "conv"):
        commit(
            specops,
            [Layer(kind, 1, (1, 1, 1, 1))],
            slots=zeros[:, 0],
            cu_nodes=cu_nodes,
            path=None,
            lengths=zeros[:, 0],
        )
    assert [grid for grid, _ in shim.launches()] == [(1563, 1, 1), *[(rows, 1, 1)] * 5]


def test_an_empty_batch_launches_nothing(shim):
    shim.configure()
    specops.tree_mask(ints([]), ints([0]), 1)
    verify(0, 1)
    nothing = torch.zeros(0, 3).int()
    specops.draw_children(nothing.float(), 2)
    specops.token_logprobs(nothing.float(), ints([0]), nothing, nothing, ints([]), 2)
    specops.token_stats(nothing.float())
    specops.verify_relaxed(nothing.float(), ints([]), ints([]), ints([0]), 1, ints([]))
    specops.gather_path(nothing, ints([0]), nothing, ints([]))
    for kind in ("mamba2", "conv"):
        commit(specops, [Layer(kind, 0)], slots=ints([]), cu_nodes=ints([0]), path=None, lengths=ints([]))
    assert shim.launches() == []
