"""How a sweep's loss falls with compute, and what that predicts. Nothing here imports JAX."""

import collections
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct

from jaxgpt.config import LENGTHS
from jaxgpt.errors import UserError
from jaxgpt.studies.power_law import Estimate, PowerLaw
from jaxgpt.studies.results import Result, Study, Values, load_study, point_key

MIN_BUDGETS = 3
# Sizes within this factor are variants of one model.
SIZE_RATIO = 1.5
# Amounts within this factor are one, rounded to whole steps in different ways.
ROUNDING = 1.1
AHEAD = 4


class Trial(Struct, frozen=True):
    """A point of the sweep. Its figures are means over its seeds."""

    arm: str
    point: Values
    flops: float
    parameters: int
    tokens: float
    loss: float
    spread: float | None
    seeds: int


class Budget(Struct, frozen=True):
    flops: float
    best: Trial
    sizes: list[Trial]
    """The best point of each size that was tried, smallest first."""

    @property
    def edge(self) -> str:
        """`smallest` or `largest`, if a better size may lie beyond those that were tried."""
        ends = {"smallest": self.sizes[0], "largest": self.sizes[-1]} if self.sizes[1:] else {}
        return next((name for name, trial in ends.items() if trial == self.best), "")


class Prediction(Struct, frozen=True):
    flops: float
    loss: Estimate
    """Of one new run of the best size, so its interval takes in the noise of a seed."""
    parameters: int | None
    """About the best size; None if some budget's best was the smallest or largest tried."""


class ScalingLaw:
    """loss = floor + scale · (FLOPs / largest)^-exponent, through each budget's best point."""

    def __init__(self, arm: str | None, budgets: list[Budget]) -> None:
        self.arm, self.budgets = arm, budgets
        """`arm` is None where the law takes in the whole sweep."""
        self.largest = budgets[-1].flops
        best = [budget.best for budget in budgets]
        self.fit = PowerLaw(
            np.array([trial.flops for trial in best]) / self.largest,
            np.array([trial.loss for trial in best]),
            math.sqrt(statistics.fmean((trial.spread or 0) ** 2 for trial in best)),
            min(trial.seeds for trial in best),
        )
        self.floor, self.scale, self.exponent = self.fit.floor, self.fit.scale, self.fit.exponent

    def __repr__(self) -> str:
        return f"ScalingLaw({self.formula})"

    @property
    def formula(self) -> str:
        power = f"(FLOPs / {self.largest:.3g})^-{self.exponent.value:.3g}".replace("e+", "e")
        sign = "-" if self.scale.value < 0 else "+"
        return f"loss = {self.floor.value:.4f} {sign} {abs(self.scale.value):.4g} × {power}"

    def predict(self, flops: float | None = None) -> Prediction:
        """For a run of so many FLOPs; by default four times the largest budget."""
        flops = AHEAD * self.largest if flops is None else float(flops)
        if not 1 <= flops <= 1e38:
            raise UserError(f"cannot predict a run of {flops:g} FLOPs; give from 1 to 1e38")
        loss = self.fit.predict(flops / self.largest)
        if any(budget.edge for budget in self.budgets):
            return Prediction(flops, loss, None)
        costs, sizes = np.log([(b.flops, best_size(b)) for b in self.budgets]).T
        line = np.polyfit(costs, sizes, 1)
        return Prediction(flops, loss, round(math.exp(np.polyval(line, math.log(flops)))))


def best_size(budget: Budget) -> float:
    """Between the sizes that were tried: the bottom of a parabola through the best three."""
    if len(budget.sizes) == 1:
        return budget.best.parameters
    near = budget.sizes[(index := budget.sizes.index(budget.best)) - 1 : index + 2]
    a, b, _ = np.polyfit(np.log([t.parameters for t in near]), [t.loss for t in near], 2)
    return math.exp(-b / (2 * a))


def trials_of(study: Study) -> list[Trial]:
    """Best first. A point counts only if every seed trained to its end and was scored."""
    groups: dict[object, list[Result]] = collections.defaultdict(list)
    for row in study.results:
        if row.phase == "sweep":
            groups[point_key(study, row)].append(row)
    trials = []
    for point in study.points:
        rows = groups[point_key(study, point)]
        if point.valid_loss and rows and all(row.status == "ok" and row.flops for row in rows):
            flops = statistics.fmean(row.flops or 0 for row in rows)
            tokens, size = statistics.fmean(row.tokens for row in rows), rows[0].parameters
            scores = point.valid_loss, point.spread, point.seeds
            trials.append(Trial(point.arm, point.point, flops, size, tokens, *scores))
    return sorted(trials, key=lambda trial: trial.loss)


def span(values: Iterable[float]) -> float:
    return max(values := list(values)) / min(values)


def budgets_of(trials: Sequence[Trial]) -> list[Budget]:
    """Smallest first, from trials that come best first. There are none unless budgets vary."""
    varied = [key for key in LENGTHS if len({t.point.get(key) for t in trials}) > 1]
    if all(isinstance(flops := t.point.get("train.flops"), int | float) and flops for t in trials):
        groups: dict[float, dict[int, Trial]] = collections.defaultdict(dict)
        for trial in trials:
            amount = float(str(trial.point["train.flops"]))
            groups[amount].setdefault(trial.parameters, trial)
        # A budget with one size, as a random draw gives, need not be near its best.
        if any(len(sizes) > 1 for sizes in groups.values()):
            return [
                Budget(flops, next(iter(sizes.values())), [sizes[size] for size in sorted(sizes)])
                for flops, sizes in sorted(groups.items())
            ]
    if not varied and span(trial.tokens / trial.parameters for trial in trials) > ROUNDING:
        return []
    # No two sizes share an amount of compute, so each point that no cheaper one beats is a budget.
    cheapest = itertools.accumulate((trial.flops for trial in trials), min, initial=math.inf)
    front = [t for t, flops in zip(trials, cheapest, strict=False) if t.flops * ROUNDING < flops]
    return [Budget(trial.flops, trial, [trial]) for trial in reversed(front)]


def scaling_laws(study: Study | str | Path) -> list[ScalingLaw]:
    """One for each arm that varies the size and the budget, or one for arms that are the sizes.

    There is none with fewer than three budgets, or unless the loss ranks the points of a sweep.
    """
    study = study if isinstance(study, Study) else load_study(study)
    if study.comparison or not study.comparable or not study.goal.is_loss:
        return []
    if len({result.parameters for result in study.results}) == 1:
        return []
    trials = trials_of(study)
    arms: dict[str | None, list[Trial]] = {result.arm: [] for result in study.results}
    for trial in trials:
        arms[trial.arm].append(trial)

    def has_sizes(own: list[Trial]) -> bool:
        return bool(own) and span(trial.parameters for trial in own) >= SIZE_RATIO

    if len(arms) == 1 or not any(map(has_sizes, arms.values())):
        arms = {None: trials}
    budgets = {arm: budgets_of(own) for arm, own in arms.items() if has_sizes(own)}
    return [
        ScalingLaw(arm, own)
        for arm, own in budgets.items()
        if len(own) >= MIN_BUDGETS and span(budget.best.flops for budget in own) > ROUNDING
    ]
