"""The target drafts with its first layers, then its final norm and its head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specops._checks import as_list, whole_number
from specops.drafters._target import ConfidentDrafter, PartialDrafter
from specops.drafters.base import Drafter, Learnt
from specops.ops.lm_head import lm_head_topk
from specops.runtime.request import Request

DECAY = 0.95  # of the tallies, each step
FINAL_NORMS = ("norm", "ln_f", "final_layernorm", "final_layer_norm")
PROMPT_TOKENS = 32  # the last ones, which give the first tallies


def early_exit(model: Any, layers: int, **options: Any) -> Drafter:
    """LayerSkip: drafts with the target's first `layers` layers. `options` are `ModelDrafter`'s."""
    drafter = PartialDrafter(model, **options)
    drafter._exit_after(whole_number("layers", layers, 0, drafter._layer_count))
    return drafter


def dynamic_exit(model: Any, exits: Sequence[int] | None = None, **options: Any) -> Drafter:
    """DEL: each step takes the exit that promises the most tokens for each layer run, or drafts nothing.

    Args:
        exits: the numbers of layers to choose among; by default, all. Each costs a row of the head for every token.
        options: `ModelDrafter`'s. Without a shape among them, drafts are chains of up to 18.
    """
    return _DynamicExit(model, exits, **options)


class _DynamicExit(ConfidentDrafter):
    def __init__(self, model: Any, exits: Sequence[int] | None, **options: Any) -> None:
        super().__init__(model, 18, **options)
        last = self._layer_count - 1
        given = range(1, last + 1) if exits is None else as_list("exits", "numbers of layers", exits)
        self._exits = sorted({whole_number(f"exits[{i}]", layers, 1, last) for i, layers in enumerate(given)})
        if not self._exits:
            raise ValueError(f"there is no exit to choose: exits is {exits}, and the model has {last + 1} layers")
        self.observed_layers, body = [*self._exits, -1], self._runner.inner.get_decoder()
        if not (norms := [getattr(body, name) for name in FINAL_NORMS if getattr(body, name, None)]):
            raise ValueError(f"{type(body).__name__} has no final norm that dynamic_exit knows")
        # By exit: the tokens that agreed with the last layer's and those that did not, and their summed confidence.
        self._norm, self._learnt = norms[0], Learnt(torch.zeros(2, 2, len(self._exits), dtype=torch.float64))

    def join(self, requests: Sequence[Request]) -> None:
        super().join(requests)
        self._first_row = -PROMPT_TOKENS

    def observe_hidden(self, requests: Sequence[Request], states: Sequence[Tensor]) -> None:
        states = [own[self._first_row :] for own in states]
        rows, self._first_row = torch.cat(states), 0  # from now on, they are accepted paths
        agree, logprobs = self._agreement(rows)
        sides = torch.stack([agree, ~agree])
        found = torch.stack([sides, sides * logprobs.view_as(agree).exp()]).cpu()
        for request in {request.group: request for request in requests}.values():
            self._learnt[request].mul_(DECAY)
        for request, own in zip(requests, found.split([*map(len, states)], 2), strict=True):
            self._learnt[request].add_(own.sum(2))

    def _agreement(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each exit picks the last layer's token, and how sure it is."""
        head, early = self._head, self._runner.by_itself(self._norm, rows[:, :-1]).flatten(0, 1)
        tokens, logprobs, _ = lm_head_topk(early, head.weight, 1, **head.options)
        best = lm_head_topk(rows[:, -1], head.weight, 1, bias=self._runner.head.bias)[0]
        return tokens.view(len(rows), -1) == best, logprobs

    def _rehearse(self, request: Request) -> None:
        super()._rehearse(request)
        weight = self._head.weight
        for rows in (1 << bit for bit in range(PROMPT_TOKENS.bit_length() + 1)):
            self._agreement(weight.new_zeros(rows, len(self.observed_layers), weight.shape[1]))

    def _adapt(self, requests: Sequence[Request]) -> bool:
        (counts, sums), lengths = self._learnt[requests[0]], torch.arange(self._shape.depth + 1)
        rates, costs = counts[0] / counts.sum(0), torch.tensor(self._exits)[:, None] * lengths + self._layer_count
        best, length = divmod(int(((rates[:, None] ** lengths).cumsum(1) / costs).argmax()), len(lengths))
        self._exit_after(self._exits[best])
        # An exit that has never been wrong has no threshold.
        self._confidence = float((sums / counts)[:, best].mean().nan_to_num(0))
        return length > 0
