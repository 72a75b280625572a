"""Sample rows as the model sees them: their media, and their text with its loss weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, groupby
from random import Random

from transformers import PreTrainedTokenizerBase

from swift_ext.bridge.checking import TrainingData
from swift_ext.bridge.templates.encoded import row_plan, sequences
from swift_ext.check.measure import MeasuredRow
from swift_ext.check.pictures import figure
from swift_ext.check.problems import Problem
from swift_ext.data.records import Record
from swift_ext.errors import Origin, RowError
from swift_ext.geometry.plan import IGNORE, MediaPlan, RowPlan
from swift_ext.report.pictures import Figure, Outline

SAMPLES = 6
WARNED_SAMPLES = 3
"""Of each cause."""
MOST_FIGURES = 8
MOST_CHARACTERS = 4000


@dataclass(frozen=True)
class TextRun:
    """Text with one loss weight. Without a weight it is a remark, such as where an image stands."""

    text: str
    weight: float | None = None

    @property
    def kind(self) -> str:
        """Its class in the page's style sheet."""
        if not self.weight:
            return "none"
        if self.weight == 1:
            return "full"
        return "light" if self.weight < 1 else "heavy"


@dataclass(frozen=True)
class ShownSequence:
    name: str
    figures: list[Figure]
    not_shown: int
    """How many more images and clips it has."""
    pieces: list[TextRun]


@dataclass(frozen=True)
class ShownRow:
    row: MeasuredRow
    warnings: list[Problem]
    sequences: list[ShownSequence]
    error: RowError | None = None


def choose(rows: Sequence[MeasuredRow], problems: Sequence[Problem]) -> list[tuple[MeasuredRow, list[Problem]]]:
    """The rows to show, each with its warnings: some for every cause, and then `SAMPLES` that stand for the rest."""
    usable = sorted((row for row in rows if row.lengths), key=lambda row: (row.origin.file, row.origin.line))
    by_origin = {row.origin: row for row in usable}
    warnings: dict[Origin, list[Problem]] = defaultdict(list)
    warned: dict[str, list[MeasuredRow]] = defaultdict(list)
    for problem in problems:
        if (origin := Origin(problem.file, problem.line)) in by_origin:
            warnings[origin].append(problem)
            warned[problem.cause].append(by_origin[origin])
    random = Random(0)
    wanted = [row for each in warned.values() for row in random.sample(each, min(len(each), WARNED_SAMPLES))]
    distinct = {(row.split, row.index): row for row in (*wanted, *_typical(usable, random))}
    return [(row, warnings[row.origin]) for row in distinct.values()]


def _typical(rows: Sequence[MeasuredRow], random: Random) -> list[MeasuredRow]:
    """A row of each split and of each kind, the longest, and others drawn from all."""
    shuffled = random.sample(rows, len(rows))
    splits = {row.split: row for row in shuffled}
    kinds = {(row.has_boxes, row.video_tokens > 0, row.image_tokens > 0): row for row in shuffled}
    longest = [max(rows, key=lambda row: max(row.lengths))] if rows else []
    wanted = [*splits.values(), *(kinds[kind] for kind in sorted(kinds, reverse=True)), *longest, *shuffled[:SAMPLES]]
    chosen = list({(row.split, row.index): row for row in wanted}.values())[:SAMPLES]
    return sorted(chosen, key=lambda row: (row.split, row.origin.file, row.origin.line))


def show(data: TrainingData, row: MeasuredRow, warnings: list[Problem]) -> ShownRow:
    """Decode the row. A fault that its headers did not show is shown too."""
    given = data.splits[row.split][row.index]
    try:
        parts = sequences(data.template.plan(given, return_length=True))
        return ShownRow(row, warnings, [_sequence(data, name, row_plan(sequence), given) for name, sequence in parts])
    except RowError as error:
        return ShownRow(row, warnings, [], error)


def _sequence(data: TrainingData, name: str, plan: RowPlan, given: Record) -> ShownSequence:
    images = [span for span in plan.spans if span.media.kind == "image"]
    objects = _objects_of(name, given)
    figures = []
    for span in plan.spans[:MOST_FIGURES]:
        outlines = []
        if objects and span in images:
            outlines = _boxes(objects, images.index(span), span.media)
        figures.append(figure(data.template.preparer, span.media, outlines))
    return ShownSequence(name, figures, len(plan.spans) - len(figures), list(_pieces(data.template.tokenizer, plan)))


def _objects_of(sequence: str, given: Record) -> Record | None:
    """The boxes that belong to one of a row's sequences."""
    if sequence in ("positive", "negative"):
        return None
    if sequence == "rejected" and given.get("rejected_messages"):
        return given.get("rejected_objects")
    return given.get("objects")


def _boxes(objects: Record, image: int, plan: MediaPlan) -> list[Outline]:
    """The boxes on one of the row's images, with corners from 0 to 1."""
    boxes = objects.get("bbox") or []
    names = objects.get("ref") or []
    image_ids = objects.get("image_id") or []
    extent = (1, 1) if objects.get("bbox_type") == "norm1" else plan.original
    outlines = []
    for number, box in enumerate(boxes):
        its_image = image_ids[number] if number < len(image_ids) else 0
        if its_image == image:
            corners = tuple(value / side for value, side in zip(box, cycle(extent)))
            label = str(names[number]) if len(names) == len(boxes) else f"box {number + 1}"
            outlines.append(Outline(corners, label))
    return outlines


def _pieces(tokenizer: PreTrainedTokenizerBase, plan: RowPlan) -> Iterator[TextRun]:
    def weight(index: int) -> float:
        if not plan.labels or not index or plan.labels[index] == IGNORE:
            return 0.0
        return plan.weights[index] if plan.weights else 1.0

    done = 0
    for span in [*plan.spans, None]:
        for value, indices in groupby(range(done, span.start if span else len(plan)), weight):
            text = tokenizer.decode([plan.ids[index] for index in indices], clean_up_tokenization_spaces=False)
            yield TextRun(text[:MOST_CHARACTERS], value)
            if len(text) > MOST_CHARACTERS:
                yield TextRun(f"{len(text) - MOST_CHARACTERS:,} more characters")
        if span:
            yield TextRun(f"{span.media.kind}, {span.length:,} tokens")
            done = span.end
