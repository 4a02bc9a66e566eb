"""Loss against compute, and against size at each budget."""

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from jaxgpt.reports.canvas import (
    COLOURS,
    INK,
    Legend,
    Picture,
    at_both_widths,
    canvas,
    line_style,
    name_axes,
    picture,
)
from jaxgpt.reports.curves import MAX_SERIES
from jaxgpt.reports.laws import HEADER, amount, budget_rows, forecast, formula, remarks
from jaxgpt.reports.page import Finding, Page, Section, Table
from jaxgpt.reports.points import BEST
from jaxgpt.reports.scales import ceiling, log_axis, padding
from jaxgpt.studies.results import Study
from jaxgpt.studies.scaling import AHEAD, ScalingLaw, scaling_laws


def with_scaling(page: Page, study: Study) -> Page:
    """The page of a sweep, led by its scaling laws if it has any."""
    if not (laws := scaling_laws(study)):
        return page
    label, drawn = study.goal.label("validation"), laws[:MAX_SERIES]
    pictures = [draw_laws(drawn, label)] + [
        draw_sizes("sizes" + f"-arm{index}" * bool(law.arm), law, label)
        for index, law in enumerate(drawn, 1)
        if any(len(budget.sizes) > 1 for budget in law.budgets)
    ]
    tables = [
        Table(
            f"The best size at each budget{f' for {law.arm}' * bool(law.arm)}.",
            HEADER,
            budget_rows(law),
            2,
        )
        for law in laws
    ]
    findings = [
        Finding("scaling", formula(law), " ".join([*remarks(law), forecast(law.predict())]))
        for law in laws
    ]
    return page._replace(
        findings=[*findings, *page.findings],
        sections=[Section("Loss against compute", pictures, tables), *page.sections],
    )


def frame(axes: Axes, xs: list[float], losses: list[float], name: str, label: str) -> None:
    margin = padding(min(losses), max(losses))
    axes.set_ylim(min(losses) - margin, max(losses) + margin)
    log_axis(axes, min(xs) / 1.2, max(xs) * 1.2)
    axes.locator_params("y", nbins=6, steps=[1, 2, 5, 10])
    name_axes(axes, f"{name} (log scale)", label)


@at_both_widths
def draw_laws(laws: list[ScalingLaw], label: str) -> Picture:
    legend: Legend = [
        (law.arm or "best size", line_style(i) | {"linestyle": ""}) for i, law in enumerate(laws)
    ]
    legend += [("fitted law", {"color": INK}), ("predicted", {"color": INK, "linestyle": "--"})]
    [axes] = canvas(2.4, legend)
    xs, losses = [], []
    for index, law in enumerate(laws):
        colour, best = COLOURS[index], [budget.best for budget in law.budgets]
        rest = [t for budget in law.budgets for t in budget.sizes if t is not budget.best]
        fitted = np.geomspace(best[0].flops, law.largest, 30)
        ahead = np.geomspace(law.largest, AHEAD * law.largest, 10)
        for flops, line in (fitted, "-"), (ahead, "--"):
            found = [law.fit.predict(x / law.largest) for x in flops]
            value, low, high = np.array([(one.value, one.low, one.high) for one in found]).T
            axes.fill_between(flops, low, high, color=colour, alpha=0.15, linewidth=0)
            axes.plot(flops, value, line, color=colour)
        far = 2 * best[0].loss  # Viewers cannot draw to a coordinate that is far off the page.
        others = [t.flops for t in rest], [min(t.loss, far) for t in rest]
        axes.plot(*others, "o", color=colour, markersize=2.5, alpha=0.4, mew=0)
        axes.plot(
            [t.flops for t in best], [t.loss for t in best], linestyle="", **line_style(index)
        )
        xs += [fitted[0], ahead[-1]]
        own = [trial.loss for trial in best]
        losses += [*own, value[-1], max(low[-1], value[-1] - np.ptp(own))]
    frame(axes, xs, losses, "FLOPs", label)
    caption = (
        "Validation loss against compute. Large marks are each budget's best size, and small dots "
        "other sizes. The band is the 95% interval for one new run, if the law holds."
    )
    return picture("scaling", caption, axes)


@at_both_widths
def draw_sizes(name: str, law: ScalingLaw, label: str) -> Picture:
    colours = matplotlib.colormaps["viridis"](np.linspace(0.85, 0, len(law.budgets)))
    lines = [{"color": colour, "marker": "o"} for colour in colours]
    names = [f"{amount(budget.flops)} FLOPs" for budget in law.budgets]
    [axes] = canvas(
        2.4, [*list(zip(names, lines, strict=True))[:: len(names) // 16 + 1], ("best", BEST)]
    )
    trials = [trial for budget in law.budgets for trial in budget.sizes]
    high = max(ceiling([trial.loss for trial in budget.sizes]) for budget in law.budgets)
    for budget, line in zip(law.budgets, lines, strict=True):
        losses = [min(trial.loss, 2 * high) for trial in budget.sizes]
        axes.plot([trial.parameters for trial in budget.sizes], losses, **line)
        axes.plot(budget.best.parameters, budget.best.loss, **BEST)
    shown = [trial.loss for trial in trials if trial.loss <= high]
    frame(axes, [trial.parameters for trial in trials], shown, "parameters", label)
    caption = f"Validation loss{f' of {law.arm}' * bool(law.arm)} against size, at equal compute."
    return picture(name, caption + " A larger model takes fewer steps for the same FLOPs.", axes)
