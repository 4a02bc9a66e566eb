"""Figures with a row for each arm: its mean, an interval, and every seed."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from jaxgpt.reports.canvas import (
    COLOURS,
    FAINT,
    INK,
    LEFT,
    LETTER,
    PAPER,
    Picture,
    Style,
    at_both_widths,
    canvas,
    is_narrow,
    name_axes,
    picture,
)
from jaxgpt.reports.labels import display_width, number, setting, shorten
from jaxgpt.reports.scales import highest_shown, outlying
from jaxgpt.studies.goal import Goal
from jaxgpt.studies.results import Comparison, Point

GREY = "#565f6b"
SIGNALS = {"better": COLOURS[0], "worse": COLOURS[1], "diverged": COLOURS[1]}
# An arm that reaches so many times as far as all nearer ones together is off the scale.
FAR = 10


class Row(NamedTuple):
    name: str
    seeds: list[float | None]
    mean: float | None
    interval: tuple[float | None, float | None]
    remark: str


def draw_rows(rows: list[Row], summary: str) -> Axes:
    names = [shorten(row.name, 26) for row in rows]
    dot: Style = {"color": FAINT, "marker": "o", "ms": 3, "mew": 0, "linestyle": ""}
    legend = [(summary, {"color": INK, "marker": "o"}), ("one seed", dot)]
    # A narrow figure has no room beside a row, so its words go above it.
    if narrow := is_narrow():
        [axes] = canvas(0.3 + 0.5 * len(rows), legend, left=0.3, right=0.3)
    else:
        left = max(LEFT, 0.2 + LETTER * max(map(display_width, names)))
        [axes] = canvas(0.3 + 0.36 * len(rows), legend, left=left, right=0.95)
    words: Style = {"va": "center_baseline", "transform": axes.get_yaxis_transform()}
    for y, row in enumerate(rows):
        colour = SIGNALS.get(row.remark, GREY)
        axes.plot(np.array(row.seeds, float), [y + 0.27] * len(row.seeds), alpha=0.7, **dot)
        axes.plot(np.array(row.interval, float), [y] * 2, "|-", color=colour, lw=1.8, ms=7)
        axes.plot(np.array([row.mean], float), [y], "o", color=colour, markersize=5.5)
        if narrow:
            axes.text(-0.08, y - 0.3, names[y], color=INK, bbox=PAPER, **words)
            axes.text(1.08, y - 0.3, row.remark, color=colour, ha="right", bbox=PAPER, **words)
        else:
            axes.text(1.02, y, row.remark, color=colour, **words)
    axes.set_ylim(len(rows) - 0.3, -0.7)
    axes.set_yticks(range(len(rows)), names)
    axes.tick_params("y", length=0, grid_alpha=0, labelleft=not narrow)
    axes.spines["left"].set_visible(False)
    axes.locator_params("x", nbins=4 if narrow else 6, steps=[1, 2, 5, 10])
    axes.xaxis.set_major_formatter(lambda x, _: setting(x).replace("-", "−"))
    return axes


def point_off_scale(axes: Axes, y: int, row: Row, reach: float, form: str) -> None:
    """An arrow at the edge, with the row's figures in words."""
    value = np.median(np.array(row.seeds, float)) if row.mean is None else row.mean
    side, colour = np.copysign(1, value), SIGNALS.get(row.remark, GREY)
    text = "off the scale" + f": {number(row.mean, form)}" * (row.mean is not None)
    if None not in row.interval and not is_narrow():
        text += f" ({' to '.join(number(end, form) for end in row.interval)})"
    axes.plot(0.98 * side * reach, y, ">" if side > 0 else "<", color=colour, markersize=5.5)
    place: Style = {"ha": "right" if side > 0 else "left", "va": "center_baseline"}
    axes.text(0.91 * side * reach, y, text, color=colour, size=7, bbox=PAPER, **place)


@at_both_widths
def draw_differences(comparison: Comparison, goal: Goal) -> list[Picture]:
    baseline, rows = comparison.arms[0], []
    values = {arm.name: arm.values for arm in comparison.arms}
    for row in comparison.differences:
        # An arm whose every point diverged in tuning has no values at all.
        pairs = zip(values[row.name], baseline.values, strict=False)
        seeds: list[float | None] = [a - b for a, b in pairs if a is not None and b is not None]
        rows.append(Row(row.name, seeds, row.difference, (row.low, row.high), row.verdict))
    if not any(row.seeds for row in rows):
        return []
    marks = [np.array([0, *row.seeds, row.mean, *row.interval], float) for row in rows]
    # An arm that nearly equals the baseline must not make differences of ordinary size look far.
    noise = np.std([value for value in baseline.values if value is not None])
    reaches = np.array([max(np.nanmax(np.abs(own)), noise) for own in marks])
    far = reaches >= outlying(reaches, FAR, 1)
    near = [
        Row(row.name, [], None, (None, None), row.remark) if off else row
        for row, off in zip(rows, far, strict=True)
    ]
    axes = draw_rows(near, "difference and 95% interval")
    axes.axvline(0, color=INK, linewidth=0.8, zorder=1.9)
    reach = max(map(abs, axes.get_xlim()))
    axes.set_xlim(-reach, reach)
    for y in np.flatnonzero(far).tolist():
        point_off_scale(axes, y, rows[y], reach, f"+{goal.form}")
    unit = f" ({goal.unit})" * goal.is_loss
    name_axes(axes, f"{goal.name('test')} minus that of {shorten(baseline.name, 26)}{unit}")
    side = "right" if goal.is_share else "left"
    caption = f"Differences from {baseline.name}, paired by seed; {side} of zero is better."
    if any(None in arm.values for arm in comparison.arms):
        fate = "missed the target" if goal.target else "diverged"
        caption += f" Seeds on which a run {fate} are not drawn."
    if len(rows) > 1:
        caption += " Intervals are for one arm at a time; verdicts allow for the number of arms."
    return [picture("differences", caption, axes)]


@at_both_widths
def draw_arms(points: list[Point], scores: list[list[float | None]], goal: Goal) -> Picture:
    """A sweep's arms at their best points, with the score of each seed. At least one has a mean."""
    high = highest_shown([mean for mean in map(goal.mean, points) if mean is not None], goal)
    rows = []
    for point, seeds in zip(points, scores, strict=True):
        mean, spread = goal.mean(point), goal.spread(point)
        if mean is None or mean > high:
            remark = goal.failure if mean is None else number(mean)
            rows.append(Row(point.arm, [], None, (None, None), remark))
        else:
            interval = (mean - spread, mean + spread) if spread else (None, None)
            rows.append(Row(point.arm, seeds, mean, interval, number(mean, goal.form)))
    axes = draw_rows(rows, "mean and standard deviation")
    name_axes(axes, goal.label("validation"))
    caption = "Each arm at its best point. For a verdict on fresh seeds, use jaxgpt compare."
    return picture("arms", caption, axes)
