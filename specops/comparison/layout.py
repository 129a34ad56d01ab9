"""Lays out text that is not ours, so that it stays text."""

from collections.abc import Sequence

from rich.cells import cell_len

LONGEST_LABEL = 40


def visible(text: str) -> str:
    """With whatever would not show as itself spelled out: line ends, a terminal's commands, changes of direction."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def label(name: str) -> str:
    """A long one loses its middle, as paths differ at either end."""
    half = LONGEST_LABEL // 2 - 1
    return visible(name if len(name) <= LONGEST_LABEL else f"{name[:half]}...{name[-half:]}")


def table(rows: Sequence[Sequence[str]]) -> str:
    """Markdown, aligned for a terminal. The first row is the heading."""
    escapes = {ord(letter): f"\\{letter}" for letter in "|<[\\"}
    cells = [[cell.translate(escapes) for cell in row] for row in rows]
    widths = [max(3, *map(cell_len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    padded = ((cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)) for row in cells)
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)
