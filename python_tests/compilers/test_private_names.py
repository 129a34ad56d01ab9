"""torch's private names are used in one corner, which only tracing loads."""

import ast
import contextlib
import re
from pathlib import Path

import pytest
import torch

from python_tests.compilers import first_use
from python_tests.forking import Python
from specops.ops import _table
from specops.ops._compiler import overlaps

EAGER_CALLS = """
from python_tests.ops.every_form import FORMS, call_of
from python_tests.ops.loss_cases import example, with_gradients
for form in FORMS:
    getattr(torch.ops.specops, form)(**call_of(form)[1])
with_gradients(specops.distill_loss, example(), torch.ones(3))
"""


@pytest.fixture(scope="module")
def python():
    """Runs a process in which specops has not been imported."""
    with contextlib.closing(Python("import torch")) as python:
        yield python.run


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(source):
    """Private paths in torch, and private attributes of any object that is not our own, whatever it is called."""
    for node in ast.walk(ast.parse(source)):
        paths = []
        if isinstance(node, ast.Import):
            paths = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            paths = re.findall(r"^torch\.[\w.]+$", node.value)
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            if ast.unparse(node.value) not in ("self", "cls", "ops") and node.attr not in ("_replace", "_asdict"):
                yield ast.unparse(node)
        elif isinstance(node, ast.Call) and re.match(r"(get|has|set)attr\((?!ops,)[^,]+, '_[^_]", ast.unparse(node)):
            yield ast.unparse(node)
        yield from (path for path in paths if path.startswith("torch.") and any(map(is_private, path.split("."))))


@pytest.mark.parametrize(
    "source",
    [
        "import torch._ops",
        "from torch import _C",
        "def f():\n    from torch.utils._pytree import tree_map",
        "torch._guards.TracingContext",
        "op.default._schema",
        "getattr(op, '_opname')",
        "importlib.import_module('torch._subclasses')",
    ],
)
def test_the_search_finds_each_way_to_a_private_name(source):
    assert list(private_names(source))


def test_what_importing_and_eager_calls_load_has_no_private_name(python):
    listing = "print(*(m.__file__ for n, m in sys.modules.items() if n.partition('.')[0] == 'specops'), sep='\\n')"
    paths = python("-c", f"import sys, torch, specops\n{EAGER_CALLS}{listing}").splitlines()
    assert _table.__file__ in paths
    paths += map(str, Path(_table.__file__).parents[1].glob("_triton/*.py"))  # which eager calls load on a GPU
    assert {path: found for path in paths if (found := list(private_names(Path(path).read_text())))} == {}


def test_a_mode_that_only_watches_does_not_load_the_corner(python):
    code = """
import sys
from torch.utils.flop_counter import FlopCounterMode
from python_tests.compilers.first_use import *
def write(both):
    with FlopCounterMode(display=False):
        append(*both.unbind(1))
assert_writes_each_layer(write)
assert CORNER not in sys.modules
"""
    python("-c", code)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    torch.export.save(first_use.exported(), folder / "plain.pt2")
    torch.export.save(first_use.exported().run_decompositions(), folder / "decomposed.pt2")
    return folder


@pytest.mark.parametrize("use", [use.__name__ for use in first_use.USES])
def test_the_first_use_in_a_process_needs_no_call(python, use, saved):
    python("-m", first_use.__name__, use, saved)


@pytest.mark.parametrize(
    ("module", "owner", "name"),
    [
        ("torch._higher_order_ops.auto_functionalize", "module", "get_base"),
        ("torch._dynamo.output_graph", "module.OutputGraph", "add_graph_finalizer"),
    ],
)
def test_without_a_private_name_eager_calls_work_and_compiling_says_what_is_missing(python, module, owner, name):
    code = f"""
import importlib, torch, torch._dynamo
module = importlib.import_module("{module}")
del {owner}.{name}
import specops
{EAGER_CALLS}
from python_tests.compilers.first_use import append, pool
for attempt in range(2):
    layers = pool()
    try:
        torch.compile(append, fullgraph=True, backend="aot_eager")(*layers[1].unbind(1))
    except RuntimeError as error:
        print(repr(str(error)))
    assert not layers.any()
"""
    message = f"cannot be traced with torch {re.escape(torch.__version__)}, which lacks a private name .*{name}"
    assert [bool(re.search(message, error)) for error in python("-c", code).splitlines()] == [True, True]


def test_a_missing_way_to_dynamo_is_not_taken_for_dynamo_not_running(monkeypatch):
    monkeypatch.setattr(overlaps, "InstructionTranslator", object)
    with pytest.raises(RuntimeError, match=r"lacks a private name .*current_tx"):
        overlaps.guard_overlaps("kv_append", [])
