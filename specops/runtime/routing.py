"""A pass whose residual stream goes through the layers as a drafter says: some skipped, repeated or fed otherwise."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn

from specops.runtime.redirect import Redirects, original

HALVES = ("attention", "mlp")
SCORING_MLPS = ("GptOssMLP", "Ernie4_5_VLMoeMoeBlock")  # they also give their router's scores


class RunLayer(Protocol):
    def __call__(self, x: Tensor, half: str | None = None) -> Tensor: ...


Route = Callable[[int, Tensor, RunLayer], Tensor]  # from a layer's index, its [T, H] input and itself, to its output


def routed(runner: Any, route: Route) -> Redirects:
    """The fused layers are one call, so the model's own run in their place."""
    layers = {block["layer"] for block in runner.blocks}
    if runner.architecture.is_recurrent or len(layers) != runner.depth or len(runner.blocks) != runner.depth:
        raise ValueError(f"route needs one attention in every layer, which {type(runner.inner).__name__} does not have")
    redirects = Redirects(runner.redirects)
    if runner.architecture.fused is not None:
        redirects.add(runner.modules[runner.architecture.fused], "forward", _own_forward)
    for number, block in enumerate(runner.blocks):
        redirects.add(block["layer"], "__call__", functools.partial(_layer, route, number))
        for half in filter(block.get, HALVES):
            redirects.add(block[half], "__call__", functools.partial(unless_skipped, half))
    return redirects


def _own_forward(active: Any, body: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return original(type(body).forward)(body, *args, **kwargs)


def _layer(
    route: Route, number: int, active: Any, layer: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    block, name = active.runner.blocks[number], type(layer).__name__

    def checked(what: str, x: Any) -> Tensor:
        if not isinstance(x, Tensor) or x.shape != hidden_states.shape[1:]:
            got = [*x.shape] if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(f"{what} must be a tensor of shape {[*hidden_states.shape[1:]]}, got {got}")
        return x[None]

    def run(x: Tensor, half: str | None = None) -> Tensor:
        if half not in (None, *HALVES):
            raise ValueError(f'half must be "attention", "mlp" or None, got {half!r}')
        if half and block["mlp"] is None:
            raise ValueError(f"route cannot run half of a {name}: it has no module named mlp")
        active.skipped = {block[other] for other in HALVES if half not in (None, other)}
        active.visits[block["attention"]] = 0
        output = original(type(layer).__call__)(layer, checked("run's input", x), *args, **kwargs)
        if not isinstance(output, Tensor) or output.shape != hidden_states.shape or len(output) != 1:
            raise ValueError(f"route cannot run a {name}: it gives more than one residual stream")
        return output[0]

    return checked("route's result", route(number, hidden_states[0], run))


def unless_skipped(half: str, active: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Calls half of a layer. A skipped one adds nothing to the residual stream."""
    if module not in active.skipped:
        return original(type(module).__call__)(module, *args, **kwargs)
    nothing = (args[0] if args else kwargs["hidden_states"]) * 0
    return (nothing, None) if half == "attention" or type(module).__name__ in SCORING_MLPS else nothing
