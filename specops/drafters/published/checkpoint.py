"""A drafter's config and safetensors, from a folder or the Hub. Its code and its pickles are never fetched or run."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specops._checks import FLOATS, INDICES, amount, whole_number
from specops._files import read_json
from specops.ops.weights import quantize_weight
from specops.runtime.runner import Runner
from specops.runtime.weights import BITS

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
MEDUSA_WEIGHTS = "medusa_lm_head.safetensors"
PICKLES = (
    "A pickle (.bin, .pt) can run code, so it is never read. If you trust one, convert it in the drafter's folder:\n"
    "    tensors = torch.load(PICKLE, map_location='cpu', weights_only=True)\n"
    f"    safetensors.torch.save_file({{key: each.contiguous().clone() for key, each in tensors.items()}}, '{WEIGHTS}')"
)
MAX_JSON_BYTES = 64 << 20  # the index of a large mixture of experts has 10 MB
MAX_LAYERS, MAX_SIZE = 1024, 2**22
REQUIRED = object()


def find_file(name: str, file: str) -> Path | None:
    """A file of a folder or of a model on the Hub, or None if that has none."""
    if Path(name).is_dir():
        return path if (path := Path(name, file)).is_file() else None
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).exists():
        raise ValueError(f"{name} is not a folder")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        if (cached := try_to_load_from_cache(name, file)) is not None:  # so that nothing waits for a network
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(name, file))
    except RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise ValueError(f"{name} is not a folder, and could not be fetched: {str(error).splitlines()[0]}") from None


def _is_cached(name: str, file: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return not Path(name).is_dir() and isinstance(try_to_load_from_cache(name, file), str)


def _read_object(path: Path) -> dict[str, Any]:
    if not isinstance(fields := read_json(path, MAX_JSON_BYTES), dict):
        raise ValueError(f"{path} must hold a JSON object, got {fields!r:.80}")
    return fields


def read_config(name: str) -> dict[str, Any]:
    if (path := find_file(name, CONFIG)) is None:
        raise ValueError(f"{name} holds no drafter: it has no {CONFIG}")
    return _read_object(path)


class Checkpoint:
    """Gives each tensor as the target's device computes with it, and reads only those that are asked for.

    Args:
        weights: "int8" or "int4" rounds each `matrix`, on a CPU.
        tensors: in the place of the files'.
    """

    def __init__(
        self,
        name: str,
        config: dict[str, Any],
        target: Runner,
        weights: str | None = None,
        tensors: Mapping[str, Tensor] | None = None,
    ) -> None:
        if weights not in (None, *BITS):
            raise ValueError(f'weights must be "auto", "int8", "int4" or None, got {weights!r}')
        if weights and target.device.type != "cpu":
            raise ValueError(f"weights={weights!r} is for a CPU, and the target is on {target.device}")
        self.name, self.config, self.target, self.weights, self.tensors = name, config, target, weights, tensors
        self.used: set[str] = set()
        self.aliases: Mapping[str, str] = {}  # another name under which a tensor may be stored

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"the drafter {self.name} cannot be loaded: {reason}")

    def setting(self, key: str, default: Any = REQUIRED) -> Any:
        if (value := self.config.get(key)) is None and default is REQUIRED:
            raise self.refusal(f"its {CONFIG} has no {key}")
        return default if value is None else value

    def number(self, key: str, least: int = 1, most: int = MAX_SIZE, default: Any = REQUIRED) -> int:
        return self.whole(key, self.setting(key, default), least, most)

    def real(self, key: str, default: float) -> float:
        try:
            return amount(key, self.setting(key, default))
        except ValueError as error:
            raise self.refusal(str(error)) from None

    def whole(self, what: str, value: Any, least: int, most: int) -> int:
        try:
            return whole_number(what, value, least, most)
        except (TypeError, ValueError) as error:
            raise self.refusal(str(error)) from None

    @functools.cached_property
    def layer_config(self) -> Any:
        """transformers' config of its layers."""
        from transformers import CONFIG_MAPPING

        fields = self.setting("transformer_layer_config", self.config)
        kind = fields.get("model_type", "qwen3") if isinstance(fields, dict) else None
        if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
            raise self.refusal(f"transformers has no layers of the type {kind!r}, and a checkpoint's code is never run")
        inner = text if isinstance(text := fields.get("text_config"), dict) else fields
        self.whole("num_hidden_layers", inner.get("num_hidden_layers", 1), 1, MAX_LAYERS)
        try:
            return CONFIG_MAPPING[kind](**fields)
        except Exception as error:  # each of its checks raises a type of its own
            raise self.refusal(f"its {CONFIG} is not valid: {' '.join(str(error).split()):.300}") from None

    def check_target(self, **sizes: Any) -> None:
        """Of `hidden_size`, `vocab_size` and `num_hidden_layers`, those that it knows its target to have."""
        config = self.target.inner.config.get_text_config(decoder=True)
        for key, size in sizes.items():
            if size is not None and size != getattr(config, key):
                raise self._for_another(f"with a {key} of {size!r}", f"has {getattr(config, key)}")

    def target_layers(self, layers: Any, offset: int = 0) -> list[int]:
        """The entries of the target's `hidden_states`, from numbers that are `offset` less."""
        if not isinstance(layers, list | tuple) or not 0 < len(layers) <= MAX_LAYERS:
            raise self.refusal(f"the target's layers that it reads must be a list of numbers, got {layers!r:.80}")
        entries = [self.whole("a layer that it reads", layer, -offset, MAX_LAYERS) + offset for layer in layers]
        if max(entries) > self.target.depth:
            raise self._for_another(f"with {max(entries)} layers or more", f"has {self.target.depth}")
        return entries

    def _for_another(self, wanted: str, found: str) -> ValueError:
        target = self.target.inner.name_or_path or type(self.target.inner).__name__
        return self.refusal(f"it is for a target {wanted}, and {target} {found}")

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """The file of each tensor."""
        if self.tensors is not None:
            return dict.fromkeys(self.tensors, WEIGHTS)
        kinds = [WEIGHTS, *[MEDUSA_WEIGHTS] * ("medusa_num_heads" in self.config), INDEX]
        kinds.sort(key=lambda file: not _is_cached(self.name, file))  # with no network, the others cannot be ruled out
        found = next((path for file in kinds if (path := find_file(self.name, file))), None)
        if found is None:
            raise self.refusal(f"it has no {WEIGHTS}, and no {INDEX}. {PICKLES}")
        if found.name != INDEX:
            return dict.fromkeys(self._open(found.name).keys(), found.name)
        files = _read_object(found).get("weight_map")
        if not isinstance(files, dict) or any(Path(str(file)).name != file for file in files.values()):
            raise self.refusal(f"its {INDEX} must have a weight_map from tensors to files beside it")
        return files

    def _open(self, file: str) -> Any:
        from safetensors import SafetensorError, safe_open

        if (path := find_file(self.name, file)) is None:
            raise self.refusal(f"it has no {file}")
        try:
            return safe_open(path, "pt")
        except SafetensorError as error:
            raise self.refusal(f"{file} is damaged, or is not a safetensors file: {error}") from None

    def __contains__(self, key: str) -> bool:
        return key in self.files

    def type_of(self, key: str) -> str:
        """In safetensors' words, without reading it."""
        return str(self._open(self.files[key]).get_slice(key).get_dtype())

    def tensor(self, key: str, *shape: int | None) -> Tensor:
        """None in the shape is any size. A CPU reads 16-bit floats as they are, and a GPU takes the target's type."""
        key = self.aliases[key] if self.aliases.get(key) in self.files else key
        stored = self._read(key)
        sizes = zip(shape, stored.shape, strict=False)
        if len(shape) != stored.dim() or any(size not in (None, own) for size, own in sizes):
            raise self.refusal(f"by its {CONFIG} and its target, {key} must be {[*shape]}, and is {[*stored.shape]}")
        self.used.add(key)
        is_cast = stored.is_floating_point() and self.target.device.type != "cpu"
        return stored.to(self.target.device, self.target.inner.dtype if is_cast else None)

    def _read(self, key: str) -> Tensor:
        if key in self and self.tensors is not None:
            return self.tensors[key]
        if key not in self or key not in (file := self._open(self.files[key])).keys():  # noqa: SIM118
            raise self.refusal(f"it lacks the tensor {key}")
        stored: Tensor = file.get_tensor(key)
        if stored.dtype not in (*FLOATS, *INDICES, torch.bool):
            raise self.refusal(f"{key} is {stored.dtype}, and quantised checkpoints are not read")
        return stored.clone()  # a mapped file that is rewritten would end the process

    def optional(self, key: str, *shape: int | None) -> Tensor | None:
        return self.tensor(key, *shape) if key in self else None

    def matrix(self, key: str, outputs: int | None, inputs: int | None) -> Tensor:
        """For `linear`, the fused layers and the head."""
        return self.rounded(self.tensor(key, outputs, inputs))

    def rounded(self, matrix: Tensor) -> Tensor:
        return quantize_weight(matrix, BITS[self.weights]) if self.weights and matrix.dim() == 2 else matrix

    def check_all_used(self, *unused: str) -> None:
        """A leftover tensor that starts with none of these belongs to a variant that we would draft wrongly."""
        if left := sorted(key for key in self.files.keys() - self.used if not key.startswith(unused)):
            raise self.refusal(f"it has tensors that its format does not, such as {left[0]}")
