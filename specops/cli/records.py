"""The one reader of users' files. It streams text, JSON Lines, JSON lists and tables, plain or gzipped."""

import contextlib
import csv
import decimal
import gzip
import io
import itertools
import json
import re
import sys
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from specops._messages import note

STANDARD_INPUT = Path("-")
PIECE = 1 << 14  # the most characters that are read at once
MAX_RECORD = 64 << 20  # characters
MAX_DEPTH = 200
FIRST_LINES = 10  # from which the format is told, and among which a table's header lies
JSON_SUFFIXES, TABLE_SUFFIXES = {".jsonl", ".ndjson", ".json"}, {".csv", ".tsv"}
DELIMITERS = "\t;,"
ONE_COLUMN = "\x1f"  # a delimiter that no text has: a lone column's commas are not always quoted

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
# ijson garbles half an emoji, which scraped text often has. So such escapes pass through it as a NUL and four digits.
_SURROGATE, _HIDDEN = re.compile(r"(\\\\)|\\u(?=[dD][89a-fA-F])"), re.compile("\0([dD][89a-fA-F][0-9a-fA-F]{2})")
_JSON_START = re.compile(r"""\{\s*(["']).*?\1\s*:|\[\n|\[\s*([\[{\s]*["']|\]\s*$)""")
_COLUMN_NAME = re.compile(r'(?!\d+$)([\w#%.:/()-]+( [\w#%.:/()-]+){0,3})?| +"?\w+"?')


class Record(NamedTuple):
    place: str  # for messages: "file, line 7"
    value: Any


class Row(dict[str, str]):
    """A table's cells, by their columns' names in lower case."""


class Header(NamedTuple):
    lines_above: int
    delimiter: str


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


@contextlib.contextmanager
def open_records(path: Path, columns: Collection[str]) -> Iterator["Reader"]:
    """A table's header is known by any of `columns`."""
    with contextlib.nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file:
        yield Reader(file, path, columns)


class Reader:
    """Reads a file once: as `records()`, or, if it `is_text`, as `pieces` that are lines or parts of long ones."""

    def __init__(self, file: Any, path: Path, columns: Collection[str]) -> None:
        self.file, self.name, self.columns = file, name_of(path), columns
        csv.field_size_limit(MAX_RECORD)
        pieces, first = _decoded(file, self.name), []
        self.first_lines: list[str] = []
        for piece in pieces:
            first.append(piece)
            if piece.strip():
                self.first_lines.append(piece)
            # A program that writes a record and waits for its answer must not be asked for more.
            if self.first_lines == [piece] and piece.startswith("{") and _after_value(piece) == "":
                break
            if len(self.first_lines) == FIRST_LINES or len(first) == PIECE or len(piece) == PIECE:
                break
        self.pieces = itertools.chain(first, pieces)
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        self.is_json = suffix in JSON_SUFFIXES or _looks_like_json(self.first_lines, suffix in TABLE_SUFFIXES)
        self.header = None if self.is_json else _find_header(first, columns, suffix in TABLE_SUFFIXES)
        self.is_text = not self.is_json and not self.header
        if self.is_text and suffix in TABLE_SUFFIXES and self.first_lines:
            raise ValueError(f"{self.name} needs a header that names a column of text: one of {', '.join(columns)}")

    def records(self) -> Iterator[Record]:
        """JSON values, a table's `Row`s, or the lines of text. Blank ones are left out."""
        if self.header:
            return self._rows(self.header)
        if self.is_json and _is_document(self.first_lines):
            return self._document()
        lines = (Record(self._place(number), line.strip()) for number, line in enumerate(self._lines(), 1))
        filled = (line for line in lines if line.value)
        return map(_parsed, filled) if self.is_json else filled

    def _place(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def _lines(self) -> Iterator[str]:
        number, parts = 1, []
        for piece in self.pieces:
            parts.append(piece)
            if (len(parts) - 1) * PIECE + len(piece) > MAX_RECORD:
                raise _too_long(self._place(number))
            if piece.endswith("\n"):
                line, parts, number = "".join(parts), [], number + 1
                yield line
        if parts:
            yield "".join(parts)

    def _rows(self, header: Header) -> Iterator[Record]:
        if header.lines_above:
            note(f"specops: {self._place(header.lines_above + 1)} is taken as the header")
        rows = csv.reader(
            itertools.islice(self._lines(), header.lines_above, None),
            delimiter=header.delimiter,
            skipinitialspace=True,
            strict=True,
        )
        place = self._place(header.lines_above + 1)
        try:
            names = [*map(column_name, next(rows))]
            if twice := next((name for name in self.columns if names.count(name) > 1), None):
                raise ValueError(f"{place} has two columns named {twice}")
            while True:
                place = self._place(header.lines_above + rows.line_num + 1)
                if (cells := next(rows, None)) is None:
                    return
                if any(cell.strip() for cell in cells[len(names) :]):
                    raise ValueError(
                        f"{place} has more cells than the header: put quotes around text that has {header.delimiter!r}"
                    )
                row = Row(
                    (name, _trimmed(cell))
                    for name, cell in itertools.zip_longest(names, cells[: len(names)], fillvalue="")
                )
                if any(row.values()) and [*map(column_name, cells)] != names:  # joined files repeat the header
                    yield Record(place, row)
        except csv.Error:
            raise ValueError(
                f"{place} is not a row of a table: a cell that starts with a quote must end with one, "
                "and double those inside it"
            ) from None

    def _document(self) -> Iterator[Record]:
        """The items of one list, or objects that take several lines each."""
        try:
            import ijson
        except ImportError as error:
            raise ValueError(f"reading a JSON list needs ijson ({error}): run `pip install ijson`") from None
        is_list = self.first_lines[0].lstrip().startswith("[")
        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, multiple_values=not is_list)
        builder, waiting = ijson.ObjectBuilder(), []
        line, number, depth, size = 1, 1, 0, 0
        for piece in itertools.chain(self.pieces, [None]):
            if piece is not None:
                waiting.append(piece)
                size += len(piece)
                if size > MAX_RECORD:
                    raise _too_long(f"{self.name}, record {number}")
                # The parser starts a string again each time that it is fed, so a long one gets ever more at once.
                if len(piece) == PIECE and not piece.endswith("\n") and 2 * len(waiting) * PIECE < size:
                    continue
            text = "".join(waiting)
            whole = text.rfind("\\", -4) if piece and "\\" in text[-4:] and "\n" not in text[-4:] else len(text)
            whole = len(text[:whole].rstrip("\\")) if whole < len(text) else whole  # an escape is not to be cut
            text, waiting[:] = text[:whole], [text[whole:]]
            try:
                if text:
                    parser.send(_SURROGATE.sub(lambda found: found[1] or r"\u0000", text).encode())
                if piece is None:
                    parser.close()
            except (ArithmeticError, SystemError):  # how its C back end reports these
                raise ValueError(f"{self._place(line)} has a number that is too long") from None
            except (ijson.JSONError, ValueError) as error:
                reason = str(error).splitlines()[0].rpartition("error: ")[2].rstrip(".")
                fault = "is cut short" if piece is None else f"is not JSON: {reason}"
                raise ValueError(f"{self._place(line)} {fault}") from None
            for event, value in events:
                depth += event.startswith("start_") - event.startswith("end_")
                if depth > MAX_DEPTH:
                    raise ValueError(f"{self._place(line)} is nested too deeply")
                if is_list and (event, depth) in (("start_array", 1), ("end_array", 0)):
                    continue
                builder.event(event, _plain(value))
                if depth == int(is_list):
                    yield Record(f"{self.name}, record {number}", builder.value)
                    builder, number, size = ijson.ObjectBuilder(), number + 1, 0
            line += text.endswith("\n")
            events.clear()


def _plain(value: Any) -> Any:
    if isinstance(value, str) and "\0" in value:
        halves = _HIDDEN.sub(lambda found: chr(int(found[1], 16)), value)
        return halves.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
    return float(value) if isinstance(value, decimal.Decimal) else value


def column_name(cell: str) -> str:
    return "_".join(cell.lower().split())


def _trimmed(cell: str) -> str:
    """As a line of text is. In a cell of several lines, such as code, the spaces matter."""
    return cell if "\n" in cell.strip() else cell.strip()


def _decoded(file: Any, name: str) -> Iterator[str]:
    line = 1
    try:
        if file.peek(1).startswith(b"\x1f"):
            file = gzip.GzipFile(fileobj=file)
        # Bytes that are not text come through as surrogates, so that their line can be named.
        text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="surrogateescape")
        try:
            while piece := text.readline(PIECE):
                if _NOT_TEXT.search(piece):
                    raise ValueError(
                        f'{name}, line {line} is not UTF-8 text: save it as UTF-8 (in a spreadsheet, as "CSV UTF-8")'
                    )
                line += piece.endswith("\n")
                yield piece.removeprefix("\ufeff").removesuffix("\x1a")  # what joining files on Windows leaves
        finally:
            if not text.closed:
                text.detach()  # or it would close standard input
    except (UnicodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{name} is damaged or cut short: {error}") from None
    except OSError as error:
        raise OSError(error.errno, error.strerror, name) from None


def _after_value(line: str) -> str | None:
    """What follows the JSON value that a line starts with."""
    try:
        return line.strip()[json.JSONDecoder().raw_decode(line.strip())[1] :].strip()
    except (ValueError, RecursionError):
        return None


def _looks_like_json(lines: list[str], is_table: bool) -> bool:
    if _JSON_START.match("".join(lines).lstrip()):
        return (_after_value(lines[0]) or ",")[0] in ",{["  # and not a sentence that starts with some JSON
    are_strings = all(line.startswith('"') and _after_value(line) == "" for line in lines)
    return bool(lines) and are_strings and not is_table


def _is_document(lines: list[str]) -> bool:
    """As opposed to a value on each line."""
    first = lines[0].strip() if lines else ""
    if first.startswith("["):
        return len(lines) == 1 or _after_value(first) != ""
    return first.startswith("{") and lines[0].endswith("\n") and _after_value(first) is None


def _find_header(lines: list[str], columns: Collection[str], has_suffix: bool) -> Header | None:
    """The first line that names one of `columns`. A spreadsheet may have a title above it."""
    found = []
    for above in (number for number, line in enumerate(lines) if line.strip()):
        is_first = not any(line.strip() for line in lines[:above])
        for delimiter in DELIMITERS + "|" * has_suffix + ONE_COLUMN:
            rows = (row for row in csv.reader(lines[above:], delimiter=delimiter) if row)
            cells = next(rows)
            if delimiter != ONE_COLUMN and len(cells) == 1:
                continue
            if not any(column_name(cell.strip().strip('"')) in columns for cell in cells):
                continue
            # A sentence, or a row of data, may hold such a word too.
            are_names = all(_COLUMN_NAME.fullmatch(cell.rstrip()) for cell in cells)
            is_grid = len(cells) > 1 and {len(row) for row in [*rows][:2]} == {len(cells)}
            if (has_suffix and is_first) or (are_names and (has_suffix or is_first or is_grid)):
                width = max(place for place, cell in enumerate(cells) if cell.strip())
                found.append((width, Header(above, delimiter)))
    return max(found, key=lambda each: each[0])[1] if found else None  # what lies above a wider header is a title


def _parsed(line: Record) -> Record:
    try:
        return Record(line.place, json.loads(line.value.removesuffix(",")))
    except json.JSONDecodeError as error:
        raise ValueError(f"{line.place} is not JSON: {error.msg.removesuffix(' at')} (column {error.colno})") from None
    except (ValueError, RecursionError):
        raise ValueError(f"{line.place} is nested too deeply, or has a number that is too long") from None


def _too_long(place: str) -> ValueError:
    return ValueError(f"{place} is over the limit of {MAX_RECORD >> 20} MB for a record")
