import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxgpt.studies.statistics import holm, judge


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
