"""Tells whether a stored answer came from this model, these options and this prompt.

Output files hold these digests, so a change to what goes into one needs a new version of that format.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from specops.cli.encoder import Encoder
from specops.cli.options import Options
from specops.cli.prompts import Prompt

MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer.*", "chat_template.*")
BLOCK, BLOCKS = 4096, 256  # that are read of a file, spread evenly: all of one of up to 1 MB


class Fingerprints:
    """The drafter, the device and the batch size are left out: they change the speed, and not the text."""

    def __init__(self, encoder: Encoder, options: Options, weights: str | None) -> None:
        self._encoder, self.model = encoder, _digest(_identity_of(encoder.model))
        sampling = options.sampling.given()
        request = [sampling, options.seed, options.stop_token_ids, options.ignore_eos]
        encoding = [encoder.system, encoder.raw, bool(encoder.options), [*map(_contents_of, encoder.images)]]
        self.options = _digest([request, encoding, weights] if weights else [request, encoding])

    def of(self, prompt: Prompt) -> str:
        images = [*map(_contents_of, prompt.images if self._encoder.processor else ())]
        asked = [prompt.id, prompt.messages, prompt.options, images]
        if prompt.is_completion:
            asked.append(prompt.url)
        return f"{self.model}-{self.options}-{_digest(asked)}"


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def _identity_of(model: str) -> Any:
    """A folder may be moved, and one of the same name may have been trained further."""
    if Path(model).is_dir():
        return {path.name: _contents_of(path) for pattern in MODEL_FILES for path in Path(model).glob(pattern)}
    from huggingface_hub import try_to_load_from_cache

    return Path(str(try_to_load_from_cache(model, "config.json"))).parent.name  # its commit


def _contents_of(path: Path) -> str | None:
    """None for what cannot be read, which is for whoever uses it to report."""
    try:
        if not path.is_file():
            return None
        digest = hashlib.sha256(str(size := path.stat().st_size).encode())
        with path.open("rb") as file:
            for start in range(0, size, max(size // BLOCKS, BLOCK)):
                file.seek(start)
                digest.update(file.read(BLOCK))
    except OSError:
        return None
    return digest.hexdigest()
