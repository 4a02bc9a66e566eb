"""Each arm's difference from the baseline, with its interval and its seeds."""

import numpy as np

from jaxgpt.reports.canvas import COLOURS, FAINT, INK, LETTER, Picture, canvas, name_axes, picture
from jaxgpt.reports.labels import columns, shorten
from jaxgpt.studies.results import Comparison

VERDICTS = {"better": COLOURS[0], "worse": COLOURS[1], "inconclusive": "#565f6b"}


def draw_differences(comparison: Comparison, unit: str) -> list[Picture]:
    baseline, differences = comparison.arms[0], comparison.differences
    values = {arm.name: np.array(arm.values, float) for arm in comparison.arms}
    pairs = [values[row.name] - values[baseline.name] for row in differences]
    if not any(np.isfinite(row).any() for row in pairs):
        return []
    names = [shorten(row.name, 26) for row in differences]
    legend = [
        ("mean and 95% interval", {"color": INK, "marker": "o"}),
        ("one seed", {"color": FAINT, "marker": "o", "markersize": 3, "linestyle": ""}),
    ]
    left = max(0.65, 0.2 + LETTER * max(map(columns, names)))
    [axes] = canvas(0.3 + 0.42 * len(names), legend, left=left, right=0.95)
    axes.axvline(0, color=INK, linewidth=0.8)
    for y, (row, seeds) in enumerate(zip(differences, pairs, strict=True)):
        colour = VERDICTS[row.verdict]
        axes.plot(seeds, [y + 0.22] * len(seeds), "o", color=FAINT, ms=3, alpha=0.7, mew=0)
        if row.low is not None and row.high is not None:
            axes.plot([row.low, row.high], [y - 0.05] * 2, "|-", color=colour, lw=1.8, ms=7)
        if row.difference is not None:
            axes.plot(row.difference, y - 0.05, "o", color=colour, markersize=5.5)
        beside = axes.get_yaxis_transform()
        axes.text(1.02, y, row.verdict, color=colour, va="center_baseline", transform=beside)
    reach = max(map(abs, axes.get_xlim()))
    axes.set(xlim=(-reach, reach), ylim=(len(names) - 0.3, -0.7))
    axes.set_yticks(range(len(names)), names)
    axes.tick_params("y", length=0, grid_alpha=0)
    axes.spines["left"].set_visible(False)
    axes.locator_params("x", nbins=6, steps=[1, 2, 5, 10])
    name_axes(axes, f"test loss minus that of {shorten(baseline.name, 26)} ({unit})")
    caption = (
        f"Differences from {baseline.name}, paired by seed; left of zero is better. Intervals are "
        "for one arm at a time, while verdicts allow for the number of arms."
    )
    return [picture("differences", caption, axes)]
