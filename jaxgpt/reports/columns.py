"""The scores in a study's tables, for the terminal and the page. What decides comes first."""

from collections.abc import Callable

from jaxgpt.studies.goal import Goal, in_words
from jaxgpt.studies.results import Arm, Difference, Point, Study

Number = Callable[[float | None, str], str]


def other_shares(study: Study) -> list[str]:
    return [name for name in reversed(study.shares) if study.target or name != study.metric]


def further_metrics(study: Study) -> list[str]:
    return [*other_shares(study), *["loss"] * (not study.goal.is_loss)]


def further_point_header(study: Study) -> list[str]:
    return list(map(in_words, further_metrics(study)))


def further_point_cells(study: Study, point: Point, number: Number) -> list[str]:
    return [number(getattr(point, f"valid_{name}"), ".4f") for name in further_metrics(study)]


def further_arm_header(study: Study) -> list[str]:
    return [f"test {in_words(name)}" for name in other_shares(study)]


def further_arm_cells(study: Study, arm: Arm, number: Number) -> list[str]:
    return [number(getattr(arm, f"test_{name}"), ".4f") for name in other_shares(study)]


def difference_cells(goal: Goal, row: Difference, number: Number) -> list[str]:
    """The difference, its interval and p."""
    gap, low, high = (number(x, goal.signed(x)) for x in (row.difference, row.low, row.high))
    return [gap, low if row.low is None else f"{low} to {high}", number(row.p, ".2g")]


def point_score(goal: Goal, point: Point, number: Number) -> str:
    """The mean, or why there is none."""
    if goal.target and point.diverged + point.missed:
        return f"{point.diverged + point.missed:,} {goal.failure}"
    return f"{point.diverged:,} diverged" if point.diverged else number(goal.mean(point), goal.form)


def seed_score(goal: Goal, score: float | None, number: Number) -> str:
    return goal.failure if score is None else number(score, goal.form)
