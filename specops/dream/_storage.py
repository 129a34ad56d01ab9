"""A DREAM drafter's folder."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from specops._files import read_json, replacing
from specops.dream._network import Config, Network
from specops.training.files import CONFIG, VERSION, WEIGHTS, check_same, check_version, read_tensors, write_tensors

FORMAT = "specops-dream"
MAX_CONFIG_BYTES = 1 << 20


def holds_drafter(folder: Path) -> bool:
    fields = read_json(folder / CONFIG, MAX_CONFIG_BYTES) if (folder / CONFIG).is_file() else None
    return isinstance(fields, dict) and fields.get("format") == FORMAT


def read_config(folder: Path) -> Config:
    if not (path := folder / CONFIG).is_file():
        raise ValueError(f"{folder} holds no drafter: it has no {CONFIG}. `specops train` makes one")
    check_version(path, fields := read_json(path, MAX_CONFIG_BYTES), FORMAT)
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


def save_drafter(folder: Path, network: Network, vocab: Tensor) -> None:
    claim(folder, network.config)
    write_tensors(folder / WEIGHTS, f"{FORMAT}-weights", network.state_dict() | {"vocab": vocab})


def load_drafter(folder: Path) -> tuple[Network, Tensor]:
    config, path = read_config(folder), folder / WEIGHTS
    if not path.is_file():
        raise ValueError(f"{folder} has no {WEIGHTS}: if its training was stopped, run that command again")
    tensors, _ = read_tensors(path, f"{FORMAT}-weights")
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
