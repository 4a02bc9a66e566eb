"""From the scores of each seed to a verdict, and its reason in words."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from jaxgpt.studies.paired import (
    ALPHA,
    MAX_SEEDS,
    Paired,
    holm,
    paired_test,
    rank_test,
    seeds_to_settle,
)
from jaxgpt.studies.results import Arm, Difference, Verdict

# Lists have documents of many lengths, so equal steps give only roughly equal tokens.
MAX_TRAINING_RATIO = 1.1

Scores = Sequence[float | None]
"""A test loss for each seed; None where the run diverged."""


def judge(baseline: Scores, arms: Mapping[str, Scores]) -> list[Difference]:
    """Each arm against the baseline."""
    if len(baseline) == 1:
        return [one_seed(name, baseline, scores) for name, scores in arms.items()]
    tests = [arm_test(baseline, scores) for scores in arms.values()]
    adjusted = holm([test.p for test in tests])
    return [
        verdict(name, baseline, scores, test._replace(p=p), len(arms))
        for (name, scores), test, p in zip(arms.items(), tests, adjusted, strict=True)
    ]


def one_seed(name: str, baseline: Scores, scores: Scores) -> Difference:
    reason = "one seed gives no interval; use at least two"
    if None in (*baseline, *scores):
        reason = f"{divergences(baseline, scores)}, but {reason}"
    return Difference(name, None, None, None, None, "inconclusive", reason)


def differences(baseline: Scores, scores: Scores) -> NDArray:
    """A diverged run loses to any other by an infinite margin, and two of them tie."""
    pairs = itertools.zip_longest(scores, baseline)
    losses = ([math.inf if score is None else score for score in pair] for pair in pairs)
    return np.array([0.0 if own == other else own - other for own, other in losses])


def only_one_trains(gaps: NDArray) -> bool:
    """Whether one side diverged on every seed, and the other on none."""
    return bool(np.isposinf(gaps).all() or np.isneginf(gaps).all())


def arm_test(baseline: Scores, scores: Scores) -> Paired:
    gaps = differences(baseline, scores)
    if only_one_trains(gaps):
        # Barnard's test: equal arms do this most often if each diverges half of the time.
        return Paired("rank", 2 * 0.25 ** len(gaps), bool(gaps[0] > 0))
    return rank_test(gaps) if None in (*baseline, *scores) else paired_test(gaps)


def verdict(name: str, baseline: Scores, scores: Scores, test: Paired, family: int) -> Difference:
    gaps = differences(baseline, scores)
    word: Verdict = "worse" if test.higher else "better"
    side = "higher" if test.higher else "lower"
    p, needed = test.p, None
    if test.test == "rank":
        reason = divergences(baseline, scores)
        if only_one_trains(gaps):
            if p < ALPHA:
                return Difference(name, None, None, None, p, word, reason)
            # Never training is the worst outcome, also where the seeds are too few for a test.
            reason += f"; {len(gaps)} seeds are too few for a p value, so add more to be sure"
            return Difference(name, None, None, None, None, word, reason)
        reason += f"; it wins on {sum(gaps < 0)} and loses on {sum(gaps > 0)} of {len(gaps)} seeds"
    elif test.test == "sign":
        reason = f"its test loss is {side} on all {len(gaps)} seeds, by very uneven amounts"
        reason += ", so the difference is a median"
        if p >= ALPHA:
            reason += f"; among {family} arms, it takes more seeds to rule out chance"
    elif p < ALPHA:
        reason = f"its test loss is {side}, beyond seed noise"
    elif not gaps.any():
        reason = "both arms score the same on every seed"
    else:
        reason = "within seed noise"
        if abs(np.sign(gaps).sum()) == len(gaps):
            reason = f"its test loss is {side} on all {len(gaps)} seeds, too few to rule out chance"
        if family > 1:
            reason += f", allowing for {family} comparisons"
        if needed := seeds_to_settle(gaps, family):
            reason += f"; a fresh block of about {needed} seeds would probably settle it"
        else:
            reason += f"; even {MAX_SEEDS:,} seeds would probably not settle it"
    word = word if p < ALPHA else "inconclusive"
    return Difference(name, test.difference, test.low, test.high, p, word, reason, needed)


def divergences(baseline: Scores, scores: Scores) -> str:
    counts = [
        f"{values.count(None)} of {len(values)} runs of {owner}"
        for owner, values in (("this arm", scores), ("the baseline", baseline))
        if None in values
    ]
    return f"{' and '.join(counts) or 'every run'} diverged"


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
