"""Recovers the arguments that transformers 5.27 takes from its caller, and does not hand to a `custom_generate`.

It drops `streamer`, `assistant_model`, `synced_gpus`, `tokenizer` and `assistant_tokenizer` whatever the callable's
signature, so they can only be read from its frames. Nothing in transformers is patched.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

WITHHELD = ("streamer", "assistant_model", "synced_gpus")
RECEIPT = inspect.Parameter("_has_tokenizers", inspect.Parameter.KEYWORD_ONLY, default=False)


def _locals_of(function: str) -> dict[str, Any]:
    """Those of the innermost running call of that function of transformers' generation; empty if there is none."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == function and frame.f_globals.get("__name__") == "transformers.generation.utils":
            return frame.f_locals
        frame = frame.f_back
    return {}


class HandedOver:
    """Wraps a `custom_generate` function, so that it gets those arguments. If they are not found, the call raises.

    Having dropped `tokenizer`, transformers would refuse `stop_strings` before ever calling the function. But just
    before it drops the tokenizers, it reads the function's signature: the one moment at which they can be put back.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function = function

    def __call__(self, model: Any, *args: Any, _has_tokenizers: bool = False, **kwargs: Any) -> Any:
        given = _locals_of("generate")
        is_found = given.get("self") is model and given.keys() >= {*WITHHELD, "custom_generate"}
        # A caller's own wrapper has a signature of its own, so the tokenizers are for it to pass.
        if not is_found or (not _has_tokenizers and self._is(given["custom_generate"])):
            raise RuntimeError(
                "specops.generate cannot find the arguments of model.generate, so a streamer, an assistant or a "
                "tokenizer could be lost. Call it as model.generate(..., custom_generate=specops.generate). If you "
                "did, this transformers has changed: install 5.27, or use specops.Decoder"
            )
        return self._function(model, *args, **{name: given[name] for name in WITHHELD} | kwargs)

    def _is(self, function: Any) -> bool:
        return (function.func if isinstance(function, functools.partial) else function) is self

    def __reduce__(self) -> str:
        return self._function.__name__  # pickled and copied by name, as a function is

    @property
    def __signature__(self) -> inspect.Signature:
        signature, sorting = inspect.signature(self._function), _locals_of("_extract_generation_mode_kwargs")
        if not sorting.keys() >= {"generation_mode_kwargs", "kwargs"}:
            return signature
        taken = sorting["generation_mode_kwargs"]
        sorting["kwargs"].update({key: taken[key] for key in ("tokenizer", "assistant_tokenizer") if key in taken})
        sorting["kwargs"][RECEIPT.name] = True
        *named, others = signature.parameters.values()
        return signature.replace(parameters=[*named, RECEIPT, others])
