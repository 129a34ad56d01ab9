"""Images: their features are read in the place of their tokens' embeddings."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specops.runtime.architecture import IMAGE_TYPES, unsupported


class Images(NamedTuple):
    places: Tensor  # rising
    features: Tensor  # [places, H]

    def put_in(self, embeddings: Tensor) -> Tensor:
        return embeddings.index_copy(0, self.places, self.features.to(embeddings.dtype))

    def within(self, start: int, end: int, row: int) -> "Images":
        """With the place `start` counted as `row`."""
        inside = (self.places >= start) & (self.places < end)
        return Images(self.places[inside] - start + row, self.features[inside])


def token_features(encoded: Any) -> Tensor:
    """`[image tokens, H]`, from what transformers' `get_image_features` gives."""
    return torch.cat([each.reshape(-1, each.shape[-1]) for each in encoded.pooler_output])


def embed_images(runner: Any, name: str, inputs: Any) -> Tensor:
    model = _image_model(runner)
    if not isinstance(inputs, Mapping) or inputs.get("pixel_values") is None:
        raise TypeError(
            f"{name} must be what the model's processor gives for some images, with pixel_values, "
            f"got {type(inputs).__name__}"
        )
    known = inputs.keys() & inspect.signature(model.model.get_image_features).parameters.keys()
    given = {key: torch.as_tensor(inputs[key]).to(runner.device) for key in known}
    given["pixel_values"] = given["pixel_values"].to(torch.float32 if runner.device.type == "cpu" else model.dtype)
    return token_features(runner.by_itself(model.model.get_image_features, **given, return_dict=True))


def place_images(runner: Any, key: Any, tokens: list[int], given: Any) -> Images | None:
    """A prompt's images, from the processor's output or from their features."""
    if given is None and runner.inner.config.model_type not in IMAGE_TYPES:
        return None
    name, config = f"images[{key}]", _image_model(runner).config
    places = [place for place, token in enumerate(tokens) if token == config.image_token_id]
    if given is None:
        if places:
            raise ValueError(f"prompts[{key}] has {len(places)} image tokens, but no image was given for it")
        return None
    features, size = (
        given if isinstance(given, Tensor) else embed_images(runner, name, given),
        config.text_config.hidden_size,
    )
    if features.dim() != 2 or features.shape[1] != size or not features.is_floating_point():
        raise ValueError(
            f"{name} must be the processor's whole output, or float features [tokens, {size}] from "
            f"embed_images, got a {features.dtype} tensor of shape {list(features.shape)}"
        )
    if len(features) != len(places):
        raise ValueError(
            f"prompts[{key}] has {len(places)} image tokens, but {name} fills {len(features)}: "
            "make both with one call of the processor"
        )
    return Images(torch.tensor(places, dtype=torch.int64, device=runner.device), features.detach().to(runner.device))


def _image_model(runner: Any) -> Any:
    if runner.inner.config.model_type not in IMAGE_TYPES:
        raise ValueError(f"{type(runner.inner).__name__} takes no images here: only {', '.join(IMAGE_TYPES)} do")
    body = runner.inner.model
    for name in vars(body).keys() & {*dir(type(body))} - {"forward", "get_image_features"}:
        if inspect.isfunction(inspect.getattr_static(type(body), name)):
            raise unsupported(type(runner.inner).__name__, f"its {name} has been replaced, and our images go past that")
    return runner.inner
