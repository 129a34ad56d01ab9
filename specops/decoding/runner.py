"""Runs a transformers model on packed nodes, with our attention and our cache in the place of its own."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specops.decoding import twin
from specops.decoding.cache import PagedCache
from specops.ops.attention import tree_attention
from specops.ops.kv_cache import kv_append

PREFILL_ROWS = {"cpu": 512, "cuda": 4096}


@dataclass(frozen=True)
class Pass:
    """What every layer of one forward pass needs."""

    cache: PagedCache
    block_table: Tensor
    prefix_lens: Tensor
    cu_nodes: Tensor
    mask: Tensor | None


def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: None, **options: Any) -> tuple[Tensor, None]:
    """A transformers `AttentionInterface` function. It gets `[1, heads, T, dim]` and gives `[1, T, heads, dim]`."""
    if not options.keys() >= {"specops_pass", "scaling"}:  # GPT-2, in transformers 5.0
        raise ValueError(f"this transformers passes too little to {type(module).__name__}: upgrade to 5.27 or later")
    step: Pass = options["specops_pass"]
    q, k, v = (rows[0].transpose(0, 1) for rows in (q, k, v))
    k_cache, v_cache = step.cache.layer(module.layer_idx, k, v)
    kv_append(k, v, k_cache, v_cache, step.block_table, step.prefix_lens, step.cu_nodes)
    out, _ = tree_attention(
        q, k_cache, v_cache, step.block_table, step.prefix_lens, step.cu_nodes, step.mask,
        scale=options["scaling"], window=options.get("sliding_window") or 0, softcap=options.get("softcap") or 0.0,
    )  # fmt: skip
    return out[None], None


class Runner:
    def __init__(self, model: Any) -> None:
        from transformers import AttentionInterface

        twin.check_model(model)
        AttentionInterface.register("specops", attend)
        self.model = twin.make_twin(model, "specops")
        self.device: torch.device = model.device
        self.vocabulary: int = model.get_input_embeddings().weight.shape[0]
        self.positions = twin.position_limit(model.config)

    def tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def plan(
        self,
        cache: PagedCache,
        owners: Sequence[int],
        prefixes: Sequence[int],
        cu_nodes: Sequence[int],
        mask: Tensor | None = None,
    ) -> Pass:
        ends = [prefix + cu_nodes[b + 1] - cu_nodes[b] for b, prefix in enumerate(prefixes)]
        return Pass(cache, cache.block_table(owners, ends), self.tensor(prefixes), self.tensor(cu_nodes), mask)

    def logits(self, step: Pass, tokens: Tensor, positions: Tensor, rows: Tensor | None = None) -> Tensor:
        """Stores the nodes' keys and values, and gives the logits after each, or only after `rows`."""
        # Only a node too deep to be emitted can pass the limit.
        positions = positions.clamp(max=self.positions - 1)
        return self.model(
            input_ids=tokens[None], position_ids=positions[None], logits_to_keep=0 if rows is None else rows,
            use_cache=False, return_dict=True, specops_pass=step,
        ).logits[0]  # fmt: skip

    def read(self, cache: PagedCache, chains: Mapping[int, tuple[int, Sequence[int]]]) -> Tensor:
        """Reads each owner's (prefix length, further tokens), and gives the logits after the last token of each."""
        rows = (
            (owner, prefix + i, token, i + 1 == len(tokens))
            for owner, (prefix, tokens) in chains.items()
            for i, token in enumerate(tokens)
        )
        logits = []
        while chunk := list(itertools.islice(rows, PREFILL_ROWS[self.device.type])):
            owners, positions, tokens, is_last = zip(*chunk, strict=True)
            starts = [i for i, owner in enumerate(owners) if i == 0 or owner != owners[i - 1]]
            step = self.plan(cache, [owners[i] for i in starts], [positions[i] for i in starts], [*starts, len(chunk)])
            last_rows = self.tensor([i for i, last in enumerate(is_last) if last])
            logits.append(self.logits(step, self.tensor(tokens), self.tensor(positions), last_rows))
        return torch.cat(logits)
