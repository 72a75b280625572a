"""The report: the scores, and the rows that are worth a look."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from swift_ext.report import render_page
from swift_ext.score import summary
from swift_ext.score.answers import Run
from swift_ext.score.cards import Card, card
from swift_ext.score.results import Results

MOST_CARDS = 12
MOST_FAILURES = 500


@dataclass(frozen=True)
class Section:
    anchor: str
    title: str
    about: str
    count: int
    cards: list[Card]


def render(results: Results) -> str:
    """The page, as HTML."""
    failures = ((str(each.origin), each.cause, each.message) for run in results.runs for each in run.failures)
    return render_page(
        "score.html",
        heading=summary.heading(results),
        verdicts=summary.verdicts(results),
        cautions=summary.cautions(results),
        tables=summary.tables(results),
        sections=_sections(results),
        failures=list(dict.fromkeys(failures)),
        most_failures=MOST_FAILURES,
    )


def _sections(results: Results) -> list[Section]:
    """For the best run, by the first metric. Rows that failed have a list of their own."""
    best, before, metric = results.ranking[0], results.baseline, results.metrics[0]
    shown = [best] if before is None else [before, best]

    def section(anchor: str, title: str, about: str, rows: Sequence[int]) -> Section:
        if len(rows) > MOST_CARDS:
            about += f" The first {MOST_CARDS} of {len(rows):,} are shown."
        return Section(anchor, title, about, len(rows), [card(results, row, shown) for row in rows[:MOST_CARDS]])

    now = _merits(results, best)
    wrong = sorted((row for row in now if not results.is_right(best, row)), key=now.__getitem__)
    worst = section("worst", "Rows that are still wrong", f"Where {best.name} does worst by {metric}.", wrong)
    if before is None:
        return [worst]
    then = _merits(results, before)
    gains = {row: round(now[row] - then[row], 9) for row in now if row in then}
    broke = [row for row in gains if gains[row] < 0 and not results.is_right(best, row)]
    fixed = [row for row in gains if results.is_right(best, row) and not results.is_right(before, row)]
    broke.sort(key=gains.__getitem__)
    fixed.sort(key=lambda row: -gains[row])
    return [
        worst,
        section("broke", "Rows that tuning made worse", f"Where {best.name} loses most to {before.name}.", broke),
        section("fixed", "Rows that tuning fixed", f"Where {best.name} is right and {before.name} is not.", fixed),
    ]


def _merits(results: Results, run: Run) -> dict[int, float]:
    """For each answered row, a figure that is 1 where it is right and less the worse it is."""
    metric = results.metrics[0]
    answered = (row for row, answer in enumerate(run.answers) if not answer.error)
    values = {row: value for row in answered if (value := results.row_value(run, row, metric)) is not None}
    higher = results.higher_is_better(metric)
    return {row: round(value if higher else 1 - value, 9) for row, value in values.items()}
