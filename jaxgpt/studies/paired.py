"""Paired tests and Holm's correction. The unit is one training run."""

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, ndtr, stdtr, stdtrit  # scipy.stats is far slower to import.

ALPHA = 0.05
POWER = 0.8
MAX_SEEDS = 100_000
MAX_EXACT_RANKS = 50
# With fewer seeds, flipping signs cannot give a small p; with more, the t test holds by itself.
FLIPPED_SEEDS = range(7, 41)
FLIP_BITS = 14


class Paired(NamedTuple):
    """A two-sided test, with the difference and its 95% interval where they are finite."""

    test: Literal["t", "sign", "rank"]
    p: float
    higher: bool
    """Whether the evidence, however weak, is for a difference above 0."""
    difference: float | None = None
    low: float | None = None
    high: float | None = None


def paired_test(differences: NDArray) -> Paired:
    """The t test, or the sign test where all seeds agree and that is the stronger evidence.

    One huge loss among ten inflates the spread so much that the t test alone finds nothing.
    """
    found, n = t_test(differences), len(differences)
    unanimous = 2.0 ** (1 - n)
    if unanimous >= ALPHA:
        return found
    p = found.p
    if abs(np.sign(differences).sum()) == n:
        p = min(p, unanimous)
        if found.p >= ALPHA:
            found = sign_test(differences)
    # Two tests are two chances of a false winner, so p also counts the samples of pure noise
    # that only the sign test would pass. Past 20 seeds they are under one in a million.
    if p >= unanimous and n <= 20:
        p += unanimous * float(np.mean(unanimous_noise(n) > p))
    return found._replace(p=p)


def coarse_test(differences: NDArray) -> Paired:
    """For shares and counts of steps, which often take only a few values.

    Differences that happen to be equal have no spread, which the t test takes for certainty.
    """
    n = len(differences)
    found = t_test(differences) if n < FLIPPED_SEEDS.start else paired_test(differences)
    p = max(found.p, all_or_nothing(n), flip_test(differences) if n in FLIPPED_SEEDS else 0)
    if np.ptp(differences) < 1e-12 or found.p < ALPHA <= p:  # The interval would claim too much.
        found = found._replace(low=None, high=None)
    return found._replace(p=p)


def equivalence_p(differences: NDArray, margin: float) -> float:
    """Two one-sided t tests, doubled: under 0.05 if the 95% interval is within ±`margin`."""
    _, ties = np.unique(differences.round(12), return_counts=True)
    # Where scores move in rare jumps, a sample with few of them has too narrow an interval.
    if 2 * ties.max() > len(differences) and np.abs(differences).max() >= margin:
        return 1.0
    room = t_test(margin - np.sign(differences.mean() or 1) * differences)
    return room.p if room.higher else 1.0


def least_coarse_p(n: int) -> float:
    return 2.0 ** (1 - n) if n in FLIPPED_SEEDS else all_or_nothing(n)


def flip_test(differences: NDArray) -> float:
    """The share of all choices of signs, or of a sample of them, that give as large a sum."""
    n = len(differences)
    if n <= FLIP_BITS:
        flips = np.arange(2**n)[:, None] >> np.arange(n) & 1
    else:
        flips = np.random.default_rng(0).integers(2, size=(2**FLIP_BITS, n))
        flips[0] = 0
    sums = np.abs((1 - 2 * flips) @ differences)
    return float(np.mean(sums >= sums[0] * (1 - 1e-9)))


def all_or_nothing(n: int) -> float:
    """Barnard's p for one side failing on all `n` seeds and the other on none.

    Equal arms do this most often if each fails half of the time.
    """
    return 2 * 0.25**n


def t_test(differences: NDArray) -> Paired:
    n, mean = len(differences), float(differences.mean())
    error = float(differences.std(ddof=1)) / math.sqrt(n)
    p = float(2 * stdtr(n - 1, -abs(mean) / error)) if error else float(mean == 0)
    margin = float(stdtrit(n - 1, 1 - ALPHA / 2)) * error
    return Paired("t", p, mean > 0, mean, mean - margin, mean + margin)


def sign_test(differences: NDArray) -> Paired:
    """For six or more differences of one sign: their median, and an interval for it."""
    n, ordered = len(differences), np.sort(differences).tolist()
    outside = int(np.sum(bdtr(np.arange(n), n, 0.5) <= ALPHA / 2)) - 1
    median = float(np.median(differences))
    return Paired("sign", 2.0 ** (1 - n), median > 0, median, ordered[outside], ordered[~outside])


@functools.cache
def unanimous_noise(n: int) -> NDArray:
    """The t test's p values on samples of normal noise whose `n` signs happen to agree."""
    noise = np.abs(np.random.default_rng(0).normal(size=(10_000, n)))
    return 2 * stdtr(n - 1, -noise.mean(1) / noise.std(1, ddof=1) * math.sqrt(n))


def rank_test(differences: NDArray) -> Paired:
    """Wilcoxon's signed-rank test, in which an infinite difference is just the largest."""
    differences = differences[differences != 0]
    _, group, ties = np.unique(np.abs(differences), return_inverse=True, return_counts=True)
    ranks = (2 * np.cumsum(ties) - ties + 1)[group]  # Doubled, so that tied ranks are whole.
    above, below = int(ranks[differences > 0].sum()), int(ranks[differences < 0].sum())
    if len(ranks) > MAX_EXACT_RANKS:
        tail = ndtr(-abs(above - below) / np.linalg.norm(ranks))
    else:
        chance = np.eye(1, above + below + 1)[0]  # Of each sum of ranks, under random signs.
        for rank in ranks:
            chance = (chance + np.roll(chance, rank)) / 2
        tail = chance[: min(above, below) + 1].sum()
    return Paired("rank", min(2 * float(tail), 1.0), above > below)


def holm(ps: Sequence[float]) -> list[float]:
    order = np.argsort(ps)
    adjusted = np.empty(len(ps))
    adjusted[order] = np.maximum.accumulate(np.take(ps, order) * np.arange(len(ps), 0, -1))
    return np.minimum(adjusted, 1).tolist()


def seeds_to_settle(differences: NDArray, family: int, margin: float) -> int | None:
    """The seeds that would give a verdict four times in five, were the observed difference true."""
    distance = max(size := abs(differences.mean()), margin - size)
    n = np.unique(np.geomspace(2, MAX_SEEDS, 400).round())
    needed = stdtrit(n - 1, 1 - ALPHA / 2 / family) + stdtrit(n - 1, POWER)
    enough = n[distance * np.sqrt(n) > needed * differences.std(ddof=1)]
    return int(enough[0]) if len(enough) else None
