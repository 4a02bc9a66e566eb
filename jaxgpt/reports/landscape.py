"""A study's score against one setting."""

import numpy as np
from matplotlib.axes import Axes

from jaxgpt.reports.canvas import (
    COLOURS,
    INK,
    LEFT,
    RIGHT,
    Picture,
    Style,
    at_both_widths,
    canvas,
    figure_width,
    line_style,
    name_axes,
    picture,
)
from jaxgpt.reports.labels import shorten
from jaxgpt.reports.points import BEST, SAMPLED, having, lowest, scores, thinned
from jaxgpt.reports.scales import Scale, highest_shown, padding
from jaxgpt.reports.ties import Ties, ties_of
from jaxgpt.studies.goal import Goal
from jaxgpt.studies.results import Point

MAX_JOINED = 32


def draw_settings(
    keys: list[str], arms: dict[str, list[Point]], goal: Goal, best: Point | None
) -> list[Picture]:
    """A figure for each key, and one for all keys that move in step."""
    ties = ties_of(keys, arms.values())
    pictures = []
    for index, key in enumerate(keys):
        drawn = {name: thinned(points, key) for name, points in arms.items()}
        repeats = set(ties[key].twins).intersection(keys[:index])
        if any(having(points, key) for points in drawn.values()) and not repeats:
            one = draw_against(key, ties[key], drawn, goal, best)
            sampled = any(len(drawn[name]) < len(arms[name]) for name in arms)
            pictures.append(one._replace(caption=one.caption + SAMPLED * sampled))
    return pictures


@at_both_widths
def draw_against(
    key: str, ties: Ties, arms: dict[str, list[Point]], goal: Goal, best: Point | None
) -> Picture:
    """Each arm's points, best first. At least one has a score."""
    every = [point for points in arms.values() for point in points]
    placed = having(every, key)
    scale = Scale([point.point[key] for point in placed])
    scored = [point for point in every if goal.mean(point) is not None]
    high = highest_shown(scores(scored, goal).tolist(), goal)
    means, spreads = np.array(
        [(goal.mean(p), goal.spread(p) or 0) for p in scored if (goal.mean(p) or 0) <= high]
    ).T
    best = best if best in placed and best in scored else None
    reach = np.minimum(spreads, high / 4) if goal.is_loss else spreads
    margin = padding((means - reach).min(), (means + reach).max())
    bottom, top = (means - reach).min() - margin, (means + reach).max() + margin
    if goal.target:
        bottom = max(bottom, 0)
    if goal.is_share:
        bottom, top, margin = -0.04, 1.04, 0.04
    # Points that cannot be placed by their score go in a strip along the worse edge.
    edge, outward = (bottom, -margin) if goal.is_share else (top, margin)
    misfits = {
        "x": (goal.failure, [point for point in placed if goal.mean(point) is None]),
        "^": ("above the scale", [point for point in placed if (goal.mean(point) or 0) > high]),
    }
    legend = [
        (name, line_style(i))
        for i, (name, points) in enumerate(arms.items())
        if len(arms) > 1 and having(points, key)
    ]
    # Points without the option have no place along the axis, so their best is a level line.
    levels = []
    for colour, (name, points) in zip(COLOURS, arms.items(), strict=False):
        if point := next((point for point in points if point.point[key] is None), None):
            label = f"{name} " * (len(arms) > 1) + f"without {key}"
            dashed: Style = {"color": colour, "linestyle": "--", "linewidth": 1}
            if (level := goal.mean(point)) is None or level > high:
                label += f" ({goal.failure})" if level is None else " (above the scale)"
            else:
                levels.append((level, dashed))
            legend.append((label, dashed))
    legend += [("best", BEST)] * (best is not None)
    legend += [
        (name, {"marker": mark, "color": INK, "linestyle": ""})
        for mark, (name, points) in misfits.items()
        if points
    ]
    [axes] = canvas(2.2, legend)
    for level, dashed in levels:
        axes.axhline(level, **dashed)
    joined = False
    for index, (name, points) in enumerate(arms.items()):
        # Arms step aside a little, so that their error bars do not hide each other.
        shift = (index - (len(arms) - 1) / 2) * np.ptp(scale.limits) * 0.008
        if own := having(points, key):
            joined |= draw_arm(axes, own, key, ties, scale, shift, high, line_style(index), goal)
        for mark, (_, misfit) in misfits.items():
            if values := list({point.point[key]: 0 for point in misfit if point.arm == name}):
                y = [edge + outward * (2 if mark == "x" else 1)] * len(values)
                axes.plot(scale(values) + shift, y, mark, color=COLOURS[index], ms=5, mew=1.2)
        if best and name == best.arm:
            axes.plot(scale([best.point[key]]) + shift, scores([best], goal), **BEST)
    tick_lines = scale.label_ticks(axes, figure_width() - LEFT - RIGHT)
    axes.set_ylim(bottom, top)
    axes.locator_params("y", nbins=6, steps=[1, 2, 5, 10])
    if any(points for _, points in misfits.values()):
        axes.set_yticks([y for y in axes.get_yticks() if bottom <= y <= top])
        axes.axhspan(edge, edge + 3 * outward, color="#f4f6f8", linewidth=0, zorder=1.9)
        bottom, top = min(bottom, edge + 3 * outward), max(top, edge + 3 * outward)
    axes.set(xlim=scale.limits, ylim=(bottom, top))
    scale.mark_cuts(axes)
    others = ", ".join(ties.companions)
    name = scale.label(key) + f", together with {others}" * bool(others)
    name_axes(axes, shorten(name, 88), goal.label("validation"), tick_lines=tick_lines)
    caption = f"{goal.name('validation').capitalize()} against {key}."
    caption += f" The points also differ in {others}, so this is their joint effect." * bool(others)
    if joined and reach.any():
        caption += " Marks are means over seeds, and bars reach one standard deviation each way."
    groups = [having(points, key) for points in arms.values()]
    if joined and any(len(lowest(points, key)) < len(points) for points in groups):
        caption += " Large marks are the best over the other settings, and small dots the rest."
    return picture(f"{'steps' if goal.target else goal.metric}-{key}", caption, axes)


def draw_arm(
    axes: Axes,
    points: list[Point],
    key: str,
    ties: Ties,
    scale: Scale,
    shift: float,
    high: float,
    line: Style,
    goal: Goal,
) -> bool:
    """Whether the best points at each value were few enough to join."""

    def place(points: list[Point]) -> tuple[np.ndarray, np.ndarray]:
        y = scores(points, goal)
        return scale([point.point[key] for point in points]) + shift, np.where(y > high, np.nan, y)

    dots: Style = {"linestyle": "", "mew": 0}
    front = sorted(lowest(points, key).values(), key=lambda point: scale.places[point.point[key]])
    # In a random search every point has a value of its own, and other settings vary with it.
    axis = dict.fromkeys([key, *ties.twins])
    alone = all(point.point | axis == points[0].point | axis for point in points)
    crossed = len(front) < len(points) and ties.companions == ties.twins
    if len(front) > MAX_JOINED or not (alone or crossed):
        axes.plot(*place(points), markersize=3, alpha=0.65, **line, **dots)
        return False
    if len(front) < len(points):
        axes.plot(*place(points), marker="o", color=line["color"], ms=2.5, alpha=0.4, **dots)
    x, y = place(front)
    spread = np.array([goal.spread(point) or 0 for point in front])
    axes.vlines(x, y - spread, y + spread, color=line["color"], linewidth=0.9)
    axes.plot(x, y, linestyle="-" if scale.numeric else "", **line)
    return True
