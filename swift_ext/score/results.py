"""The scores of all runs, their differences and their ranking, as figures and as sentences."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

from swift_ext import media, metrics
from swift_ext.bridge.templates.references import find_media, notation_of
from swift_ext.data.entries import LONGEST_PATH, MediaEntry, as_list
from swift_ext.data.in_order import RowOrError
from swift_ext.errors import SOURCE_KEY, RowError, SetupError
from swift_ext.metrics import Score
from swift_ext.metrics.fields import WHOLE
from swift_ext.metrics.intervals import summarise
from swift_ext.metrics.objects import Notation
from swift_ext.metrics.replies import final_answer
from swift_ext.metrics.retrieval import NAME as RETRIEVAL
from swift_ext.metrics.tally import MAIN
from swift_ext.redaction import redact
from swift_ext.score.answers import Answer, Run
from swift_ext.score.gate import Change

Scores = dict[str, Score]
"""By metric. One that applies to none of the rows is left out."""
Split = dict[str, list[int]]
"""The rows that have each value of a column."""
Json = dict[str, object]

MEDIA_COLUMNS = ("images", "videos", "positive_images")
TEXT_COLUMNS = ("messages", "tools", "positive_messages")


def split_rows(rows: Sequence[RowOrError], column: str) -> Split:
    """The rows by their value in `column`, which at least one must have."""
    records = [{**(row.record.get(SOURCE_KEY) or {}), **row.record} for row in rows]
    if not any(column in record for record in records):
        known = sorted({name for record in records for name in record if not name.startswith("swift_ext_")})
        raise SetupError(f"No row has the column {column!r} for --by. They have: {', '.join(known)}.")
    split = defaultdict(list)
    for index, record in enumerate(records):
        value = record.get(column, "(none)")
        split[value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)].append(index)
    return dict(sorted(split.items()))


def _identity(run: Run, row: RowOrError, value: object) -> Hashable:
    """A file's content, so that copies and other spellings of its path are one. A URL is not fetched for this."""
    file = MediaEntry.of(value).file
    if isinstance(file, list):
        return tuple(_identity(run, row, each) for each in file)
    if isinstance(file, str) and file.lower().startswith(("http://", "https://")):
        return file
    try:
        return media.digest(find_media(run.template, row.record, value))
    except RowError:
        return repr(value)


@dataclass
class Results:
    rows: Sequence[RowOrError]
    runs: Sequence[Run]
    metrics: Sequence[str]
    """The first ranks the runs."""
    chosen_from_rows: bool
    splits: dict[str, Split]
    """By column."""
    datasets: Split = field(default_factory=dict)
    """The rows of each dataset."""
    margin: float | None = None
    """The largest fall from the baseline that `--no_worse_than` allows."""
    _summaries: dict[Hashable, Scores] = field(default_factory=dict)

    @cached_property
    def draws(self) -> list[Hashable]:
        """For each row, what it is about: its media, or else its text, so that repeated rows are one."""
        draws: list[Hashable] = []
        for index, row in enumerate(self.rows):
            values = [value for name in MEDIA_COLUMNS for value in as_list(row.record.get(name)) if value]
            if values:
                draws.append(frozenset(_identity(self.runs[0], row, value) for value in values))
            elif row.record:
                reference = self.runs[0].answers[index].reference
                draws.append(repr((reference and reference.answers, [row.record.get(name) for name in TEXT_COLUMNS])))
            else:
                draws.append(index)
        return draws

    @property
    def baseline(self) -> Run | None:
        return next((run for run in self.runs if run.role == "baseline"), None)

    def higher_is_better(self, metric: str) -> bool:
        return metric == RETRIEVAL or metrics.get(metric).higher_is_better

    def scores(self, run: Run, minus: Run | None = None, among: Sequence[int] | None = None) -> Scores:
        """The run's scores on the rows `among`, or on all. With `minus`, the paired differences from that run's."""
        among = among if among and len(among) < len(self.rows) else None
        key = (id(run), id(minus), among and tuple(among))
        if key not in self._summaries:
            rows = among or range(len(self.rows))
            found = {
                name: summarise(
                    [run.tallies[name][row] for row in rows],
                    [self.draws[row] for row in rows],
                    [minus.tallies[name][row] for row in rows] if minus else None,
                )
                for name in self.metrics
            }
            self._summaries[key] = {name: score for name, score in found.items() if score}
        return self._summaries[key]

    def row_value(self, run: Run, row: int, metric: str) -> float | None:
        """One row's own score. None where the metric does not apply to it."""
        tally = run.tallies[metric][row]
        if metric == "iou" and tally and not tally[MAIN].total:
            return metrics.get(metric).reward(tally)
        return tally[MAIN].amount / (tally[MAIN].total or 1) if tally else None

    def is_right(self, run: Run, row: int, name: str | None = None) -> bool | None:
        """Whether the row is wholly right by the metric `name`, or the first. None where that does not apply to it."""
        name, answer = name or self.metrics[0], run.answers[row]
        if not (tally := run.tallies[name][row]):
            return None
        if answer.error:
            return False
        if name == "json":
            return bool(tally[WHOLE].amount)
        if name == "iou":
            # No box overlaps wholly, so it is enough that each is found and none is spare.
            return all(tally[part].amount == tally[part].total for part in ("precision", "recall"))
        if answer.reference is None:
            return tally[MAIN].amount >= tally[MAIN].total
        metric = metrics.get(name)
        return (metric.reward(tally) or 0) >= metric.best(answer.reference) - 1e-9

    @cached_property
    def ranking(self) -> list[Run]:
        """The scored runs, best first by the first metric. Of equal ones, the earlier comes first."""
        first, sign = self.metrics[0], -1 if self.higher_is_better(self.metrics[0]) else 1
        scored = [run for run in self.runs if run.role in ("scored", "served")]
        return sorted(scored, key=lambda run: sign * score.value if (score := self.scores(run).get(first)) else 0)

    @property
    def lead(self) -> Score | None:
        """How far the best run is from the next, by the first metric."""
        return self.scores(self.ranking[0], self.ranking[1]).get(self.metrics[0]) if len(self.ranking) > 1 else None

    @cached_property
    def changes(self) -> list[Change]:
        """With a margin: how each run differs from the baseline on each dataset, by the first metric that applies."""
        changes: list[Change] = []
        if self.margin is None:
            return changes
        for run, (dataset, rows) in product(self.ranking, self.datasets.items()):
            differences = self.scores(run, self.baseline, rows) if rows else {}
            metric, difference = next(iter(differences.items()), (self.metrics[0], None))
            changes.append(Change(run.name, dataset, metric, difference, self.higher_is_better(metric), self.margin))
        return changes

    def as_json(self) -> Json:
        gate = {"no_worse_than": self.margin, "passed": all(each.passes for each in self.changes)}
        return {
            **(gate if self.changes else {}),
            "rows": len(self.rows),
            "metrics": list(self.metrics),
            "runs": [self._run_json(run) for run in self.runs],
            "ranking": [run.name for run in self.ranking],
            "best_within_noise": self.lead and not self.lead.differs_from_zero,
        }

    def _run_json(self, run: Run) -> Json:
        found: Json = {"name": run.name, "role": run.role, "path": run.path, "scores": _scores_json(self.scores(run))}
        if self.baseline and run in self.ranking:
            found["difference"] = _scores_json(self.scores(run, self.baseline), counts=False)
        found["datasets"] = {name: self._dataset_json(run, name) for name, rows in self.datasets.items() if rows}
        if run.role == "served":
            found["prompts_unlike_training"] = run.comparison and run.comparison.unlike
        if each := run.comparison:
            found.update(same_answers=each.same_answers, first_token_gap=each.gap, likely_causes=each.causes)
        if run.control:
            found["difference_from_blank"] = _scores_json(self.scores(run, run.control), counts=False)
        if self.splits:
            found["by"] = {
                column: {
                    value: {"rows": len(rows), "scores": _scores_json(self.scores(run, among=rows))}
                    for value, rows in split.items()
                }
                for column, split in self.splits.items()
            }
        failed = [{"row": str(each.origin), "cause": each.cause, "message": each.message} for each in run.failures]
        return {**found, "failed": failed, "replies": [self._row_json(run, row) for row in range(len(self.rows))]}

    def _dataset_json(self, run: Run, name: str) -> Json:
        rows = self.datasets[name]
        found: Json = {"rows": len(rows), "scores": _scores_json(self.scores(run, among=rows))}
        if self.baseline and run in self.ranking:
            found["difference"] = _scores_json(self.scores(run, self.baseline, rows), counts=False)
        for change in self.changes:
            if (change.run, change.dataset) == (run.name, name):
                found["verdict"] = change.verdict
        return found

    def _row_json(self, run: Run, row: int) -> Json:
        answer = run.answers[row]
        found: Json = {"row": str(self.rows[row].origin), "response": answer.reply}
        found["scores"] = {name: self.row_value(run, row, name) for name in self.metrics}
        if answer.cut:
            found["cut"] = True
        if RETRIEVAL in self.metrics:
            found["ranks"] = answer.places
            found["found"] = [_passage_json(*each) for each in answer.found]
        if "iou" in self.metrics:
            found["boxes"] = boxes_in_pixels(run, answer, self.rows[row])
        return found


def drawn_notation(run: Run, answer: Answer, row: RowOrError) -> Notation | None:
    """What takes the reply's boxes to the pixels of the stored images. None if those cannot be read."""
    if answer.reference and answer.reference.notation.sizes:
        return answer.reference.notation
    try:
        return notation_of(run.template, row.record)
    except RowError:
        return None


def boxes_in_pixels(run: Run, answer: Answer, row: RowOrError) -> list[Json]:
    """The reply's boxes on the stored images. One that matches no true box is taken to be on the first image."""
    matches = answer.reference.match(final_answer(answer.reply)) if answer.reference and answer.reply else []
    notation = drawn_notation(run, answer, row) if matches else None
    boxes: list[Json] = []
    for match in matches:
        image = match.box.image
        pixels = notation.pixels(match.box.corners, image) if notation and notation.sizes else None
        place = {"image": image, "bbox": pixels and [round(value, 2) for value in pixels]}
        boxes.append({"name": match.box.name, **place, "iou": match.overlap})
    return boxes


def _passage_json(passage: RowOrError, similarity: float) -> Json:
    text = " ".join(str(message["content"]) for message in passage.record["messages"]).replace("<image>", "").strip()
    images = []
    for entry in map(MediaEntry.of, as_list(passage.record.get("images"))):
        name = redact(entry.name[:LONGEST_PATH]) if isinstance(entry.name, str) else None
        page = entry.file.get("page") if isinstance(entry.file, dict) else None
        images.append({"path": name, "page": page} if page else name)
    return {"row": passage.origin and str(passage.origin), "text": text, "images": images, "similarity": similarity}


def _scores_json(scores: Scores, counts: bool = True) -> Json:
    return {name: _score_json(score, counts) for name, score in scores.items()}


def _score_json(score: Score, counts: bool) -> Json:
    low, high = (score.low, score.high) if score.has_enough_draws else (None, None)
    found: Json = {"value": score.value, "low": low, "high": high}
    if counts:
        found.update(amount=score.amount, total=score.total)
    return {**found, "parts": _scores_json(score.parts, counts)} if score.parts else found
