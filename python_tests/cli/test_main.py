import re
import shlex
import subprocess
import sys

import pytest

import specops
from python_tests.packages import ROOT
from specops.cli import flags
from specops.cli.main import COMMANDS, main, make_parser


def script(*arguments):
    """Runs what the installed script does. Gives its output, and the modules that it loaded."""
    module, function = re.search(r'^specops = "(\w+):(\w+)"', (ROOT / "pyproject.toml").read_text(), re.M).groups()
    code = f"import atexit, sys, {module}; atexit.register(lambda: print(*sys.modules)); exit({module}.{function}())"
    done = subprocess.run([sys.executable, "-c", code, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *lines, modules = done.stdout.splitlines()
    return "\n".join(lines), {*modules.split()}


def test_the_script_loads_torch_only_to_run_a_command():
    for arguments, wanted in (["generate", "--help"], "--temperature"), (["--version"], specops.__version__):
        out, modules = script(*arguments)
        assert wanted in out and not modules & {"torch", "transformers", "numpy"}
    out, modules = script("info")
    assert f"{specops.__version__} in " in out and "specops.ops.verify" in modules


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_has_examples_that_parse(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    examples = re.findall(r"^  specops ([^<>\n]*)", capsys.readouterr().out.partition("\nexamples:")[2], re.M)
    assert {make_parser().parse_args(shlex.split(example)).command for example in examples} == {name}


def test_the_help_gives_the_pipelines_own_default():
    from specops.pipeline._front import WINDOW

    assert flags.WINDOW == WINDOW
