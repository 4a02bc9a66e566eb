"""Numbers and settings as a reader wants to see them."""

import functools
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

NOTHING = "–"
# Characters that XML cannot hold, or that would break a label's line.
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def setting(value: object, digits: int = 6) -> str:
    """A config value. One too long to have been typed, as from a random search, gets `digits`."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple):
        return ",".join(value) or "[]"
    if isinstance(value, float):
        text = text if float(text := f"{value:g}") == value else f"{value:.{digits}g}"
        mantissa, _, power = text.partition("e")
        return f"{mantissa}e{int(power)}" if power else text
    return NOTHING if value is None else str(value) or '""'


def settings(values: Mapping[str, object], keys: Iterable[str], digits: int = 6) -> str:
    """`lr 0.01, width 64`: a key loses its section unless that makes it ambiguous."""
    names = short_names(tuple(keys))
    shown = (key for key in names if values.get(key) is not None)
    return ", ".join(f"{names[key]} {setting(values[key], digits)}" for key in shown)


@functools.cache
def short_names(keys: tuple[str, ...]) -> dict[str, str]:
    names = [key.rpartition(".")[2] for key in keys]
    pairs = zip(keys, names, strict=True)
    return {key: key if names.count(name) > 1 or name == "name" else name for key, name in pairs}


def number(value: float | None, form: str = ".4f") -> str:
    if value is None:
        return NOTHING
    huge = isinstance(value, float) and abs(value) >= 1e6
    return format(value, ".2e" if huge else form).replace("-", "−")


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    for unit, size in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def display_width(text: str) -> int:
    """The width in characters, where a Chinese one counts as two and an accent as none."""
    spacing = (letter for letter in text if unicodedata.category(letter) != "Mn")
    return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in spacing)


def padded(text: str, width: int) -> str:
    return text + " " * (width - display_width(text))


def legible(text: str) -> str:
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def shorten(text: str, max_width: int) -> str:
    """One line for a figure. It loses its middle, since names tend to differ at their ends."""
    short = text = legible(text)
    keep = max_width // 2
    while display_width(short) > max_width:
        short, keep = f"{text[:keep]}…{text[-keep:]}", keep - 1
    return short


def wrapped(text: str, max_width: int) -> list[str]:
    """Lines of at most so many columns."""
    lines, letters = [text], max_width
    while max(map(display_width, lines)) > max_width:
        lines, letters = textwrap.wrap(text, letters) or [""], letters - 1
    return lines


def differing(rows: Sequence[Mapping[str, object]], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if any(row.get(key) != rows[0].get(key) for row in rows)]
