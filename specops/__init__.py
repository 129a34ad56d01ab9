"""Fused, exact kernels for speculative decoding. Importing this package registers `torch.ops.specops.*`."""

import importlib
from typing import TYPE_CHECKING, Any

from specops import reference
from specops.ops.attention import tree_attention
from specops.ops.kv_cache import kv_append, kv_compact
from specops.ops.linear import linear
from specops.ops.tree import tree_mask
from specops.ops.verify import verify

if TYPE_CHECKING:
    from specops.decoding import Decoder, Draft, Drafter, Generation

__version__ = "0.1.0"

__all__ = [
    "Decoder",
    "Draft",
    "Drafter",
    "Generation",
    "kv_append",
    "kv_compact",
    "linear",
    "reference",
    "tree_attention",
    "tree_mask",
    "verify",
]


def __getattr__(name: str) -> Any:
    # An engine that wants one op does not load the loop.
    if name in __all__:
        return getattr(importlib.import_module("specops.decoding"), name)
    raise AttributeError(f"module 'specops' has no attribute {name!r}")
