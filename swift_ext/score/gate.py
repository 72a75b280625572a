"""`--no_worse_than`: whether a new model has been shown not to fall behind an old one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from swift_ext.metrics import Score


@dataclass(frozen=True)
class Change:
    """One run's paired difference from the baseline on one dataset. It is None if no row could be scored."""

    run: str
    dataset: str
    metric: str
    difference: Score | None
    higher_is_better: bool
    margin: float

    @property
    def verdict(self) -> Literal["no worse", "worse", "too few rows"]:
        """It is "no worse" if the interval rules out a fall beyond the margin, and else "worse" if it shows a fall."""
        if self.difference is None or not self.difference.has_enough_draws:
            return "too few rows"
        sign = 1 if self.higher_is_better else -1
        worst, best = sorted([sign * self.difference.low, sign * self.difference.high])
        if worst >= -self.margin:
            return "no worse"
        return "worse" if best < 0 else "too few rows"

    @property
    def passes(self) -> bool:
        return self.verdict == "no worse"
