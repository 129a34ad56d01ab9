"""`specops generate --image`, and image files as people save them."""

import dataclasses
import json

import pytest
import torch

from python_tests.decoding.models import byte_tokenizer, transformers
from python_tests.decoding.vision_models import PROCESSOR, Image, asked, greedy_with, picture
from specops._messages import inert
from specops.cli import images
from specops.cli.encoder import Encoder
from specops.cli.images import find_images, read_image
from specops.cli.prompts import Prompt


@pytest.fixture
def generate(command, files):
    return lambda *more: command("generate", "--model", files / "vision", "--max-new-tokens", 12, *more)


@pytest.fixture
def answer(files):
    model = transformers.AutoModelForImageTextToText.from_pretrained(files / "vision")

    def of(text, *numbers, **options):
        inputs = asked(text, *(Image.open(files / f"images/{number}.png") for number in numbers), **options)
        return inert(PROCESSOR.decode(greedy_with(model, inputs, 12), skip_special_tokens=True)) + "\n"

    return of


def test_images_give_transformers_text(generate, answer, files):
    first, second = (["--image", files / f"images/{number}.png"] for number in (0, 2))
    assert generate("Hi")[:2] == (0, answer("[Hi]"))
    assert generate("Hi", *first, *second)[1] == answer("[<image><image>Hi]", 0, 2)
    assert generate("Hi", *first, "--no-split")[1] == answer("[<image>Hi]", 0, do_image_splitting=False)
    assert generate("A <image> or <image>?", *second, *first, "--raw")[1] == answer("A <image> or <image>?", 2, 0)
    assert generate("Hi", *first, "--raw")[1] == answer("<image>Hi", 0)


def test_the_mark_of_an_image_can_be_asked_about(files):
    encoder, image = Encoder(str(files / "vision")), files / "images/0.png"
    prompt, spelled = Prompt.of("Is <image> a tag?"), byte_tokenizer().encode("Is <image> a tag?]")
    assert encoder.encode(prompt).tokens[1:] == spelled
    before = asked("[<image>", Image.open(image))["input_ids"][0].tolist()
    assert encoder.encode(dataclasses.replace(prompt, images=(image,))).tokens == before + spelled


def test_records_name_their_own_images(generate, answer, command, files):
    records = [
        {"prompt": "One", "image": "images/0.png"},
        {"prompt": "And again", "images": [str(files / "images/0.png")]},
        {"conversations": [{"from": "human", "value": "So <image>."}], "image": "images/0.png"},
        {"prompt": "Two", "images": ["images/1.png", "images/0.png"]},
        {"prompt": "None", "image": None},
    ]
    (path := files / "records.jsonl").write_text("\n".join(map(json.dumps, records)))
    texts = [
        ("[<image>One]", 0),
        ("[<image>And again]", 0),
        ("[So <image>.]", 0),
        ("[<image><image>Two]", 1, 0),
        ("[None]",),
    ]
    assert generate("--prompts", path)[:2] == (
        0,
        "".join(f"==> prompt {number} <==\n{answer(*text)}" for number, text in enumerate(texts, 1)),
    )
    assert "line 3: " in generate("--prompts", path, "--model", files / "text")[2]  # its text needs its image
    path.write_text(json.dumps(records[0]))
    assert generate("--prompts", path, "--model", files / "text")[0] == 0


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Hi", "image": "absent.png"}, "absent.png"),
        ({"prompt": "Hi", "image": 7}, 'line 2: "image" or "images" must be the name of a file'),
        ({"prompt": "Hi", "image": "images"}, "Is a directory"),
        ({"prompt": "Hi", "image": "https://example.com/a.png"}, "line 2: an image must be a file"),
    ],
)
def test_a_bad_record_costs_only_itself(record, message, generate, files):
    (path := files / "bad.jsonl").write_text(f'"Fine"\n{json.dumps(record)}')
    status, out, err = generate("--prompts", path)
    assert (status, out.count("==> prompt ")) == (1, 1) and message in err


def sideways(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6  # as a phone that is held upright saves it
    image.transpose(Image.Transpose.ROTATE_90).save(path, "JPEG", exif=exif, quality=100, subsampling=0)


def transparent(image, path):
    """Its white corner is black, but see-through."""
    clear = image.convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 8, 8))
    clear.save(path, "PNG")


SAVERS = {
    "sideways": sideways,
    "transparent": transparent,
    "cmyk": lambda image, path: image.convert("CMYK").save(path, "JPEG", quality=100),
    "palette": lambda image, path: image.convert("P").save(path, "PNG"),
    "animated": lambda image, path: image.save(path, "GIF", save_all=True, append_images=[image.rotate(180)]),
    "16-bit": lambda image, path: image.convert("I").point(lambda v: v * 257).convert("I;16").save(path, "PNG"),
    "32-bit": lambda image, path: image.convert("I").point(lambda v: v * 257).save(path, "TIFF"),
    "float": lambda image, path: image.convert("F").point(lambda v: v / 255).save(path, "TIFF"),
    "webp": lambda image, path: image.save(path, "WEBP", lossless=True),
    "bmp": lambda image, path: image.save(path, "BMP"),
}


@pytest.mark.parametrize("way", SAVERS)
def test_a_file_is_read_as_a_viewer_shows_it_whatever_its_name(way, tmp_path):
    image = picture(24, 16).convert("L").point(lambda value: value // 51 * 51).convert("RGB")
    image.paste("white", (0, 0, 8, 8))
    SAVERS[way](image, tmp_path / "a.jpg")
    found = read_image(tmp_path / "a.jpg")
    assert (found.mode, found.size) == ("RGB", image.size)
    assert (torch.tensor([*found.tobytes()]) - torch.tensor([*image.tobytes()])).abs().max() <= 2


def test_a_damaged_or_huge_image_is_refused(tmp_path, monkeypatch):
    picture(90, 90).save(path := tmp_path / "a.png")
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match=r"a\.png is a damaged image"):
        read_image(path)
    monkeypatch.setattr(images, "MAX_PIXELS", 8099)
    with pytest.raises(ValueError, match="over the limit"):
        read_image(path)


def test_a_folder_stands_for_the_images_in_it_that_are_not_hidden(tmp_path):
    for name in ("b.JPG", "sub/a.png", "._b.JPG", "Thumbs.db", ".cache/c.png", "d.png/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_images([tmp_path]) == [tmp_path / "b.JPG", tmp_path / "sub/a.png"]
