"""Frequency-ranked vocabularies: the tokens that a drafter's head scores."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specops.vocab.foreign import read_foreign
from specops.vocab.ranking import Ranking, looks_like_json

__all__ = ["load_vocab"]


def load_vocab(path: str | os.PathLike[str], tokenizer: Any, size: int | None = None) -> Tensor:
    """The token ids in a file, for `lm_head_topk`'s `rows` or `token_ids`, or for `ModelDrafter`'s `vocab`.

    Args:
        path: a file from `specops vocab`; an FR-Spec or SGLang token map; or an EAGLE-3 checkpoint or its folder.
        tokenizer: the one that the ids must belong to. Only our own files name theirs; the others must merely fit it.
        size: keeps the most frequent so many. By default, the size that the file was saved with.
    """
    if size is not None and (not isinstance(size, int) or size < 1):
        raise ValueError(f"size must be a whole number above 0, got {size!r}")
    path = Path(path)
    if not looks_like_json(path):
        return read_foreign(path, tokenizer, size)
    return torch.tensor(Ranking.load(path, tokenizer).best(size))
