"""Reads image files as a viewer shows them."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

MAX_PIXELS = 150_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # some others would run a program
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pgm")


def find_images(paths: Sequence[Path]) -> list[Path]:
    """Files stand for themselves, and folders for all the images under them that are not hidden."""
    found = []
    for path in paths:
        inside = (each for each in path.rglob("*") if each.suffix.lower() in SUFFIXES and each.is_file())
        shown = (each for each in inside if not any(part.startswith(".") for part in each.relative_to(path).parts))
        if not (own := sorted(shown) if path.is_dir() else [path]):
            raise ValueError(f"{path} holds no images: none of its files ends in {', '.join(SUFFIXES)}")
        found += own
    return found


def read_image(path: Path) -> Any:
    """Upright and in RGB, with white behind what is transparent. Of several frames, the first."""
    if re.search(r"(^|/)(https?:/|data:image/)", str(path)):
        raise ValueError(f"an image must be a file, and not an address: save {path.name[:40]} first")
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError as error:
        raise ValueError(f"reading images needs Pillow ({error}): run `pip install pillow`") from None
    too_large = ValueError(f"{path} is over the limit of {MAX_PIXELS // 10**6} million pixels")
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        try:
            Image.init()
            opened = Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])
            if opened.width * opened.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image = _in_8_bits(ImageOps.exif_transpose(opened)).convert("RGBA")
        except Image.DecompressionBombError:
            raise too_large from None
        except UnidentifiedImageError:
            raise ValueError(f"{path} is not an image in one of these formats: {', '.join(FORMATS)}") from None
        except Exception as error:  # each format raises a type of its own
            raise ValueError(f"{path} is a damaged image: {error}") from None
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _in_8_bits(image: Any) -> Any:
    """Pillow would clip deeper greys, which leaves a white or a black page."""
    if not image.mode.startswith(("I", "F")):
        return image
    deep = image.convert("F")
    brightest = deep.getextrema()[1]
    white = (
        65535
        if image.mode.startswith("I;16")
        else next((top for top in (1, 255, 65535) if brightest <= top), brightest)
    )
    return deep.point(lambda value: value * (255 / white) + 0.5).convert("L")
