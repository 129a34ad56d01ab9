"""Medusa: a head for each depth, all on the target's last hidden state."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from specops.drafters.published.block import BlockDrafter
from specops.drafters.published.block_network import MAX_BLOCK
from specops.drafters.published.checkpoint import MAX_LAYERS, Checkpoint
from specops.drafters.published.layer import linear
from specops.drafters.published.vocabulary import ReducedHead
from specops.ops.lm_head import lm_head_topk
from specops.runtime.plan import Plan
from specops.runtime.request import Request

TOP_K = 16  # candidates at each depth


class Medusa(BlockDrafter):
    observed_layers, reach = (-1,), 1

    def __init__(self, checkpoint: Checkpoint, *, vocab: Sequence[int] | Tensor | None = None, **options: Any) -> None:
        super().__init__(checkpoint, **options)
        checkpoint.layer_config = checkpoint.target.inner.config.get_text_config(decoder=True)  # it has no sizes
        size, layers = checkpoint.layer_config.hidden_size, checkpoint.number("medusa_num_layers", 1, MAX_LAYERS, 1)
        inside = "medusa_head." if "medusa_head.0.0.linear.weight" in checkpoint else ""  # a whole model's checkpoint
        # Its authors' configs count fewer heads than their files have.
        later = (f"{inside}{index}." for index in range(1, MAX_BLOCK))
        prefixes = [f"{inside}0.", *itertools.takewhile(lambda each: f"{each}0.linear.weight" in checkpoint, later)]
        self.blocks = [
            [
                (checkpoint.matrix(f"{key}weight", size, size), checkpoint.tensor(f"{key}bias", size))
                for key in (f"{prefix}{layer}.linear." for layer in range(layers))
            ]
            for prefix in prefixes
        ]
        keys, self.depth = [f"{prefix}{layers}.weight" for prefix in prefixes], len(prefixes)
        if keys[0] in checkpoint:
            self.heads = [ReducedHead(checkpoint, vocab, key) for key in keys]
        else:  # all end in the target's
            self.heads = [ReducedHead(checkpoint, vocab, keys[0])] * self.depth
        checkpoint.check_all_used(*(["model.", "lm_head."] if inside else []))

    def _read_heads(self, plan: Plan, states: Tensor) -> tuple[Tensor, ...]:
        outputs = []
        for blocks in self.blocks:
            x = states
            for weight, bias in blocks:
                x = x + silu(linear(x, weight, bias))
            outputs.append(x)
        return tuple(outputs)

    def best_tokens(
        self, requests: Sequence[Request], depth: int, keys: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        hidden, found = self.passes.run(self._read_heads, *self.take_unread(requests)), []
        for level, head in enumerate(self.heads[:depth]):
            own = {name: rows[level::depth].contiguous() for name, rows in keys.items()}
            found.append(lm_head_topk(hidden[level], head.weight, min(TOP_K, head.most), **head.options, **own))
        tokens, logprobs, _ = (torch.stack(parts, 1) for parts in zip(*found, strict=True))
        return tokens, logprobs, {}
