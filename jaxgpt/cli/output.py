"""What a command gives back, and how it reaches the terminal."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxgpt.reports.labels import display_width, padded, setting

# Control characters other than tab and newline, which could drive a terminal.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Output(NamedTuple):
    """A result as JSON fields and as text. A `failure` goes to stderr and sets the exit status."""

    fields: Mapping[str, object]
    text: str
    failure: str = ""


def printable(text: str) -> str:
    return CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def number(value: float | None, form: str = ".4f") -> str:
    return "none" if value is None else format(value, form)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [
        [setting(cell).replace("\n", " ") if cell != "" else "" for cell in row]
        for row in (header, *rows)
    ]
    widths = [max(map(display_width, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(padded, row, widths)).rstrip() for row in cells)


def listing(rows: Mapping[str, object]) -> str:
    """Labels and values in two columns."""
    width = max(map(len, rows))
    return "\n".join(f"{label:{width}}  {value}" for label, value in rows.items())
