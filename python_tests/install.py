"""`python -m python_tests.install`: installs a wheel, an sdist and a git URL outside the checkout, and uses each.

It does so with nvcc hidden, then with it. It needs a package index but no model. Each of the six builds compiles
everything, unless ccache is installed.
"""

import argparse
import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

import torch
from packaging.tags import sys_tags

import specops
from csrc import build_plan
from python_tests.decoding.models import greedy, tiny, tokenizer_of, transformers
from python_tests.ops.cases import examples
from python_tests.packages import brought_by, build_sdist, copy_sources, needed, source_files

UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]
LETTERS, PROMPT = list("abcdefgh"), "cabbage"


def run(*command, status=0, **variables):
    """Its output and then its errors."""
    words = [*map(str, command)]
    done = subprocess.run(words, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode != status:
        raise SystemExit(f"{done.stdout}{done.stderr}\n{shlex.join(words)} ended with {done.returncode}, not {status}")
    return done.stdout + done.stderr


def make_environment(folder):
    """A venv that has only torch, NumPy and what they need, linked from this one. Gives its Python."""
    venv.create(folder, with_pip=True)
    site, linked = Path(sysconfig.get_path("purelib", vars={"base": folder})), folder / "linked"
    linked.mkdir()
    for package in map(importlib.metadata.distribution, brought_by(needed(["torch", "numpy"])) - {"setuptools"}):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__", *os.listdir(linked)}:
            (linked / name).symlink_to(package.locate_file(name))
    (site / "linked.pth").write_text(f"{linked}\n")
    return folder / "bin/python"


def hiding_nvcc():
    """The words that, put before a command, run it where there is no nvcc. Other processes still see it."""
    folders = [*os.get_exec_path(), f"{os.environ.get('CUDA_HOME')}/bin", "/usr/local/cuda/bin"]
    found = {os.path.realpath(path) for folder in folders if (path := shutil.which(f"{folder}/nvcc"))}
    if not found:
        return []
    mounts = "".join(f"mount --bind /dev/null {shlex.quote(path)} && " for path in found)
    words = [*UNSHARE, "sh", "-c", mounts + 'exec "$@"', "sh"]
    if shutil.which("unshare") and subprocess.run([*words, "true"]).returncode == 0:
        return words
    print("SKIPPED: hiding nvcc needs a mount namespace. SPECOPS_CUDA=0 stands in for it")
    return ["env", "SPECOPS_CUDA=0"]


def save_tiny_model(folder):
    """Gives transformers' answer to `PROMPT`."""
    model, tokenizer = tiny(vocab_size=len(LETTERS)), tokenizer_of(LETTERS)
    tokenizer.chat_template = "{{ messages[0].content }}h"
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer.decode(greedy(model, tokenizer.encode(PROMPT + "h"), 24))


class Check:
    """Works in the current folder."""

    def __init__(self):
        self.builds = Path("builds").absolute()
        self.sources = copy_sources(self.builds / "sources")
        os.environ["TMPDIR"] = str(self.builds)  # where pip unpacks and clones
        self.python = make_environment(Path("venv").absolute())
        self.command, self.pip = self.python.with_name("specops"), [self.python, "-m", "pip"]
        self.has_transformers = False

        git = ["git", "-C", self.sources, "-c", "user.name=check", "-c", "user.email=", "-c", "commit.gpgsign=false"]
        for words in (["init"], ["add", "."], ["commit", "-m", "The working tree"]):
            run(*git, *words)
        self.sdist = build_sdist(self.sources, self.builds)

        self.answer = save_tiny_model("model")
        Path("corpus.txt").write_text(PROMPT)
        torch.save(examples(), "calls.pt")

    def install_and_use(self, source, isolated, before, archs):
        if not isolated:
            run(*self.pip, "install", "setuptools>=70.1", "ninja")
        options = ["--no-cache-dir"] + ["--no-build-isolation"] * (not isolated)
        if source == "wheel":
            run(*before, *self.pip, "wheel", *options, "--no-deps", "--wheel-dir", "dist", self.sources)
            (wheel,) = Path("dist").absolute().iterdir()
            check_wheel(wheel, self.sources)
            if not self.has_transformers:
                self.use_without_transformers(wheel, archs)
            run(*self.pip, "install", f"{wheel}[transformers]")
            wheel.unlink()
        else:
            url = f"specops[transformers] @ git+file://localhost{self.sources}"  # pip 23 wants a host
            run(*before, *self.pip, "install", *options, f"{self.sdist}[transformers]" if source == "sdist" else url)
        self.has_transformers = True

        check_info(run(self.command, "info"), self.python.parents[1], archs)
        self.probe()
        text = run(self.command, "generate", "--model", "model", "--max-new-tokens", 24, PROMPT)
        assert text.startswith(f"{self.answer}\n"), f"expected {self.answer}, got {text}"
        text = run(self.command, "vocab", "corpus.txt", "--model", "model", "--output", "ranking.json")
        assert text.startswith(f"{len(PROMPT)} tokens counted"), text
        print("  generate gives transformers' tokens, and vocab counts")
        run(*self.pip, "uninstall", "--yes", "specops")
        assert "No module named 'specops'" in run(self.python, "-c", "import specops", status=1)

    def use_without_transformers(self, wheel, archs):
        run(*self.pip, "install", wheel)
        report = run(self.command, "info")
        check_info(report, self.python.parents[1], archs)
        assert re.search(r"transformers +not installed", report), report
        assert 'pip install ".[transformers]"' in run(self.command, "generate", "--model", "model", PROMPT, status=1)
        print("  without transformers, info works and generate says what to install")

    def probe(self):
        text = run(self.python, "-W", "ignore", self.sources / "python_tests/install_probe.py", "calls.pt")
        print("".join(f"  {line}\n" for line in text.splitlines()), end="")


def check_wheel(wheel, sources):
    tag = next(tag for tag in sys_tags() if tag.platform.startswith("linux_"))
    assert wheel.name == f"specops-{specops.__version__}-{tag}.whl", wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
        assert any(name.endswith("/LICENSE") for name in archive.namelist())
    binaries = {"specops/_ops.so", f"specops/_host{sysconfig.get_config_var('EXT_SUFFIX')}"}
    wrong = names ^ (source_files("specops", root=sources) | binaries | {"_specops_command.py", "_specops_plugins.py"})
    assert not wrong, f"missing from the wheel, or stray in it: {wrong}"


def check_info(report, folder, archs):
    assert f"{specops.__version__} in {folder}/" in report, report
    cuda = re.search(r"\n  CUDA +(.*)", report)[1]
    assert [*map(int, re.findall(r"sm_(\d+)", cuda))] == archs and cuda.startswith("built") == bool(archs), report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-cuda", action="store_true", help="leave out the builds with nvcc")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for variable in ("PYTHONPATH", "SPECOPS_CUDA"):
        os.environ.pop(variable, None)

    with tempfile.TemporaryDirectory(prefix="specops-install-") as scratch:
        os.chdir(scratch)
        check = Check()
        nvcc = None if args.no_cuda else build_plan.find_nvcc()
        rounds = [(hiding_nvcc(), [])] + ([([], build_plan.cuda_archs(nvcc)[0])] if nvcc else [])
        for before, archs in rounds:
            for source in ("wheel", "sdist", "git URL"):
                isolated = (source == "sdist") == bool(archs)  # each source is built both ways
                print(f"{source}, {'with' if archs else 'no'} nvcc, {'with' if isolated else 'no'} build isolation")
                check.install_and_use(source, isolated, before, archs)
    print("All installed and ran." if nvcc else "All installed and ran. SKIPPED: the builds with nvcc")


if __name__ == "__main__":
    main()
