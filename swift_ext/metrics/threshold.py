"""Chooses the confidence from which answers need no review, by Learn then Test (arXiv 2110.01052).

Each candidate threshold is a hypothesis: that the answers which it lets through fall short of the accuracy. They are
tested from the strictest on, in a fixed sequence with several starts, so that the chance of any false rejection is
`RISK`. The test is the lower end of the interval in `intervals`: rows about one image are one draw, and for
independent rows it is the exact binomial test.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from swift_ext.metrics.intervals import beta_quantile

RISK = 0.05
MOST_CANDIDATES = 100
MOST_ROWS_ADVISED = 1_000_000


@dataclass(frozen=True)
class Candidate:
    """The calibration rows that one threshold lets through."""

    threshold: float
    right: np.ndarray
    total: np.ndarray
    """Both have a count for each draw."""

    @property
    def rows(self) -> int:
        return int(self.total.sum())

    @property
    def accuracy(self) -> float:
        return float(self.right.sum() / self.total.sum())

    def lower_bound(self, risk: float, copies: float = 1) -> float:
        """The accuracy that holds but for `risk`, were there as many `copies` of each draw."""
        weight = float((self.total**2).sum() / self.rows)
        total, draws = copies * self.rows + weight, copies * len(self.total) + 1
        mean = copies * self.right.sum() / total
        squares = copies * ((self.right - mean * self.total) ** 2).sum() + (mean * weight) ** 2
        return beta_quantile(mean, squares / total**2 * draws / (draws + 1), risk) or 0.0

    def could_reach(self, accuracy: float, risk: float) -> bool:
        """Whether it has enough rows to pass if all are right. This looks at no label."""
        return Candidate(self.threshold, self.total, self.total).lower_bound(risk) >= accuracy


@dataclass(frozen=True)
class Calibration:
    """The verdict on some answers whose truth is known."""

    accuracy: float
    """What the answers that are not reviewed are to reach."""
    candidates: list[Candidate]
    """From the strictest."""
    chosen: Candidate | None
    """None if no threshold can promise the accuracy."""

    @property
    def rows(self) -> int:
        return self.candidates[-1].rows if self.candidates else 0

    @property
    def fewest_draws(self) -> int:
        """How many draws a promise takes if every answer is right."""
        return math.ceil(math.log(RISK) / math.log(self.accuracy))

    def needs_review(self, confidence: float) -> bool:
        return self.chosen is None or confidence < self.chosen.threshold

    def rows_needed(self) -> int | None:
        """About how many rows like these would allow a promise. None if the model is not accurate enough for any."""
        promising = [each for each in self.candidates if each.accuracy > self.accuracy]
        rows = self.rows + 1
        while promising and rows <= MOST_ROWS_ADVISED:
            if any(each.lower_bound(RISK, rows / self.rows) >= self.accuracy for each in promising):
                return rows
            rows += max(1, rows // 200)
        return None


def calibrate(
    confidences: Sequence[float], is_right: Sequence[bool], draws: Sequence[Hashable], accuracy: float
) -> Calibration:
    """Find the lowest threshold whose answers reach `accuracy`, with a confidence of 1 - `RISK`."""
    candidates = _candidates(np.asarray(confidences), np.asarray(is_right), draws)
    able = [each for each in candidates if each.could_reach(accuracy, RISK)]
    if not able:
        return Calibration(accuracy, candidates, None)
    # One early error would end a single sequence. So a share of the risk is added each time that the rows double.
    starts = max(1, int(math.log2(able[-1].rows / able[0].rows)) + 1)
    able = [each for each in able if each.could_reach(accuracy, RISK / starts)]
    chosen, risk, next_start, starts_left = None, 0.0, 0, starts
    for candidate in able:
        if starts_left and candidate.rows >= next_start:
            risk, next_start, starts_left = risk + RISK / starts, 2 * candidate.rows, starts_left - 1
        elif candidate is able[-1]:
            risk += starts_left * RISK / starts
        if risk and candidate.lower_bound(risk) >= accuracy:
            chosen = candidate
        else:
            risk = 0.0
    return Calibration(accuracy, candidates, chosen)


def _candidates(confidences: np.ndarray, is_right: np.ndarray, draws: Sequence[Hashable]) -> list[Candidate]:
    if not len(confidences):
        return []
    numbers: dict[Hashable, int] = {}
    draw_of = np.array([numbers.setdefault(draw, len(numbers)) for draw in draws])
    thresholds = np.quantile(confidences, np.linspace(0, 1, MOST_CANDIDATES, endpoint=False), method="lower")
    candidates = []
    for threshold in np.unique(thresholds)[::-1]:
        passing = confidences >= threshold
        total, right = np.bincount(draw_of[passing]), np.bincount(draw_of[passing], is_right[passing])
        candidates.append(Candidate(float(threshold), right[total > 0], total[total > 0]))
    return candidates
