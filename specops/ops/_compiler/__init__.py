"""The only code that uses torch's private names. It is loaded when an op that writes is first traced."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def private_names() -> Iterator[None]:
    """Goes around their uses, as a release of torch may drop any of them."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"specops: ops that write cannot be traced with torch {torch.__version__}, which lacks a private name "
            f"that this needs: {error}. Eager calls still work"
        ) from None
