"""Learning curves, with bands over seeds."""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import NDArray

from jaxgpt.reports.canvas import COLOURS, Picture, canvas, name_axes, picture
from jaxgpt.reports.scales import padding
from jaxgpt.studies.results import Curves, block_means

MOST = len(COLOURS)
POINTS = 200


class Series(NamedTuple):
    """Runs that differ only in their seed."""

    label: str
    curves: list[Curves]
    diverged: int


class Band(NamedTuple):
    """Quartiles over seeds. One wild seed would swamp a mean and a standard deviation."""

    steps: NDArray
    lower: NDArray
    median: NDArray
    upper: NDArray


def band(lines: list[tuple[NDArray, NDArray]], block: float = 1) -> Band:
    """Over the steps that every seed reached, so that no seed is quietly left out."""
    if not all(len(steps) for steps, _ in lines):
        return Band(*np.empty((4, 0)))
    steps = max((steps for steps, _ in lines), key=lambda steps: steps[-1])
    losses = np.array([np.interp(steps, own, loss, right=np.nan) for own, loss in lines])
    whole = np.isfinite(losses).all(0)
    steps, losses = steps[whole], losses[:, whole]
    points = min(POINTS, math.ceil(steps.max(initial=0) / block))
    quartiles = np.quantile(block_means(losses, points), [0.25, 0.5, 0.75], axis=0)
    return Band(block_means(steps, points), *quartiles)


def limits(bands: list[Band]) -> tuple[float, float]:
    """A curve that blows up leaves the picture, rather than flatten the others."""
    medians = [line.median for line in bands if len(line.steps)]
    tamest = min(median.max() for median in medians)
    peaks = [median.max() for median in medians if median.max() <= 1.5 * tamest]
    ends = [median[-1] for median in medians if median[-1] <= 2.5 * tamest]
    low, high = min(line.lower.min(initial=math.inf) for line in bands), max(peaks + ends)
    margin = padding(low, high)
    return low - margin, high + margin


def draw_curves(series: list[Series], caption: str) -> list[Picture]:
    """At most MOST series; no picture if none of them took a step."""
    last = max(
        (c.steps[np.isfinite(c.loss)].max(initial=0) for s in series for c in s.curves), default=0
    )
    # One batch's loss is mostly noise, so even a short run is drawn in blocks.
    block = max(last / POINTS, min(25, last / 40), 1)
    training = [band([(c.steps, c.loss) for c in own.curves], block) for own in series]
    validation = [band([(c.valid_steps, c.valid_loss) for c in own.curves]) for own in series]
    if not any(len(line.steps) for line in training):
        return []
    panels = {"training": training}
    if any(len(line.steps) > 1 for line in validation):
        panels["validation"] = validation
    top = limits(training)[1]
    legend = [
        (entry(own, line, top), {"color": colour})
        for own, line, colour in zip(series, training, COLOURS, strict=False)
    ]
    all_axes = canvas(2.4, legend, panels=len(panels))
    for axes, (name, bands) in zip(all_axes, panels.items(), strict=True):
        draw_panel(axes, series, bands, last)
        name_axes(axes, "step", f"{name} loss (nats per token)")
    if any(len(own.curves) > 1 for own in series):
        caption += " Lines are medians over seeds, and bands span their quartiles."
    if block > 1:
        caption += f" Training loss is averaged over blocks of about {math.ceil(block):,} steps."
    if any(own.diverged for own in series):
        caption += " A line ends, with a cross, where its first run diverged."
    return [picture("curves", caption.strip() or "Loss by step.", all_axes[0])]


def entry(series: Series, line: Band, top: float) -> str:
    """The legend says why a line is short or missing."""
    if series.diverged:
        share = f"{series.diverged} of {len(series.curves)} " * (len(series.curves) > 1)
        return f"{series.label} ({share}diverged)"
    hidden = len(line.steps) > 0 and bool(line.median.min() > top)
    return series.label + " (above the scale)" * hidden


def draw_panel(axes: Axes, series: list[Series], bands: list[Band], last: float) -> None:
    low, high = limits(bands)
    for own, (steps, *quartiles), colour in zip(series, bands, COLOURS, strict=False):
        # Viewers cannot draw to a coordinate that is far off the page.
        lower, median, upper = np.minimum(quartiles, low + 20 * (high - low))
        if len(own.curves) > 1:
            axes.fill_between(steps, lower, upper, color=colour, alpha=0.18, linewidth=0)
        axes.plot(steps, median, color=colour, marker="o" if len(steps) < 12 else "", markersize=3)
        if own.diverged and len(steps):
            end = min(median[-1], high)
            axes.plot(steps[-1], end, "x", color=colour, markersize=6, mew=1.5, clip_on=False)
    axes.set(xlim=(0, 1.02 * last), ylim=(low, high))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    if last >= 10_000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
