"""A study's score over two settings."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import Normalize

from jaxgpt.reports.canvas import (
    COLOURS,
    FAINT,
    INK,
    LEFT,
    LETTER,
    Picture,
    Style,
    at_both_widths,
    canvas,
    figure_width,
    name_axes,
    picture,
)
from jaxgpt.reports.labels import display_width, number
from jaxgpt.reports.points import (
    BEST,
    MAX_DOTS,
    SAMPLED,
    forms_grid,
    lowest,
    scores,
    thinned,
)
from jaxgpt.reports.scales import Scale, highest_shown
from jaxgpt.studies.goal import Goal
from jaxgpt.studies.results import Point, Value

SHADES = 32  # From 50 up, matplotlib puts a bitmap in the colour bar.


def draw_map(
    name: str,
    title: str,
    points: list[Point],
    keys: tuple[str, str],
    shades: Normalize,
    goal: Goal,
    ranked: bool,
) -> Picture:
    """Cells where the points form a grid, and dots where they do not.

    If the points are `ranked`, the first is marked as the best.
    """
    drawn = thinned(points, *keys)
    cells = lowest(drawn, *keys)
    over = f"over {keys[0]} and {keys[1]}"
    caption = f"Mean {goal.name('validation')}{title} {over}; lighter is better."
    if len(drawn) < len(points) and len(cells) < len(lowest(points, *keys)):
        caption += SAMPLED
    elif len(cells) < len(points):
        caption += " Each place shows its best point over the other settings."
    best = list(cells).index(tuple(points[0].point[key] for key in keys))
    return draw_cells(name, caption, cells, keys, shades, goal, best if ranked else None)


@at_both_widths
def draw_cells(
    name: str,
    caption: str,
    cells: dict[tuple[Value, ...], Point],
    keys: tuple[str, str],
    shades: Normalize,
    goal: Goal,
    best: int | None,
) -> Picture:
    xs, ys = zip(*cells, strict=True)
    grid = forms_grid(cells)
    across, up = Scale(xs, grid), Scale(ys, grid)
    height = float(np.clip(0.3 * len(up.values), 1.6, 3.2))
    y_ticks = up.ticks(height, vertical=True)
    left = max(LEFT, 0.42 + LETTER * max(map(display_width, y_ticks[1]), default=0))
    width = figure_width() - left - 1
    x, y, loss = across(xs), up(ys), scores(list(cells.values()), goal)
    failed = np.isnan(loss)
    legend = [("best", {**BEST, "marker": "s" if grid else "o", "mec": COLOURS[1], "mew": 1.5})]
    legend *= best is not None
    legend += [(goal.failure, {"marker": "x", "color": FAINT, "linestyle": ""})] * bool(
        failed.any()
    )
    [axes] = canvas(height, legend, left=left, right=1)
    colours = matplotlib.colormaps["viridis" if goal.is_share else "viridis_r"].resampled(SHADES)
    paint: Style = {"cmap": colours, "norm": shades}
    if grid:
        table = np.full((len(up.values), len(across.values)), np.nan)
        table[y.astype(int), x.astype(int)] = loss
        rows, cols = (np.arange(n + 1) - 0.5 for n in table.shape)
        shown: Any = axes.pcolormesh(cols, rows, table, edgecolor="face", linewidth=0.2, **paint)
        shown.set_rasterized(len(cells) > MAX_DOTS)  # A path for each cell would be slow.
        if best is not None:
            corners = np.array([[-1, 1, 1, -1, -1, 1], [-1, -1, 1, 1, -1, -1]]) / 2
            outline = x[best] + corners[0], y[best] + corners[1]
            axes.plot(*outline, color=COLOURS[1], linewidth=2, clip_on=False, zorder=3)
        axes.grid(False)
        if width / table.shape[1] > 0.44 and height / table.shape[0] > 0.16:
            for i in np.flatnonzero(~failed):
                text = number(
                    loss[i], goal.form if goal.target else ".3f" if loss[i] < 100 else ".2g"
                )
                ink = "white" if goal.sign * (shades(loss[i]) - 0.5) > -0.05 else INK
                axes.text(x[i], y[i], text, color=ink, size=7, ha="center", va="center_baseline")
    else:
        order = np.argsort(-goal.sign * loss)[: (~failed).sum()]  # The best are drawn last, on top.
        size = np.clip(12_000 / len(cells), 6, 40)
        shown = axes.scatter(x[order], y[order], size, loss[order], linewidths=0, **paint)
        if best is not None:
            axes.plot(x[best], y[best], **legend[0][1])
    axes.plot(x[failed], y[failed], "x", color=FAINT)
    tick_lines = across.label_ticks(axes, width)
    axes.set_yticks(*y_ticks)
    axes.set(xlim=across.limits, ylim=up.limits)
    across.mark_cuts(axes)
    up.mark_cuts(axes, vertical=True)
    name_axes(axes, across.label(keys[0]), up.label(keys[1]), left, tick_lines)
    bar = axes.inset_axes((1 + 0.15 / width, 0, 0.12 / width, 1))
    extend = "max" if np.nanmax(loss) > shades.vmax else "neither"
    scale = axes.figure.colorbar(shown, bar, extend=extend, label=goal.label(""))
    scale.outline.set_visible(False)
    scale.solids.set_edgecolor("face")  # type: ignore[union-attr]
    return picture(name, caption, axes)


def shading(points: list[Point], goal: Goal) -> Normalize:
    """One colour scale for all the maps of a study."""
    means = [mean for mean in map(goal.mean, points) if mean is not None]
    return Normalize(min(means), max(highest_shown(means, goal), 1.002 * min(means), 0.002))
