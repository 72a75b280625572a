"""The checker's report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from swift_ext.bridge.datasets.job import Job
from swift_ext.check import samples, terminal
from swift_ext.check.findings import Findings
from swift_ext.check.measure import MeasuredRow
from swift_ext.report import render_page

MOST_BARS = 40
MOST_PROBLEMS = 500
"""Of each cause."""


def render(job: Job, rows: Sequence[MeasuredRow], found: Findings) -> str:
    """The page, as HTML."""
    lengths = [max(row.lengths) for row in rows if row.lengths]
    longest = max(lengths, default=0)
    steps = (digit * 10**power for power in range(10) for digit in (1, 2, 5))
    step = next(step for step in steps if longest // step < MOST_BARS)
    counts = Counter(length // step for length in lengths)
    return render_page(
        "check.html",
        found=found,
        facts=terminal.facts(found),
        lengths=lengths,
        step=step,
        bins=[counts[index] for index in range(longest // step + 1)],
        most_problems=MOST_PROBLEMS,
        samples=[samples.describe(job, row, warnings) for row, warnings in samples.choose(rows, found.problems)],
    )
