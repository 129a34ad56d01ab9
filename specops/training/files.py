"""The versioned safetensors files of a run. Each is written whole or not at all."""

import contextlib
import fcntl
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specops._files import remove_abandoned, replacing

VERSION = 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"


def check_version(path: Path, fields: Any, kind: str) -> None:
    if not isinstance(fields, dict) or fields.get("format") != kind:
        raise ValueError(f"{path} is not a {kind} file")
    if (version := fields.get("version")) != VERSION:
        raise ValueError(f"{path} has format version {version!r}, and this specops reads {VERSION}: upgrade it")


def write_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], **fields: Any) -> None:
    from safetensors.torch import save

    stored = {name: each.detach().cpu().contiguous() for name, each in tensors.items()}
    header = {"format": kind, "version": VERSION, **fields}
    with replacing(path) as file:
        file.write(save(stored, {"specops": json.dumps(header | {"crc32": _checksum(stored, header)})}))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors are mapped from the file, so many files may be open at once."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            fields = json.loads((file.metadata() or {}).get("specops", "null"))
            check_version(path, fields, kind)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged, or is not a safetensors file: {error}") from None
    if "crc32" in fields and fields.pop("crc32") != _checksum(tensors, fields):  # version 1 does not require one
        raise damaged(path, "its checksum is wrong")
    return tensors, fields


def damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path} is damaged: {cause}. Remove it, and `specops train` makes it again")


def _checksum(tensors: Mapping[str, Tensor], fields: Mapping[str, Any]) -> int:
    checksum = zlib.crc32(json.dumps(fields).encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {str(tensor.dtype).removeprefix('torch.')} {[*tensor.shape]}".encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return checksum


def check_same(path: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    if changed := [name for name in wanted if stored.get(name) != wanted[name]]:
        differences = "; ".join(f"{name} {stored.get(name)}, not {wanted[name]}" for name in changed)
        raise ValueError(f"{path} was made with other settings ({differences}): use the same ones, or another folder")


@contextlib.contextmanager
def sole_use(folder: Path) -> Iterator[None]:
    """The lock ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"{folder} is in use by another `specops train`") from None
        remove_abandoned(folder)
        yield


@contextlib.contextmanager
def expecting_parts(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise damaged(path, f"it lacks {error}") from None
