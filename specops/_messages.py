"""What the command and the pipeline say on standard error."""

import re
import sys

HOW_TO_REBUILD = (
    "put nvcc on PATH (or set CUDA_HOME) and run "
    "`pip install --no-build-isolation --force-reinstall --no-deps .` in the source folder"
)


def inert(text: str) -> str:
    """With the characters that would command a terminal spelled out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def note(text: str) -> None:
    print(inert(text), file=sys.stderr)
