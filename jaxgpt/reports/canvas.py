"""The look of every figure. Margins are worked out here: matplotlib's layout pass draws twice."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxgpt.reports.labels import columns, shorten

CREATOR = "jaxgpt report"
# Sizes are in inches. A figure is as wide as a page of a paper.
WIDTH, LEFT, RIGHT, TOP, BOTTOM = 6.75, 0.65, 0.2, 0.12, 0.45
LETTER, LINE = 0.068, 0.17
# Okabe and Ito's colours, which stay apart under colour blindness, with grey for their yellow.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222", "#999999"]
MARKERS = "osDvPph*"
INK, FAINT = "#1c2127", "#8a929c"
STYLE = {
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
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def look(index: int) -> dict[str, Any]:
    """Shape repeats what colour says, for print in grey."""
    return {"color": COLOURS[index], "marker": MARKERS[index]}


def canvas(
    height: float,
    legend: list[tuple[str, dict[str, Any]]] | None = None,
    *,
    panels: int = 1,
    left: float = LEFT,
    right: float = RIGHT,
) -> list[Axes]:
    """Panels side by side, `height` tall, under a legend of labels and their line styles."""
    entries = [(shorten(label, 88), line) for label, line in legend or []]
    cell = 0.5 + LETTER * max((columns(label) for label, _ in entries), default=0)
    across = max(1, int((WIDTH - LEFT) / cell))
    rows = -(-len(entries) // across)
    total = BOTTOM + height + TOP + LINE * rows + 0.05 * bool(rows)
    figure = Figure((WIDTH, total))
    inches = figure.dpi_scale_trans
    for index, (label, line) in enumerate(entries):
        row, column = divmod(index, -(-len(entries) // rows))
        x, y = min(LEFT, WIDTH - cell) + cell * column, total - LINE * (row + 0.6)
        sample = Line2D([x, x + 0.11, x + 0.22], [y] * 3, markevery=[1], transform=inches, **line)
        figure.add_artist(sample)
        figure.text(x + 0.29, y, label, va="center_baseline", transform=inches)
    width = (WIDTH - right) / panels
    return [
        figure.add_axes(
            ((i * width + left) / WIDTH, BOTTOM / total, (width - left) / WIDTH, height / total)
        )
        for i in range(panels)
    ]


def name_axes(axes: Axes, x: str, y: str = "", margin: float = LEFT) -> None:
    """Fixed places spare matplotlib from measuring every tick label once more."""
    width, height = axes.bbox.size / axes.figure.dpi
    axes.set(xlabel=x, ylabel=y)
    axes.xaxis.set_label_coords(0.5, -0.27 / height)
    axes.yaxis.set_label_coords((0.19 - margin) / width, 0.5)


def picture(name: str, caption: str, axes: Axes) -> Picture:
    figure = axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Creator": CREATOR, "Date": None})
    return Picture(name, caption, figure, svg.getvalue())


def as_pdf(picture: Picture) -> bytes:
    metadata = {"Creator": CREATOR, "CreationDate": None}
    picture.figure.savefig(pdf := io.BytesIO(), format="pdf", metadata=metadata)
    return pdf.getvalue()
