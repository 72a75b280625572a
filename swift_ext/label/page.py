"""The report: accuracy against the share reviewed, and the least sure answers with their media."""

from __future__ import annotations

from dataclasses import dataclass

from swift_ext.data.records import Record
from swift_ext.data.reviewed import CONFIDENCE
from swift_ext.label.run import Labelling
from swift_ext.label.summary import sentences
from swift_ext.metrics.threshold import Calibration, Candidate
from swift_ext.report import render_page
from swift_ext.report.pictures import Figure
from swift_ext.score.cards import figures_of

MOST_FAILURES = 500


@dataclass(frozen=True)
class Card:
    line: Record
    figures: list[Figure]
    parts: dict[str, float]
    """The confidence of each field, or the probability of the likeliest choices."""


@dataclass(frozen=True)
class Curve:
    """On the rows of `--calibrate`. A place is in percent of the chart, from its upper left corner."""

    calibration: Calibration

    @property
    def floor(self) -> float:
        """The accuracy at the bottom of the chart: a whole tenth below all that is shown."""
        lowest = min(self.calibration.accuracy, *(each.accuracy for each in self.calibration.candidates))
        return max(0, int(10 * lowest - 1e-9)) / 10

    def height(self, accuracy: float) -> float:
        return round(100 * (1 - accuracy) / (1 - self.floor), 2)

    def place(self, candidate: Candidate) -> tuple[float, float]:
        return round(100 * (1 - candidate.rows / self.calibration.rows), 2), self.height(candidate.accuracy)

    @property
    def points(self) -> str:
        return " ".join(f"{x},{y}" for x, y in map(self.place, self.calibration.candidates))


def render(result: Labelling) -> str:
    """The page, as HTML."""
    cards = [Card(line, list(figures_of(result.template, row, [])), _parts(line)) for row, line in result.least_sure]
    curve = Curve(result.calibration) if result.calibration and result.calibration.rows else None
    failures = result.failures(MOST_FAILURES)
    return render_page("label.html", sentences=sentences(result), curve=curve, cards=cards, failures=failures)


def _parts(line: Record) -> dict[str, float]:
    if probabilities := line.get("probabilities"):
        return dict(sorted(probabilities.items(), key=lambda item: -item[1])[:5])
    fields = {name: line[name + CONFIDENCE] or 0 for name in line if name + CONFIDENCE in line}
    return dict(sorted(fields.items(), key=lambda item: item[1])[:5])
