"""Where the `specops` script starts. It reads its arguments before it imports torch, so that `--help` is instant."""

import importlib.util
import sys


def main() -> int:
    # Importing `specops.cli` would first run the package's `__init__`, which registers the ops. That is put off.
    spec = importlib.util.find_spec("specops")
    assert spec and spec.loader
    sys.modules["specops"] = package = importlib.util.module_from_spec(spec)
    from specops.cli.main import make_parser, run

    args = make_parser().parse_args()
    try:
        spec.loader.exec_module(package)
    except KeyboardInterrupt:
        return 130
    return run(args)
