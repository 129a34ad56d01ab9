"""`make peers`: our ops against other engines' real kernels, on the GPU if there is one, else under the interpreter."""

import os
import sys
from unittest import mock

import numpy
import pytest
from triton.runtime import interpreter

from python_tests.backends import patching_once
from python_tests.peers import loader


@pytest.fixture(scope="session", autouse=True)
def installed_peers():
    if missing := loader.missing_peers():
        stop = pytest.skip if os.environ.get("SPECOPS_PEERS_OPTIONAL") else pytest.fail  # `make gpu` installs nothing
        stop(f"{loader.FOLDER} lacks {', '.join(missing)}: run `make peers`")
    sys.modules["speculators.train.data"] = mock.Mock()  # it gathers training data, with packages that are left out
    with mock.patch.object(sys, "path", [*sys.path, str(loader.FOLDER)]):  # last, so that it shadows nothing of ours
        yield


@pytest.fixture
def device():
    """Where the tensors of both sides go."""
    return loader.DEVICE


def with_boolean_mask(method, position):
    def call(*args):
        mask = interpreter.TensorHandle(args[position].data.astype(bool), args[position].dtype)
        return method(*args[:position], mask, *args[position + 1 :])

    return call


@pytest.fixture(autouse=True)
def mended_interpreter():
    """The interpreter keeps some masks that are made from scalars as integers, and then refuses them."""
    builder = interpreter.InterpreterBuilder
    accesses = dict(
        create_masked_load=with_boolean_mask(builder.create_masked_load, 2),
        create_masked_store=with_boolean_mask(builder.create_masked_store, 3),
    )
    with mock.patch.multiple(builder, **accesses), patching_once(), numpy.errstate(all="ignore"):
        yield
