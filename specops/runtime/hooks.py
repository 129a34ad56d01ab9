"""The user's hooks. A pass shows them many tokens as one sequence, which is right only if they treat each by itself."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

KINDS = ("_forward_pre_hooks", "_forward_hooks")


def user_hooks(module: nn.Module) -> list[int]:
    """Their ids, without those that transformers leaves on a model after `output_hidden_states`, which only look on."""
    hooks = (each for kind in KINDS for each in vars(module)[kind].items())
    return [key for key, hook in hooks if getattr(hook, "__module__", "") != "transformers.utils.output_capturing"]


def global_hooks() -> list[dict[int, Any]]:
    return [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]


def checked_hooks(name: str, kind: str, active: Any, module: nn.Module) -> dict[int, Any]:
    """A hook may depend on a switch or on a position that no probe shows it, so it is checked in every pass."""
    hooks, count = vars(module)[kind], len(active.plan.tokens)
    if count == 1 or (active.runner.device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return hooks
    return {key: functools.partial(_run, name, count, hook) for key, hook in hooks.items()}


def _run(name: str, count: int, hook: Callable[..., Any], module: nn.Module, *given: Any) -> Any:
    """One that changes anything is called again, with each token as a sequence of its own, and must do the same."""

    def apart(each: Tensor) -> Tensor:
        return each.transpose(0, 1) if each.dim() <= 3 and each.shape[:2] == (1, count) else each

    def agree(packed: Any, separate: Any) -> bool:
        ours, theirs = [*map(apart, _tensors(packed))], [*_tensors(separate)]
        return len(ours) == len(theirs) and all(map(_is_close, ours, theirs))

    copies = _mapped(lambda each: each if each.is_meta else apart(each).clone(), given)
    result = hook(module, *given)
    if (result is not None or not agree(given, copies)) and not agree((result, given), (hook(module, *copies), copies)):
        raise ValueError(
            f"the hook on {name or 'the model'} treats a token by its place among the others, as no tree can"
        )
    return result


def _is_close(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or one.is_meta:
        return one.shape == other.shape
    if not torch.equal(is_finite := one.isfinite(), other.isfinite()):
        return False
    return bool((row_errors(one, other, is_finite) <= (1e-4 if one.is_cpu else 1e-2)).all())


def row_errors(ours: Tensor, theirs: Tensor, counts: Tensor) -> Tensor:
    """Each row's distance from the other's, over that one's size."""
    ours, theirs = ours.float().where(counts, 0), theirs.float().where(counts, 0)
    return (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-30)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ():
        yield from _tensors(each)


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, dict):  # or a `ModelOutput`
        items = {key: _mapped(function, each) for key, each in value.items()}
        return type(value)(**items) if dataclasses.is_dataclass(value) else items
    if type(value) in (tuple, list):
        return type(value)(_mapped(function, each) for each in value)
    return function(value) if isinstance(value, Tensor) else value
