"""How the CUDA kernels fill a chip, at sizes too large to emulate: the shim records the launches and runs nothing."""

import math

import pytest
import torch

import specops
from python_tests.ops import cases
from python_tests.ops.cases import bounds, ints

SMS = 132  # an H100
VOCABULARY = 128256


def blocks(shim):
    return [math.prod(grid) for grid, _ in shim.launches()]


def verify(requests, nodes, logits=None):
    rows = requests * nodes
    logits = torch.zeros(1, VOCABULARY).expand(rows, -1) if logits is None else logits
    parents = (torch.arange(nodes) - 1).clamp(max=0).repeat(requests)
    return specops.verify(logits, torch.arange(nodes).repeat(requests), parents, bounds([nodes] * requests), nodes)


@pytest.mark.parametrize("nodes", [1, 2, 5, 32, 64, 132, 133, 1024])
def test_verify_uses_the_whole_chip_at_batch_1(shim, nodes):
    shim.configure(dry_run=True, multiprocessors=SMS)
    verify(1, nodes)
    assert SMS <= blocks(shim)[0] <= 2 * SMS


@pytest.mark.parametrize(("requests", "expected"), [(8, 264), (64, 256), (256, 256), (4096, 4096)])
def test_verify_launches_by_request_at_large_batches(shim, requests, expected):
    shim.configure(dry_run=True, multiprocessors=SMS)
    verify(requests, 32)
    assert blocks(shim) == [expected]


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


def test_batches_past_65535_fit_the_grid(shim):
    rows = 100_000
    shim.configure(dry_run=True, multiprocessors=SMS)
    zeros, cu_nodes, cache = torch.zeros(rows, 1).int(), torch.arange(rows + 1), torch.zeros(1, 1, 1, 8)
    specops.tree_mask(zeros[:, 0], cu_nodes, 1)
    specops.kv_append(cache[0].expand(rows, 1, 8), None, cache, None, zeros, zeros[:, 0], cu_nodes)
    specops.kv_compact([cache], zeros, zeros[:, 0], zeros, zeros[:, 0])
    verify(rows, 1)
    assert [grid for grid, _ in shim.launches()] == [(1563, 1, 1), *[(rows, 1, 1)] * 3]


def test_an_empty_batch_launches_nothing(shim):
    shim.configure()
    specops.tree_mask(ints([]), ints([0]), 1)
    verify(0, 1)
    assert shim.launches() == []
