"""The tables of a study's page."""

from jaxgpt.reports.labels import NOTHING, duration, number, setting, settings
from jaxgpt.reports.page import Table
from jaxgpt.reports.study_view import StudyView
from jaxgpt.studies.results import Arm, Comparison, Point, Study, Values

# With more, a column for each key would push the results off the page.
MAX_KEY_LETTERS = 36


def point_header(study: Study) -> list[str]:
    return study.varied if len("".join(study.varied)) <= MAX_KEY_LETTERS else ["settings"]


def point_cells(study: Study, point: Values) -> list[str]:
    if point_header(study) == study.varied:
        return [setting(point.get(key)) for key in study.varied]
    return [settings(point, study.varied) or NOTHING]


def arm_tables(study: Study, comparison: Comparison) -> list[Table]:
    def row(arm: Arm) -> list[str]:
        lost = arm.values.count(None)
        loss = f"{lost:,} diverged" if lost else number(arm.mean)
        cost = [f"{arm.tokens:,}", duration(arm.seconds)]
        if not arm.values:
            loss, cost = "diverged", [NOTHING] * 2
        point = point_cells(study, arm.point)
        if point_header(study) != study.varied and (own := study.distinctive(arm)):
            point = [settings(own, own)]
        return [arm.name, *point, loss, f"{arm.parameters:,}", *cost, f"{arm.tuning_runs:,}"]

    summary = Table(
        "Each arm at its tuned point. Tokens and time are of one run.",
        ["arm", *point_header(study), "test loss", "parameters", "tokens", "time", "tuning runs"],
        [row(arm) for arm in comparison.arms],
        1 + len(point_header(study)),
    )
    arms = [arm for arm in comparison.arms if arm.values]
    if not arms:
        return [summary]
    values = [["diverged" if v is None else number(v) for v in arm.values] for arm in arms]
    caption = "The test loss of every confirmation seed."
    return [summary, by_seed(caption, "arm", [arm.name for arm in arms], comparison.seeds, values)]


def points_table(view: StudyView) -> Table:
    def row(point: Point) -> list[str]:
        runs = view.runs(point)
        return [
            *[point.arm] * view.has_arms,
            *point_cells(view.study, point.point),
            f"{point.diverged:,} diverged" if point.diverged else number(point.valid_loss),
            number(point.spread),
            f"{point.seeds:,}",
            f"{runs[0].parameters:,}",
            f"{sum(run.tokens for run in runs) // len(runs):,}",
            duration(sum(run.seconds for run in runs) / len(runs)),
        ]

    names = ["arm"] * view.has_arms + point_header(view.study)
    return Table(
        "Every point, by its mean over seeds, lowest first. Points with a diverged seed come last. "
        "Tokens and time are of one run.",
        [*names, "validation loss", "std. dev.", "seeds", "parameters", "tokens", "time"],
        [row(point) for point in view.study.points],
        len(names),
    )


def seeds_table(view: StudyView) -> list[Table]:
    points = view.study.points
    cells = [
        {
            run.seed: "diverged" if run.status == "diverged" else number(view.score(run))
            for run in view.runs(point)
        }
        for point in points
    ]
    if all(len(row) == 1 for row in cells):
        return []
    seeds = sorted({seed for row in cells for seed in row})
    values = [[row.get(seed, "") for seed in seeds] for row in cells]
    labels = [view.label(point) for point in points]
    return [by_seed("The validation loss of every seed.", "point", labels, seeds, values)]


def by_seed(
    caption: str, noun: str, labels: list[str], seeds: list[int], values: list[list[str]]
) -> Table:
    """`values` has a row for each label. The longer side runs down the page."""
    if len(seeds) <= max(10, len(labels)):
        rows = [[label, *row] for label, row in zip(labels, values, strict=True)]
        return Table(caption, [noun, *(f"seed {seed}" for seed in seeds)], rows)
    rows = [[str(seed), *row] for seed, *row in zip(seeds, *values, strict=True)]
    return Table(caption, ["seed", *labels], rows)
