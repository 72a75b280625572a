"""The checker's report."""

from __future__ import annotations

from collections import Counter

from swift_ext.check import samples, terminal
from swift_ext.check.run import CheckResult
from swift_ext.report import render_page

MOST_BARS = 40
MOST_PROBLEMS = 500
"""Of each cause."""


def render(result: CheckResult) -> str:
    """The page, as HTML."""
    data, found = result.data, result.findings
    lengths = [max(row.lengths) for row in result.rows if row.lengths]
    longest = max(lengths, default=0)
    bar_width = _bar_width(longest)
    counts = Counter(length // bar_width for length in lengths)
    with data.job.settings.in_force():
        shown = [samples.show(data, row, warnings) for row, warnings in samples.choose(result.rows, found.problems)]
    return render_page(
        "check.html",
        found=found,
        facts=list(terminal.facts(found)),
        lengths=lengths,
        step=bar_width,
        bins=[counts[index] for index in range(longest // bar_width + 1)],
        most_problems=MOST_PROBLEMS,
        samples=shown,
    )


def _bar_width(longest: int) -> int:
    """The first of 1, 2, 5, 10, 20 and so on that gives the histogram few enough bars."""
    power = 1
    while True:
        for width in (power, 2 * power, 5 * power):
            if longest // width < MOST_BARS:
                return width
        power *= 10
