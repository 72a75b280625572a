"""Sums rows' tallies into scores, each with a 95% bootstrap interval."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from swift_ext.metrics.tally import MAIN, Tally

if TYPE_CHECKING:
    import numpy as np

RESAMPLES = 2000


@dataclass(frozen=True)
class Score:
    """A value with its 95% interval. For a difference, `amount` and `total` are those of the first side."""

    value: float
    low: float
    high: float
    amount: float
    total: float
    """What was counted and out of how many, such as edits and characters."""
    rows: int
    """How many rows the metric applies to."""
    draws: int
    """How many independent groups those rows are in. With one, the interval says nothing."""
    parts: dict[str, Score] = field(default_factory=dict)

    @property
    def differs_from_zero(self) -> bool:
        """Whether a difference is beyond the noise."""
        return self.draws > 1 and not self.low <= 0 <= self.high


def summarise(
    tallies: Sequence[Tally], groups: Sequence[Hashable] | None = None, minus: Sequence[Tally] | None = None
) -> Score | None:
    """The score of `tallies`, or its paired difference from that of `minus`. None if the metric applies to no row.

    Rows with equal `groups` are resampled together, since they are right or wrong together.
    """
    import numpy as np

    labels = {row: row if groups is None else groups[row] for row, tally in enumerate(tallies) if tally}
    if not labels:
        return None
    sides = [tallies] if minus is None else [tallies, minus]
    names = {name: place for place, name in enumerate(dict.fromkeys(key for tally in tallies for key in tally))}
    draws = {label: place for place, label in enumerate(dict.fromkeys(labels.values()))}
    table = np.zeros((len(sides), 2, len(names), len(draws)))
    for sums, side in zip(table, sides, strict=True):
        for row, label in labels.items():
            for name in side[row].keys() & names.keys():
                sums[:, names[name], draws[label]] += side[row][name]
    columns = np.array([*_bootstrap(table), *table[0].sum(-1)]).T.tolist()
    scores = {
        name: Score(value, low, high, amount, total, len(labels), len(draws))
        for name, (value, low, high, amount, total) in zip(names, columns, strict=True)
    }
    return replace(scores.pop(MAIN), parts=scores)


def _bootstrap(table: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each figure's value and the ends of its interval, from `[sides, amount and total, figures, draws]`."""
    import numpy as np
    from scipy import stats

    count = table.shape[-1]
    ever_counted = table[:, 1].any(-1, keepdims=True)

    def statistic(drawn: np.ndarray, axis: int = -1) -> np.ndarray:
        times = np.array([np.bincount(each, minlength=count) for each in np.atleast_2d(drawn).astype(int)], float)
        amounts, totals = (table @ times.T).swapaxes(0, 1)
        # A resample without a rare field says nothing about that field.
        values = np.where(totals > 0, amounts / totals, np.where(ever_counted, np.nan, amounts))
        return (values[0] - values[1:].sum(0)).reshape(-1, *drawn.shape[:-1])

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        values = lows = highs = statistic(np.arange(count))
        if count > 1:
            options = {"n_resamples": RESAMPLES, "batch": 200, "method": "percentile", "random_state": 0}
            resampled = stats.bootstrap((np.arange(count),), statistic, **options).bootstrap_distribution
            lows, highs = np.nanpercentile(resampled, [2.5, 97.5], axis=-1)
    return values, np.fmin(lows, values), np.fmax(highs, values)
