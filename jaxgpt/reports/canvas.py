"""The look of every figure. Margins are worked out here: matplotlib's layout pass draws twice."""

import contextlib
import functools
import io
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, ParamSpec, TypeVar

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import ScaledTranslation

from jaxgpt.reports.labels import display_width, shorten, wrapped

log = logging.getLogger("jaxgpt")

CREATOR = "jaxgpt report"
# Sizes are in inches. A figure is drawn as wide as a page of a paper, and again for a phone.
WIDE, NARROW = 6.75, 3.4
LEFT, RIGHT, TOP, BOTTOM = 0.65, 0.15, 0.15, 0.45
LETTER, LINE, TEXT_LINE = 0.068, 0.17, 0.135
# Okabe and Ito's colours, which stay apart under colour blindness, with grey for their yellow.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222", "#999999"]
MARKERS = "osDvPph*"
INK, FAINT = "#1c2127", "#8a929c"
# Behind text that may cross a line.
PAPER = {"facecolor": "white", "linewidth": 0, "pad": 0.5}
MISSING_LETTER = "Glyph .* missing|Matplotlib currently does not support"
STYLE: dict[Any, Any] = {
    "figure.figsize": (WIDE, 1),
    "savefig.dpi": 200,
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
    narrow: bytes = b""
    """The SVG for a small screen."""


Arguments = ParamSpec("Arguments")
Drawn = TypeVar("Drawn", Picture, list[Picture])


@contextlib.contextmanager
def style() -> Iterator[None]:
    """Our settings in place of the user's own, which come back afterwards."""
    defaults: dict[Any, Any] = dict(matplotlib.rcParamsDefault)
    del defaults["backend"]
    with matplotlib.rc_context(defaults | STYLE), warnings.catch_warnings():
        # The viewer sets the text, in its own fonts.
        warnings.filterwarnings("ignore", MISSING_LETTER)
        yield


def figure_width() -> float:
    return matplotlib.rcParams["figure.figsize"][0]


def is_narrow() -> bool:
    return figure_width() < WIDE


def at_both_widths(draw: Callable[Arguments, Drawn]) -> Callable[Arguments, Drawn]:
    """A phone gets a layout of its own, since the text of a shrunken figure cannot be read."""

    @functools.wraps(draw)
    def both(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Drawn:
        wide = draw(*args, **kwargs)
        with matplotlib.rc_context({"figure.figsize": (NARROW, 1)}):
            narrow = draw(*args, **kwargs)
        if isinstance(wide, Picture):
            return wide._replace(narrow=narrow.svg)
        return [one._replace(narrow=other.svg) for one, other in zip(wide, narrow, strict=True)]

    return both


def line_style(index: int) -> Style:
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
    """Panels `height` tall, side by side if there is room, under a legend of labels and styles."""
    width, start = figure_width(), 0.1 if is_narrow() else LEFT
    figure = Figure()
    corner = figure.dpi_scale_trans + ScaledTranslation(0, 1, figure.transFigure)  # type: ignore[arg-type]
    x, row, rows = start, 0, 1
    for text, line in legend:
        label = wrapped(shorten(text, 80), int((width - start - 0.3) / LETTER))
        size = 0.45 + LETTER * max(map(display_width, label))
        if x > start and (x + size > width + 0.1 or len(label) > 1):
            x, row = start, rows
        y = -LINE * (row + 0.6)
        sample = Line2D([x, x + 0.11, x + 0.22], [y] * 3, markevery=[1], transform=corner, **line)
        figure.add_artist(sample)
        for index, part in enumerate(label):
            figure.text(x + 0.29, y - LINE * index, part, va="center_baseline", transform=corner)
        x, rows = x + size if len(label) == 1 else width, row + len(label)
    across, down = (1, panels) if is_narrow() else (panels, 1)
    pitch, level = width / across, BOTTOM + height + TOP
    figure.set_figheight(total := down * level + LINE * rows)
    box = (pitch - left - right) / width, height / total
    return [
        figure.add_axes(((i * pitch + left) / width, (j * level + BOTTOM) / total, *box))
        for j in reversed(range(down))
        for i in range(across)
    ]


def name_axes(axes: Axes, x: str, y: str = "", margin: float = LEFT, tick_lines: int = 1) -> None:
    """Fixed places spare matplotlib from measuring every tick label once more."""
    figure = axes.figure
    assert isinstance(figure, Figure)
    left, bottom, width, height = (side / figure.dpi for side in axes.bbox.bounds)
    room = 2 * min(left + width / 2, figure_width() - left - width / 2)
    lines = wrapped(x, int(room / LETTER))
    if more := TEXT_LINE * (len(lines) + tick_lines - 2):
        figure.set_figheight(total := figure.get_figheight() + more)
        place = axes.get_position()
        axes.set_position((place.x0, (bottom + more) / total, place.width, height / total))
    axes.set(xlabel="\n".join(lines), ylabel=y)
    axes.xaxis.set_label_coords(0.5, -(0.27 + TEXT_LINE * (tick_lines - 1)) / height)
    axes.yaxis.set_label_coords((0.16 - margin) / width, 0.5)


def picture(name: str, caption: str, axes: Axes) -> Picture:
    figure = axes.figure
    assert isinstance(figure, Figure)
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Creator": CREATOR, "Date": None})
    return Picture(re.sub(r"[^\w.-]", "_", name), caption, figure, svg.getvalue())


def as_pdf(picture: Picture) -> bytes:
    metadata = {"Creator": CREATOR, "CreationDate": None}
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", MISSING_LETTER)
        picture.figure.savefig(pdf := io.BytesIO(), format="pdf", metadata=metadata)
    if any(re.match(MISSING_LETTER, str(warning.message)) for warning in caught):
        log.warning("The font of %s.pdf lacks some letters; use the SVG instead.", picture.name)
    return pdf.getvalue()
