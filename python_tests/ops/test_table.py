"""The table of ops against the dispatcher's schemas, and what is made from it: fakes and typed functions."""

import copy
import inspect
import pickle
import re

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import specops
from python_tests.ops.every_form import FORMS, call_of
from python_tests.ops.test_wrong_tensors import TYPED, on_meta
from specops._library import ops
from specops.ops._table import OPS


def test_every_op_is_in_the_table():
    names = [name[9:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("specops::")]
    assert {name for name in names if not re.fullmatch("_check_.*|_.*_in_view", name)} == set(FORMS)


@pytest.mark.parametrize("op", OPS)
def test_an_entry_has_the_schemas_arguments_and_writes(op):
    entry, arguments = OPS[op], getattr(ops, op).default._schema.arguments
    assert list(entry.signature.parameters) == [each.name for each in arguments]
    assert [*entry.writes, *entry.fills] == [each.name for each in arguments if each.is_write]
    assert bool(entry.split) == (len(entry.writes) > 1)
    assert torch._C._dispatch_has_kernel_for_dispatch_key(f"specops::{op}", "CUDA") or op == "distill_loss"


@pytest.mark.parametrize("op", [op for op in TYPED if OPS[op].writes])
def test_an_in_view_form_has_the_ops_arguments_and_writes_only_its_first(op):
    rest = re.sub(r"\(\w!\)", "", str(getattr(ops, op).default._schema)).partition("(")[2]
    schema = getattr(ops, f"_{op}_in_view").default._schema
    assert str(schema) == f"specops::_{op}_in_view(Tensor(a!) written, Tensor before, {rest}"


@pytest.mark.parametrize("form", FORMS)
def test_meta_and_fake_calls_give_the_real_shapes_and_types(form):
    def described(arguments):
        results = [each for each in tree_leaves(getattr(ops, form)(**arguments)) if each is not None]
        return [(each.shape, each.dtype) for each in results], {each.device.type for each in results}

    arguments = call_of(form)[1]
    layouts, devices = described(arguments)
    assert described(on_meta(arguments)) == (layouts, {"meta"} if layouts else set())
    with FakeTensorMode() as mode:
        assert described(tree_map_only(torch.Tensor, mode.from_tensor, arguments)) == (layouts, devices)


def test_every_typed_function_compiles_whole_beside_the_others():
    torch._dynamo.reset()
    for op in TYPED:
        function, arguments = getattr(specops, op), call_of(op)[1]
        eager = copy.deepcopy(arguments)
        results = torch.compile(function, fullgraph=True, backend="eager")(**arguments)
        torch.testing.assert_close(results, function(**eager), equal_nan=True)


@pytest.mark.parametrize("op", TYPED)
def test_a_typed_function_looks_like_its_declaration_but_never_leads_to_the_fake(op):
    function = getattr(specops, op)
    assert function.__name__ == op
    assert function.__doc__
    assert pickle.loads(pickle.dumps(function)) is function
    assert inspect.unwrap(function) is function
