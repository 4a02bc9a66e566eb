"""The tables of a study's page."""

import math
from collections.abc import Sequence
from typing import Literal

from jaxgpt.reports import columns
from jaxgpt.reports.labels import NOTHING, duration, number, setting, settings
from jaxgpt.reports.page import Table
from jaxgpt.reports.study_view import StudyView
from jaxgpt.studies.goal import Goal
from jaxgpt.studies.results import Arm, Comparison, Point, Result, Study, Values, point_key

# With more, a column for each key would push the results off the page.
MAX_KEY_LETTERS = 36
MAX_TRIALS = 200


def point_header(study: Study) -> list[str]:
    return study.varied if len("".join(study.varied)) <= MAX_KEY_LETTERS else ["settings"]


def point_cells(study: Study, point: Values) -> list[str]:
    if point_header(study) == study.varied:
        return [setting(point.get(key)) for key in study.varied]
    return [settings(point, study.varied) or NOTHING]


def arm_tables(study: Study, comparison: Comparison) -> list[Table]:
    goal = study.goal

    def row(arm: Arm) -> list[str]:
        lost = arm.values.count(None)
        loss = f"{lost:,} {goal.failure}" if lost else number(arm.mean, goal.form)
        cost = [f"{arm.tokens:,}", duration(arm.seconds)]
        if not arm.values:
            loss, cost = "diverged", [NOTHING] * 2
        point = point_cells(study, arm.point)
        if point_header(study) != study.varied and (own := study.distinctive(arm)):
            point = [settings(own, own)]
        scores = [loss, *columns.further_arm_cells(study, arm, number)]
        return [arm.name, *point, *scores, f"{arm.parameters:,}", *cost, f"{arm.tuning_runs:,}"]

    scores = [goal.name("test"), *columns.further_arm_header(study)]
    summary = Table(
        "Each arm at its tuned point. Tokens and time are of one run.",
        ["arm", *point_header(study), *scores, "parameters", "tokens", "time", "tuning runs"],
        [row(arm) for arm in comparison.arms],
        1 + len(point_header(study)),
    )
    arms = [arm for arm in comparison.arms if arm.values]
    if not arms:
        return [summary]
    values = [[columns.seed_score(goal, v, number) for v in arm.values] for arm in arms]
    caption = f"The {goal.name('test')} of every confirmation seed."
    return [summary, by_seed(caption, "arm", [arm.name for arm in arms], comparison.seeds, values)]


def points_table(view: StudyView) -> Table:
    study, goal = view.study, view.study.goal

    def row(point: Point) -> list[str]:
        runs = view.runs(point)
        return [
            *[point.arm] * view.has_arms,
            *point_cells(view.study, point.point),
            columns.point_score(goal, point, number),
            number(goal.spread(point), goal.form),
            *columns.further_point_cells(study, point, number),
            f"{point.seeds:,}",
            f"{runs[0].parameters:,}",
            f"{sum(run.tokens for run in runs) // len(runs):,}",
            duration(sum(run.seconds for run in runs) / len(runs)),
        ]

    names = ["arm"] * view.has_arms + point_header(view.study)
    scores = [goal.name("validation"), "std. dev.", *columns.further_point_header(study)]
    order = f"{'highest' if goal.is_share else 'lowest'} first. Points with a "
    order += f"{'seed that missed the target' if goal.target else 'diverged seed'} come last"
    order = order if study.comparable else "in the study's order"
    return Table(
        f"Every point, by its mean over seeds, {order}. Tokens and time are of one run.",
        [*names, *scores, "seeds", "parameters", "tokens", "time"],
        [row(point) for point in study.listed],
        len(names),
    )


def run_score(goal: Goal, run: Result, split: Literal["valid", "test"] = "valid") -> str:
    if run.status == "diverged":
        return "diverged"
    score = goal.score(run, split)
    return columns.seed_score(goal, score, number) if goal.target else number(score)


def confirmation_table(study: Study) -> list[Table]:
    if study.confirmation is None:
        return []
    goal, runs = study.goal, [run for run in study.results if run.phase == "confirm"]
    header = ["fresh seed", goal.name("validation"), *[goal.name("test")] * (not goal.target)]
    rows = [[str(i), run_score(goal, r), run_score(goal, r, "test")] for i, r in enumerate(runs, 1)]
    return [Table("The best point on fresh seeds.", header, [row[: len(header)] for row in rows])]


def trials_table(view: StudyView) -> list[Table]:
    """Apart from the full runs, since fewer steps give worse scores."""
    study, goal = view.study, view.study.goal.without_target

    def standing(run: Result) -> float:
        score = goal.score(run, "valid")
        return math.inf if score is None else goal.sign * score

    trials = sorted((run for run in study.results if run.phase == "trial"), key=standing)
    names = ["arm"] * view.has_arms + point_header(study)
    rows = [
        [
            *[run.arm] * view.has_arms,
            *point_cells(study, run.point),
            run_score(goal, run),
            number(run.steps, ","),
            "yes" if point_key(study, run) in view.searched else "no",
        ]
        for run in trials[:MAX_TRIALS]
    ]
    caption = (
        "The search's trials, best first. They stopped early, so their scores are not a full run's."
    )
    caption += f" These are the best {len(rows)} of {len(trials):,}." * (len(rows) < len(trials))
    header = [*names, goal.name("validation"), "steps", "trained in full"]
    return [Table(caption, header, rows, len(names))] if trials else []


def seeds_table(view: StudyView) -> list[Table]:
    points, goal = view.study.listed, view.study.goal
    cells = [{run.seed: run_score(goal, run) for run in view.runs(point)} for point in points]
    if all(len(row) == 1 for row in cells):
        return []
    seeds = sorted({seed for row in cells for seed in row})
    values = [[row.get(seed, "") for seed in seeds] for row in cells]
    labels = [view.label(point) for point in points]
    caption = f"The {goal.name('validation')} of every seed."
    if view.study.comparison:  # Tuning seeds lie above 2**31, so they are only counted.
        return [by_seed(caption, "point", labels, range(1, len(seeds) + 1), values, "tuning seed")]
    return [by_seed(caption, "point", labels, seeds, values)]


def by_seed(
    caption: str,
    noun: str,
    labels: list[str],
    seeds: Sequence[int],
    values: list[list[str]],
    kind: str = "seed",
) -> Table:
    """`values` has a row for each label. The longer side runs down the page."""
    if len(seeds) <= max(10, len(labels)):
        rows = [[label, *row] for label, row in zip(labels, values, strict=True)]
        return Table(caption, [noun, *(f"{kind} {seed}" for seed in seeds)], rows)
    rows = [[str(seed), *row] for seed, *row in zip(seeds, *values, strict=True)]
    return Table(caption, [kind, *labels], rows)
