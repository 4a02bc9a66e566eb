"""Where the values of a setting go along an axis, and which losses are worth the room."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator
from numpy.typing import NDArray

from jaxgpt.reports.canvas import LETTER, PAPER, is_narrow
from jaxgpt.reports.labels import display_width, setting, shorten
from jaxgpt.studies.goal import Goal

FEW = 12
# A gap so many times as long as all shorter ones together is cut.
FAR = 2


class Scale:
    """Linear, logarithmic or a row of categories, whichever spreads the values best.

    A gap that would squeeze the other values, such as that before a rate of 1e30, is cut short.
    """

    def __init__(self, values: Sequence[Any], categories: bool = False) -> None:
        self.values = list(dict.fromkeys(values))
        self.numeric = set(map(type, self.values)) <= {int, float}
        self.kind = "categories"
        if self.numeric:
            self.values.sort()
            if not categories and len(self.values) > 1:
                self.kind = best_kind(np.array(self.values, float))
        self.places = {value: index for index, value in enumerate(self.values)}
        self.cuts = np.empty(0, int)
        """The indices of the values after which the axis is cut."""
        if self.kind != "categories":
            self.knots = self.uncut(self.values)
            gaps = np.diff(self.knots)
            self.cuts = np.flatnonzero(far := gaps >= outlying(gaps, FAR, len(gaps) / 2))
            gaps[far] = gaps[~far].sum() / min(4, (~far).sum())
            self.moved = np.append(0, gaps.cumsum())

    def uncut(self, values: Sequence[Any]) -> NDArray:
        return np.log10(np.array(values, float)) if self.kind == "log" else np.array(values, float)

    def __call__(self, values: Sequence[Any]) -> NDArray:
        if self.kind == "categories":
            return np.array([self.places[value] for value in values], float)
        places = self.uncut(values)
        return np.interp(places, self.knots, self.moved) if len(self.cuts) else places

    def mark_cuts(self, axes: Axes, vertical: bool = False) -> None:
        edge = axes.get_yaxis_transform() if vertical else axes.get_xaxis_transform()
        for cut in self.cuts:
            x, y = (self.moved[cut : cut + 2].mean(), 0)[:: -1 if vertical else 1]
            axes.text(x, y, "//", transform=edge, ha="center", va="center", bbox=PAPER)

    def label(self, key: str) -> str:
        remarks = ["log scale"] * (self.kind == "log") + ["cut at //"] * bool(len(self.cuts))
        return f"{key} ({', '.join(remarks)})" if remarks else key

    @property
    def limits(self) -> tuple[float, float]:
        low, high = self([self.values[0], self.values[-1]])
        margin = 0.5 if self.kind == "categories" else 0.05 * (high - low)
        return low - margin, high + margin

    def label_ticks(self, axes: Axes, inches: float) -> int:
        """Along x. Gives the number of lines that the labels take."""
        places, labels = self.ticks(inches)
        axes.set_xticks(places, labels)
        return 1 + max((label.count("\n") for label in labels), default=0)

    def ticks(self, inches: float, vertical: bool = False) -> tuple[list[float], list[str]]:
        """Places and labels that do not collide on an axis of this length."""
        values = self.values
        if self.kind != "categories" and len(values) > FEW:
            parts = np.split(np.array(values, object), self.cuts + 1)
            values = [
                value
                for part in parts
                for value in (
                    round_values(part[0], part[-1], self.kind == "log") if len(part) > 2 else []
                )
                or part
            ]
        low, high = self.limits
        max_width = max(10, int(inches / len(values) / LETTER) - 1)
        max_width = (12 if is_narrow() else 24) if vertical else max_width
        labels = [shorten(setting(value, 4), max_width) for value in values]
        places = self(values)
        middles = (places - low) / (high - low) * inches
        # A word that is left out cannot be guessed from its neighbours, so words take more lines.
        lines = spaced(middles, labels, 1 if vertical or self.numeric else 3, vertical)
        return [places[i] for i in lines], ["\n" * line + labels[i] for i, line in lines.items()]


def spaced(
    middles: NDArray, labels: Sequence[str], lines: int = 1, vertical: bool = False
) -> dict[int, int]:
    """The line of each label that fits, by its index. `middles` are inches along the axis."""
    free, found = [-math.inf] * lines, {}
    for index, (middle, text) in enumerate(zip(middles, labels, strict=True)):
        half = 0.08 if vertical else (display_width(text) + 0.9) * LETTER / 2
        if open_lines := [line for line, end in enumerate(free) if middle - half >= end]:
            found[index], free[open_lines[0]] = open_lines[0], middle + half
    return found


def log_axis(axes: Axes, low: float, high: float) -> None:
    """Along x, with plain numbers: matplotlib's own labels need mathtext."""
    axes.set(xscale="log", xlim=(low, high))
    ticks = np.array(round_values(low, high, log=True), float)
    labels = [f"{x:,g}" if high < 1e6 else setting(x) for x in ticks.tolist()]
    inches = axes.bbox.width / axes.figure.dpi
    kept = spaced(np.log(ticks / low) / math.log(high / low) * inches, labels)
    axes.set_xticks(ticks[list(kept)], [labels[index] for index in kept])
    axes.xaxis.set_minor_locator(NullLocator())


def outlying(sizes: NDArray, ratio: float, least: float) -> float:
    """The first size over `ratio` times the sum of all smaller ones, of which there are `least`."""
    ordered = np.sort(sizes)
    below = np.append(0, ordered.cumsum()[:-1])
    far = (ordered > ratio * below) & (below > 0) & (np.arange(len(sizes)) >= least)
    return ordered[far].min(initial=math.inf)


def best_kind(values: NDArray) -> str:
    def unevenness(places: NDArray) -> float:
        even = np.linspace(0, 1, len(places))
        return np.abs((places - places[0]) / np.ptp(places) - even).mean()

    if values[0] > 0:
        wide = values[-1] >= 4 * values[0]
        return "log" if wide and unevenness(np.log(values)) <= unevenness(values) else "linear"
    # Such as 0, 0.001, 0.01 and 0.1, which no logarithm can show and a line would crowd.
    return "categories" if len(values) <= FEW and unevenness(values) > 0.15 else "linear"


def round_values(low: float, high: float, log: bool) -> list[float]:
    if log:
        decades = math.log10(high / low)
        digits = (1,) if decades > 4 else (1, 3) if decades > 2 else (1, 2, 5)
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        values = [float(f"{digit}e{power}") for power in powers for digit in digits]
    else:
        values = [float(f"{value:.12g}") for value in MaxNLocator(6).tick_values(low, high)]
    return [int(v) if v.is_integer() and v < 1e9 else v for v in values if low <= v <= high]


def padding(low: float, high: float) -> float:
    """Room around the losses on an axis. It has a floor, or tick labels would grow many digits."""
    return max(0.06 * (high - low), 0.001 * high, 0.002)


def highest_shown(scores: Sequence[float], goal: Goal) -> float:
    """Only a loss can blow up."""
    return ceiling(scores) if goal.is_loss else max(scores)


def ceiling(losses: Sequence[float]) -> float:
    """The highest loss to make room for: one that blew up must not flatten all the others."""
    best, middle = min(losses), np.median(losses)
    fence = min(2 * best + 1, max(best + 10 * (middle - best), 1.1 * best))
    return max(loss for loss in losses if loss <= fence)
