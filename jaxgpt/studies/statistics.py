"""Paired Student-t tests with Holm's correction. The unit is one training run."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit  # scipy.stats takes five times as long to import.

from jaxgpt.studies.results import Difference

ALPHA = 0.05
POWER = 0.8
MOST_SEEDS = 100_000

Scores = Sequence[float | None]


class Paired(NamedTuple):
    mean: float
    spread: float
    margin: float
    p: float


def paired_test(differences: Sequence[float]) -> Paired:
    n, mean, spread = (
        len(differences),
        float(np.mean(differences)),
        float(np.std(differences, ddof=1)),
    )
    error = spread / math.sqrt(n)
    p = float(2 * stdtr(n - 1, -abs(mean) / error)) if error else float(mean == 0)
    return Paired(mean, spread, float(stdtrit(n - 1, 1 - ALPHA / 2)) * error, p)


def holm(ps: Sequence[float]) -> list[float]:
    order = np.argsort(ps)
    adjusted = np.empty(len(ps))
    adjusted[order] = np.maximum.accumulate(np.take(ps, order) * np.arange(len(ps), 0, -1))
    return np.minimum(adjusted, 1).tolist()


def seeds_to_settle(test: Paired, family: int) -> int | None:
    """The seeds that would find the observed difference four times in five, were it the truth."""
    n = np.unique(np.geomspace(2, MOST_SEEDS, 400).round())
    needed = stdtrit(n - 1, 1 - ALPHA / 2 / family) + stdtrit(n - 1, POWER)
    enough = n[abs(test.mean) * np.sqrt(n) > needed * test.spread]
    return int(enough[0]) if len(enough) else None


def obstacle(baseline: Scores, scores: Scores) -> str:
    """Why no test can be made, if so."""
    for owner, values in (("the baseline", baseline), ("this arm", scores)):
        if not values:
            return f"every tuning point of {owner} diverged"
        if diverged := values.count(None):
            return f"{diverged} of {len(values)} confirmation runs of {owner} diverged"
    return "one seed gives no interval; use at least two" if len(scores) < 2 else ""


def judge(baseline: Scores, arms: Mapping[str, Scores]) -> list[Difference]:
    """Each arm against the baseline. An arm that cannot be tested still counts in the family."""
    tests = {
        name: paired_test((np.array(scores, float) - np.array(baseline, float)).tolist())
        for name, scores in arms.items()
        if not obstacle(baseline, scores)
    }
    adjusted = holm([tests[name].p if name in tests else 1.0 for name in arms])
    return [
        verdict(name, tests[name], p, len(arms))
        if name in tests
        else Difference(
            name, None, None, None, None, "inconclusive", obstacle(baseline, arms[name])
        )
        for name, p in zip(arms, adjusted, strict=True)
    ]


def verdict(name: str, test: Paired, p: float, family: int) -> Difference:
    figures = (name, test.mean, test.mean - test.margin, test.mean + test.margin, p)
    if p < ALPHA:
        if test.mean < 0:
            return Difference(*figures, "better", "its test loss is lower, beyond seed noise")
        return Difference(*figures, "worse", "its test loss is higher, beyond seed noise")
    if not test.spread:
        return Difference(*figures, "inconclusive", "both arms score the same on every seed")
    needed = seeds_to_settle(test, family)
    advice = (
        f"a fresh block of about {needed} seeds would probably settle it"
        if needed
        else f"even {MOST_SEEDS:,} seeds would probably not settle it"
    )
    return Difference(*figures, "inconclusive", f"within seed noise; {advice}", needed)
