"""Intervals and comparisons, against scipy's exact ones and by seeded simulation."""

import numpy as np
import pytest
from scipy import stats

from swift_ext.metrics import Share, score
from swift_ext.metrics.intervals import summarise


def tallies(amounts, totals=None):
    totals = np.ones(len(amounts)) if totals is None else totals
    return [{"": Share(float(amount), float(total))} for amount, total in zip(amounts, totals, strict=True)]


def right_on_each_image(rng, chances, sizes):
    return tallies(rng.binomial(sizes, chances), sizes)


def images(rng, rows, accuracy):
    """One to seven rows about each image, which are right or wrong together half the time."""
    sizes = rng.integers(1, 8, rows // 4)
    return rng.beta(accuracy, 1 - accuracy, len(sizes)), sizes


@pytest.mark.parametrize("rows", [20, 50, 200])
def test_right_and_wrong_rows_get_the_exact_interval_which_covers_every_accuracy(rows):
    found = [summarise(tallies([1] * right + [0] * (rows - right))) for right in range(rows + 1)]
    for right in (0, 1, rows // 2, rows - 1, rows):
        assert (found[right].low, found[right].high) == pytest.approx(stats.binomtest(right, rows).proportion_ci())
    for accuracy in np.linspace(0.5, 0.99, 50):
        covers = [each.low <= accuracy <= each.high for each in found]
        assert stats.binom.pmf(range(rows + 1), rows, accuracy) @ covers >= 0.95


@pytest.mark.parametrize("rows", [20, 100, 1000])
@pytest.mark.parametrize("accuracy", [0.5, 0.9, 0.99])
def test_rows_that_share_images_are_covered_and_equal_models_seldom_differ(rows, accuracy):
    rng, trials, covered, different = np.random.default_rng(0), 200, 0, 0
    for _ in range(trials):
        chances, sizes = images(rng, rows, accuracy)
        first, second = (right_on_each_image(rng, chances, sizes) for _ in range(2))
        found = summarise(first)
        covered += found.low <= accuracy <= found.high
        different += summarise(first, minus=second).differs_from_zero
    assert covered / trials >= 0.92 and different / trials <= 0.06


def test_rows_about_one_image_are_one_draw():
    replies = ["a"] * 50 + ["b"] * 50
    alone = score("exact", replies, ["a"] * 100)
    repeated = score("exact", replies * 4, ["a"] * 400, groups=list(range(100)) * 4)
    assert (repeated.low, repeated.high, repeated.draws) == pytest.approx((alone.low, alone.high, 100))


def test_a_difference_is_paired_and_needs_more_than_a_few_wins():
    before = np.arange(90) / 100
    difference = summarise(tallies(before + 0.01), minus=tallies(before))
    assert (difference.low, difference.high) == pytest.approx((0.01, 0.01), abs=0.001) and difference.differs_from_zero
    assert not summarise(tallies(before[::-1]), minus=tallies(before)).differs_from_zero
    for wins, differs in ((2, False), (5, False), (8, True)):
        for ties in (0, 100):
            found = summarise(tallies([1] * (wins + ties)), minus=tallies([0] * wins + [1] * ties))
            assert found.differs_from_zero == differs
    same = summarise(tallies([1] * 20), minus=tallies([1] * 20))
    assert same.low < -0.1 < 0.1 < same.high


def test_a_difference_of_shares_with_unlike_totals_is_that_of_the_shares():
    found = summarise(tallies([1] * 40, [2] * 40), minus=tallies([1] * 40, [4] * 40))
    assert found.value == 0.25 and 0.2 < found.low < 0.25


def test_an_error_rate_may_pass_1():
    found = score("cer", ["abcde", "a"] * 10, ["a"] * 20)
    assert 1 < found.low < found.value == 2 < found.high < 4
