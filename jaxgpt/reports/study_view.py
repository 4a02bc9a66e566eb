"""A study's points, sorted into arms and joined with their runs."""

from jaxgpt.reports.labels import differing, settings
from jaxgpt.studies.goal import Goal
from jaxgpt.studies.results import Point, Result, Study, Value, point_key


class StudyView:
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
        self.searched: dict[tuple[Value, ...], list[Result]] = {}
        for result in study.results:
            if result.phase in ("sweep", "tune"):
                self.searched.setdefault(point_key(study, result), []).append(result)
        self.has_arms = list(self.arms) != ["default"]

    def runs(self, point: Point) -> list[Result]:
        return self.searched[point_key(self.study, point)]

    def scores(self, points: list[Point], goal: Goal) -> list[list[float | None]]:
        """Each point's validation score on each of its seeds."""
        return [[goal.score(run, "valid") for run in self.runs(point)] for point in points]

    def label(self, point: Point, digits: int = 4) -> str:
        parts = [point.arm * self.has_arms, settings(point.point, self.tuned, digits)]
        return ": ".join(filter(None, parts)) or point.arm

    @property
    def goals(self) -> list[Goal]:
        """What to draw. Where points missed the target, the metric shows how far they got."""
        goal, points = self.study.goal, self.study.points
        goals = [goal, *[goal.without_target] * any(point.missed for point in points)]
        return [own for own in goals if any(own.mean(point) is not None for point in points)]
