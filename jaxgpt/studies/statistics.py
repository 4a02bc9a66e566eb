"""From the scores of each seed to a verdict, and its reason in words."""

import decimal
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from jaxgpt.studies.goal import Goal
from jaxgpt.studies.paired import (
    ALPHA,
    Paired,
    all_or_nothing,
    coarse_test,
    equivalence_p,
    holm,
    least_coarse_p,
    paired_test,
    rank_test,
    seeds_to_settle,
)
from jaxgpt.studies.results import Arm, Difference, Verdict

# Lists have documents of many lengths, so equal steps give only roughly equal tokens.
MAX_TRAINING_RATIO = 1.1
# Shares this far apart, with no seed between them, are two outcomes and not one with noise.
MODE_GAP = 0.4
# More seeds than this are no advice.
MAX_ADVISED = 1000
BY_LOSS = Goal()

Scores = Sequence[float | None]
"""For each seed; None where the run diverged, or never reached the target."""


def judge(
    baseline: Scores, arms: Mapping[str, Scores], goal: Goal = BY_LOSS, margin: float | None = None
) -> list[Difference]:
    """Each arm against the baseline. A difference under `margin` is too small to matter."""
    if len(baseline) == 1:
        return [one_seed(name, baseline, scores, goal) for name, scores in arms.items()]
    tests = [arm_test(baseline, scores, goal) for scores in arms.values()]
    adjusted = holm([test.p for test in tests])
    found = [
        verdict(name, baseline, scores, test._replace(p=p), len(arms), goal, margin or 0)
        for (name, scores), test, p in zip(arms.items(), tests, adjusted, strict=True)
    ]
    if not margin:
        return found
    ps = [
        equivalence_p(differences(baseline, scores, goal), margin) if reach(test) < margin else 1
        for scores, test in zip(arms.values(), tests, strict=True)
    ]
    return [
        equivalent(difference, margin, goal) if p < ALPHA else difference
        for difference, p in zip(found, holm(ps), strict=True)
    ]


def reach(test: Paired) -> float:
    """The largest difference, either way, that the interval allows."""
    return math.inf if test.low is None or test.high is None else max(-test.low, test.high)


def rounded_up(value: float) -> str:
    """To two digits. Rounding down would rule out more than the interval does."""
    exact = decimal.Context(2, decimal.ROUND_UP).create_decimal(repr(value))
    return f"{exact:,f}"


def equivalent(found: Difference, margin: float, goal: Goal) -> Difference:
    reason = f"the interval lies within the margin of ±{margin:g} {goal.unit}"
    if found.verdict != "inconclusive":
        reason = f"it is {found.verdict} beyond seed noise, but {reason}"
    return replace(found, verdict="equivalent", reason=reason, seeds_needed=None)


def one_seed(name: str, baseline: Scores, scores: Scores, goal: Goal) -> Difference:
    reason = "one seed gives no interval; use at least two"
    if None in (*baseline, *scores):
        reason = f"{failures(baseline, scores, goal)}, but {reason}"
    return Difference(name, None, None, None, None, "inconclusive", reason)


def differences(baseline: Scores, scores: Scores, goal: Goal) -> NDArray:
    """A run with no score loses to any other by an infinite margin, and two of them tie."""
    pairs, worst = zip(scores, baseline, strict=True), goal.sign * math.inf
    filled = ([worst if score is None else score for score in pair] for pair in pairs)
    return np.array([0.0 if own == other else own - other for own, other in filled], float)


def only_one_trains(gaps: NDArray) -> bool:
    """Whether one side failed on every seed, and the other on none."""
    return bool(np.isposinf(gaps).all() or np.isneginf(gaps).all())


def arm_test(baseline: Scores, scores: Scores, goal: Goal) -> Paired:
    gaps = differences(baseline, scores, goal)
    if only_one_trains(gaps):
        return Paired("rank", all_or_nothing(len(gaps)), bool(gaps[0] > 0))
    if None in (*baseline, *scores):
        return rank_test(gaps)
    return paired_test(gaps) if goal.is_loss else coarse_test(gaps)


def verdict(
    name: str,
    baseline: Scores,
    scores: Scores,
    test: Paired,
    family: int,
    goal: Goal,
    margin: float,
) -> Difference:
    gaps = goal.sign * differences(baseline, scores, goal)
    word: Verdict = "better" if test.higher == goal.is_share else "worse"
    claim = f"its {goal.name('test')} is {'higher' if test.higher else 'lower'}"
    if goal.target:
        claim = f"it takes {'more' if test.higher else 'fewer'} {goal.name('')}"
    p, needed = test.p, None
    if test.test == "rank":
        reason = failures(baseline, scores, goal)
        if not only_one_trains(gaps):
            reason += (
                f"; it wins on {sum(gaps < 0)} and loses on {sum(gaps > 0)} of {len(gaps)} seeds"
            )
        elif p >= ALPHA:
            reason += f"; {len(gaps)} seeds are too few for a p value, so add more to be sure"
            # Never training is the worst outcome, also where the seeds are too few for a test.
            # A target, though, is often missed by chance.
            word = "inconclusive" if goal.target else word
            return Difference(name, None, None, None, None, word, reason)
    elif test.test == "sign":
        reason = f"{claim} on all {len(gaps)} seeds, by very uneven amounts"
        reason += ", so the difference is a median"
        if p >= ALPHA:
            reason += f"; among {family} arms, it takes more seeds to rule out chance"
    elif p < ALPHA:
        reason = f"{claim}, beyond seed noise"
    elif not gaps.any():
        reason = tie(scores, goal)
    else:
        reason = "within seed noise"
        if abs(np.sign(gaps).sum()) == len(gaps):
            reason = f"{claim} on all {len(gaps)} seeds, too few to rule out chance"
        if family > 1:
            reason += f", allowing for {family} comparisons"
        if reach(test) < math.inf:
            reason += f"; the interval rules out a difference over {rounded_up(reach(test))} "
            reason += goal.unit
        if needed := seeds_to_settle(gaps, family, margin):
            while not goal.is_loss and family * least_coarse_p(needed) >= ALPHA:
                needed += 1
        if needed and needed <= MAX_ADVISED:
            reason += f"; a fresh block of about {needed} seeds would probably settle it"
        elif reach(test) < math.inf and not margin:
            reason += "; if that is too small to matter, set a margin"
    if goal.is_share:
        clauses = [*two_groups(scores, "this arm"), *two_groups(baseline, "the baseline")]
        reason = "; ".join([reason, *clauses])
    word = word if p < ALPHA else "inconclusive"
    return Difference(name, test.difference, test.low, test.high, p, word, reason, needed)


def tie(scores: Scores, goal: Goal) -> str:
    """Equal scores at the end of their scale do not show that the arms are alike."""
    if goal.target:
        return "both arms reach the target at the same evaluation; lower train.eval_every"
    if goal.is_share and set(scores) in ({0}, {1}):
        remedy = "set train.target to compare their steps, or make the task harder"
        remedy = remedy if scores[0] else "train for longer, or make the task easier"
        return (
            f"both arms score {scores[0]:.0%} on every seed, which hides any difference; {remedy}"
        )
    return "both arms score the same on every seed"


def two_groups(scores: Scores, owner: str) -> list[str]:
    """A clause for the verdict, if some seeds learned the task and the others did not."""
    ordered = sorted(score for score in scores if score is not None)
    return [
        f"the seeds of {owner} fall into two groups, {count} at {low:.0%} or less and "
        f"{len(ordered) - count} at {high:.0%} or more"
        for count, (low, high) in enumerate(itertools.pairwise(ordered), 1)
        if high - low >= MODE_GAP
    ][:1]


def failures(baseline: Scores, scores: Scores, goal: Goal) -> str:
    counts = [
        f"{values.count(None)} of {len(values)} runs of {owner}"
        for owner, values in (("this arm", scores), ("the baseline", baseline))
        if None in values
    ]
    fate = "never reached the target" if goal.target else "diverged"
    return f"{' and '.join(counts) or 'every run'} {fate}"


def unequal_training(baseline: Arm, arm: Arm) -> list[str]:
    """A clause for the verdict, if one side saw clearly more text than the other."""
    if any(set(side.values) == {None} for side in (baseline, arm)):
        return []
    own, other = arm.tokens, baseline.tokens
    amounts = f"{own:,} tokens and the baseline on {other:,}"
    if arm.train_bytes and baseline.train_bytes:
        own, other = arm.train_bytes, baseline.train_bytes
        amounts = f"about {own:,} bytes of text and the baseline on {other:,}"
    unequal = max(own, other) > MAX_TRAINING_RATIO * min(own, other)
    return [f"it trained on {amounts}"] if unequal else []
