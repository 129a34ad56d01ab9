import functools
import random

import pytest
import torch

import specops
from python_tests.ops.cases import FLOATS, INF, NAN, bounds, floats, ints, random_parents, same_bits, untouched
from python_tests.ops.recurrent_cases import (
    KINDS,
    RECURRENCES,
    Layer,
    RandomBatch,
    assert_near,
    commit,
    path_to,
    paths_of,
    trees_of,
    unit_layer,
)

pytestmark = pytest.mark.family("ssm_tree_scan")
F32, BF16, F16 = FLOATS


def check(backend, layer, **batch):
    before = layer.state.clone()
    out = layer.scan(backend, **batch)
    assert out.isfinite().all()
    assert_near(out, layer.expected(**batch), layer.nodes["v" if layer.family == "delta" else "x"].dtype)
    assert same_bits(layer.state, before)
    return out


def chain(count, slot=0):
    return dict(slots=ints([slot]), cu_nodes=ints([0, count]))


# The most nodes, whether they are chains, the sizes, the activations' type, the state's, and `newest`.
RANDOM = [
    (7, False, (4, 2, 5, 3), F32, F32, 0),
    (32, False, (1, 1, 70, 20), BF16, F32, 0),
    (41, False, (2, 1, 16, 32), F16, F16, 3),
    (51, True, (1, 1, 32, 17), F32, BF16, 0),
    (19, True, (2, 2, 3, 15), BF16, F16, 2),
    pytest.param(70, False, (6, 3, 144, 128), BF16, BF16, 0, marks=pytest.mark.large),
    pytest.param(300, False, (4, 2, 65, 18), F32, F32, 280, marks=pytest.mark.large),
    pytest.param(130, True, (2, 1, 600, 256), F16, F32, 0, marks=pytest.mark.large),
]
random_cases = pytest.mark.parametrize(("most", "chains", "sizes", "dtype", "stored", "newest"), RANDOM)


@pytest.mark.parametrize("kind", KINDS)
@random_cases
def test_random_batches(backend, kind, most, chains, sizes, dtype, stored, newest):
    rng = random.Random(f"{kind}{most}")
    batch = RandomBatch(rng, most, chains)
    layer = Layer(kind, batch.rows, sizes, dtype, stored, slots=12, options=most not in (19, 32))
    check(backend, batch.poison(layer).scramble(rng), **batch.trees, newest=newest)


@pytest.mark.parametrize("kind", RECURRENCES)
@random_cases
def test_random_fused_steps_are_a_commit_and_a_scan(backend, kind, most, chains, sizes, dtype, stored, newest):
    rng = random.Random(f"{kind}{most}")
    earlier, batch = (
        RandomBatch(rng, min(most, 20), chains),
        RandomBatch(rng, min(most, 34) if most < 70 else most, chains),
    )
    last = earlier.poison(Layer(kind, earlier.rows, sizes, dtype, stored, slots=12), committing=True).scramble(rng)
    layer = Layer(kind, batch.rows, sizes, dtype)
    layer.state, layer.fixed, expected = last.state, last.fixed, last.changed()
    runs, shared = earlier.runs(), {name: earlier.trees[name] for name in ("slots", "fresh")}
    commit(specops.reference, [expected], **shared, **runs, cu_nodes=earlier.trees["cu_nodes"])
    trees = batch.trees | shared | dict(newest=newest)
    fused = getattr(backend, f"{layer.family}_commit_scan")
    out = fused(**layer.fused_arguments(last, **trees, **runs, last_starts=earlier.trees["cu_nodes"][:-1]))
    assert_near(layer.state, expected.state, stored)
    assert out.isfinite().all()
    assert_near(out, layer.expected(**trees | dict(fresh=None)), dtype)


@pytest.mark.large
@pytest.mark.parametrize("kind", ["mamba2", "gdn", "kda"])
@pytest.mark.parametrize("most", [1, 2, 4, 7, 12, 25])
def test_small_trees_on_a_dense_float32_state(backend, kind, most):
    """A CPU reads this layout where it lies."""
    batch = RandomBatch(random.Random(most), most)
    layer, last = (Layer(kind, batch.rows, (4, 2, 68, 48), slots=12) for _ in range(2))
    check(backend, batch.poison(layer.changed()), **batch.trees, newest=most % 3)
    last.state, last.fixed, runs = layer.state.clone(), layer.fixed, batch.runs()
    commit(specops.reference, [last], **{name: batch.trees[name] for name in ("slots", "fresh", "cu_nodes")}, **runs)
    arguments = layer.fused_arguments(last, **batch.trees, **runs, last_starts=batch.trees["cu_nodes"][:-1])
    out = getattr(backend, f"{layer.family}_commit_scan")(**arguments)
    assert_near(layer.state, last.state, F32)
    assert_near(out, layer.expected(**batch.trees | dict(fresh=None)), F32)


@pytest.mark.parametrize("kind", ["mamba2", "gdn"])
def test_a_fused_step_follows_a_batch_that_changed(backend, kind):
    last, layer = Layer(kind, 7), Layer(kind, 3)
    layer.state, layer.fixed, expected = last.state, last.fixed, last.changed()
    commit(specops.reference, [expected], slots=ints([0, 1]), cu_nodes=ints([0, 3, 7]), **paths_of([[0, 2], [0, 1, 3]]))
    # The two swap places, the first has no further nodes, and a new one joins.
    trees = trees_of([[-1, 0], [-1], []], [1, 2, 0])
    runs = paths_of([[0, 1, 3], [], [0, 2]]) | dict(last_starts=ints([3, -1, 0]))
    out = getattr(backend, f"{layer.family}_commit_scan")(**layer.fused_arguments(last, **trees, **runs))
    assert_near(layer.state, expected.state, F32)
    assert_near(out, layer.expected(**trees), F32)


@pytest.mark.parametrize("kind", KINDS)
def test_every_node_is_the_end_of_its_own_chain(backend, kind):
    parents = random_parents(37, random.Random(3), forest=True)
    layer = Layer(kind, 37, (1, 1, 8, 19))
    out = layer.scan(backend, **trees_of([parents]))
    for node in range(37):
        path = path_to(parents, node)
        alone = layer.changed(nodes=lambda tensor, path=path: tensor[path]).expected(**chain(len(path)))
        torch.testing.assert_close(out[node], alone[-1], rtol=1e-4, atol=1e-5)


SHAPES = {
    "bush": lambda i: (i - 1) // 4,
    "chain": lambda i: i - 1,
    "two combs": lambda i: max(i - 4, -1) if i % 4 < 2 else i - 2,
    "prefill": None,
}


@functools.cache
def long_case(kind, shape, count):
    """The reference takes seconds, so the back ends share its answer."""
    layer, batch = Layer(kind, count, (1, 1, 16, 19)), chain(count)
    if SHAPES[shape]:
        batch["mask"], _ = specops.tree_mask(ints([SHAPES[shape](i) for i in range(count)]), batch["cu_nodes"], count)
    return layer, batch, layer.expected(**batch)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("shape", "count"),
    [("bush", 100), ("two combs", 66)]
    + [pytest.param(shape, 4096 if SHAPES[shape] else 4500, marks=pytest.mark.large) for shape in SHAPES],
)
def test_many_tiles(backend, kind, shape, count):
    layer, batch, expected = long_case(kind, shape, count)
    assert_near(layer.scan(backend, **batch), expected, F32)


@pytest.mark.parametrize("newest", [0, 14, 40])
def test_a_walk_in_parts_reaches_every_wanted_node(backend, newest):
    """A GPU with room to spare shares out a tree's nodes, here unevenly."""
    check(backend, Layer("mamba1", 23, (1, 1, 8, 3)), **trees_of([[(i - 1) // 2 for i in range(23)]]), newest=newest)


@pytest.mark.parametrize("taps", [0, 3, 15])
def test_the_convolution_climbs_past_empty_words_of_the_mask(backend, taps):
    """The last nodes' ancestors are in the third word, in the first, and then in the state."""
    check(backend, Layer("conv", 68, (1, 1, 5, taps)), **trees_of([[-1, *[0] * 63, 31, 64, 65, -1]]))


def test_kda_in_hoppers_tall_blocks(backend, monkeypatch):
    if backend.name == "triton":
        from specops._triton import launching

        monkeypatch.setattr(launching, "find_chip", lambda _: launching.Chip(90, 8, interpreted=True))
    check(backend, Layer("kda", 6, (1, 1, 130, 40), BF16), **trees_of([[-1, 0, 0, 1, 2, 1]]))


@pytest.mark.parametrize("kind", ["mamba2", "gdn", "kda"])
def test_a_mask_may_be_far_wider_than_its_trees(backend, kind):
    """Past 256 nodes, a GPU walks."""
    check(backend, Layer(kind, 6, (2, 1, 16, 19)), **trees_of([[-1, 0, 0, 1, 2, 1]], max_nodes=257))


@pytest.mark.parametrize(
    ("kind", "sizes", "masked"),
    [("mamba2", (66, 1, 1, 16), True), ("gdn", (2, 1, 16, 19), True), ("kda", (2, 1, 16, 130), False)],
)
def test_no_result_depends_on_what_a_workspace_held(backend, monkeypatch, kind, sizes, masked):
    count = 3 if kind == "mamba2" else 35
    batch = trees_of([[(node - 1) // 2 for node in range(count)]]) if masked else chain(count)
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        return tensor.fill_(NAN) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    check(backend, Layer(kind, count, sizes), **batch)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("masked", [True, False])
def test_only_the_newest_nodes_need_their_queries(backend, kind, masked):
    layer = Layer(kind, 7, (1, 1, 16, 19))
    trees = trees_of([[-1, 0, 0, 1, 2, 2], [-1]]) | ({} if masked else {"mask": None})
    whole = layer.expected(**trees)
    layer.poison([0, 1, 2, 3], names=("q", "C", "z"))
    assert_near(layer.scan(backend, **trees, newest=2), torch.stack([whole[4], whole[5], 0 * whole[6], whole[6]]), F32)


@pytest.mark.parametrize("kind", KINDS)
def test_nodes_that_tree_mask_flags_give_zeros_and_spoil_nothing(backend, kind):
    layer, dead = Layer(kind, 37, (1, 1, 16, 19)), [1, 2, *range(30, 37)]
    layer.poison(dead)
    out = check(backend, layer, **trees_of([[-1, 2, 1, 0, *range(3, 36)]], max_nodes=30))
    assert out.flatten(1).any(1).logical_not().nonzero()[:, 0].tolist() == dead


@pytest.mark.parametrize("kind", ["mamba1", "mamba2"])
def test_siblings_do_not_see_each_other(backend, kind):
    assert unit_layer(kind, [1, 2, 4]).scan(backend, **trees_of([[-1, 0, 0]])).flatten().tolist() == [1, 3, 5]


@pytest.mark.parametrize("kind", KINDS)
def test_padding_is_not_clamped_onto_slot_0(backend, kind):
    assert not check(backend, Layer(kind, 3), **trees_of([[-1, 0, 0]], [-1])).any()


@pytest.mark.parametrize("kind", KINDS)
def test_empty_batches(backend, kind):
    assert len(Layer(kind, 0).scan(backend, **chain(0))) == 0
    assert not Layer(kind, 2).scan(backend, slots=ints([]), cu_nodes=ints([0])).any()
    assert not Layer(kind, 0).scan(backend, **chain(0), newest=2).any()


@pytest.mark.parametrize("kind", ["gdn", "kda"])
@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("g", [-30, -INF])
def test_strong_decay_does_not_overflow(backend, kind, masked, g):
    v = [3.0, -1, 4, 1, -5, 9, 2, 6]
    trees = trees_of([range(-1, 7)]) if masked else chain(8)
    torch.testing.assert_close(unit_layer(kind, v, g=g, beta=0.5).scan(backend, **trees).flatten(), floats(v) / 2)


@pytest.mark.parametrize("kind", RECURRENCES)
@pytest.mark.parametrize("masked", [True, False])
def test_weak_decay_after_a_huge_one_is_not_lost(backend, kind, masked):
    layer = Layer(kind, 40, (1, 1, 16, 16), options=False)
    if layer.family == "ssm":
        layer.nodes["dt"][[1, 33]], layer.nodes["x"][[1, 33]] = 1e7, 0
    else:
        layer.nodes["g"][[1, 33]] = -1e7
    check(backend, layer, **trees_of([range(-1, 39)]) if masked else chain(40))


@pytest.mark.parametrize("kind", ["gdn", "kda"])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_repeated_token_keeps_the_solve_stable(backend, kind, dtype):
    layer = Layer(kind, 32, (1, 1, 16, 16), dtype, options=False)
    layer.nodes["k"][:], layer.nodes["beta"][:], layer.nodes["g"][:] = layer.nodes["k"][0].clone(), 1, 0
    check(backend, layer, **trees_of([range(-1, 31)]))


@pytest.mark.parametrize("kind", ["gdn", "kda"])
def test_keys_that_only_their_decay_keeps_stable_do_not_overflow(backend, kind):
    check(backend, unit_layer(kind, [1.0] * 32, k=8, g=-6), **trees_of([range(-1, 31)]))


@pytest.mark.parametrize("kind", RECURRENCES)
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_a_float32_state_is_not_rounded_to_the_activations_type(backend, kind, dtype):
    """Its entries pass float16's range, and cancel in all but their last bits."""
    layer = Layer(kind, 3, (1, 1, 16, 16), dtype, options=False)
    layer.state[..., 0::2], layer.state[..., 1::2] = 2.0**17 + 64, -(2.0**17)
    for name, tensor in layer.nodes.items():
        tensor.fill_(1 if name in ("q", "C") else 0)
    expected = 512 if layer.family == "ssm" else 128
    assert layer.scan(backend, **trees_of([[-1, 0, 0]])).unique().tolist() == [expected]


@pytest.mark.parametrize("kind", ["mamba1", "mamba2"])
def test_softplus_is_accurate_at_both_ends(backend, kind):
    dt = floats([-60, -15, -7, -0.3, 0, 2, 25, 200])
    layer = unit_layer(kind, [1] * 8, dt=dt)
    out = layer.scan(backend, **trees_of([[-1] * 8]), dt_softplus=True).flatten()
    torch.testing.assert_close(out, torch.nn.functional.softplus(dt), rtol=1e-5, atol=0)
    limited = layer.scan(backend, **trees_of([[-1] * 8]), dt_softplus=True, dt_max=3).flatten()
    torch.testing.assert_close(limited, out.clamp(max=3))


@pytest.mark.parametrize("kind", RECURRENCES)
def test_a_nan_gate_is_not_clamped_away_and_stays_in_its_request(backend, kind):
    layer = Layer(kind, 2)
    layer.poison([0], names=("dt", "g"))
    assert layer.scan(backend, **trees_of([[-1], [-1]])).isnan().flatten(1).float().mean(1).tolist() == [1, 0]


@pytest.mark.large
@pytest.mark.parametrize("kind", KINDS)
def test_2050_lone_roots_equal_their_two_halves(backend, kind):
    layer = Layer(kind, 2050, (32, 1, 2, 3), slots=2050)
    half = dict(cu_nodes=torch.arange(1026))
    first = layer.changed(nodes=lambda tensor: tensor[:1025]).scan(backend, slots=torch.arange(1025), **half)
    second = layer.changed(nodes=lambda tensor: tensor[1025:]).scan(backend, slots=torch.arange(1025, 2050), **half)
    whole = layer.scan(backend, slots=torch.arange(2050), cu_nodes=torch.arange(2051))
    assert same_bits(whole, torch.cat([first, second]))
    assert whole[-1].any()


@pytest.mark.large
@pytest.mark.parametrize("kind", KINDS)
def test_a_slot_past_element_2_to_the_31(backend, kind):
    layer = Layer(kind, 3, (1, 1, 16, 19), stored=BF16, slots=1)
    expected, near = layer.expected(**chain(3)), layer.state[0]
    layer.state = untouched(2**31 + near.numel(), BF16).as_strided((3, *near.shape), (2**30, *near.stride()))
    layer.state[2] = near
    assert_near(layer.scan(backend, **chain(3, slot=2)), expected, F32)


BAD_VALUES = [
    (dict(slots=ints([0, 3])), r"slots\[1\] must be one of the state's 3 slots, or negative, got 3"),
    (dict(cu_nodes=ints([0, 9, 5])), "cu_nodes must not fall or pass T=5"),
    (dict(cu_nodes=ints([-9, 3, 5])), "cu_nodes must start at 0"),
    (dict(mask=ints([[3], [3], [5], [1], [3]])), "mask must be tree_mask's.* node 0 of request 0"),
    (dict(mask=ints([[1], [3], [6], [1], [-1]])), "mask must be tree_mask's.* node 2 of request 0"),
    (dict(mask=ints([[1], [3], [5], [0], [3]])), "mask must be tree_mask's.* node 1 of request 1"),
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("change", "message"), BAD_VALUES)
def test_bad_values_raise_on_the_cpu_and_stay_in_bounds_on_a_gpu(backend, kind, change, message):
    layer, batch = Layer(kind, 9, (1, 1, 16, 19), slots=4), trees_of([[-1, 0, 0], [-1, 0]]) | change
    layer.poison([0, 1, 7, 8])
    layer.state[3] = NAN
    layer = layer.changed(nodes=lambda tensor: tensor[2:7], state=lambda state: state[:3])
    if backend.is_gpu:
        out = backend.unchecked(f"{layer.family}_tree_scan", **layer.arguments(**batch))
        assert out.shape[0] == 5 and ("cu_nodes" in change or out.isfinite().all())
    else:
        with pytest.raises(ValueError, match=message):
            layer.scan(backend, **batch)


@pytest.mark.parametrize("kind", KINDS)
def test_the_thread_count_changes_no_bit(kind):
    layer, batch, threads = (
        Layer(kind, 90, (8, 2, 128, 67)),
        dict(slots=ints([1, 0]), cu_nodes=bounds([60, 30])),
        torch.get_num_threads(),
    )
    try:
        results = [(torch.set_num_threads(count), layer.scan(specops, **batch))[1] for count in (1, 3)]
    finally:
        torch.set_num_threads(threads)
    assert same_bits(*results)
    assert floats([1e-30]) * 1e-10 > 0  # the caller's subnormals are not flushed
