"""`verify` on vLLM's tensors, for its drop-in and its plugin."""

import math
from typing import Any

import torch
from torch import Tensor

from specops._library import ops
from specops.ops.verify import verify


def verify_chains(
    logits: Tensor,
    cache: Any,
    draft_sampled: Tensor,
    cu_num_logits: Tensor,
    pos: Tensor,
    idx_mapping: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    steps: int,
    use_block_verification: bool,
    draft_temperature: Tensor,
    **controls: Any,
) -> tuple[Tensor, Tensor]:
    """`sampled` and `num_sampled`. The controls are `verify`'s, by slot."""
    if cache is not None:
        rule = "traversal" if use_block_verification else "token"
        controls.update(drawn="with_replacement", rule=rule, draft_logits=cache.values)
        controls.update(draft_temperature=draft_temperature)
        if cache.row_mapping is not None:
            controls.update(_sharded_rows(cache, expanded_idx_mapping, expanded_local_pos))
    parents, positions = ops._vllm_chains.default(cu_num_logits, pos)
    tokens, _, lengths, status = verify(
        logits, draft_sampled, parents, cu_num_logits, steps + 1, positions=positions, slots=idx_mapping, **controls
    )
    sampled, num_sampled = ops._vllm_results.default(tokens, lengths, status)
    return sampled, num_sampled


def _sharded_rows(cache: Any, slots: Tensor, steps: Tensor) -> dict[str, Tensor]:
    """The cache as one table of rows, whatever its strides, and the row that each node's child was drawn from."""
    (entries, depth, width), (entry_stride, step_stride, _) = cache.values.shape, cache.values.stride()
    stride = math.gcd(entry_stride, step_stride) or 1
    each_entry, each_step = entry_stride // stride, step_stride // stride
    count = (entries - 1) * each_entry + (depth - 1) * each_step + 1 if entries and depth else 0
    # A padding request's slot may be out of range, which would stop a GPU. A slot without a row has only placeholders.
    entry = cache.row_mapping.index_select(0, slots.clamp(0, len(cache.row_mapping) - 1)).clamp_(min=0)
    rows = torch.add(steps if each_step == 1 else steps * each_step, entry, alpha=each_entry)
    return {"draft_logits": cache.values.as_strided((count, width), (stride, 1)), "draft_rows": rows}
