"""The translations between the engines' formats and ours. `python_tests/adapters` and `make peers` have more."""

import pytest
import torch

from python_tests.adapters import sglang_cases
from python_tests.adapters.test_sglang import ancestry, links_of
from python_tests.ops.cases import ints
from specops._library import ops
from specops.adapters import sglang

pytestmark = [pytest.mark.family("engines"), pytest.mark.native]


def on(backend, function):
    return backend._bound("engines", function)


@pytest.mark.parametrize(("mode", "nodes"), [(0, 9), (0, 150), (1, 150), (2, 8), (2, 32)])
def test_sglangs_trees_go_there_and_back(backend, mode, nodes):
    trees = sglang_cases.random_trees(3, 40 if nodes < 10 else 2, nodes)
    mask, positions, *links = sglang_cases.build(
        trees, mode, torch.uint8, on(backend, sglang.build_tree_kernel_efficient)
    )
    seen = torch.stack([ancestry(parents) for parents in trees.parents.tolist()])
    if mode == 2:
        mask = (mask[:, None] >> torch.arange(8) & 1).flatten()
    prefixes = (trees.prefix_lens * (mode == 0)).tolist()
    rows = [torch.nn.functional.pad(own, (prefix, 0), value=True) for own, prefix in zip(seen, prefixes, strict=True)]
    expected = torch.cat([each.flatten() for each in rows])
    assert torch.equal(mask[: len(expected)].bool(), expected) and (mask[len(expected) :] == (mode != 2)).all()
    assert torch.equal(positions, (trees.prefix_lens[:, None] + seen.sum(2) - 1).flatten())
    assert all(map(torch.equal, links, links_of(trees.parents)))
    parents, cu_nodes = on(backend, ops._from_siblings)(*links[1:])
    assert parents.tolist() == trees.parents.flatten().tolist() and (cu_nodes.diff() == nodes).all()


def test_each_of_sglangs_requests_gets_a_token(backend):
    verified = ints([[4, 5, -1], [-1] * 3]), ints([[0, 2, -1], [-1] * 3]), ints([2, 0])
    predict, accept_index, accept_lens = on(backend, ops._sglang_results)(*verified, 4).split([8, 6, 2])
    assert predict.tolist() == [4, 0, 5, 0, 0, 0, 0, 0]
    assert accept_index.tolist() == [0, 2, -1, 4, -1, -1] and accept_lens.tolist() == [2, 1]


def test_vllms_chains_go_there_and_back(backend):
    parents, positions = on(backend, ops._vllm_chains)(ints([0, 200, 200, 201]), torch.arange(201) + 7)
    assert parents.tolist() == [*range(-1, 199), -1] and positions.tolist() == [7, 0, 207]
    results = on(backend, ops._vllm_results)(ints([[4, 5], [3, -1], [-1, -1]]), ints([2, 1, 0]), ints([0, -1, 0]))
    assert [each.tolist() for each in results] == [[[4, 5], [3, 0], [0, 0]], [2, 2, 0]]


@pytest.mark.parametrize("mode", [0, 1, 2])
def test_wild_values_stay_in_bounds(backend, mode):
    def wild(*shape):
        return torch.where(torch.rand(shape) < 0.8, torch.randint(-3, 14, shape), torch.randint(-(2**62), 2**62, shape))

    arguments = sglang_cases.builder_arguments(sglang_cases.random_trees(0, 9, 12), mode, torch.uint8)
    for name in ("parent_list", "selected_index", *["verified_seq_len"] * backend.is_gpu):  # a CPU refuses those
        arguments[name] = wild(*arguments[name].shape)
    on(backend, sglang.build_tree_kernel_efficient)(**arguments)
    parents, _ = on(backend, ops._from_siblings)(wild(9, 12), wild(9, 12))
    assert all(each.min() >= -1 and each.max() < 12 for each in (parents, arguments["retrive_next_sibling"]))
    rows = on(backend, ops._sglang_results)(wild(9, 4), wild(9, 4), wild(9), 12)[108:144].view(9, 4)
    assert (rows // 12 == torch.arange(9)[:, None])[rows != -1].all()
    on(backend, ops._vllm_chains)(wild(9), wild(12))
