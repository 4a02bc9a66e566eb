"""What a command gives back, and how it reaches the terminal."""

import re
from collections.abc import Mapping
from typing import NamedTuple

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


def listing(rows: Mapping[str, object]) -> str:
    """Labels and values in two columns."""
    width = max(map(len, rows))
    return "\n".join(f"{label:{width}}  {value}" for label, value in rows.items())
