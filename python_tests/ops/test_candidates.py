import itertools
import random

import pytest
import torch

import specops
from python_tests.ops import cases
from python_tests.ops.cases import INF, NAN, floats, ints
from specops import reference

pytestmark = pytest.mark.family("candidates")


def sources(backend, scores, parents, max_nodes, **options):
    _, _, cu_nodes, source = backend.tree_select(floats(scores), ints(parents), ints(parents), max_nodes, **options)
    return [source[begin:end].tolist() for begin, end in itertools.pairwise(cu_nodes.tolist())]


def test_nan_scores_leave_no_orphans(backend):
    results = backend.tree_select(floats([[0, NAN, -1, -2]]), ints([[5, 6, 7, 8]]), ints([[-1, 0, 1, 0]]), 3)
    assert [result.tolist() for result in results] == [[5, 8, 0], [-1, 0, 0], [0, 2], [0, 3, 0]]


def test_a_node_ranks_by_the_lowest_score_on_its_path(backend):
    assert sources(backend, [[0, -3, 5, -2, -1]], [[-1, 0, 1, 0, 3]], 4) == [[0, 1, 3, 4]]
    assert sources(backend, [[-9, -3, 5, -8]], [[-1, 0, 0, -1]], 3) == [[0, 1, 3]]


def test_ties_go_to_the_lower_request_then_the_lower_index(backend):
    scores, parents = [[0, -1, -1, -1], [NAN, 0, 0, 0], [-0.0, -1, -1, 0]], [[-1, 0, 0, 0]] * 3
    assert sources(backend, scores, parents, 3) == [[0, 1, 2], [], [0, 1, 3]]
    assert sources(backend, scores, parents, 3, batch_budget=2) == [[0, 1], [], [0, 3]]
    assert sources(backend, scores, parents, 1, batch_budget=2**62) == [[0], [], [0]]


def test_padding_may_have_any_parent(backend):
    assert sources(backend, [[0, -INF, NAN], [-INF, 0, 0]], [[-1, 7, -7], [3, 3, 3]], 3) == [[0], []]


def random_candidates(rng, requests, count, tokens=50):
    """Scores with many ties, that need not fall along a path."""
    dead = rng.choice([0, 0.02, 0.2])
    scores = -torch.randint(rng.choice([2, 9, 999]), (requests, count)) / 8
    scores[torch.rand(scores.shape) < dead] = rng.choice([NAN, -INF])
    scores[torch.rand(scores.shape) < dead] = INF
    forest = rng.random() < 0.3
    parents = ints([cases.random_parents(count, rng, forest) for _ in range(requests)]).view(requests, count)
    tensors = scores.to(rng.choice(cases.FLOATS[:2])), torch.randint(-1 if dead else 0, tokens, scores.shape), parents
    return [cases.scattered(tensor, rng) for tensor in (tensors[0], tensors[1].int(), tensors[2])]


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(12))
def test_no_other_trees_within_the_limits_are_worth_more(backend, seed):
    rng = random.Random(seed)
    parents = [cases.random_parents(7, rng) for _ in range(2)]
    chances = [[1.0], [1.0]]
    for own, above in zip(chances, parents, strict=True):
        for parent in above[1:]:
            own.append(own[parent] * rng.uniform(0.1, 1))
    max_nodes, budget = rng.randint(1, 7), rng.randint(0, 8)

    def subtrees(above):
        subsets = ([0, *rest] for size in range(max_nodes) for rest in itertools.combinations(range(1, 7), size))
        return [nodes for nodes in subsets if all(above[node] in nodes for node in nodes[1:])]

    pairs = [pair for pair in itertools.product(*map(subtrees, parents)) if sum(map(len, pair)) - 2 <= (budget or 99)]
    best = max(pairs, key=lambda pair: sum(chances[b][node] for b in range(2) for node in pair[b]))
    assert sources(backend, floats(chances).log().tolist(), parents, max_nodes, batch_budget=budget) == list(best)


SIZES = [(0, 3), (1, 1), (3, 5), (7, 40), (2, 300), (1, 600), (4, 90), (5, 17)]


def check_select(backend, seed, requests, count):
    rng = random.Random(seed)
    arguments = *random_candidates(rng, requests, count), rng.choice([1, 4, 64, min(count, 4096)])
    budget = rng.choice([0, 1, rng.randint(0, requests * min(count, arguments[3]))])
    assert_same(
        backend.tree_select(*arguments, batch_budget=budget), reference.tree_select(*arguments, batch_budget=budget)
    )


def check_grow(backend, seed, requests, count):
    rng = random.Random(seed)
    slots, k = rng.choice([1, 5, 32, 70]), rng.choice([1, 3, 10])
    rows = requests * rng.randint(1, slots)
    read, mask = torch.randint(-1, count, (requests, slots)).int(), cases.pack_bits(torch.rand(rows, slots) < 0.5)
    logprobs, children, _ = random_candidates(rng, rows, k)
    arguments = cases.scattered(read, rng), cases.spread(mask, rng), children, logprobs, rng.choice([0, 1, 10, 40])
    arguments = *random_candidates(rng, requests, count), *arguments
    assert_same(backend.tree_grow(*arguments), reference.tree_grow(*arguments))


def check_merge(backend, seed, requests, count):
    rng = random.Random(seed)
    sequences, length, tokens = rng.choice([0, 1, 9, 40]), rng.choice([1, 8]), rng.choice([1, 2, 4])
    other = random_candidates(rng, requests, sequences * length, tokens)
    if seed % 2:
        other = [tensor.unflatten(1, (sequences, length)) for tensor in other[:2]]
    arguments = *random_candidates(rng, requests, count, tokens), *other
    assert_same(backend.tree_merge(*arguments), reference.tree_merge(*arguments))


CHECKS = pytest.mark.parametrize("check", [check_select, check_grow, check_merge])


@pytest.mark.native
@CHECKS
@pytest.mark.parametrize(("requests", "count"), SIZES)
def test_random_candidates_match_the_reference(backend, check, requests, count):
    for seed in range(2 if backend.is_slow else 8):
        check(backend, seed + 8 * count, requests, count)


@pytest.mark.large
@CHECKS
@pytest.mark.parametrize(("requests", "count"), [(300, 64), (1, 60_000), (8, 611)])
def test_real_sizes_match_the_reference(backend, check, requests, count):
    for seed in range(2):
        check(backend, seed, requests, count)


@pytest.mark.native
def test_requests_too_large_for_shared_memory(backend):
    parents = (torch.arange(12_500) // 40).sub(1).clamp(min=0).repeat(2, 1)
    parents[:, 0] = -1
    tree = -torch.rand(2, 12_500), torch.randint(30, (2, 12_500)), parents
    assert_same(backend.tree_select(*tree, 50), reference.tree_select(*tree, 50))
    halves = [tensor[:, :1100] for tensor in tree] * 2
    assert_same(backend.tree_merge(*halves), reference.tree_merge(*halves))


def paths(tokens, parents):
    spelled = []
    for token, parent in zip(tokens.tolist(), parents.tolist(), strict=True):
        spelled.append((*(spelled[parent] if parent >= 0 else ()), token))
    return spelled


def test_growing_level_by_level_is_eagle_2(backend):
    """The drafter's next token depends on its last alone, so that the tree can be found again from paths."""
    table, width = torch.randn(20, 20).log_softmax(1).topk(3), 4
    level, everything = [(0.0, (7,))], [(0.0, (7,))]
    zero = ints([[0]])
    state, newest, read_paths = (zero.float(), zero + 7, zero - 1, zero, zero + 1), torch.tensor([7]), [(7,)]
    for _ in range(10):  # past one word of the mask
        *state, newest, origins = backend.tree_grow(*state, table.indices[newest], table.values[newest], width)
        children = [
            (score + float(table.values[path[-1], rank]), (*path, int(table.indices[path[-1], rank])))
            for score, path in level
            for rank in range(3)
        ]
        before, everything = level, everything + children
        level = [
            child for child in children if child in sorted(children, key=lambda child: -round(child[0], 4))[:width]
        ]
        read_paths += [path for _, path in level] + [None] * (width - len(level))
        for row, (_, path) in enumerate(level):
            assert (newest[row], before[origins[row]][1]) == (path[-1], path[:-1])
            seen = reference._shared.unpack_bits(state[4][row]).nonzero()[:, 0]
            assert [read_paths[slot] for slot in seen] == [path[: length + 1] for length in range(len(path))]
    live = state[0][0] > -INF
    assert list(itertools.compress(paths(state[1][0], state[2][0]), live)) == [path for _, path in everything]
    assert state[0][0, live].tolist() == pytest.approx([score for score, _ in everything], abs=1e-4)


def test_beams_merge_into_their_prefix_tree(backend):
    beams = ints([[[1, 2, 3], [1, 2, 4], [5, 2, -1], [1, -1, 9], [1, 2, 3]]])
    scores = floats([[[-3], [-2], [-1], [-4], [-5]]]).expand(beams.shape)
    scores, tokens, parents, places = backend.tree_merge(floats([[0]]), ints([[9]]), ints([[-1]]), scores, beams)
    assert paths(tokens[0, :7], parents[0, :7]) == [
        (9,),
        (9, 1),
        (9, 1, 2),
        (9, 1, 2, 3),
        (9, 1, 2, 4),
        (9, 5),
        (9, 5, 2),
    ]
    assert scores[0].tolist() == [0, -2, -2, -3, -2, -1, -1] + [-INF] * 9
    assert places[0].tolist() == [0, 1, 2, 3, 1, 2, 4, 5, 6, -1, 1, -1, -1, 1, 2, 3]


def test_two_trees_merge_into_the_union_of_their_paths(backend):
    rng = random.Random(0)
    trees = [(-torch.rand(1, n), torch.randint(2, (1, n)), ints([cases.random_parents(n, rng)])) for n in (40, 30)]
    for _, tokens, _ in trees:
        tokens[0, 0] = 5
    tokens, parents, cu_nodes, _ = specops.tree_select(*backend.tree_merge(*trees[0], *trees[1])[:3], 70)
    union = {path for _, tokens, parents in trees for path in paths(tokens[0], parents[0])}
    assert sorted(paths(tokens[: cu_nodes[1]], parents[: cu_nodes[1]])) == sorted(union)
    assert len(union) < 69


@pytest.mark.native
def test_bad_values_raise_on_the_cpu_and_stay_in_bounds_on_a_gpu(backend):
    wild = torch.tensor([[-1, 2, 1, 2**40, -(2**40), 0], [5, 0, 0, 0, 0, 0], [-1, 0, 0, 0, 1, 1]])
    tree = torch.zeros(3, 6), torch.arange(6).repeat(3, 1), wild
    read = wild.where(torch.arange(3)[:, None] < 2, 0)
    calls = {
        "tree_select": (*tree, 4),
        "tree_grow": (*tree, read, ints([[1]] * 18), torch.ones(18, 2).int(), torch.zeros(18, 2), 3),
        "tree_merge": (*tree, *tree),
    }
    for op, arguments in calls.items():
        if not backend.is_gpu:
            with pytest.raises(ValueError, match=r"parents\[0, 1\] must be from -1 to 0, got 2"):
                getattr(backend, op)(*arguments)
        elif op == "tree_select":
            _, _, cu_nodes, source = backend.tree_select(*arguments)
            assert source[cu_nodes[2] : cu_nodes[3]].tolist() == [0, 1, 2, 3]
        else:
            assert getattr(backend, op)(*arguments)[2][2, :6].tolist() == wild[2].tolist()
