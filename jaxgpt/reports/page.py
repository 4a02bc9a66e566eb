"""What a page is made of, and its HTML."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from jaxgpt.reports.canvas import Picture
from jaxgpt.reports.labels import display_width, legible

# A table with more rows shows the first half of so many, until the reader asks for all.
MAX_ROWS = 100
# A name with more letters wraps.
LONG = 24


class Finding(NamedTuple):
    """A line at the top of the page. A badge that is a verdict takes its colour."""

    badge: str
    headline: str
    detail: str = ""


class Table(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]
    names: int = 1
    """How many columns, from the left, say what a row is. The others hold numbers."""

    @property
    def letters(self) -> int:
        """About how wide it is. On a smaller screen, a row becomes a block of labelled values."""
        widths = []
        for index, (title, *cells) in enumerate(zip(self.header, *self.rows, strict=True)):
            width = display_width(max(cells, key=len, default=""))
            width = min(width, LONG + 3) if index < self.names else width
            widths.append(3 + max([width, *map(display_width, title.split())]))
        return sum(widths)


class Section(NamedTuple):
    title: str
    pictures: Sequence[Picture] = ()
    tables: Sequence[Table] = ()


class Page(NamedTuple):
    title: str
    summary: str
    findings: list[Finding]
    notes: list[str]
    sections: list[Section]


def css_text(text: str) -> str:
    """Safe between quotes in a style sheet, whatever it holds."""
    return "".join(f"\\{ord(letter):x} " for letter in legible(text))


def render(page: Page, figures: str, checksums: Sequence[str]) -> str:
    """`figures` names the folder beside the page that holds the same pictures as files.

    The page keeps their `checksums`, by which the next report tells which of them were edited.
    """
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    # As an image, an SVG shares neither ids nor styles with the page, and can run nothing.
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["legible"] = legible
    environment.filters["css_text"] = css_text
    environment.globals |= {"MAX_ROWS": MAX_ROWS, "LONG": LONG}
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(page=page, figures=figures, checksums=checksums)
