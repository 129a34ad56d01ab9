"""A drafter's folder, and the versioned safetensors files in it. Each file is written whole or not at all."""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specops._files import replacing
from specops.dream._network import Config, Network

FORMAT, VERSION = "specops-dream", 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"
MAX_CONFIG_BYTES = 1 << 20


def _check_version(path: Path, fields: Any, kind: str) -> None:
    if not isinstance(fields, dict) or fields.get("format") != kind:
        raise ValueError(f"{path} is not a {kind} file")
    if (version := fields.get("version")) != VERSION:
        raise ValueError(f"{path} has format version {version!r}, and this specops reads {VERSION}: upgrade it")


def write_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], **fields: Any) -> None:
    from safetensors.torch import save

    stored = {name: each.detach().cpu().contiguous() for name, each in tensors.items()}
    header = {"format": f"{FORMAT}-{kind}", "version": VERSION, **fields}
    with replacing(path) as file:
        file.write(save(stored, {"specops": json.dumps(header | {"crc32": _checksum(stored, header)})}))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors are mapped from the file, so many files may be open at once."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            fields = json.loads((file.metadata() or {}).get("specops", "null"))
            _check_version(path, fields, f"{FORMAT}-{kind}")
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


def _config_fields(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            return json.loads(file.read(MAX_CONFIG_BYTES))  # of bytes, so that it finds the encoding
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not JSON of up to {MAX_CONFIG_BYTES >> 20} MB: {error}") from None


def holds_drafter(folder: Path) -> bool:
    fields = _config_fields(folder / CONFIG) if (folder / CONFIG).is_file() else None
    return isinstance(fields, dict) and fields.get("format") == FORMAT


def read_config(folder: Path) -> Config:
    if not (path := folder / CONFIG).is_file():
        raise ValueError(f"{folder} holds no drafter: it has no {CONFIG}. `specops train` makes one")
    _check_version(path, fields := _config_fields(path), FORMAT)
    try:
        return Config(**{field.name: fields[field.name] for field in dataclasses.fields(Config)})
    except KeyError as error:
        raise ValueError(f"{path} lacks {error}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def claim(folder: Path, config: Config) -> None:
    """Writes the config. One that is there is never changed, so weights cannot end up beside the wrong one."""
    folder.mkdir(parents=True, exist_ok=True)
    if holds_drafter(folder):
        check_same(folder, dataclasses.asdict(read_config(folder)), dataclasses.asdict(config))
    elif taken := [name for name in (CONFIG, WEIGHTS) if (folder / name).exists()]:
        raise ValueError(f"{folder / taken[0]} exists and is not a drafter's, so it is not replaced")
    else:
        with replacing(folder / CONFIG) as file:
            fields = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(config)}
            file.write(f"{json.dumps(fields, indent=2)}\n".encode())


def check_same(path: Path, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    if changed := [name for name in wanted if stored.get(name) != wanted[name]]:
        differences = "; ".join(f"{name} {stored.get(name)}, not {wanted[name]}" for name in changed)
        raise ValueError(f"{path} was made with other settings ({differences}): use the same ones, or another folder")


def save_drafter(folder: Path, network: Network, vocab: Tensor) -> None:
    claim(folder, network.config)
    write_tensors(folder / WEIGHTS, "weights", network.state_dict() | {"vocab": vocab})


def load_drafter(folder: Path) -> tuple[Network, Tensor]:
    config, path = read_config(folder), folder / WEIGHTS
    if not path.is_file():
        raise ValueError(f"{folder} has no {WEIGHTS}: if its training was stopped, run that command again")
    tensors, _ = read_tensors(path, "weights")
    vocab = tensors.pop("vocab", torch.empty(0))
    if vocab.dtype != torch.int64 or vocab.dim() != 1 or not ((vocab >= 0) & (vocab < config.vocab_size)).all():
        raise ValueError(f"{path} must hold a vocab of token ids below {config.vocab_size}")
    return restored(path, config, tensors), vocab.clone()


def restored(path: Path, config: Config, tensors: Mapping[str, Tensor]) -> Network:
    with torch.device("meta"):  # nothing is allocated for sizes that the weights do not bear out
        network = Network(config)
    try:
        network.load_state_dict(
            {name: each.to(torch.float32, copy=True) for name, each in tensors.items()}, assign=True
        )
    except RuntimeError as error:
        raise ValueError(f"{path} does not fit its {CONFIG}: {str(error).splitlines()[1].strip():.300}") from None
    return network
