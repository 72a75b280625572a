"""Sums rows' tallies into scores, each with a 95% interval that also holds for few rows and near 100%.

A *draw* is a group of rows that tend to be right or wrong together. Each end of an interval is a quantile of the mean
of the draws and of one more that is as extreme as a draw can be, under random Dirichlet weights. A beta distribution
with that mean's first two moments gives the quantile. For rows that are right or wrong, this is Clopper and Pearson's.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from swift_ext.metrics.tally import MAIN, Share, Tally

TAIL = 0.025
PAIRED_TAIL = 0.02
"""A little less, since for a difference the beta distribution is never exact."""
LEAST_DRAWS = 5
"""With fewer, an interval spans nearly all that is possible."""

_NOTHING = Share(0.0, 0.0)
_ByDraw = dict[Hashable, Share]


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
    """How many independent groups of rows were counted."""
    parts: dict[str, Score] = field(default_factory=dict)

    @property
    def has_enough_draws(self) -> bool:
        """Whether the interval is worth showing."""
        return self.draws >= LEAST_DRAWS

    @property
    def differs_from_zero(self) -> bool:
        """Whether a difference is beyond the noise."""
        return self.has_enough_draws and not self.low <= 0 <= self.high


def summarise(
    tallies: Sequence[Tally], groups: Sequence[Hashable] | None = None, minus: Sequence[Tally] | None = None
) -> Score | None:
    """The score of `tallies`, or its paired difference from that of `minus`. None if the metric applies to no row.

    Rows with equal `groups` are one draw.
    """
    labels = {}
    for row, tally in enumerate(tallies):
        if tally and (minus is None or minus[row]):
            labels[row] = row if groups is None else groups[row]
    if not labels:
        return None
    others = None if minus is None else _sums(minus, labels)
    scores = {}
    for name, own in _sums(tallies, labels).items():
        amount, total = _sum(list(own.values()))
        if others is None:
            value, draws = amount / (total or 1), list(own.values())
            low, high = _interval(draws)
        else:
            value, draws = _differences(own, others[name])
            low, high = _interval_of_difference(draws)
        count = sum(any(draw) for draw in draws)
        scores[name] = Score(value, min(low, value), max(high, value), amount, total, len(labels), count)
    return replace(scores.pop(MAIN), parts=scores)


def _sums(tallies: Sequence[Tally], labels: dict[int, Hashable]) -> defaultdict[str, _ByDraw]:
    """For each figure, its share in each draw that has it. A table would take rows times figures."""
    sums: defaultdict[str, _ByDraw] = defaultdict(dict)
    for row, label in labels.items():
        for name, share in tallies[row].items():
            before = sums[name].get(label, _NOTHING)
            sums[name][label] = Share(before.amount + share.amount, before.total + share.total)
    return sums


def _sum(draws: Sequence[Share]) -> Share:
    return Share(sum(draw.amount for draw in draws), sum(draw.total for draw in draws))


def _differences(first: _ByDraw, second: _ByDraw) -> tuple[float, list[Share]]:
    """Return the difference of two scores, and each draw's share of it. Their totals may differ, as precision's do."""
    sums = [_sum(list(side.values())) for side in (first, second)]
    values = [each.amount / (each.total or 1) for each in sums]
    difference, mean_total = values[0] - values[1], (sums[0].total + sums[1].total) / 2
    draws = []
    for label in {**first, **second}:
        shares = first.get(label, _NOTHING), second.get(label, _NOTHING)
        pulls = [
            (share.amount - value * share.total) / (whole.total or 1)
            for share, value, whole in zip(shares, values, sums, strict=True)
        ]
        total = (shares[0].total + shares[1].total) / 2
        draws.append(Share(round(difference * total + (pulls[0] - pulls[1]) * mean_total, 12), total))
    return difference, draws


def _interval(draws: Sequence[Share]) -> tuple[float, float]:
    values = _values(draws)
    span = min([0.0, *values]), max([1.0, *values])
    return _end(draws, span[0], span, TAIL), _end(draws, span[1], span, 1 - TAIL)


def _interval_of_difference(draws: Sequence[Share]) -> tuple[float, float]:
    """The added draw is the largest difference seen, turned either way, as it could be between equal models."""
    weight = _weight(draws)
    largest = max(abs(draw.amount) for draw in draws) / weight if weight else 0.0
    limit = max([1.0, largest, *map(abs, _values(draws))])
    span, extreme = (-limit, limit), largest or 1.0
    return _end(draws, -extreme, span, PAIRED_TAIL), _end(draws, extreme, span, 1 - PAIRED_TAIL)


def _values(draws: Sequence[Share]) -> list[float]:
    """Each draw's own value, and that of all together. An error rate can pass 1."""
    return [draw.amount / draw.total for draw in (*draws, _sum(draws)) if draw.total]


def _weight(draws: Sequence[Share]) -> float:
    """The total of the draw that a counted thing is in, on average."""
    total = _sum(draws).total
    return sum(draw.total**2 for draw in draws) / total if total else 0.0


def _end(draws: Sequence[Share], extreme: float, span: tuple[float, float], quantile: float) -> float:
    """Return one end of the interval, with a draw of the value `extreme` added. All values lie within `span`."""
    if not (weight := _weight(draws)):
        return extreme
    counted = [*(draw for draw in draws if any(draw)), Share(extreme * weight, weight)]
    amount, total = _sum(counted)
    mean, width = amount / total, span[1] - span[0]
    squares = sum((draw.amount - mean * draw.total) ** 2 for draw in counted)
    variance = squares / (total * width) ** 2 * len(counted) / (len(counted) + 1)
    if variance < 1e-18:
        return mean
    end = beta_quantile((mean - span[0]) / width, variance, quantile)
    return extreme if end is None else span[0] + width * end


def beta_quantile(mean: float, variance: float, quantile: float) -> float | None:
    """A quantile of the beta distribution that has these two moments. None if there is no such distribution."""
    from scipy.special import betaincinv

    size = mean * (1 - mean) / variance - 1 if variance > 0 else 0
    return float(betaincinv(mean * size, (1 - mean) * size, quantile)) if size > 0 else None
