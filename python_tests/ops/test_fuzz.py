"""No index value takes an op out of bounds. The sanitizers watch the C++ and CUDA kernels, and we watch Triton's."""

import contextlib
import random
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from python_tests.ops.cases import OPS, examples

EDGES = [sign * 2**power + step for power in (30, 31, 32, 62) for sign in (1, -1) for step in (-1, 0, 1)]
EDGES += [2**63 - 1, -(2**63), 31, 32, 33, 39, 40, 4095, 4096]
BIT_MASKS = ("mask", "allowed", "draft_allowed", "prompt_mask", "planes")


def fuzzed(arguments, rng):
    """Fresh allocations, so that each has its own red zones, with a few index values changed."""
    arguments = tree_map_only(torch.Tensor, torch.clone, arguments)
    names = [name for name, value in arguments.items() if torch.is_tensor(value) and not value.is_floating_point()]
    for name in rng.choices(names, k=rng.choice([1, 1, 2, 4])):
        dtype = torch.int32 if name in BIT_MASKS else rng.choice([torch.int32, torch.int64])
        values = arguments[name].long().contiguous()
        for place in rng.choices(range(values.numel()), k=rng.choice([1, 1, 3, values.numel()])):
            near = values.view(-1)[place].clamp(-99, 99).item() + rng.randint(-2, 2)
            values.view(-1)[place] = rng.choice([near, rng.randint(-2, 18), rng.choice(EDGES)])
        arguments[name] = values.to(dtype)
    return arguments


@contextlib.contextmanager
def watching_triton():
    """Fails on a load or a store outside the tensors that the kernel was given."""
    from triton.runtime.interpreter import InterpreterBuilder

    from specops._triton.launching import Launch

    run, ranges = Launch.run, []

    def launch(self):
        tensors = [tensor.untyped_storage() for tensor in tensors_of(self.args)]
        ranges[:] = [(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in tensors]
        run(self)

    def watched(name, mask_position):
        access = getattr(InterpreterBuilder, name)

        def checked(builder, pointers, *more):
            used = pointers.data[more[mask_position].data.astype(bool)]
            assert not used.size or any(begin <= used.min() and used.max() < end for begin, end in ranges), name
            return access(builder, pointers, *more)

        return mock.patch.object(InterpreterBuilder, name, checked)

    with mock.patch.object(Launch, "run", launch), watched("create_masked_load", 0), watched("create_masked_store", 1):
        yield


def variants(op):
    """The example, and the forms whose kernels index in other ways."""
    full = examples()[op]
    yield full
    if "chain" in full:
        yield full | dict(chain=None)
    if op.endswith("_scan"):
        yield full | dict(newest=0)
    if op == "tree_attention":
        yield full | dict(window=0)
        yield full | dict(window=0, windows=torch.tensor([1, 2, 0, 3, 1]), keep_first=3)
    if op == "attention_mass":
        yield full | dict(window=2, windows=None, block=1, weights=None, by_head=False)
    if op == "quantized_attention":
        yield full | dict(bits=4, planes=full["planes"][..., :800])
    if op == "lm_head_topk":
        yield full | dict(rows=full["rows"].view(2, -1))
    if op == "tree_merge":
        yield full | dict(
            other_parents=None, **{name: full[name][:, None] for name in ("other_scores", "other_tokens")}
        )
    if op == "block_tree":
        yield full | dict(predecessors=None, successors=None, gates=None, drawn="fixed", packed=False)
    if op == "token_stats":
        yield full | dict(parents=None, rows=None)
    if op == "verify_relaxed":
        yield full | dict(
            rule="longest", accept=torch.ones(5).bool(), excluded=None, top_k=None, top_p=None, min_p=None
        )
    if op == "verify":
        fixed = {name: value for name, value in full.items() if not name.startswith(("dra", "rule"))}
        yield fixed
        sparse = dict(draft_probs=torch.rand(5, 3), draft_tokens=torch.arange(15).view(5, 3) % 5)
        yield fixed | sparse | dict(drawn="with_replacement", rule="kseq")


def tensors_of(arguments):
    return [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf)]


@pytest.mark.ops([op for op in OPS if op not in ("linear", "quantize_weight", "merge_attention")])  # with no index
def test_an_op_runs_in_bounds_or_refuses_and_writes_nothing(backend, op):
    rng, valid, ran = random.Random(next(backend.seeds)), list(variants(op)), 0
    rounds = 12 if backend.name == "triton" else 60 if backend.is_slow else 300
    with watching_triton() if backend.name == "triton" else contextlib.nullcontext():
        for _ in range(rounds):
            arguments = fuzzed(rng.choice(valid), rng)
            before = tree_map_only(torch.Tensor, torch.clone, arguments)
            try:
                backend.unchecked(op, **arguments)
                ran += 1
            except ValueError:
                assert not backend.is_gpu
                torch.testing.assert_close(tensors_of(arguments), tensors_of(before), rtol=0, atol=0)
    assert ran > rounds // 50
