import random

import pytest
import torch

import specops
from python_tests.ops.cases import FLOATS, floats, ints, same_bits, scattered, untouched
from python_tests.ops.recurrent_cases import (
    KINDS,
    RECURRENCES,
    Layer,
    RandomBatch,
    assert_near,
    commit,
    paths_of,
    unit_layer,
)

pytestmark = pytest.mark.family("ssm_commit")
F32, BF16, F16 = FLOATS


def one_request(count, path=None, slot=0):
    runs = dict(path=None, lengths=ints([count])) if path is None else paths_of([path])
    return dict(slots=ints([slot]), cu_nodes=ints([0, count]), **runs)


def check(backend, layers, **batch):
    expected = [layer.changed() for layer in layers]
    commit(specops.reference, expected, **batch)
    commit(backend, layers, **batch)
    for layer, wanted in zip(layers, expected, strict=True):
        assert_near(layer.state, wanted.state, wanted.state.dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("most", "chains", "sizes", "dtype", "stored", "forks"),
    [
        (7, False, (4, 2, 5, 3), F32, F32, True),
        (9, False, (1, 1, 80, 32), BF16, F32, False),
        (12, False, (2, 1, 16, 70), F16, F16, True),
        (40, True, (1, 1, 300, 15), F32, BF16, False),
        (3, True, (1, 1, 32, 256), BF16, BF16, True),
        pytest.param(41, True, (2, 1, 68, 48), F32, F32, True, marks=pytest.mark.large),
        pytest.param(70, False, (6, 3, 144, 128), BF16, F32, False, marks=pytest.mark.large),
    ],
)
def test_random_batches(backend, kind, most, chains, sizes, dtype, stored, forks):
    rng = random.Random(f"{kind}{most}")
    batch = RandomBatch(rng, most, chains)
    layers = [Layer(kind, batch.rows, sizes, dtype, stored, slots=17, options=most != 9) for _ in range(3)]
    layers = [batch.poison(layer, committing=True) for layer in layers]
    layers[2].scramble(rng)
    targets = scattered(ints([batch.slots[0], 13, 16, 12, 14]), rng) if forks else None
    shared = {name: batch.trees[name] for name in ("slots", "cu_nodes", "fresh")}
    check(backend, layers, **shared, **batch.runs(), dst_slots=targets)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("columns", "fresh"), [(19, False), (32, False), (32, True)])
def test_a_run_gives_the_bits_of_its_single_steps(backend, kind, columns, fresh):
    layer = Layer(kind, 19, (1, 1, 16, 3 if kind == "conv" else columns), BF16)
    stepped = layer.changed()
    commit(backend, [layer], **one_request(19), fresh=torch.tensor([fresh]))
    for node in range(19):
        commit(backend, [stepped], **one_request(19, [node]), fresh=torch.tensor([fresh and node == 0]))
    assert same_bits(layer.state, stepped.state)


@pytest.mark.parametrize("kind", RECURRENCES)
@pytest.mark.parametrize(("steps", "rows", "columns"), [(8, 259, 20), (9, 35, 132)])
def test_the_size_of_the_batch_changes_no_bit(backend, kind, steps, rows, columns):
    """In a batch that fills a GPU, a block makes several passes, and stages a run of over 8 steps again for each."""
    alone, padding = Layer(kind, steps, (1, 1, rows, columns), BF16), 1100 if backend.name == "cuda" else 50
    crowded = alone.changed()
    check(backend, [alone], **one_request(steps))
    batch = dict(slots=ints([0] + [-1] * padding), cu_nodes=ints([0] + [steps] * (padding + 1)))
    commit(backend, [crowded], **batch, path=None, lengths=ints([steps] + [0] * padding))
    assert same_bits(crowded.state, alone.state)


@pytest.mark.parametrize("kind", ["mamba1", "gdn"])
@pytest.mark.parametrize("stored", FLOATS)
@pytest.mark.parametrize(("first", "end", "width"), [(4, 24, 28), (2, 22, 28), (4, 22, 28), (4, 24, 26)])
def test_a_state_inside_wider_rows_is_all_that_is_written(backend, kind, stored, first, end, width):
    """A GPU moves four columns at once, unless their address, their count or the rows' stride forbids it."""
    layer, memory = Layer(kind, 2, (1, 1, 6, end - first), stored=stored, slots=1), torch.ones(1, 1, 8, width)
    memory = memory.to(stored)
    layer.state = memory[:, :, :6, first:end].copy_(layer.state)
    check(backend, [layer], **one_request(2))
    layer.state.fill_(1)
    assert (memory == 1).all()


@pytest.mark.parametrize(("taps", "steps"), [(3, 1), (15, 2)])
@pytest.mark.parametrize(("dtype", "stored"), [(BF16, F32), (F32, F16)])
def test_the_convolution_shifts_its_taps_in_place(backend, taps, steps, dtype, stored):
    state, x = torch.randn(1, 530, taps).to(stored), torch.randn(steps, 530).to(dtype)
    expected = torch.cat([state[0, :, steps:], x.T.to(stored)], 1)
    backend.conv_commit([state], x=[x], **one_request(steps))
    assert torch.equal(state[0], expected)


@pytest.mark.parametrize("kind", ["mamba1", "mamba2"])
def test_rejected_nodes_do_not_stay_in_the_state(backend, kind):
    layer = unit_layer(kind, [1, 2, 4])
    commit(backend, [layer], **one_request(3, [0, 2]))
    assert layer.state.flatten().tolist() == [5, 0, 0]


@pytest.mark.parametrize(("path", "expected"), [([0, 2], [3, 4, 6]), ([], [1, 2, 3])])
def test_the_convolution_keeps_the_accepted_inputs(backend, path, expected):
    state = floats([[[1, 2, 3]]])
    backend.conv_commit([state], x=[floats([[4], [5], [6]])], **one_request(3, path))
    assert state.flatten().tolist() == expected


@pytest.mark.parametrize("spare", [0, 2])
@pytest.mark.parametrize("taps", [1, 2, 3, 4, 5])
def test_the_convolution_writes_its_taps_and_nothing_between_them(backend, taps, spare):
    memory, x = torch.zeros(1, 37, taps + spare), torch.randn(6, 37)
    backend.conv_commit([memory[..., :taps]], x=[x], **one_request(6))
    assert torch.equal(memory[0], torch.nn.functional.pad(x[-taps:].T, (0, spare)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("slot", "target"), [(-1, None), (-1, 1), (0, -1)])
def test_padding_changes_no_slot(backend, kind, slot, target):
    layer = Layer(kind, 3, (1, 1, 4, 3))
    before = layer.state.clone()
    commit(backend, [layer], **one_request(3, [0, 2], slot), dst_slots=target and ints([target]), fresh=ints([1]))
    assert same_bits(layer.state, before)


def test_a_checkpoint_inside_a_run(backend):
    layer = unit_layer("mamba2", [1, 2, 4])
    commit(backend, [layer], **one_request(3) | dict(lengths=ints([2])), dst_slots=ints([1]))
    assert layer.state.flatten().tolist() == [0, 3, 0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stored", FLOATS)
def test_length_0_copies_or_clears(backend, kind, stored):
    layer = Layer(kind, 0, (1, 1, 16, 19), stored=stored, slots=4)
    first = layer.state[0].clone()
    batch = dict(slots=ints([0, 0, 3]), cu_nodes=ints([0] * 4), path=None, lengths=ints([0] * 3))
    commit(backend, [layer], **batch, dst_slots=ints([1, 2, 3]), fresh=torch.tensor([False, False, True]))
    assert same_bits(layer.state, torch.stack([first, first, first, torch.zeros_like(first)]))


def test_a_16_bit_state_is_rounded_once(backend):
    layer = unit_layer("mamba2", [1] * 12).changed(state=lambda state: (state + 256).bfloat16())
    commit(backend, [layer], **one_request(12))
    assert layer.state[0].item() == 268  # 256 + 1 is 256


def test_idle_requests_may_share_a_slot_with_any(backend):
    layer = unit_layer("mamba2", [1, 2, 4])
    commit(backend, [layer], slots=ints([0, 0, 0]), cu_nodes=ints([0, 2, 3, 3]), path=None, lengths=ints([2, 0, 0]))
    assert layer.state.flatten().tolist() == [3, 0, 0]


@pytest.mark.parametrize(("kind", "count"), [("mamba2", 60), ("kda", 60), ("conv", 200)])
def test_more_layers_than_a_launch_takes(backend, kind, count):
    check(backend, [Layer(kind, 2, (1, 1, 2, 3), slots=1) for _ in range(count)], **one_request(2))


@pytest.mark.large
@pytest.mark.parametrize("kind", ["mamba2", "conv"])
def test_a_prefill_is_not_bound_by_the_limit_on_trees(backend, kind):
    check(backend, [Layer(kind, 4500, (1, 1, 16, 19), BF16)], **one_request(4500))


@pytest.mark.large
@pytest.mark.parametrize("kind", KINDS)
def test_a_slot_past_element_2_to_the_31(backend, kind):
    layer = Layer(kind, 3, (1, 1, 16, 19), stored=BF16, slots=1)
    expected, near = layer.changed(), layer.state[0]
    commit(specops.reference, [expected], **one_request(3))
    layer.state = untouched(2**31 + near.numel(), BF16).as_strided((3, *near.shape), (2**30, *near.stride()))
    layer.state[2] = near
    commit(backend, [layer], **one_request(3, slot=2))
    assert_near(layer.state[2], expected.state[0], BF16)


BAD_VALUES = [
    (dict(slots=ints([0, 3])), r"slots\[1\] must be one of the state's 3 slots, or negative, got 3"),
    (dict(dst_slots=ints([0, 2**40], torch.int64)), r"dst_slots\[1\] must be one of the state's 3 slots"),
    (dict(cu_nodes=ints([0, 3, 6])), "cu_nodes must not fall or pass T=5"),
    (dict(lengths=ints([2, 9])), r"lengths\[1\] must be from 0 to max_len=3, got 9"),
    (dict(lengths=ints([2, -1])), r"lengths\[1\] must be from 0 to max_len=3, got -1"),
    (dict(path=None, lengths=ints([2, 3])), r"lengths\[1\] must be from 0 to the request's nodes, 2, got 3"),
    (dict(path=ints([[0, 2], [2, 0]])), r"path\[1, 0\] must be one of the request's 2 nodes, got 2"),
    (dict(path=ints([[0, 2], [-9, 0]])), r"path\[1, 0\] must be one of the request's 2 nodes, got -9"),
    (dict(cu_nodes=ints([0, 5, 5])), r"path\[1, 0\] must be one of the request's 0 nodes, got 0"),
    (dict(slots=ints([1, 1])), "requests 0 and 1 share slot 1"),
    (dict(dst_slots=ints([1, 2])), "requests 0 and 1 share slot 1"),
]


@pytest.mark.parametrize("kind", ["mamba1", "gdn", "conv"])
@pytest.mark.parametrize(("change", "message"), BAD_VALUES)
def test_bad_values_raise_before_writing_or_stay_in_bounds(backend, kind, change, message, monkeypatch):
    layer = Layer(kind, 5, (1, 1, 4, 3))
    batch, before = dict(slots=ints([0, 1]), cu_nodes=ints([0, 3, 5]), **paths_of([[0, 2], [0]])), layer.state.clone()
    if backend.is_gpu:
        commit(backend, [layer.changed()], **batch | change)  # under a sanitizer
        monkeypatch.setenv("SPECOPS_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        commit(backend, [layer], **batch | change, fresh=torch.tensor([False, False]))
    assert same_bits(layer.state, before)
