"""Learning curves, with bands over seeds."""

from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import NDArray

from jaxgpt.reports.canvas import COLOURS, Picture, canvas, name_axes, picture
from jaxgpt.reports.records import block_means
from jaxgpt.studies.results import Curves

MOST = len(COLOURS)
POINTS = 200


class Series(NamedTuple):
    """Runs that differ only in their seed."""

    label: str
    curves: list[Curves]
    diverged: int


class Band(NamedTuple):
    steps: NDArray
    mean: NDArray
    spread: NDArray


def band(lines: list[tuple[NDArray, NDArray]], smooth: bool) -> Band:
    """Over the steps that every seed reached, so that no seed is quietly left out."""
    steps = max((steps for steps, _ in lines), key=len)
    if not all(len(own) for own, _ in lines):
        return Band(*np.empty((3, 0)))
    losses = np.array([np.interp(steps, own, loss, right=np.nan) for own, loss in lines])
    losses[~np.isfinite(losses)] = np.nan
    # One batch's loss is mostly noise, so a short run is drawn with fewer points.
    points = int(np.clip(steps[-1] / 25, 40, POINTS)) if smooth else POINTS
    steps, losses = block_means(steps, points), block_means(losses, points)
    spread = losses.std(0, ddof=1) if len(lines) > 1 else np.zeros(len(steps))
    whole = np.isfinite(losses).all(0)
    return Band(steps[whole], losses.mean(0)[whole], spread[whole])


def draw_curves(series: list[Series], caption: str, ordered: bool = False) -> list[Picture]:
    """`ordered` series, such as rising rates, go from dark to light."""
    panels = {
        "training": [band([(c.steps, c.loss) for c in s.curves], True) for s in series],
        "validation": [
            band([(c.valid_steps, c.valid_loss) for c in s.curves], False) for s in series
        ],
    }
    if not any(len(line.steps) for line in panels["training"]):
        return []
    if all(len(line.steps) < 2 for line in panels["validation"]):
        del panels["validation"]
    shades = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(series)))
    colours: list[Any] = list(shades) if ordered and len(series) > 3 else COLOURS[: len(series)]
    legend = [
        (s.label + (f" ({s.diverged} of {len(s.curves)} diverged)" if s.diverged else ""), {"c": c})
        for s, c in zip(series, colours, strict=True)
    ]
    all_axes = canvas(2.4, legend, panels=len(panels))
    for axes, (name, bands) in zip(all_axes, panels.items(), strict=True):
        draw_panel(axes, series, bands, colours)
        name_axes(axes, "step", f"{name} loss (nats per token)")
    if any(len(s.curves) > 1 for s in series):
        caption += " Lines are means over seeds, and bands reach one standard deviation each way."
    caption += " Training loss is averaged over blocks of steps."
    if any(s.diverged for s in series):
        caption += " A line ends, with a cross, where its first run diverged."
    return [picture("curves", caption, all_axes[0])]


def draw_panel(axes: Axes, series: list[Series], bands: list[Band], colours: list[Any]) -> None:
    drawn = [row for row in zip(series, bands, colours, strict=True) if len(row[1].steps)]
    # A curve that blows up leaves the picture, rather than flatten the others.
    peaks = [line.mean.max() for _, line, _ in drawn]
    high = max(peak for peak in peaks if peak <= 3 * min(peaks))
    low = min(max(line.mean.min() - np.median(line.spread), 0) for _, line, _ in drawn)
    margin = 0.05 * (high - low or 1)
    for own, (steps, mean, spread), colour in drawn:
        lower, middle, upper = np.clip([mean - spread, mean, mean + spread], -high, 10 * high)
        if spread.any():
            axes.fill_between(steps, lower, upper, color=colour, alpha=0.14, linewidth=0)
        axes.plot(steps, middle, color=colour, marker="o" if len(steps) < 12 else "", markersize=3)
        if own.diverged:
            end = min(mean[-1], high + margin)
            axes.plot(steps[-1], end, "x", color=colour, markersize=6, mew=1.5, clip_on=False)
    last = max(line.steps[-1] for _, line, _ in drawn)
    axes.set(xlim=(0, 1.02 * last), ylim=(low - margin, high + margin))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if last >= 10_000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
