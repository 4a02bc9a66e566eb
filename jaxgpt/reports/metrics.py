"""A curve for each metric besides the losses. Nothing is assumed about their sign or size."""

import re
import zlib

import numpy as np
from matplotlib.ticker import NullLocator

from jaxgpt.reports.canvas import Picture, at_both_widths, canvas, name_axes, picture
from jaxgpt.reports.curves import (
    LOSSES,
    Band,
    Series,
    axis_name,
    draw_panel,
    extent,
    legend,
    logged_metrics,
)
from jaxgpt.reports.labels import NOTHING, number, setting, shorten
from jaxgpt.reports.page import Section, Table
from jaxgpt.reports.scales import round_values
from jaxgpt.reports.shares import paired_shares

# Every run has these. They are drawn last, and only to help read metrics that were asked for.
ROUTINE = ("lr", "tokens")
LOG_RATIO = 30
LEFT = 1.0


def metrics_section(series: list[Series]) -> Section:
    logged = logged_metrics(series).difference(LOSSES)
    names = sorted(logged, key=lambda name: (name in ROUTINE, name))
    last, block = extent(series)
    if not (names and last):
        return Section("Other metrics")
    bands = {name: [own.band(name, block) for own in series] for name in names}
    drawn = {prefix + name for name in paired_shares(series) for prefix in ("", "valid_")}
    asked = bool(set(names).difference(ROUTINE, drawn))
    pictures = [
        draw_metric(name, series, bands[name], last)
        for name in names
        if asked and name not in drawn and any(len(line.steps) for line in bands[name])
    ]
    rows = [
        [own.entry, *(final_value(name, own, bands[name][index]) for name in names)]
        for index, own in enumerate(series)
    ]
    caption = (
        "The last value of each smoothed curve. A dash stands for a metric that was not logged."
    )
    return Section("Other metrics", pictures, [Table(caption, ["line", *names], rows)])


def final_value(name: str, series: Series, line: Band) -> str:
    if len(line.steps):
        return number(line.median[-1], ".4g")
    return "not finite" if all(name in curves.metrics for curves in series.curves) else NOTHING


def metric_limits(bands: list[Band]) -> tuple[float, float, bool]:
    """The ends of the axis, and whether it is logarithmic."""
    low, high = min(line.lower.min() for line in bands), max(line.upper.max() for line in bands)
    if low > 0 and high > LOG_RATIO * min(np.median(line.median) for line in bands):
        margin = (high / low) ** 0.05
        return low / margin, high * margin, True
    # With less room than a hundredth, tick labels would grow many digits.
    margin = max(0.06 * (high - low), 0.01 * max(-low, high)) or 1
    return low - margin, high + margin, False


@at_both_widths
def draw_metric(name: str, series: list[Series], bands: list[Band], last: float) -> Picture:
    drawn = [(own, line) for own, line in zip(series, bands, strict=True) if len(line.steps)]
    # A run that diverged leaves the picture, rather than flatten the others.
    sound = [line for own, line in drawn if not own.diverged]
    low, high, log = metric_limits(sound or [line for _, line in drawn])
    series = [
        own._replace(diverged=own.diverged * bool(len(line.steps)))
        for own, line in zip(series, bands, strict=True)
    ]
    [axes] = canvas(1.7, legend(series, bands, high), left=LEFT)
    axes.set_yscale("log" if log else "linear")
    draw_panel(axes, series, bands, last, low, high)
    # matplotlib's own labels need mathtext for a logarithm, and an offset for small numbers.
    ticks = round_values(low, high, log)
    ticks = ticks[:: len(ticks) // 9 + 1]
    axes.set_yticks(ticks, [setting(float(tick), 4).replace("-", "−") for tick in ticks])
    axes.yaxis.set_minor_locator(NullLocator())
    name_axes(axes, axis_name(series), shorten(name, 26), LEFT)
    return picture(
        file_name(name), f"{name} by {axis_name(series)}{', on a log scale' * log}.", axes
    )


def file_name(metric: str) -> str:
    """Short and safe, and another for each metric, also where file names ignore case."""
    plain = re.sub(r"[^a-z0-9_]", "_", metric.lower())[:40]
    return f"metric-{plain}" + f"-{zlib.crc32(metric.encode()):08x}" * (plain != metric)
