"""The page of a sweep or a comparison."""

import itertools
from pathlib import Path
from typing import Any

import msgspec

from jaxgpt.reports.canvas import Picture
from jaxgpt.reports.curves import MOST, Series, draw_curves
from jaxgpt.reports.differences import draw_differences
from jaxgpt.reports.labels import count, differing, duration, number, setting, settings
from jaxgpt.reports.landscape import draw_against, draw_map, shading
from jaxgpt.reports.page import Finding, Page, Section, Table
from jaxgpt.reports.scales import Scale
from jaxgpt.studies.results import Comparison, Point, Result, Study

MOST_MAPS = 6


class StudyView:
    """A study's points, sorted into arms and joined with their runs."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.arms: dict[str, list[Point]] = {result.arm: [] for result in study.results}
        for point in study.points:
            self.arms[point.arm].append(point)
        self.tuned = [
            key
            for key in study.varied
            if any(differing([p.point for p in points], [key]) for points in self.arms.values())
        ]
        """The keys that vary within an arm."""
        self.searched: dict[Any, list[Result]] = {}
        for result in study.results:
            if result.phase != "confirm":
                self.searched.setdefault(self.address(result), []).append(result)
        self.has_arms = list(self.arms) != ["default"]

    def address(self, row: Point | Result) -> tuple[Any, ...]:
        return row.arm, *map(row.point.get, self.study.varied)

    def runs(self, point: Point) -> list[Result]:
        return self.searched[self.address(point)]

    def label(self, point: Point, digits: int = 3) -> str:
        parts = [point.arm * self.has_arms, settings(point.point, self.tuned, digits)]
        return ": ".join(filter(None, parts)) or point.arm

    def series(self, label: str, results: list[Result]) -> Series:
        diverged = sum(result.status == "diverged" for result in results)
        return Series(label, self.study.curves(results), diverged)

    def score(self, result: Result) -> str:
        nats = self.study.unit == "nats per token"
        value = result.valid_loss if nats else result.valid_bits_per_byte
        return "diverged" if result.status == "diverged" else number(value)


def study_page(study: Study) -> Page:
    view, comparison = StudyView(study), study.comparison
    diverged = len({result.run for result in study.results if result.status == "diverged"})
    facts = [
        "Comparison" if comparison else "Sweep",
        count(len(view.arms), "arm") * view.has_arms,
        count(len(study.points), "point") * bool(study.points),
        count(study.runs, "run"),
        f"{diverged:,} diverged" if diverged else "none diverged",
        f"losses in {study.unit}",
    ]
    landscape = [*against_each(view), *maps(view)] if study.best else []
    tables = [points_table(view), *seeds_table(view)] if study.points else []
    if comparison:
        findings = verdicts(comparison, study.unit)
        sections = [
            confirmation(study, comparison),
            Section("Learning curves", confirmation_curves(view, comparison)),
            Section("Tuning", landscape, tables),
        ]
    else:
        findings = [best_point(view)]
        sections = [
            Section("Loss by setting", landscape),
            Section("Learning curves", sweep_curves(view)),
            Section("Results", tables=tables),
        ]
    title = Path(study.path).resolve().name
    return Page(title, " · ".join(filter(None, facts)), findings, study.notes, sections)


def best_point(view: StudyView) -> Finding:
    study, best = view.study, view.study.best
    if best is None and all(point.diverged for point in study.points):
        detail = "Lower optim.lr, or set optim.clip."
        return Finding("diverged", "Every point has a diverged run, so none is best.", detail)
    if best is None:
        return Finding("no result", "No validation loss was measured, so no point is best.")
    detail = f"Validation loss {number(best.valid_loss)} {study.unit}"
    if best.seeds > 1:
        detail += f", standard deviation {number(best.spread)} over {best.seeds:,} seeds"
    return Finding("best", view.label(best, 6), f"{detail}.")


def verdicts(comparison: Comparison, unit: str) -> list[Finding]:
    findings = []
    for row in comparison.differences:
        headline = f"{row.name} against {comparison.arms[0].name}"
        if row.difference is not None:
            headline += f": {number(row.difference, '+.4f')} {unit}"
        if comparison.exploratory:
            headline += " (exploratory)"
        details = [row.reason[:1].upper() + row.reason[1:].removesuffix(".")]
        if row.low is not None:
            interval = f"{number(row.low, '+.4f')} to {number(row.high, '+.4f')}"
            details.insert(0, f"95% interval {interval}, adjusted p = {number(row.p, '.2g')}")
        findings.append(Finding(row.verdict, headline, ". ".join(filter(None, details)) + "."))
    return findings


def confirmation(study: Study, comparison: Comparison) -> Section:
    arms = comparison.arms
    summary = Table(
        "Each arm at its tuned point. Tokens and time are of one run.",
        ["arm", *study.varied, "test loss", "parameters", "tokens", "time", "tuning runs"],
        [
            [
                arm.name,
                *(setting(arm.point.get(key)) for key in study.varied),
                f"{lost} diverged" if (lost := arm.values.count(None)) else number(arm.mean),
                f"{arm.parameters:,}",
                f"{arm.tokens:,}",
                duration(arm.seconds),
                f"{arm.tuning_runs:,}",
            ]
            for arm in arms
        ],
        1 + len(study.varied),
    )
    values = [["diverged" if v is None else number(v) for v in arm.values] for arm in arms]
    caption = "The test loss of every confirmation seed."
    seeds = by_seed(caption, "arm", [arm.name for arm in arms], comparison.seeds, values)
    return Section("On fresh seeds", draw_differences(comparison, study.unit), [summary, seeds])


def by_seed(
    caption: str, noun: str, labels: list[str], seeds: list[int], values: list[list[str]]
) -> Table:
    """`values` has a row for each label. The longer side runs down the page."""
    if len(seeds) <= max(10, len(labels)):
        rows = [[label, *row] for label, row in zip(labels, values, strict=True)]
        return Table(caption, [noun, *(f"seed {seed}" for seed in seeds)], rows)
    rows = [[str(seed), *row] for seed, *row in zip(seeds, *values, strict=True)]
    return Table(caption, ["seed", *labels], rows)


def points_table(view: StudyView) -> Table:
    study, rows = view.study, []
    for point in study.points:
        runs = view.runs(point)
        rows.append(
            [
                *[point.arm] * view.has_arms,
                *(setting(point.point.get(key)) for key in study.varied),
                f"{point.diverged:,} diverged" if point.diverged else number(point.valid_loss),
                number(point.spread),
                f"{point.seeds:,}",
                f"{runs[0].parameters:,}",
                f"{sum(run.tokens for run in runs) // len(runs):,}",
                duration(sum(run.seconds for run in runs) / len(runs)),
            ]
        )
    names = ["arm"] * view.has_arms + study.varied
    return Table(
        "Every point, best first, by its mean over seeds. A diverged seed rules its point out. "
        "Tokens and time are of one run.",
        [*names, "validation loss", "std. dev.", "seeds", "parameters", "tokens", "time"],
        rows,
        len(names),
    )


def seeds_table(view: StudyView) -> list[Table]:
    points = view.study.points
    scores = [{run.seed: view.score(run) for run in view.runs(point)} for point in points]
    seeds = sorted({seed for row in scores for seed in row})
    if len(seeds) == 1:
        return []
    values = [[row.get(seed, "") for seed in seeds] for row in scores]
    labels = [view.label(point) for point in points]
    return [by_seed("The validation loss of every seed.", "point", labels, seeds, values)]


def sweep_curves(view: StudyView) -> list[Picture]:
    points = view.study.points
    # Every arm's best comes before any arm's second best.
    ranks = {id(point): i for own in view.arms.values() for i, point in enumerate(own)}
    shown = sorted(points, key=lambda point: ranks[id(point)])[:MOST]
    scales = {key: Scale([point.point.get(key) for point in points]) for key in view.tuned}
    arms = list(view.arms)
    shown.sort(
        key=lambda p: (arms.index(p.arm), *(s.places[p.point.get(k)] for k, s in scales.items()))
    )
    ordered = len(arms) == len(scales) == 1 and scales[view.tuned[0]].numeric
    caption = "Every point."
    if len(shown) < len(points):
        caption = f"{len(shown)} of {len(points):,} points: the best"
        caption += " of each arm." if len(arms) > 1 else "."
    series = [view.series(view.label(point), view.runs(point)) for point in shown]
    return draw_curves(series, caption, ordered)


def confirmation_curves(view: StudyView, comparison: Comparison) -> list[Picture]:
    confirmed = [result for result in view.study.results if result.phase == "confirm"]
    series = [
        view.series(arm.name, runs)
        for arm in comparison.arms[:MOST]
        if (runs := [result for result in confirmed if result.arm == arm.name])
    ]
    which = f"The first {MOST} arms" if len(comparison.arms) > MOST else "The arms"
    return draw_curves(series, f"{which} at their tuned points, on the confirmation seeds.")


def against_each(view: StudyView) -> list[Picture]:
    study, arms, keys = view.study, view.arms, view.tuned
    if len(arms) > MOST:
        leaders = list(dict.fromkeys(point.arm for point in study.points))[:MOST]
        arms = {name: points for name, points in arms.items() if name in leaders}
    pictures = [draw_against(key, arms, study.unit) for key in keys]
    if len(arms) < len(view.arms):
        more = f" These are the best {MOST} of {len(view.arms)} arms."
        pictures = [picture._replace(caption=picture.caption + more) for picture in pictures]
    if len(view.arms) > 1 and not keys and not study.comparison:
        points = [own[0] for own in view.arms.values()]
        named = [msgspec.structs.replace(p, arm="", point={"arm": p.arm}) for p in points]
        pictures.append(draw_against("arm", {"": named}, study.unit))
    return pictures


def maps(view: StudyView) -> list[Picture]:
    wanted = [
        (index, name, pair)
        for pair in itertools.combinations(view.tuned, 2)
        for index, (name, points) in enumerate(view.arms.items(), 1)
        if len(differing([point.point for point in points], pair)) == 2
        and points[0].valid_loss is not None
    ]
    return [
        draw_map(
            "-".join(["map", *pair, *[f"arm{index}"] * view.has_arms]),
            f" of {name}" * view.has_arms,
            view.arms[name],
            pair,
            shading(view.study.points),
            view.study.unit,
        )
        for index, name, pair in wanted[:MOST_MAPS]
    ]
