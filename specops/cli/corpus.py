"""Streams the text that a file holds for a corpus, in pieces and in constant memory."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from specops._messages import note
from specops.cli.records import PIECE, Reader, Record, column_name, open_records

MOST_WITHOUT_TEXT = 1000  # records at the start of a file
# Where common data sets keep their text, at any depth: `content` and `value` are those of chat messages.
FIELDS = (
    "text", "content", "value", "turns", "prompt", "completion", "response", "instruction", "input", "output",
    "question", "answer",
)  # fmt: skip

_LAST_CUT = re.compile(r".*\S(?=\s)", re.DOTALL)


def open_corpus(path: Path, fields: Collection[str] | None) -> AbstractContextManager[Reader]:
    return open_records(path, [*map(column_name, fields or FIELDS)])


def read_corpus(reader: Reader) -> Iterator[str]:
    if reader.is_text:
        yield from _pieces(reader.pieces)
        return
    for text in _texts(reader.records(), reader.name, reader.columns):
        whole = text.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
        yield from _pieces(whole[at : at + PIECE] for at in range(0, len(whole), PIECE))


def _pieces(chunks: Iterable[str]) -> Iterator[str]:
    """Cut at the end of a word, where tokenizers cut too; in text without spaces, anywhere."""
    text = ""
    for chunk in chunks:
        if len(text) >= PIECE:
            cut = found.end() if (found := _LAST_CUT.match(text)) else len(text)
            yield text[:cut]
            text = text[cut:]
        text += chunk
    if text:
        yield text


def _texts(records: Iterable[Record], name: str, fields: Collection[str]) -> Iterator[str]:
    """Some records without text are usual. Nothing but those means that the field has another name."""
    found, skipped, first = 0, 0, ""
    for place, record in records:
        texts = list(_texts_in(record, fields, True))
        yield from texts
        if texts:
            found += 1
        else:
            skipped, first = skipped + 1, first or place
        if not found and skipped == MOST_WITHOUT_TEXT:
            break
    if skipped and not found:
        raise ValueError(f"{name} has no text under {', '.join(fields)}: name the field with --field")
    if skipped:
        note(f"specops: skipped {skipped:,} of {skipped + found:,} records for having no text, from {first}")


def _texts_in(value: Any, fields: Collection[str], wanted: bool) -> Iterator[str]:
    if isinstance(value, str) and value and wanted:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item, fields, wanted)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _texts_in(item, fields, column_name(name) in fields)
