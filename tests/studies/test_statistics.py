import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from jaxgpt.studies.paired import holm
from jaxgpt.studies.statistics import judge


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


@given(st.lists(st.floats(0, 1), min_size=1, max_size=6))
def test_holm_lies_between_no_correction_and_bonferroni(ps):
    assert all(p <= q <= min(1, p * len(ps)) + 1e-12 for p, q in zip(ps, holm(ps), strict=True))


@pytest.mark.parametrize(("seeds", "arms"), [(3, 1), (10, 1), (5, 4)])
def test_equal_arms_name_a_winner_at_most_one_time_in_twenty(seeds, arms):
    trials = np.random.default_rng(0).normal(size=(2000, arms + 1, seeds)).tolist()
    found = [judge(first, dict(zip("abcd", rest, strict=False))) for first, *rest in trials]
    winners = np.mean([any(d.verdict != "inconclusive" for d in each) for each in found])
    assert 0.025 < winners < 0.065
    assert np.mean([each[0].low < 0 < each[0].high for each in found]) == pytest.approx(
        0.95, abs=0.02
    )


def test_the_suggested_block_of_seeds_has_the_power_that_it_promises():
    observed = np.array([-1.0, 0.4, 1.8])
    [first] = judge([0, 0, 0], {"arm": observed.tolist()})
    assert first.verdict == "inconclusive"
    shape = (500, first.seeds_needed)
    blocks = np.random.default_rng(0).normal(observed.mean(), observed.std(ddof=1), shape)
    verdicts = [judge([0] * len(block), {"arm": block})[0].verdict for block in blocks.tolist()]
    assert verdicts.count("worse") / 500 == pytest.approx(0.8, abs=0.07)


def test_one_seed_gives_no_interval():
    [difference] = judge([1.0], {"arm": [0.0]})
    assert (difference.verdict, difference.low, difference.p) == ("inconclusive", None, None)


def winners(trials):
    """The share of [trial, arm, seed] scores, NaN where diverged, that name any winner."""
    scores = np.where(np.isnan(trials), None, trials).tolist()
    found = (judge(first, dict(zip("abcd", rest, strict=False))) for first, *rest in scores)
    return np.mean([any(d.verdict != "inconclusive" for d in each) for each in found])


@pytest.mark.parametrize(("seeds", "arms"), [(3, 1), (6, 1), (10, 4)])
@pytest.mark.parametrize(("tails", "diverging"), [(1, 0), (100, 0.1), (100, 0.5)])
def test_heavy_tails_and_divergence_name_no_more_winners(seeds, arms, tails, diverging):
    random, shape = np.random.default_rng(0), (1000, arms + 1, seeds)
    trials = np.where(random.random(shape) < diverging, np.nan, random.standard_t(tails, shape))
    assert winners(trials) < 0.065


def test_two_tests_together_have_the_level_of_one():
    """Six seeds are where the sign test adds the most to the t test."""
    trials = np.random.default_rng(0).normal(size=(10_000, 2, 6))
    by_t = np.mean(scipy.stats.ttest_rel(trials[:, 0], trials[:, 1], axis=1).pvalue < 0.05)
    assert winners(trials) == pytest.approx(by_t, abs=0.003)


@pytest.mark.parametrize("seeds", [2, 3, 4, 5])
def test_few_seeds_get_the_t_test(seeds):
    for scores in np.random.default_rng(0).normal(1, 1, (20, seeds)):
        [found] = judge([0] * seeds, {"arm": scores.tolist()})
        assert found.p == pytest.approx(scipy.stats.ttest_1samp(scores, 0).pvalue)


WILD = [30.0, 9e7, 400.0, 2e3, 55.0, 1e4, 8e2, 3e5, 70.0, 6e3]
CALM = [2.3 + 0.001 * seed for seed in range(10)]


@pytest.mark.parametrize("others", [0, 7])
@pytest.mark.parametrize("wild", [WILD, [None, *WILD[1:]], [None] * 10])
def test_an_arm_that_loses_on_every_seed_is_worse(wild, others):
    found, *_ = judge(CALM, {"wild": wild} | {str(i): CALM[::-1] for i in range(others)})
    assert (found.verdict, found.p < 0.05) == ("worse", True)
    assert None in wild or 0 < found.low < found.difference < found.high
    [mirror] = judge(wild, {"calm": CALM})
    assert (mirror.verdict, mirror.p < 0.05) == ("better", True)


def test_six_seeds_are_enough_for_the_sign_test():
    assert judge(CALM[:6], {"wild": WILD[:6]})[0].verdict == "worse"
    [found] = judge(CALM[:4], {"wild": WILD[:4]})
    assert found.verdict == "inconclusive"
    assert "higher on all 4 seeds" in found.reason
    assert "within seed noise" not in found.reason


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_an_arm_that_always_diverges_is_worse_on_few_seeds(seeds):
    found, _ = judge(CALM[:seeds], {"wild": [None] * seeds, "same": CALM[:seeds]})
    assert found.verdict == "worse"
    assert found.p is None or found.p < 0.05


@pytest.mark.parametrize("seeds", [12, 200])
def test_diverged_runs_rank_as_the_worst(seeds):
    scores = np.random.default_rng(0).normal(0.3, 1, seeds).tolist()
    [found] = judge([0] * seeds, {"arm": [None, *scores[1:]]})
    assert found.p == pytest.approx(scipy.stats.wilcoxon([1e9, *scores[1:]]).pvalue)
    assert f"1 of {seeds} runs of this arm diverged" in found.reason


def test_arms_that_both_always_diverge_have_no_winner():
    assert judge([None] * 10, {"arm": [None] * 10})[0].verdict == "inconclusive"
