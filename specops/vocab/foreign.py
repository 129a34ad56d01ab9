"""Other projects' token maps: FR-Spec's and SGLang's lists of ids, and EAGLE-3's `d2t` offsets."""

import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specops._library import MAX_VOCABULARY
from specops.vocab.ranking import id_count, special_tokens

MOST_PADDING = 4096  # by which a model's vocabulary passes its tokenizer's: gpt-oss has 1,069
KINDS = "a file from `specops vocab`, a list of token ids saved by torch, or a checkpoint with `d2t`"


def read_foreign(path: Path, tokenizer: Any, size: int | None) -> Tensor:
    stored, count = _contents(path), id_count(tokenizer)
    if isinstance(stored, dict):
        tokens = _integers(stored["d2t"], path)
        tokens = tokens + torch.arange(len(tokens))
        rows = t2d.numel() if isinstance(t2d := stored.get("t2d"), Tensor) else count
        if not count <= rows <= count + MOST_PADDING:
            raise ValueError(f"{path} was made for another tokenizer: one of {rows} tokens, and not {count}")
    else:  # FR-Spec's script appends the special tokens, which may be there already
        tokens, rows = torch.tensor([*dict.fromkeys(_integers(stored, path).tolist())]), count
    if (outside := tokens[(tokens < 0) | (tokens >= rows)]).numel():
        raise ValueError(f"{path} was made for another tokenizer: it has token {int(outside[0])}, and this one {count}")
    if len(tokens.unique()) < len(tokens):
        raise ValueError(f"{path} lists token {int(tokens.bincount().argmax())} more than once")
    return tokens if size in (None, len(tokens)) else _shortened(tokens, path, tokenizer, size)


def _shortened(tokens: Tensor, path: Path, tokenizer: Any, size: int) -> Tensor:
    if (tokens.diff() > 0).all():
        raise ValueError(f"{path} is in order of id and not of frequency, so its size must stay {len(tokens)}")
    # FR-Spec puts the end tokens last.
    keep = torch.isin(tokens, torch.tensor(special_tokens(tokenizer), dtype=torch.int64))
    if not (special := int(keep.sum())) <= size <= len(tokens):
        raise ValueError(f"the size must be from {special} to the {len(tokens)} tokens of {path}, got {size}")
    return tokens[keep | ((~keep).cumsum(0) <= size - special)]


def _integers(stored: Any, path: Path) -> Tensor:
    if isinstance(stored, list | tuple) and all(type(token) is int and abs(token) < 2**63 for token in stored):
        stored = torch.tensor(stored, dtype=torch.int64)
    if not isinstance(stored, Tensor) or stored.dtype not in (torch.int32, torch.int64) or stored.dim() != 1:
        raise ValueError(f"{path} is not {KINDS}")
    if not 0 < len(stored) <= MAX_VOCABULARY:
        raise ValueError(f"{path} must list from 1 to {MAX_VOCABULARY} tokens, got {len(stored)}")
    return stored.to(torch.int64, copy=True)


def _contents(path: Path) -> Any:
    """A list of ids, or a checkpoint's `d2t` and `t2d`."""
    is_folder = path.is_dir()
    files = [*sorted(path.glob("*.safetensors")), *sorted(path.glob("pytorch_model*.bin"))] if is_folder else [path]
    for file in files:
        stored = _safetensors(file) if file.suffix == ".safetensors" else _torch_file(file)
        if not isinstance(stored, dict):
            return stored
        if "d2t" in (maps := {str(name).rpartition(".")[2]: value for name, value in stored.items()}):
            return maps
    raise ValueError(f"{path} holds no `d2t`, so it is not {KINDS}")


def _safetensors(path: Path) -> dict[str, Tensor]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys() if name.endswith(("d2t", "t2d"))}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None


def _torch_file(path: Path) -> Any:
    """`weights_only` builds tensors and plain containers, and refuses any other instruction in the file."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise ValueError(f"{path} is not {KINDS}. If it is a pickle of anything else, it was not run") from None
    except Exception as error:  # each kind of damage raises a type of its own
        raise ValueError(f"{path} is not {KINDS}: {str(error) or 'it is empty or cut short':.200}") from None
