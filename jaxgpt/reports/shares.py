"""Accuracy and exact match over time, with training and held-out examples in one figure."""

import numpy as np
from matplotlib.ticker import PercentFormatter

from jaxgpt.reports.canvas import (
    COLOURS,
    INK,
    Legend,
    Picture,
    at_both_widths,
    canvas,
    name_axes,
    picture,
)
from jaxgpt.reports.curves import (
    Band,
    Series,
    about_seeds,
    aligned,
    axis_name,
    draw_panel,
    extent,
    legend,
    logged_metrics,
)
from jaxgpt.reports.scales import log_axis
from jaxgpt.studies.curves import Line
from jaxgpt.studies.goal import SHARES, in_words

# The early steps fill much of a logarithmic axis.
FINE_POINTS = 5000
LOG_BLOCKS = 120
# If training levels off within this share of a run, a linear axis would show only a wall.
EARLY = 0.1


def paired_shares(series: list[Series]) -> list[str]:
    """Those that were logged in training. `valid_NAME` is drawn with each."""
    return [name for name in reversed(SHARES) if name in logged_metrics(series)]


def log_band(lines: list[Line]) -> Band:
    """In blocks that grow with the step."""
    steps, values = aligned(lines)
    if not len(steps):
        return Band(*np.empty((4, 0)))
    starts = np.unique(np.geomspace(1, len(steps) + 1, LOG_BLOCKS)[:-1].astype(int)) - 1
    means = np.add.reduceat(np.vstack([steps, values]), starts, axis=1)
    means /= np.diff(starts, append=len(steps))
    return Band(means[0], *np.quantile(means[1:], [0.25, 0.5, 0.75], axis=0))


def levels_off_early(bands: list[Band], last: float, step: float) -> bool:
    ends = [line.steps[line.median >= 0.95] for line in bands]
    return bool(last >= 100 * step) and any(
        len(steps) and steps[0] <= EARLY * last for steps in ends
    )


def draw_shares(series: list[Series], caption: str) -> list[Picture]:
    return [one for name in paired_shares(series) for one in draw_share(name, series, caption)]


@at_both_widths
def draw_share(name: str, series: list[Series], caption: str) -> list[Picture]:
    last, block = extent(series)
    training = [own.band(name, block) for own in series]
    held_out = [own.band(f"valid_{name}") for own in series]
    if not any(len(line.steps) for line in training):
        return []
    if log := levels_off_early(training, last, min(own.step_size for own in series)):
        training = [log_band(own.lines(name)) for own in series]
    kinds: Legend = [("training", {"color": INK, "linestyle": ":"}), ("held-out", {"color": INK})]
    [axes] = canvas(2.2, [*legend(series, training, 1), *kinds])
    for line, colour in zip(training, COLOURS, strict=False):
        axes.plot(line.steps, line.median, ":", color=colour)
    draw_panel(axes, series, held_out, last, -0.03, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if log:
        first = min(line.steps[0] for line in training if len(line.steps))
        log_axis(axes, first, 1.1 * last)
    name_axes(axes, axis_name(series) + " (log scale)" * log, in_words(name))
    what = f"{in_words(name).capitalize()} on training batches and on the validation split."
    return [picture(name, f"{what} {caption}".strip() + about_seeds(series), axes)]
