"""Imports point one way: from the command down to the ops."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import specops

PACKAGE = Path(specops.__file__).parent
# Whatever is not named here lies below them all: the ops, and the few-line methods over them.
LAYERS = ["runtime", "controllers", "drafters", "decoding training", "dream pipeline adapters comparison", "cli"]
LAYERS += ["__main__"]
HEIGHTS = {name: height for height, names in enumerate(LAYERS, 1) for name in names.split()}


def part_of(name):
    """The part of the package that `specops.<name>` comes from."""
    if name in specops.__all__ and hasattr(getattr(specops, name), "__module__"):
        return getattr(specops, name).__module__.split(".")[1]
    return name


def parts_used_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            dotted = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            dotted = [alias.name for alias in node.names]
        else:
            dotted = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        yield from (part_of(name.split(".")[1]) for name in dotted if name.startswith("specops."))


def test_imports_point_down():
    pytest.importorskip("transformers")
    uses = {}
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for used in set(parts_used_by(path)) - {part}:
            assert HEIGHTS.get(used, 0) < HEIGHTS.get(part, 1), f"{path} imports specops.{used}"
            uses.setdefault(part, set()).add(used)
    assert {"runtime", "drafters"} <= uses["decoding"]


def test_the_ops_load_nothing_above_them_and_the_rest_loads_on_first_use():
    code = "import sys, specops; print(*sys.modules); specops.dream.DreamDrafter, specops.pipeline.Pipeline"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "specops.ops" in loaded and not {f"specops.{name}" for name in HEIGHTS} & {*loaded}
