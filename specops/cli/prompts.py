"""Reads a file of prompts: plain text with one a line, JSON Lines, or a JSON list."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from specops._messages import note

MAX_BYTES = 64 << 20
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


class Question(NamedTuple):
    text: str
    images: tuple[Path, ...] = ()


def read_prompts(path: Path) -> list[str]:
    return [_prompt_in(record, place) for record, place in _records(path)]


def read_questions(path: Path) -> list[Question]:
    """With the images that records name, which are found from the file's own folder."""
    return [
        Question(_prompt_in(record, place), tuple(path.parent / name for name in _images_in(record, place)))
        for record, place in _records(path)
    ]


def _records(path: Path) -> Iterator[tuple[Any, str]]:
    """Each with its place in the file."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES >> 20} MB for a file of prompts")
    # Not splitlines(), which also breaks at characters that JSON strings may hold. Joined files have several marks.
    lines = [line.lstrip("\ufeff").strip() for line in re.split(r"\r?\n|\r", _decode(data, path).rstrip("\x1a"))]
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line]
    if not numbered:
        raise ValueError(f"{path} holds no prompts")
    if path.suffix.lower() not in JSON_SUFFIXES and not re.fullmatch(r'\{\s*"[^"]*"\s*:.*\}', numbered[0][1]):
        return ((line, f"{path}, line {number}") for number, line in numbered)
    if numbered[0][1].startswith("[") or numbered[0][1] == "{":  # one JSON document
        document = _parse("\n".join(lines), path, 1)
        records = document if isinstance(document, list) and document else [document]
        return ((record, f"{path}, record {number}") for number, record in enumerate(records, 1))
    return ((_parse(line, path, number), f"{path}, line {number}") for number, line in numbered)


def marked_encoding(start: bytes) -> str | None:
    return next((encoding for mark, encoding in MARKS.items() if start.startswith(mark)), None)


def refuse_nul(text: str, path: Path) -> None:
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters, so it is binary or unmarked UTF-16: save it as UTF-8")


def note_windows_1252(path: Path) -> None:
    note(f"specops: {path} is not UTF-8, so it is read as Windows-1252")


def _decode(data: bytes, path: Path) -> str:
    marked = marked_encoding(data)
    for encoding in [marked] if marked else ["utf-8", "windows-1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        refuse_nul(text, path)
        if encoding == "windows-1252":
            note_windows_1252(path)
        return text
    raise ValueError(f"{path} is not text in an encoding that can be told from its bytes: save it as UTF-8")


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ValueError(f"{path}, line {line} is not JSON: {error.msg} (column {error.colno})") from None
    except (ValueError, RecursionError):
        raise ValueError(f"{path}, line {first_line} is nested too deeply, or has a number that is too long") from None


def _prompt_in(record: Any, place: str) -> str:
    if isinstance(record, dict):
        turns = record.get("turns")
        record = record.get("prompt", turns[0] if isinstance(turns, list) and turns else None)
    if not isinstance(record, str) or not record.strip():
        raise ValueError(f'{place} must be a string, {{"prompt": "..."}} or {{"turns": ["...", ...]}}, and not empty')
    return record


def _images_in(record: Any, place: str) -> list[str]:
    named = (record.get("images") or record.get("image") or []) if isinstance(record, dict) else []
    names = [named] if isinstance(named, str) else named
    if not isinstance(names, list) or not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError(f'{place}: "image" or "images" must be the name of a file, or a list of them')
    return names
