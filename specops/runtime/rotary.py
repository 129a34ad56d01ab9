"""Rotary embeddings that change with the text's length: `dynamic` and `longrope`.

transformers takes that length from the largest position in a call. In a batch of trees each row must have its own.
"""

import copy
from typing import Any

import torch
from torch import Tensor


def switch_of(module: Any) -> int:
    """The length up to which a module's frequencies stay as they are. 0 if it is not such an embedding."""
    if not hasattr(module, "rope_type") or not hasattr(module, "original_max_seq_len"):
        return 0
    rope = module.config.rope_parameters
    switches = [
        each["original_max_position_embeddings"] if each["rope_type"] == "longrope" else module.original_max_seq_len
        for each in ([rope] if "rope_type" in rope else filter(None, rope.values()))
        if each["rope_type"] == "longrope" or "dynamic" in each["rope_type"]
    ]
    return min(switches, default=0)


def by_own_length(active: Any, module: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    plan = active.plan
    lengths = (plan.positions + 1 if plan.text_lengths is None else plan.text_lengths).clamp(min=switch_of(module))
    if module.rope_type == "longrope":  # it has only two sets of frequencies
        lengths = lengths.where(lengths == switch_of(module), lengths.max())
    scratch = copy.copy(module)  # it keeps the frequencies of its longest call
    scratch._buffers = {name: buffer.clone() for name, buffer in module._buffers.items()}
    first = torch.zeros_like(position_ids[..., :1])
    scratch.forward(x, first, *args, **kwargs)  # which a short one resets
    tables: list[Tensor] = []
    for length in lengths.unique().tolist():
        result = scratch.forward(
            x, torch.cat([position_ids.clamp(max=length - 1), first + length - 1], -1), *args, **kwargs
        )
        own = [table[..., :-1, :] for table in (result if isinstance(result, tuple) else [result])]
        tables = [new.where(lengths[:, None] == length, old) for new, old in zip(own, tables or own, strict=True)]
    return tuple(tables) if isinstance(result, tuple) else tables[0]
