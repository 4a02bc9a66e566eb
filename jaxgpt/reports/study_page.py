"""The page of a sweep or a comparison."""

import itertools
from pathlib import Path

from jaxgpt.reports.arms import draw_arms, draw_differences
from jaxgpt.reports.canvas import Picture
from jaxgpt.reports.columns import difference_cells
from jaxgpt.reports.costs import Against, cost_of
from jaxgpt.reports.curves import MAX_SERIES, Series, along, draw_curves
from jaxgpt.reports.labels import count, differing, number
from jaxgpt.reports.landscape import draw_settings
from jaxgpt.reports.maps import draw_map, shading
from jaxgpt.reports.metrics import metrics_section
from jaxgpt.reports.page import Finding, Page, Section
from jaxgpt.reports.points import having
from jaxgpt.reports.scales import Scale
from jaxgpt.reports.shares import FINE_POINTS, draw_shares
from jaxgpt.reports.study_tables import (
    arm_tables,
    confirmation_table,
    points_table,
    seeds_table,
    trials_table,
)
from jaxgpt.reports.study_view import StudyView
from jaxgpt.reports.ties import ties_of
from jaxgpt.studies.answer import conclusion, ranked_differences, score_of_best, winner
from jaxgpt.studies.goal import Goal
from jaxgpt.studies.results import CURVE_POINTS, Comparison, Result, Study, study_directory

MAX_MAPS = 6


def study_page(study: Study, against: Against | None) -> Page:
    view, comparison = StudyView(study), study.comparison
    diverged = sum(result.status == "diverged" for result in study.results)
    stopped = sum(result.status == "stopped" for result in study.results)
    facts = [
        "Comparison" if comparison else "Sweep",
        count(len(view.arms), "arm") * view.has_arms,
        count(len(study.points), "point") * bool(study.points),
        count(study.runs, "run"),
        f"{stopped:,} stopped early" * bool(stopped),
        f"{diverged:,} diverged" if diverged else "none diverged",
        f"by {study.goal.name('')}" * (not study.goal.is_loss),
        f"losses in {study.unit}",
    ]
    landscape = [picture for goal in view.goals for picture in against_each(view, goal)]
    landscape += [picture for goal in view.goals[:1] for picture in maps(view, goal)]
    tables = [points_table(view), *seeds_table(view)] if study.points else []
    tables += trials_table(view)
    if comparison:
        findings = verdicts(comparison, study.goal)
        curves, metrics = confirmation_curves(view, comparison, against)
        sections = [
            Section(
                "On fresh seeds",
                draw_differences(comparison, study.goal),
                arm_tables(study, comparison),
            ),
            curves,
            Section("Tuning", landscape, tables),
        ]
    else:
        findings = [best_point(view)]
        curves, metrics = sweep_curves(view, against)
        sections = [
            Section(f"{study.goal.name('').capitalize()} by setting", landscape),
            curves,
            Section("Results", tables=[*confirmation_table(study), *tables]),
        ]
    folder = Path(study.path).resolve()
    title = folder.relative_to(study_directory(folder).parent).as_posix()
    return Page(title, " · ".join(filter(None, facts)), findings, study.notes, [*sections, metrics])


def best_point(view: StudyView) -> Finding:
    study, best = view.study, view.study.best
    if best is None and all(point.diverged for point in study.points):
        detail = "Lower optim.lr, or set optim.clip."
        return Finding("diverged", "Every point has a diverged run, so none is best.", detail)
    if not study.comparable:
        return Finding(
            "no result", "The validation text or tokenizer differs, so no point is best."
        )
    if best is None:
        return Finding("no result", "No validation loss was measured, so no point is best.")
    confirmed = study.confirmation
    badge = "diverged" if confirmed and confirmed.point.diverged else "best"
    return Finding(badge, view.label(best, 6), score_of_best(study, best))


def verdicts(comparison: Comparison, goal: Goal) -> list[Finding]:
    findings = []
    if len(comparison.differences) > 1:
        badge = "best" if winner(comparison, goal) else "baseline"
        findings.append(Finding(badge, conclusion(comparison, goal)))
    for row in ranked_differences(comparison, goal):
        gap, interval, p = difference_cells(goal, row, number)
        headline = f"{row.name} against {comparison.arms[0].name}"
        if row.difference is not None:
            headline += f": {gap} {goal.unit}"
        if comparison.exploratory:
            headline += " (exploratory)"
        details = [row.reason[:1].upper() + row.reason[1:].removesuffix(".")]
        if row.low is not None:
            details.insert(0, f"95% interval {interval}, adjusted p = {p}")
        elif row.p is not None:
            details.insert(0, f"Adjusted p = {p}")
        if comparison.test_size and not goal.target:
            details.append(f"Test set: {comparison.test_size}")
        findings.append(Finding(row.verdict, headline, ". ".join(filter(None, details)) + "."))
    return findings


def curve_sections(
    study: Study, groups: list[tuple[str, list[Result]]], caption: str, against: Against | None
) -> tuple[Section, Section]:
    # One call, so that a cohort's file is read once.
    results = [result for _, runs in groups for result in runs]
    curves = iter(study.curves(results, FINE_POINTS if study.shares else CURVE_POINTS))
    series = [
        Series(
            label,
            own := [next(curves) for _ in runs],
            sum(run.status == "diverged" for run in runs),
            [bool(run.target_step) for run in runs],
            list(map(cost_of, runs, own)),
        )
        for label, runs in groups
    ]
    series = along(series, against)
    pictures = [*draw_shares(series, caption), *draw_curves(series, caption)]
    return Section("Learning curves", pictures), metrics_section(series)


def sweep_curves(view: StudyView, against: Against | None) -> tuple[Section, Section]:
    points = view.study.points
    # Every arm's best comes before any arm's second best.
    ranks = {id(point): i for own in view.arms.values() for i, point in enumerate(own)}
    shown = sorted(points, key=lambda point: ranks[id(point)])[:MAX_SERIES]
    scales = {key: Scale([p.point[key] for p in having(points, key)]).places for key in view.tuned}
    arms = list(view.arms)
    shown.sort(
        key=lambda p: (arms.index(p.arm), *(s.get(p.point[k], -1) for k, s in scales.items()))
    )
    caption = ""
    if len(shown) < len(points):
        caption = f"{len(shown)} of {len(points):,} points: the best"
        caption += " of each arm." if len(arms) > 1 else "."
    groups = [(view.label(point), view.runs(point)) for point in shown]
    return curve_sections(view.study, groups, caption, against)


def confirmation_curves(
    view: StudyView, comparison: Comparison, against: Against | None
) -> tuple[Section, Section]:
    confirmed = [result for result in view.study.results if result.phase == "confirm"]
    names = [arm.name for arm in comparison.arms if arm.values]
    groups = [(name, [run for run in confirmed if run.arm == name]) for name in names[:MAX_SERIES]]
    which = f"The first {MAX_SERIES} arms" if len(names) > MAX_SERIES else "The arms"
    caption = f"{which} at their tuned points, on the confirmation seeds."
    return curve_sections(view.study, groups, caption, against)


def against_each(view: StudyView, goal: Goal) -> list[Picture]:
    study, arms, keys = view.study, view.arms, view.tuned
    if len(arms) > MAX_SERIES:
        leaders = list(dict.fromkeys(point.arm for point in study.points))[:MAX_SERIES]
        arms = {name: points for name, points in arms.items() if name in leaders}
    pictures = draw_settings(keys, arms, goal, study.best)
    if len(arms) < len(view.arms):
        more = f" These are the best {MAX_SERIES} of {len(view.arms)} arms."
        pictures = [picture._replace(caption=picture.caption + more) for picture in pictures]
    if len(view.arms) > 1 and not study.comparison and study.comparable and goal == view.goals[0]:
        best = [points[0] for points in view.arms.values()]
        pictures.insert(0, draw_arms(best, view.scores(best, goal), goal))
    return pictures


def maps(view: StudyView, goal: Goal) -> list[Picture]:
    ties = {name: ties_of(view.tuned, [own]) for name, own in view.arms.items()}
    wanted = (
        (index, name, pair, points)
        for pair in itertools.combinations(view.tuned, 2)
        for index, (name, own) in enumerate(view.arms.items(), 1)
        if (points := having(own, *pair))
        and len(differing([point.point for point in points], pair)) == 2
        and pair[1] not in ties[name][pair[0]].twins
        and goal.mean(points[0]) is not None
    )
    shades = shading(view.study.points, goal)
    return [
        draw_map(
            "-".join(["map", *pair, *[f"arm{index}"] * view.has_arms]),
            f" of {name}" * view.has_arms,
            points,
            pair,
            shades,
            goal,
            view.study.comparable,
        )
        for index, name, pair, points in itertools.islice(wanted, MAX_MAPS)
    ]
