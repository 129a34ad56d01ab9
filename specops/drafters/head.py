"""A draft model's reduced LM head, and the two ways in which it chooses a node's children."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specops.ops.lm_head import lm_head_topk
from specops.ops.sampling import draw_children
from specops.runtime.plan import for_each_row
from specops.runtime.request import Request, filters

MAX_CHILDREN = 64  # as in csrc/lm_head/lm_head.h
SHOWN = 10  # probabilities that a controller sees


class Head:
    """Scores `rows` of the model's head, or all. It proposes `token_ids[row]`, or the row itself.

    `allowed` has, by request, a bit for each of those tokens that it may be offered.
    """

    def __init__(self, layer: Any, rows: Tensor | None, token_ids: Tensor | None, allowed: dict[int, Tensor]) -> None:
        self.weight, self.allowed = layer.weight.detach(), allowed
        self.options = {"rows": rows, "token_ids": token_ids, "bias": layer.bias}
        self.most = min(MAX_CHILDREN, len(self.weight if rows is None else rows))
        if token_ids is not None:
            shared = (token_ids >= 0).nonzero()[:, 0]
            self.own_ids = shared.new_zeros(int(token_ids.max()) + 1).index_put_((token_ids[shared],), shared)

    def aim_at(self, requests: Sequence[Request], samples: bool, watched: bool) -> None:
        """From here on it drafts for these. If watched, it keeps the `logprobs` and `entropy` of its last rows."""
        self.controls, self.watched = filters(requests, self.weight.device) if samples else {}, watched
        self.bits = torch.stack([self.allowed[request.index] for request in requests]) if self.allowed else None

    def to_read(self, tokens: Tensor) -> Tensor:
        """Proposed tokens as the draft model's own. A placeholder becomes some real token."""
        return tokens.clamp(min=0) if self.options["token_ids"] is None else self.own_ids[tokens.clamp(min=0)]

    def likeliest(self, hidden: Tensor, k: int, depth: int | Tensor) -> tuple[Tensor, Tensor]:
        """The best `k` under the very noise that the target will use, and the log-chance that it picks each."""
        scored = max(k, SHOWN) if self.watched else k
        if not self.controls:
            tokens, logits = self._top(hidden, scored)
        else:
            keys = self._by_row(len(hidden), "temperature", "seeds", "positions")
            noise = hidden.new_empty(len(hidden), min(scored, self.most), dtype=torch.float32)
            tokens, logprobs = self._top(hidden, scored, **keys | {"positions": keys["positions"] + depth}, noise=noise)
            logits = (logprobs + noise) * keys["temperature"][:, None]
        if scored > k:
            tokens, logits = tokens[:, :k], logits[:, :k]
        return tokens, logits.log_softmax(1)

    def draw(self, hidden: Tensor, k: int, nodes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`k` children drawn without replacement, and the ids and weights of the distribution that they came from.

        That distribution is cut to the best 64, so that it too is never as wide as the vocabulary.
        """
        controls = self._by_row(len(hidden), *self.controls)
        ids, logprobs = self._top(hidden, MAX_CHILDREN, temperature=controls["temperature"])
        controls["temperature"] = torch.ones_like(controls["temperature"])
        columns, _, floors = draw_children(logprobs, k, drawn="without_replacement", nodes=nodes, **controls)
        children = ids.gather(1, columns.clamp(min=0)).where(columns >= 0, -1)
        return children, ids, logprobs.exp() * (logprobs >= floors[:, None])

    def _top(self, hidden: Tensor, k: int, **extras: Tensor) -> tuple[Tensor, Tensor]:
        if self.watched:
            self.entropy = extras["entropy"] = hidden.new_empty(len(hidden), dtype=torch.float32)
        if self.bits is not None:
            extras["allowed"] = self.bits.repeat_interleave(len(hidden) // len(self.bits), 0)
        tokens, self.logprobs, _ = lm_head_topk(hidden, self.weight, min(k, self.most), **self.options, **extras)
        return tokens, self.logprobs

    def _by_row(self, rows: int, *names: str) -> dict[str, Any]:
        return {name: for_each_row(self.controls[name], rows // len(self.controls[name])) for name in names}
