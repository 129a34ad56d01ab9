import random

import pytest
import torch

from python_tests.ops.cases import bounds, ints, random_parents, scattered
from specops import reference

pytestmark = pytest.mark.family("tree_mask")


def test_a_cycle_does_not_hang_the_walk(backend):
    mask, depth = backend.tree_mask(ints([-1, 2, 1, 0]), ints([0, 4]), 4)
    assert depth.tolist() == [0, -1, -1, 1]
    assert mask.tolist() == [[1], [0], [0], [9]]


def test_every_mask_word_is_filled(backend):
    mask, depth = backend.tree_mask(torch.arange(33) - 1, ints([0, 33]), 33)
    assert mask[-1].tolist() == [-1, 1]
    assert depth.tolist() == list(range(33))


def test_nodes_past_max_nodes_and_padding_are_empty(backend):
    mask, depth = backend.tree_mask(ints([-1, 0, 1, -1, 77]), ints([0, 3, 3, 4]), 2)
    assert mask.tolist() == [[1], [3], [0], [1], [0]]
    assert depth.tolist() == [0, 1, -1, 0, 0]


def test_a_parent_is_not_read_modulo_32_bits(backend):
    _, depth = backend.tree_mask(ints([-1, 2**32, -(2**32) - 1], torch.int64), ints([0, 3]), 3)
    assert depth.tolist() == [0, -1, -1]


@pytest.mark.parametrize("cu_nodes", [[0], [0, 0]])
def test_an_empty_batch(backend, cu_nodes):
    mask, depth = backend.tree_mask(ints([]), ints(cu_nodes), 40)
    assert (mask.shape, depth.shape, mask.dtype, depth.dtype) == ((0, 2), (0,), torch.int32, torch.int32)


@pytest.mark.native
@pytest.mark.parametrize("seed", range(12))
def test_random_forests_match_the_reference(backend, seed):
    rng = random.Random(seed)
    counts = [rng.choice([0, 1, 5, 33, 70, 600 if seed == 0 else 9]) for _ in range(6)]
    parents = [parent for count in counts for parent in random_parents(count, rng, forest=True)] + [5, -9]
    for _ in range(seed % 3):
        parents[rng.randrange(len(parents))] = rng.randint(-3, 80)
    arguments = scattered(ints(parents), rng), scattered(bounds(counts), rng), rng.choice([max(counts), 40, 1000])
    torch.testing.assert_close(backend.tree_mask(*arguments), reference.tree_mask(*arguments))


@pytest.mark.native
@pytest.mark.parametrize("cu_nodes", [[0, 9], [0, 3, 1], [1, 4], [0, -5, 4], [0, 2**31 - 1, 4]])
def test_bad_bounds_flag_their_rows(backend, cu_nodes):
    arguments = ints([-1, 0, 1, 2]), ints(cu_nodes), 4
    torch.testing.assert_close(backend.tree_mask(*arguments), reference.tree_mask(*arguments))


@pytest.mark.large
def test_the_largest_trees(backend):
    mask, depth = backend.tree_mask((torch.arange(4096) - 1).repeat(3), bounds([4096] * 3), 4096)
    assert torch.equal(depth, torch.arange(4096).int().repeat(3))
    assert (mask[-1] == -1).all()
    assert mask[4096 + 64].tolist() == [-1, -1, 1] + [0] * 125
