"""Verdicts and rankings by accuracy, exact match and steps to a target, with no training."""

import numpy as np
import pytest
from msgspec.structs import replace

from jaxgpt.studies.extract import best_arm
from jaxgpt.studies.goal import Goal
from jaxgpt.studies.results import Arm, Comparison, Result
from jaxgpt.studies.statistics import judge
from jaxgpt.studies.summary import rank_points

SHARE, STEPS = Goal("exact_match"), Goal("exact_match", 0.99)
ROW = Result("r", "sweep", "a", 0, {}, "ok", 1.0, 1.0, None, None, None, 1, 1, 1.0, "c", 0)
NOISE = {
    "all or nothing": (SHARE, lambda rng, n: rng.integers(2, size=n) * 1.0),
    "two groups": (SHARE, lambda rng, n: abs(rng.integers(2, size=n) - rng.uniform(0, 0.1, n))),
    "saturated": (SHARE, lambda rng, n: 1 - rng.poisson(0.7, n) / 1000),
    "coarse steps": (STEPS, lambda rng, n: 100 * rng.integers(1, 3, n)),
    "missed": (STEPS, lambda rng, n: np.where(rng.random(n) < 0.5, None, rng.integers(1, 9, n))),
}


def verdict(baseline, arm, goal):
    return judge(baseline, {"arm": arm}, goal)[0]


@pytest.mark.parametrize("seeds", [2, 3, 6, 8])
@pytest.mark.parametrize("noise", NOISE)
def test_equal_arms_rarely_have_a_winner(noise, seeds):
    (goal, draw), rng = NOISE[noise], np.random.default_rng(seeds)
    found = [verdict(*(draw(rng, seeds).tolist() for _ in "ab"), goal) for _ in range(800)]
    assert (
        np.mean([one.verdict != "inconclusive" for one in found]) < 0.06
    )  # 5%, and sampling noise.


def test_higher_shares_and_fewer_steps_are_better():
    found = verdict([0.5, 0.52, 0.51, 0.5], [0.8, 0.81, 0.83, 0.8], SHARE)
    assert (found.verdict, found.difference) == ("better", pytest.approx(0.3025))
    assert "exact match is higher" in found.reason
    found = verdict([500, 520, 510, 500], [800, 810, 830, 800], STEPS)
    assert (found.verdict, found.difference) == ("worse", 302.5)


@pytest.mark.parametrize(("goal", "score"), [(SHARE, 0.0), (STEPS, 900)])
def test_a_run_without_a_score_is_the_worst(goal, score):
    assert verdict([score] * 4, [None] * 4, goal).verdict == "worse"
    found = verdict([None] * 9 + [score], [score] * 10, goal)
    assert (found.verdict, found.difference) == ("better", None)
    assert "wins on 9 and loses on 0" in found.reason


def test_saturated_and_split_scores_are_named():
    assert "100% on every seed" in verdict([1.0] * 5, [1.0] * 5, SHARE).reason
    assert "train for longer" in verdict([0.0] * 5, [0.0] * 5, SHARE).reason
    assert "two groups, 2 at 10% or less" in verdict([1.0] * 4, [0.1, 1, 0, 1], SHARE).reason
    found = verdict([0.0] * 5, [1.0] * 5, SHARE)
    assert (found.verdict, found.low, found.p) == ("better", None, 2 / 4**5)


def test_points_rank_by_the_metric_and_then_by_the_loss():
    scores = {"a": (0.5, 0.1), "b": (1.0, 0.3), "c": (1.0, 0.2)}
    rows = [replace(ROW, arm=k, valid_exact_match=x, valid_loss=y) for k, (x, y) in scores.items()]
    points = rank_points(rows, SHARE)
    assert [(p.arm, p.valid_loss) for p in points] == [("c", 0.2), ("b", 0.3), ("a", 0.1)]


def test_a_missed_target_is_never_dropped_from_a_point():
    steps = {"never": [None, None], "lucky": [10, None], "slow": [90, 90], "quick": [40, 60]}
    rows = [replace(ROW, arm=k, target_step=step) for k, own in steps.items() for step in own]
    found = [(p.arm, p.target_step, p.missed) for p in rank_points(rows, STEPS)]
    assert found == [("quick", 50, 0), ("slow", 90, 0), ("lucky", None, 1), ("never", None, 2)]


def test_the_best_arm_has_the_highest_share():
    arms = [Arm(name, {}, [x], x, 1, 1, 1.0, 0) for name, x in [("low", 0.2), ("high", 0.9)]]
    assert best_arm(Comparison([0], arms, [], False), SHARE).name == "high"
