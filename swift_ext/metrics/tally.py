"""What one row adds to a metric. Every score is a sum of counts over a sum of totals."""

from __future__ import annotations

from typing import NamedTuple


class Share(NamedTuple):
    """`amount` out of `total`, such as 3 edits for 7 characters, or 1 right answer for 1 row."""

    amount: float
    total: float = 1.0


MAIN = ""
"""The key of a metric's own figure."""

Tally = dict[str, Share]
"""A row's share of the metric under `MAIN`, and of its parts under their names. Empty if it does not apply."""
