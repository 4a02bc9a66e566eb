"""The look of every figure. Margins are worked out here: matplotlib's layout pass draws twice."""

import contextlib
import io
import logging
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxgpt.reports.labels import columns, shorten

log = logging.getLogger("jaxgpt")

CREATOR = "jaxgpt report"
# Sizes are in inches. A figure is as wide as a page of a paper.
WIDTH, LEFT, RIGHT, TOP, BOTTOM = 6.75, 0.65, 0.15, 0.15, 0.45
LETTER, LINE = 0.068, 0.17
# Okabe and Ito's colours, which stay apart under colour blindness, with grey for their yellow.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222", "#999999"]
MARKERS = "osDvPph*"
INK, FAINT = "#1c2127", "#8a929c"
MISSING_LETTER = "Glyph .* missing|Matplotlib currently does not support"
STYLE: dict[Any, Any] = {
    "font.size": 8,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "text.parse_math": False,  # A name may hold dollar signs.
    "text.hinting": "no_hinting",
    "svg.fonttype": "none",  # Text stays text, in any script.
    "svg.hashsalt": CREATOR,  # Equal figures give equal files.
    "pdf.fonttype": 42,  # Publishers turn down Type 3 fonts.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": FAINT,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.titley": 1.0,
    "axes.titlesize": 8,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8ebee",
    "grid.linewidth": 0.5,
    "xtick.color": FAINT,
    "ytick.color": FAINT,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
}

Style = dict[str, Any]
"""Keyword arguments of matplotlib."""
Legend = list[tuple[str, Style]]


class Picture(NamedTuple):
    name: str
    caption: str
    figure: Figure
    svg: bytes


@contextlib.contextmanager
def style() -> Iterator[None]:
    """Our settings in place of the user's own, which come back afterwards."""
    defaults: dict[Any, Any] = dict(matplotlib.rcParamsDefault)
    del defaults["backend"]
    with matplotlib.rc_context(defaults | STYLE), warnings.catch_warnings():
        # The viewer sets the text, in its own fonts.
        warnings.filterwarnings("ignore", MISSING_LETTER)
        yield


def look(index: int) -> Style:
    """Shape repeats what colour says, for print in grey."""
    return {"color": COLOURS[index], "marker": MARKERS[index]}


def canvas(
    height: float,
    legend: Legend,
    *,
    panels: int = 1,
    left: float = LEFT,
    right: float = RIGHT,
) -> list[Axes]:
    """Panels side by side, `height` tall, under a legend of labels and their line styles."""
    entries: list[tuple[str, Style, float, int]] = []
    x, row = LEFT, 0
    for text, line in legend:
        label = shorten(text, 80)
        size = 0.45 + LETTER * columns(label)
        if entries and x + size > WIDTH + 0.1:
            x, row = LEFT, row + 1
        entries.append((label, line, x, row))
        x += size
    total = BOTTOM + height + TOP + LINE * (row + 1)
    figure = Figure((WIDTH, total))
    inches = figure.dpi_scale_trans
    for label, line, x, row in entries:
        y = total - LINE * (row + 0.6)
        sample = Line2D([x, x + 0.11, x + 0.22], [y] * 3, markevery=[1], transform=inches, **line)
        figure.add_artist(sample)
        figure.text(x + 0.29, y, label, va="center_baseline", transform=inches)
    pitch = WIDTH / panels
    box = BOTTOM / total, (pitch - left - right) / WIDTH, height / total
    return [figure.add_axes(((i * pitch + left) / WIDTH, *box)) for i in range(panels)]


def name_axes(axes: Axes, x: str, y: str = "", margin: float = LEFT) -> None:
    """Fixed places spare matplotlib from measuring every tick label once more."""
    width, height = axes.bbox.width / axes.figure.dpi, axes.bbox.height / axes.figure.dpi
    axes.set(xlabel=x, ylabel=y)
    axes.xaxis.set_label_coords(0.5, -0.27 / height)
    axes.yaxis.set_label_coords((0.16 - margin) / width, 0.5)


def picture(name: str, caption: str, axes: Axes) -> Picture:
    figure = axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Creator": CREATOR, "Date": None})
    return Picture(re.sub(r"[^\w.-]", "_", name), caption, figure, svg.getvalue())


def as_pdf(picture: Picture) -> bytes:
    metadata = {"Creator": CREATOR, "CreationDate": None}
    with warnings.catch_warnings(record=True) as signals:
        warnings.filterwarnings("always", MISSING_LETTER)
        picture.figure.savefig(pdf := io.BytesIO(), format="pdf", metadata=metadata)
    if any(re.match(MISSING_LETTER, str(warning.message)) for warning in signals):
        log.warning("The font of %s.pdf lacks some letters; use the SVG instead.", picture.name)
    return pdf.getvalue()
