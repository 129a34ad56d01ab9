"""The sdist and the metadata. `python -m python_tests.install` builds and installs the packages."""

import ast
import email
import importlib.metadata
import re
import sys
import tarfile

import pytest
from packaging.utils import canonicalize_name

import specops
from python_tests.packages import ROOT, brought_by, build_sdist, copy_sources, needed, source_files

TOP_FILES = {"LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"}
TOP_FILES |= {"_specops_command.py", "_specops_plugins.py"}
STRAYS = ["specops/_stale.so", "csrc/__pycache__/plan.pyc", "csrc/tree/cpu.o", "csrc/tree/cpu.cpp~", "specops_old/a.py"]


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """Its files' contents by name."""
    folder = tmp_path_factory.mktemp("sdist")
    sources = copy_sources(folder / "sources")
    for stray in STRAYS:
        (sources / stray).parent.mkdir(exist_ok=True)
        (sources / stray).touch()
    with tarfile.open(build_sdist(sources, folder)) as archive:
        return {file.name.split("/", 1)[1]: archive.extractfile(file).read() for file in archive if file.isfile()}


@pytest.fixture
def metadata(sdist):
    return email.message_from_bytes(sdist["PKG-INFO"])


def test_the_sdist_holds_every_source_and_nothing_else(sdist):
    generated = {"PKG-INFO", "setup.cfg", *(name for name in sdist if name.startswith("specops.egg-info/"))}
    assert {*sdist} - generated == TOP_FILES | source_files("specops", "csrc")


def test_the_metadata_has_the_version_and_the_licence(metadata):
    assert metadata["Version"] == specops.__version__
    assert (metadata["License"], metadata["License-File"]) == ("Apache-2.0", "LICENSE")


def test_only_torch_and_numpy_are_required_and_each_extra_brings_its_package(metadata):
    def names(*extras):
        return {requirement.name for requirement in needed(metadata.get_all("Requires-Dist"), extras)}

    assert names() == {"torch", "numpy"}
    extras = {extra: names(extra) - names() for extra in metadata.get_all("Provides-Extra")}
    assert extras == {
        "transformers": {"transformers", "ijson", "rich", "pillow", "cryptography"},
        "flashinfer": {"flashinfer-python"},
        "grammar": {"xgrammar"},
        "triton": {"triton"},
    }
    assert {*re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/install.md").read_text(), re.MULTILINE)} == {*extras}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]


def test_the_transformers_extra_brings_all_that_the_commands_import(metadata):
    pytest.importorskip("transformers")
    folders = "cli", "decoding", "dream", "pipeline", "vocab"
    paths = [path for folder in folders for path in (ROOT / "specops" / folder).rglob("*.py")]
    modules = {module for path in paths for module in imports_of(path)} - sys.stdlib_module_names
    modules -= {"specops", "xgrammar"}  # the commands take no grammar
    modules.add("jinja2")  # transformers needs it for chat templates, and does not require it
    owners = importlib.metadata.packages_distributions()
    brought = brought_by(needed(metadata.get_all("Requires-Dist"), ["transformers"]))
    assert "tqdm" in modules
    assert not {module for module in modules if not brought & {*map(canonicalize_name, owners.get(module, ()))}}


def test_no_install_command_asks_an_index_for_specops():
    """It is on none, so pip would find nothing or a stranger's package."""
    paths = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *(ROOT / name for name in source_files("specops", "csrc"))]
    bare = re.compile(r"""pip install (-\S+ )*["']?specops\b(?!(\[[\w,]+\])? @|-)""")
    assert not [path for path in paths if bare.search(path.read_text())]
