"""Learning curves, with bands over seeds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import NDArray

from jaxgpt.reports.canvas import (
    COLOURS,
    Legend,
    Picture,
    at_both_widths,
    canvas,
    name_axes,
    picture,
)
from jaxgpt.reports.costs import UNITS, Against, Cost, step_sizes
from jaxgpt.reports.labels import setting
from jaxgpt.reports.scales import padding
from jaxgpt.studies.curves import Curves, Line, block_means, is_validation

MAX_SERIES = len(COLOURS)
POINTS = 200
LOSSES = ("loss", "valid_loss")


class Series(NamedTuple):
    """Runs that differ only in their seed."""

    label: str
    curves: list[Curves]
    diverged: int
    reached: Sequence[bool] = ()
    """For each run, whether it ended at its target."""
    costs: Sequence[Cost] = ()
    against: Against = "steps"
    step_size: float = 1
    """Every position along a line is its step times this, which is a mean over the steps."""

    def lines(self, metric: str) -> list[Line]:
        """A run that reached its target keeps its last value while the others go on."""
        lines = [curves.line(metric) for curves in self.curves]
        last = max((steps[np.isfinite(y)].max(initial=0) for steps, y in lines), default=0)
        for index in np.flatnonzero(self.reached).tolist():
            steps, values = lines[index]
            if len(steps) and steps[-1] < last:
                later = max((own for own, _ in lines), key=lambda own: own.max(initial=0))
                steps = np.append(steps, later[later > steps[-1]])
                lines[index] = steps, np.pad(values, (0, len(steps) - len(values)), "edge")
        return [(steps * self.step_size, values) for steps, values in lines]

    def band(self, metric: str, block: float = 0) -> "Band":
        """Only a metric of the training steps is averaged over blocks of length `block`."""
        return band(self.lines(metric), 0 if is_validation(metric) else block)

    @property
    def entry(self) -> str:
        """For a legend, which says why a line is short or missing."""
        share = f"{self.diverged} of {len(self.curves)} " * (len(self.curves) > 1)
        return f"{self.label} ({share}diverged)" if self.diverged else self.label


def along(series: list[Series], against: Against | None) -> list[Series]:
    """The same series on one axis. Without a choice, it is tokens if their batches differ."""
    moved = {own.label: own.costs for own in series if extent([own])[0]}
    against, sizes = step_sizes(moved, against)
    idle = max(sizes.values(), default=1)  # For those that took no step.
    return [own._replace(against=against, step_size=sizes.get(own.label, idle)) for own in series]


def logged_metrics(series: list[Series]) -> set[str]:
    return {name for own in series for curves in own.curves for name in curves.metrics}


def axis_name(series: list[Series]) -> str:
    return "step" if (against := series[0].against) == "steps" else UNITS[against]


class Band(NamedTuple):
    """Quartiles over seeds. One wild seed would swamp a mean and a standard deviation."""

    steps: NDArray
    lower: NDArray
    median: NDArray
    upper: NDArray


def aligned(lines: list[Line]) -> tuple[NDArray, NDArray]:
    """The steps that every seed reached, so that none is quietly left out, and [seeds, steps]."""
    if not all(len(steps) for steps, _ in lines):
        return np.empty(0), np.empty((len(lines), 0))
    steps = max((steps for steps, _ in lines), key=lambda steps: (steps[-1], len(steps)))
    values = np.array([np.interp(steps, *line, right=np.nan) for line in lines])
    whole = np.isfinite(values).all(0)
    return steps[whole], values[:, whole]


def band(lines: list[Line], block: float = 0) -> Band:
    steps, values = aligned(lines)
    if not len(steps):
        return Band(*np.empty((4, 0)))
    points = min(POINTS, math.ceil(steps.max() / block)) if block else POINTS
    quartiles = np.quantile(block_means(values, points), [0.25, 0.5, 0.75], axis=0)
    return Band(block_means(steps, points), *quartiles)


def limits(bands: list[Band]) -> tuple[float, float]:
    """A curve that blows up leaves the picture, rather than flatten the others."""
    medians = [line.median for line in bands if len(line.steps)]
    tamest = min(median.max() for median in medians)
    peaks = [median.max() for median in medians if median.max() <= tamest + 0.5 * abs(tamest)]
    ends = [median[-1] for median in medians if median[-1] <= tamest + 1.5 * abs(tamest)]
    low, high = min(line.lower.min(initial=math.inf) for line in bands), max(peaks + ends)
    margin = padding(low, high)
    return low - margin, high + margin


def extent(series: list[Series]) -> tuple[float, float]:
    """How far along the axis any run came, and the length of the blocks to average over."""
    lines = (line for own in series for line in own.lines("loss"))
    last = max((steps[np.isfinite(loss)].max(initial=0) for steps, loss in lines), default=0)
    step = min((own.step_size for own in series), default=1)
    # One batch's loss is mostly noise, so even a short run is drawn in blocks.
    return last, max(last / POINTS, min(25 * step, last / 40), step)


@at_both_widths
def draw_curves(series: list[Series], caption: str) -> list[Picture]:
    """The losses of at most MAX_SERIES series; no picture if none of them took a step."""
    last, block = extent(series)
    training, validation = ([own.band(metric, block) for own in series] for metric in LOSSES)
    if not any(len(line.steps) for line in training):
        return []
    panels = {"training": training}
    if any(len(line.steps) > 1 for line in validation):
        panels["validation"] = validation
    all_axes = canvas(2.4, legend(series, training, limits(training)[1]), panels=len(panels))
    for axes, (name, bands) in zip(all_axes, panels.items(), strict=True):
        draw_panel(axes, series, bands, last, *limits(bands))
        name_axes(axes, axis_name(series), f"{name} loss (nats per token)")
    caption += about_seeds(series)
    if (steps := sorted(math.ceil(block / own.step_size) for own in series))[-1] > 1:
        sizes = " to ".join(f"{size:,}" for size in dict.fromkeys([steps[0], steps[-1]]))
        caption += f" Training loss is averaged over blocks of about {sizes} steps."
    if series[0].against == "seconds":
        caption += " Seconds are those of the steps alone; runs that train together share theirs."
    if any("extra_loss" in own.curves[0].metrics for own in series):
        caption += " Training loss includes extra_loss."
    if any(own.diverged for own in series):
        caption += " A line ends, with a cross, where its first run diverged."
    return [picture("curves", caption.strip() or f"Loss by {axis_name(series)}.", all_axes[0])]


def about_seeds(series: list[Series]) -> str:
    pooled = [own for own in series if len(own.curves) > 1]
    text = " Lines are medians over seeds, and bands span their quartiles." * bool(pooled)
    if any(any(own.reached) for own in pooled):
        text += " A run that reached its target keeps its last value while other seeds go on."
    return text


def legend(series: list[Series], bands: list[Band], top: float) -> Legend:
    """A series keeps its colour in every figure, also where others have no line."""
    entries = []
    for own, line, colour in zip(series, bands, COLOURS, strict=False):
        if own.diverged or len(line.steps):
            hidden = not own.diverged and bool(line.median.min() > top)
            entries.append((own.entry + " (above the scale)" * hidden, {"color": colour}))
    return entries


def draw_panel(
    axes: Axes, series: list[Series], bands: list[Band], last: float, low: float, high: float
) -> None:
    # Viewers cannot draw to a coordinate that is far off the page.
    reach = 20 * (high - low)
    for own, (steps, *quartiles), colour in zip(series, bands, COLOURS, strict=False):
        lower, median, upper = np.clip(quartiles, low - reach, low + reach)
        if len(own.curves) > 1:
            axes.fill_between(steps, lower, upper, color=colour, alpha=0.18, linewidth=0)
        axes.plot(steps, median, color=colour, marker="o" if len(steps) < 12 else "", markersize=3)
        if own.diverged and len(steps):
            end = np.clip(median[-1], low, high)
            axes.plot(steps[-1], end, "x", color=colour, markersize=6, mew=1.5, clip_on=False)
    axes.set(xlim=(0, 1.02 * last), ylim=(low, high))
    whole = series[0].against != "seconds"
    ticks = 4 if series[0].against == "flops" else 6  # Their labels are long.
    axes.xaxis.set_major_locator(MaxNLocator(ticks, integer=whole, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    if series[0].against == "flops":
        axes.xaxis.set_major_formatter(lambda x, _: setting(float(x), 3))
    elif last >= 10_000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
