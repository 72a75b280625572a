"""The results as tables and sentences, which the terminal and the page both show."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from swift_ext.metrics import Score
from swift_ext.metrics.fields import FAULTS
from swift_ext.metrics.intervals import LEAST_DRAWS
from swift_ext.metrics.reference import truth_column
from swift_ext.metrics.retrieval import DEPTH
from swift_ext.score.answers import Comparison, Run
from swift_ext.score.gate import Change
from swift_ext.score.results import Results, Scores

MOST_PARTS = 30
TOO_FEW = "too few draws for an interval"
LABELS = {
    "retrieval": f"retrieval (nDCG@{DEPTH})",
    "whole": "wholly right documents",
    "unparsable": "unparsable replies",
    "invented": "invented fields",
}


@dataclass(frozen=True)
class Cell:
    """A score or a difference, as it is shown."""

    score: Score
    signed: bool = False
    verdict: str = ""
    """For a difference beyond the noise: "better" or "worse"."""

    @property
    def value(self) -> str:
        return f"{100 * self.score.value:+.1f}" if self.signed else f"{self.score.value:.1%}"

    @property
    def interval(self) -> str:
        if not self.score.has_enough_draws:
            return TOO_FEW
        form = "+.1f" if self.signed else ".1f"
        return f"{100 * self.score.low:{form}} to {100 * self.score.high:{form}}"

    def __str__(self) -> str:
        return f"{self.value} ({self.interval})"


@dataclass(frozen=True)
class Line:
    label: str
    cells: list[Cell | None]
    is_part: bool = False


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    lines: list[Line]


def tables(results: Results) -> list[Table]:
    """All rows' scores with their parts, and then those for each value of each `--by` column."""
    runs = [*filter(None, [results.baseline]), *(run for run in results.runs if run.role != "baseline")]
    columns: list[tuple[Run, Run | None]] = [(run, None) for run in runs]
    names = [run.name for run in runs]
    if results.baseline:
        columns.append((results.ranking[0], results.baseline))
        names.append(f"{results.ranking[0].name} - {results.baseline.name}")
    found = [Table("All rows", names, list(_lines(results, columns, None)))]
    by_dataset = {"dataset": results.datasets} if len(results.datasets) > 1 else {}
    for column, split in [*by_dataset.items(), *results.splits.items()]:
        lines = [
            Line(f"{value} ({_count(len(rows), 'row')}): {line.label}", line.cells)
            for value, rows in split.items()
            if rows
            for line in _lines(results, columns, rows)
            if not line.is_part
        ]
        found.append(Table(f"By {column}", names, lines))
    return found


def _lines(results: Results, columns: Sequence[tuple[Run, Run | None]], rows: list[int] | None) -> Iterator[Line]:
    scores = [results.scores(run, minus, rows) for run, minus in columns]

    def cells(found: Sequence[Scores], name: str, higher: bool) -> list[Cell | None]:
        return [
            None if name not in each else Cell(each[name]) if minus is None else _difference(each[name], higher)
            for each, (_, minus) in zip(found, columns, strict=True)
        ]

    for metric in results.metrics:
        if not any(metric in each for each in scores):
            continue
        higher = results.higher_is_better(metric)
        yield Line(LABELS.get(metric, metric) + ("" if higher else " (lower is better)"), cells(scores, metric, higher))
        parts = [each[metric].parts if metric in each else {} for each in scores]
        names = [name for name in dict.fromkeys(name for each in parts for name in each) if name != f"ndcg@{DEPTH}"]
        for name in names[:MOST_PARTS]:
            yield Line(LABELS.get(name, name), cells(parts, name, higher and name not in FAULTS), is_part=True)
        if len(names) > MOST_PARTS:
            yield Line(f"{len(names) - MOST_PARTS:,} more, which --json lists", [None] * len(columns), is_part=True)


def _difference(score: Score, higher_is_better: bool) -> Cell:
    better = (score.value > 0) == higher_is_better
    return Cell(score, True, "" if not score.differs_from_zero else "better" if better else "worse")


def heading(results: Results) -> str:
    draws = len(set(results.draws))
    groups = f", in {_count(draws, 'group')} by their media or text" if draws < len(results.rows) else ""
    chosen = ", chosen from the rows" if results.chosen_from_rows else ""
    return (
        f"{_count(len(results.rows), 'row')}{groups}. Metrics: {', '.join(results.metrics)}{chosen}. "
        "Scores are percentages, with 95% intervals."
    )


def verdicts(results: Results) -> list[str]:
    """What the first metric says: what is still wrong, which run is best, and whether tuning and the media help."""
    metric, best = results.metrics[0], results.ranking[0]
    rights = [results.is_right(best, row) for row in range(len(results.rows))]
    judged = _count(len(rights) - rights.count(None), "row")
    found = [f"{best.name} is still wrong on {rights.count(False):,} of {judged}, by {metric}."]
    higher = results.higher_is_better(metric)
    if lead := results.lead:
        found.append(f"Ranking by {metric}: {', '.join(run.name for run in results.ranking)}.")
        how = "better than" if lead.differs_from_zero else "within the noise of"
        found.append(f"{best.name} is {how} the next, {results.ranking[1].name}: {_points(lead, metric)}.")
        if best.path and not best.path.endswith(best.name):
            found.append(f"{best.name} is in {best.path}.")
    for run in results.ranking:
        if (other := results.baseline) and (change := results.scores(run, other).get(metric)):
            verdict = _difference(change, higher).verdict
            how = f"{verdict} than" if verdict else "within the noise of"
            found.append(f"{run.name} is {how} {other.name}: {_points(change, metric)}.")
        if run.control and (gain := results.scores(run, run.control).get(metric)):
            looks = _difference(gain, higher).verdict == "better"
            how = "uses the media: it is better" if looks else "may not use the media: it is not clearly better"
            found.append(f"{run.name} {how} than on blank media, {_points(gain, metric)}.")
        if run.comparison:
            found += _as_trained(run.comparison)
    return [*found, *map(_gated, results.changes)]


def _as_trained(compared: Comparison) -> list[str]:
    rows = _count(compared.rows, "row")
    facts = ["it does not count a prompt's tokens"]
    if compared.unlike is not None:
        facts = [f"{compared.unlike:,} of {rows} have a prompt of another length than in training"]
    facts.append(f"{compared.same_answers:,} of {compared.rows:,} answers are the checkpoint's")
    if compared.gap is not None:
        facts.append(f"the first token's log-probabilities differ by {compared.gap:.2g} in the median row")
    verdict = "serves what was trained"
    if compared.causes:
        verdict = "does NOT serve what was trained"
    elif (
        not compared.rows or compared.unlike is None or (compared.gap is None and compared.same_answers < compared.rows)
    ):
        verdict = "may or may not serve what was trained"
    return [f"The server {verdict}: {'; '.join(facts)}.", *(f"Likely cause: {cause}" for cause in compared.causes)]


def _gated(change: Change) -> str:
    fall = f"a fall of more than {100 * change.margin:g} points"
    findings = {
        "no worse": f"Passed: on {change.dataset}, {fall} is ruled out for {change.run}",
        "worse": f"Failed: on {change.dataset}, {change.run} is worse, and {fall} is not ruled out",
        "too few rows": f"Failed: {change.dataset} has too few rows to rule out {fall} for {change.run}",
    }
    figure = _points(change.difference, change.metric) if change.difference else "no row can be scored"
    return f"{findings[change.verdict]}: {figure}."


def cautions(results: Results) -> list[str]:
    """What makes the scores say less than they seem to."""
    found, total = [], len(results.rows)
    for run in results.runs:
        unscored = sum(not answer.is_scored for answer in run.answers)
        if failed := len(run.failures) - unscored:
            found.append(f"{run.name}: {failed:,} of {_count(total, 'row')} failed, and count as wrong.")
        if unscored:
            found.append(f"{run.name}: {unscored:,} of {_count(total, 'row')} have an answer that cannot be scored.")
        if cut := sum(answer.cut for answer in run.answers):
            found.append(f"{run.name}: {cut:,} of {total:,} replies were cut off. --max_new_tokens raises the limit.")
    scores = results.scores(results.ranking[0])
    for metric in results.metrics:
        if (rows := scores[metric].rows if metric in scores else 0) < total:
            found.append(f"{metric} applies to {rows:,} of the {_count(total, 'row')}.")
    for column in sorted({truth_column(row.record) or "" for row in results.rows} - {""}):
        found.append(f"The rows hold a model's replies, so the right answers are taken from their column {column}.")
    if len(set(results.draws)) < LEAST_DRAWS:
        found.append(f"An interval needs at least {LEAST_DRAWS} draws: different rows, about different media.")
    return found


def _points(difference: Score, metric: str) -> str:
    cell = Cell(difference, signed=True)
    return f"{cell.value} points of {metric} ({cell.interval})"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
