"""Sums rows' tallies into scores, each with a 95% bootstrap interval."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from swift_ext.metrics.tally import MAIN, Tally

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
    from scipy import stats

    rows = [index for index, tally in enumerate(tallies) if tally]
    if not rows:
        return None
    sides = [tallies] if minus is None else [tallies, minus]
    names = {name: place for place, name in enumerate(dict.fromkeys(key for tally in tallies for key in tally))}
    labels = [index if groups is None else groups[index] for index in rows]
    draws = {label: place for place, label in enumerate(dict.fromkeys(labels))}
    table = np.zeros((len(sides), 2, len(names), len(draws)))
    for sums, side in zip(table, sides, strict=True):
        for index, label in zip(rows, labels, strict=True):
            for name in side[index].keys() & names.keys():
                sums[:, names[name], draws[label]] += side[index][name]

    def statistic(drawn: np.ndarray) -> np.ndarray:
        amounts, totals = (table @ np.bincount(drawn.astype(int), minlength=len(draws))).swapaxes(0, 1)
        # A resample without a rare field says nothing about that field.
        values = np.where(totals > 0, amounts / totals, np.where(table[:, 1].any(-1), np.nan, amounts))
        return values[0] if minus is None else values[0] - values[1]

    everything = np.arange(len(draws))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        values = lows = highs = statistic(everything)
        if len(draws) > 1:
            options = {"n_resamples": RESAMPLES, "batch": 100, "method": "percentile", "random_state": 0}
            resampled = stats.bootstrap((everything,), statistic, vectorized=False, **options).bootstrap_distribution
            lows, highs = np.nanpercentile(resampled, [2.5, 97.5], axis=-1)
    columns = np.array([values, np.fmin(lows, values), np.fmax(highs, values), *table[0].sum(-1)]).T.tolist()
    scores = {name: Score(*columns[place], len(rows), len(draws)) for name, place in names.items()}  # type: ignore[call-arg]
    return replace(scores.pop(MAIN), parts=scores)
