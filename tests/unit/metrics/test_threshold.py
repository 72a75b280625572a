"""The threshold keeps its promise, by seeded simulation."""

import numpy as np
import pytest
from scipy import stats

from swift_ext.metrics.threshold import RISK, Candidate, calibrate

DRAWS = 200
GRID = np.linspace(0, 1, 2001)
ERROR_RATES = {
    # Every threshold falls just short, so any promise is a false one.
    "flat": lambda confidence, allowed: np.full_like(confidence, 1.05 * allowed),
    "falling": lambda confidence, allowed: np.minimum(1, 12 * allowed * (1 - confidence) ** 3),
    "overconfident": lambda confidence, allowed: 3 * allowed * np.abs(confidence - 0.6) / 0.6,
}


def draw(rng, rows, rates, allowed, group, alike):
    """With the chance `alike`, a row takes its confidence and its luck from its image."""
    images = np.repeat(np.arange(rows), rng.integers(1, 2 * group, rows))[:rows]
    confidence, luck = np.where(rng.random(rows) < alike, rng.random((2, rows))[:, images], rng.random((2, rows)))
    return confidence, luck >= rates(confidence, allowed), images.tolist()


def outcomes(rows, accuracy, model, group, alike, draws=DRAWS):
    """For each draw: whether the promise is broken, and the share that needs no review."""
    rng, rates = np.random.default_rng(rows), ERROR_RATES[model]
    for _ in range(draws):
        chosen = calibrate(*draw(rng, rows, rates, 1 - accuracy, group, alike), accuracy).chosen
        passing = GRID[chosen.threshold <= GRID] if chosen else GRID[:0]
        yield len(passing) and rates(passing, 1 - accuracy).mean() > 1 - accuracy, len(passing) / len(GRID)


@pytest.mark.parametrize(("group", "alike"), [(1, 0), (4, 0.7), (4, 1)])
@pytest.mark.parametrize(("rows", "accuracy"), [(50, 0.8), (400, 0.95), (5000, 0.98)])
def test_the_promise_holds_in_95_of_100_draws(rows, accuracy, group, alike):
    for model in ERROR_RATES:
        draws = DRAWS if model == "flat" or rows < 5000 else 40
        broken = [is_broken for is_broken, _ in outcomes(rows, accuracy, model, group, alike, draws)]
        assert np.mean(broken) <= RISK, model


def test_most_of_what_could_pass_does():
    """The best threshold for this model lets 69% through."""
    assert np.mean([share for _, share in outcomes(5000, 0.98, "falling", 1, 0, draws=20)]) > 0.6


@pytest.mark.parametrize(("right", "rows"), [(149, 149), (290, 300), (1, 40)])
def test_for_independent_rows_the_bound_is_clopper_and_pearsons(right, rows):
    candidate = Candidate(0, np.arange(rows) < right, np.ones(rows))
    assert candidate.lower_bound(RISK) == pytest.approx(stats.beta.ppf(RISK, right, rows - right + 1))


@pytest.mark.parametrize(("rows_an_image", "needed"), [(1, 149), (4, 4 * 149)])
def test_too_few_rows_promise_nothing_and_say_how_many_would_do(rows_an_image, needed):
    def all_right(rows):
        return calibrate(np.linspace(0.5, 1, rows), [True] * rows, np.arange(rows) // rows_an_image, 0.98)

    few = all_right(40)
    assert few.chosen is None and few.needs_review(1.0) and few.rows_needed() == pytest.approx(needed, abs=3)
    assert all_right(needed - rows_an_image).chosen is None and all_right(needed).chosen.threshold == 0.5


def test_no_number_of_rows_helps_a_model_that_is_too_often_wrong():
    assert calibrate([0.9] * 100, [True, False] * 50, range(100), 0.98).rows_needed() is None
    assert calibrate([], [], [], 0.98).rows_needed() is None
