"""`python -m python_tests.gpu.repeated`: checks that a repeated call launches what Triton's own launcher would.

It prints, as JSON, the names of the calls that it compared.
"""

import copy
import ctypes
import itertools
import json
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from bench import gpu_shapes
from python_tests.gpu.driver import on_gpu, pretending
from python_tests.ops.every_form import FORMS, call_of
from specops._library import TRITON_PLANNERS
from specops._triton import launching

launches = []


def note(kernel, grid, args):
    """With each pointer as an address, and its first byte just now."""

    def flat(values):
        return [leaf for value in values for leaf in (flat(value) if isinstance(value, tuple) else [value])]

    values = flat(args)
    addresses = [each.data_ptr() if torch.is_tensor(each) else each for each in values]
    firsts = [ctypes.string_at(each, 1) if type(each) is int and each > 2**40 else None for each in addresses]
    launches.append((kernel, grid, values, addresses, firsts))


def poisoned(allocate):
    def poisoning(*args, **kwargs):
        (tensor := allocate(*args, **kwargs)).untyped_storage().fill_(0x55)
        return tensor

    return poisoning


def run(form, arguments):
    launches.clear()
    return tree_leaves(on_gpu(form, **arguments)()), list(launches)


def compare(form, arguments):
    """Runs a call as it comes, which may be by a recipe, and then through its planner."""
    results, seen = run(form, arguments)
    with mock.patch.object(launching, "_recipes", {}):
        planned_results, planned = run(form, arguments)
    given = {each.data_ptr(): each.data_ptr() for each in tree_leaves(arguments) if torch.is_tensor(each)}
    starts, sizes = {}, {}  # by the planner's storage: where the other call has it, and its bytes
    for result, wanted in zip(results, planned_results, strict=True):
        if wanted is not None:
            assert (result.shape, result.stride(), result.dtype) == (wanted.shape, wanted.stride(), wanted.dtype)
            starts[wanted.data_ptr()] = result.data_ptr()
    assert planned
    for (kernel, grid, _, addresses, firsts), (*wanted, values, _, wanted_firsts) in zip(seen, planned, strict=True):
        assert [kernel, grid] == wanted and firsts == wanted_firsts
        for address, value in zip(addresses, values, strict=True):
            if not torch.is_tensor(value):
                assert address == value and type(address) is type(value)
            elif value.data_ptr() in given or not value.numel():
                assert address == value.data_ptr()
            else:
                storage = value.untyped_storage()
                start = address - (value.data_ptr() - storage.data_ptr())
                assert starts.setdefault(storage.data_ptr(), start) == start and start % 16 == 0
                sizes[start] = storage.nbytes()
    assert len(set(starts.values())) == len(starts)
    assert all(start + sizes[start] <= after for start, after in itertools.pairwise(sorted(sizes)))


def moved(tensor, by=0, stretch=1):
    """The same values, further into a storage or further apart."""
    strides = [stride * (stretch if dim == 0 else 1) for dim, stride in enumerate(tensor.stride())]
    memory = tensor.new_zeros(by + stretch * tensor.untyped_storage().nbytes())
    return memory.as_strided(tensor.shape, strides, by).copy_(tensor)


def calls():
    yield from ((form, call_of(form)[1]) for form in FORMS if form.removesuffix("_out") in TRITON_PLANNERS)
    yield gpu_shapes.attention(1, 4, prefix=1024)
    yield gpu_shapes.attention(2, 4, mla=True, prefix=512)
    yield gpu_shapes.mass(1, 4, prefix=512)
    yield gpu_shapes.scan("gdn", requests=2, nodes=40, sizes=(2, 1, 16, 16))


def lookalikes():
    """Each differs from the first in one thing that a recipe depends on."""
    usual = gpu_shapes.attention(2, 4, prefix=60).arguments
    usual["v_cache"] = usual["k_cache"]
    yield usual
    q, other = usual["q"], usual["k_cache"].clone()
    changes = [("v_cache", other), ("q", moved(q, by=1)), ("q", moved(q, stretch=2)), ("q", q.half()), ("q", q[:, :8])]
    changes += [("scale", 0.5), ("scale", 0.25), ("softcap", 0.25), ("mask", None)]
    yield from (usual | {name: value} for name, value in changes)


if __name__ == "__main__":
    compared = []
    with (
        pretending(note),
        mock.patch("torch.empty", poisoned(torch.empty)),
        mock.patch("torch.Tensor.new_empty", poisoned(torch.Tensor.new_empty)),
    ):
        for form, arguments in calls():
            run(form, copy.deepcopy(arguments))
            with mock.patch.object(launching, "find_planner", side_effect=AssertionError(f"{form} is planned again")):
                run(form, arguments)
            compare(form, arguments)
            compared.append(form)
        for arguments in lookalikes():
            compare("tree_attention", arguments)
    print(json.dumps(compared))
