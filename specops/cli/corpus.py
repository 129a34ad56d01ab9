"""Streams the text of a corpus file in pieces, in constant memory: plain text or JSON records, gzipped or not."""

import codecs
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from specops._messages import note
from specops.cli.prompts import JSON_SUFFIXES, marked_encoding, note_windows_1252, refuse_nul

PIECE = 1 << 14  # characters
MAX_RECORD = 64 << 20
MOST_WITHOUT_TEXT = 1000  # records at the start of a file
# Where common data sets keep their text, at any depth: `content` and `value` are those of chat messages.
FIELDS = (
    "text", "content", "value", "turns", "prompt", "completion", "response", "instruction", "input", "output",
    "question", "answer",
)  # fmt: skip

_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")
_LAST_CUT = re.compile(r".*\S(?=\s)", re.DOTALL)


def read_corpus(file: io.BufferedReader, path: Path, fields: Collection[str] | None) -> Iterator[str]:
    try:
        chunks = _chunks(file, path)
        first = next(chunks, "")
        chunks = itertools.chain([first], chunks)
        is_json = {*map(str.lower, path.suffixes[-2:])} & {*JSON_SUFFIXES} or re.match(r'\s*\{\s*"[^"]*"\s*:', first)
        if not is_json:
            yield from _pieces(chunks)
            return
        for text in _texts(_records(chunks, path), path, fields or FIELDS):
            whole = text.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
            yield from _pieces(whole[at : at + PIECE] for at in range(0, len(whole), PIECE))
    except (UnicodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None
    except RecursionError:
        raise ValueError(f"{path} has a record that is nested too deeply") from None


def _chunks(file: Any, path: Path) -> Iterator[str]:
    if file.peek(2).startswith(b"\x1f\x8b"):
        file = gzip.GzipFile(fileobj=file)
    marked = marked_encoding(file.peek(4))
    decoder = codecs.getincrementaldecoder(marked or "utf-8")("strict" if marked else "surrogateescape")
    lines, noted = io.IncrementalNewlineDecoder(decoder, translate=True), False
    for data in itertools.chain(iter(lambda: file.read(PIECE), b""), [b""]):
        chunk = lines.decode(data, final=not data)
        refuse_nul(chunk, path)
        if _NOT_UTF8.search(chunk):
            chunk = _NOT_UTF8.sub(lambda byte: bytes([ord(byte[0]) & 0xFF]).decode("windows-1252", "replace"), chunk)
            if not noted:
                note_windows_1252(path)
            noted = True
        yield chunk.replace("\ufeff", "").replace("\x1a", "")  # joined files have several marks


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


def _records(chunks: Iterator[str], path: Path) -> Iterator[tuple[int, Any]]:
    """Each value and its line: of JSON Lines, or of one list, however it is laid out."""
    decoder, text, at, line, ended = json.JSONDecoder(parse_int=float), "", 0, 1, False
    while True:
        start = _BETWEEN_RECORDS.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if ended and at == len(text):
            return
        try:
            record, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # A string holds no line break, so an error before one is not for want of the rest.
            if ended or "\n" in text[error.pos :].rstrip():
                line += text.count("\n", at, error.pos)
                raise ValueError(f"{path}, line {line} is not JSON: {error.msg.removesuffix(' at')}") from None
            if len(text) - at > MAX_RECORD:
                raise ValueError(
                    f"{path}, line {line} is over the limit of {MAX_RECORD >> 20} MB for a record"
                ) from None
            more = list(itertools.islice(chunks, (len(text) - at) // PIECE + 1))
            text, at, ended = text[at:] + "".join(more), 0, not more
        else:
            yield line, record
            line, at = line + text.count("\n", at, end), end


def _texts(records: Iterable[tuple[int, Any]], path: Path, fields: Collection[str]) -> Iterator[str]:
    """Some records without text are usual. Nothing but those means that the field has another name."""
    found = skipped = first = 0
    for line, record in records:
        texts = list(_texts_in(record, fields, True))
        yield from texts
        if texts:
            found += 1
        else:
            skipped, first = skipped + 1, first or line
        if not found and skipped == MOST_WITHOUT_TEXT:
            break
    if skipped and not found:
        raise ValueError(f"{path} has no text under {', '.join(fields)}: name the field with --field")
    if skipped:
        note(
            f"specops: {path}: skipped {skipped:,} of {skipped + found:,} records for having no text, from line {first}"
        )


def _texts_in(value: Any, fields: Collection[str], wanted: bool) -> Iterator[str]:
    if isinstance(value, str) and wanted:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item, fields, wanted)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _texts_in(item, fields, name in fields)
