"""What the quick packaging tests and the install check share."""

import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]


def copy_sources(folder):
    """The working tree as a user's would be after `make build`: the binaries in it are there to be left out."""
    folder.mkdir(parents=True)
    for path in ROOT.iterdir():
        if path.name in ("specops", "csrc", "python_tests", "bench", "docs", "examples"):
            shutil.copytree(path, folder / path.name)
        elif path.is_file() and path.name != ".git":
            shutil.copy(path, folder)
    return folder


def source_files(*folders, root=ROOT):
    paths = (path for folder in folders for path in (root / folder).rglob("*"))
    return {str(path.relative_to(root)) for path in paths if path.is_file() and path.suffix not in (".so", ".pyc")}


def build_sdist(sources, folder):
    code = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", code, folder], cwd=sources, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (sdist,) = folder.glob("*.tar.gz")
    return sdist


def needed(requirements, extras=()):
    """Those of a package's requirements that apply here."""
    for requirement in map(Requirement, requirements or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield requirement


def brought_by(requirements):
    """The names of the installed packages that pip would bring for these requirements."""
    seen, waiting = set(), list(requirements)
    while waiting:
        requirement = waiting.pop()
        key = canonicalize_name(requirement.name), frozenset(requirement.extras)
        if key not in seen:
            seen.add(key)
            waiting += needed(importlib.metadata.requires(requirement.name), requirement.extras)
    return {name for name, _ in seen}
