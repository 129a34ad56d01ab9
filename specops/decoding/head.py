"""A draft model's reduced LM head, and the two ways in which it chooses a node's children."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specops.decoding.levels import for_each_row
from specops.decoding.request import Request, sampling_controls
from specops.ops.lm_head import lm_head_topk
from specops.ops.sampling import draw_children

MAX_CHILDREN = 64  # as in csrc/lm_head/lm_head.h


class Head:
    """Scores `rows` of the model's head, or all. It proposes `token_ids[row]`, or the row itself."""

    def __init__(self, layer: Any, rows: Tensor | None, token_ids: Tensor | None) -> None:
        self.weight = layer.weight.detach()
        self.options = {"rows": rows, "token_ids": token_ids, "bias": layer.bias}
        self.most = min(MAX_CHILDREN, len(self.weight if rows is None else rows))
        self.controls: dict[str, Any] = {}
        if token_ids is not None:
            shared = (token_ids >= 0).nonzero()[:, 0]
            self.own_ids = shared.new_zeros(int(token_ids.max()) + 1).index_put_((token_ids[shared],), shared)

    def aim_at(self, requests: Sequence[Request]) -> None:
        """From here on, samples as these requests do. With none, it is greedy."""
        self.controls = sampling_controls(requests, self.weight.device)

    def to_read(self, tokens: Tensor) -> Tensor:
        """Proposed tokens as the draft model's own. A placeholder becomes some real token."""
        return tokens.clamp(min=0) if self.options["token_ids"] is None else self.own_ids[tokens.clamp(min=0)]

    def likeliest(self, hidden: Tensor, k: int, depth: int) -> tuple[Tensor, Tensor]:
        """The best `k` under the very noise that the target will use, and the log-chance that it picks each."""
        if not self.controls:
            tokens, logits, _ = self._top(hidden, k)
        else:
            keys = self._by_row(len(hidden), "temperature", "seeds", "positions")
            noise = hidden.new_empty(len(hidden), min(k, self.most), dtype=torch.float32)
            tokens, logprobs, _ = self._top(hidden, k, **keys | {"positions": keys["positions"] + depth}, noise=noise)
            logits = (logprobs + noise) * keys["temperature"][:, None]
        return tokens, logits.log_softmax(1)

    def draw(self, hidden: Tensor, k: int, nodes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`k` children drawn without replacement, and the ids and weights of the law that they were drawn from.

        That law is cut to the best 64, so that it too is never as wide as the vocabulary.
        """
        controls = self._by_row(len(hidden), *self.controls)
        ids, logprobs, _ = self._top(hidden, MAX_CHILDREN, temperature=controls["temperature"])
        controls["temperature"] = torch.ones_like(controls["temperature"])
        columns, _, floors = draw_children(logprobs, k, drawn="without_replacement", nodes=nodes, **controls)
        children = ids.gather(1, columns.clamp(min=0)).where(columns >= 0, -1)
        return children, ids, logprobs.exp() * (logprobs >= floors[:, None])

    def _top(self, hidden: Tensor, k: int, **sampling: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return lm_head_topk(hidden, self.weight, min(k, self.most), **self.options, **sampling)

    def _by_row(self, rows: int, *names: str) -> dict[str, Any]:
        return {name: for_each_row(self.controls[name], rows // len(self.controls[name])) for name in names}
