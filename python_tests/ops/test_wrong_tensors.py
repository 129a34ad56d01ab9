"""What stands where a tensor's memory should: a meta tensor, a freed storage, or no tensor at all."""

import re

import pytest
import torch
from torch.utils._pytree import tree_map_only

import specops
from python_tests.ops.every_form import FORMS, call_of, tensor_arguments, with_each_tensor_replaced
from specops._library import ops
from specops.ops._table import OPS

TYPED = [op for op in OPS if not op.startswith("_")]


def on_meta(value):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), value)


@pytest.mark.parametrize("form", FORMS)
def test_a_meta_tensor_among_real_ones_is_refused(form):
    op, valid = call_of(form)
    for door in (ops, specops) if form in TYPED else (ops,):
        for name, arguments in with_each_tensor_replaced(form, valid, on_meta):
            with pytest.raises(ValueError, match=rf"^specops.{op}: {re.escape(name)} must be on cpu like"):
                getattr(door, form)(**arguments)


@pytest.mark.parametrize("form", FORMS)
def test_a_real_tensor_among_meta_ones_is_refused(form):
    op, valid = call_of(form)
    for name, arguments in with_each_tensor_replaced(form, on_meta(valid), lambda like: torch.ones(like.shape)):
        with pytest.raises(ValueError, match=rf"^specops.{op}: .* must be on cpu like {re.escape(name)}, got meta"):
            getattr(ops, form)(**arguments)


def test_an_in_view_form_refuses_a_meta_tensor():
    op, arguments = call_of("ssm_commit_scan")
    with pytest.raises(ValueError, match=f"^specops.{op}: written must be on cpu like before, got meta"):
        ops._ssm_commit_scan_in_view(on_meta(arguments["state"]), arguments["state"], **arguments)


@pytest.mark.parametrize("kept", [0, 0.5], ids=["freed", "halved"])
@pytest.mark.parametrize("form", [form for form in FORMS if form != "_loss_backward"])  # only autograd calls that
def test_a_tensor_whose_storage_is_too_small_is_refused(form, kept):
    def shrunk(tensor):
        copy = tensor.clone(memory_format=torch.contiguous_format)
        copy.untyped_storage().resize_(int(copy.nbytes * kept))
        return copy

    valid = call_of(form)[1]
    for name, arguments in with_each_tensor_replaced(form, valid, shrunk):
        if valid.get(name.partition("[")[0]) is not None:  # one that is made up may be refused for another reason
            with pytest.raises(ValueError, match="storage"):
                getattr(ops, form)(**arguments)


@pytest.mark.parametrize("wrong", [0.7, 1, True, [1.0], (), "1", range(2)], ids=repr)
@pytest.mark.parametrize("op", TYPED)
def test_a_non_tensor_is_refused_in_one_line(op, wrong):
    for name, arguments in with_each_tensor_replaced(op, call_of(op)[1], lambda tensor: wrong):
        with pytest.raises(TypeError) as caught:
            getattr(specops, op)(**arguments)
        assert str(caught.value) == f"specops.{op}: {name} must be a tensor, got {type(wrong).__name__}"
        assert caught.value.__suppress_context__  # or the traceback would still print the schema


@pytest.mark.parametrize("op", TYPED)
def test_a_list_must_be_a_list_and_a_required_tensor_must_be_given(op):
    valid, parameters = call_of(op)[1], OPS[op].signature.parameters
    for name, is_list in tensor_arguments(op).items():
        for wrong in (0.7, torch.ones(2)) if is_list else ():
            with pytest.raises(TypeError, match=f"^specops.{op}: {name} must be a list of tensors, got [a-zA-Z]+$"):
                getattr(specops, op)(**valid | {name: wrong})
        if "None" not in str(parameters[name].annotation):
            with pytest.raises((TypeError, ValueError), match=f"^specops.{op}: {name} must be a .*tensor.*, got None"):
                getattr(specops, op)(**valid | {name: None})


def test_arguments_are_named_by_position_too_and_must_fit_the_signature():
    x = torch.ones(2, 2)
    with pytest.raises(TypeError, match=r"^specops.linear: weight must be a tensor, got float$"):
        specops.linear(x, 0.7)
    with pytest.raises(TypeError, match=r"^specops.linear: missing a required argument: 'weight'$"):
        specops.linear(x)
    with pytest.raises(TypeError, match=r"^specops.linear: got an unexpected keyword argument 'scale'$"):
        specops.linear(x, x, scale=x)
