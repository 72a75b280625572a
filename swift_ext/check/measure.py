"""Plans each row with training's own template, in parallel. Only counts and problems are kept, never media."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial

from swift_ext import media
from swift_ext.bridge.checking import TrainingData
from swift_ext.bridge.datasets.rewards import SelfTest
from swift_ext.bridge.templates.encoded import row_plan, sequences
from swift_ext.check.labels import Label
from swift_ext.check.problems import Problem, resizing
from swift_ext.data.records import Record
from swift_ext.errors import Origin, RowError
from swift_ext.families.spec import Preparer, media_key
from swift_ext.geometry.load import RowSize
from swift_ext.geometry.plan import MediaPlan, RowPlan
from swift_ext.job import Job
from swift_ext.media.files import fingerprint
from swift_ext.modeling.devices import usable_cores
from swift_ext.runner.prefixes import Tokens, TokensFile
from swift_ext.runner.survey import map_rows
from swift_ext.runner.template import Example

MOST_WORKERS = 32
NO_ORIGIN = Origin("", 0)
"""Of a row from a cache that ms-swift made. It is named by its split and its index."""


@dataclass(slots=True)
class MeasuredRow:
    """What one row comes to. One that cannot be trained on has no `lengths`."""

    split: str
    origin: Origin
    index: int = 0
    lengths: tuple[int, ...] = ()
    """A preference or embedding row has several sequences, and a split one several pieces."""
    sizes: tuple[RowSize, ...] = ()
    """One for each piece."""
    image_tokens: int = 0
    video_tokens: int = 0
    supervised: int = 0
    has_system: bool = False
    has_boxes: bool = False
    label: Label | None = None
    problems: list[Problem] = field(default_factory=list)


@dataclass(frozen=True)
class _Report:
    """What a worker sends back for a usable row. It does not know the row's index."""

    row: MeasuredRow
    starts: list[Tokens]
    """What each piece could share with other rows."""
    warnings: list[RowError]


def training_sizes(rows: Sequence[MeasuredRow]) -> list[RowSize]:
    """The size of each thing that is trained on, in the order of the starts."""
    return [size for row in rows if row.split == "training" for size in row.sizes]


def _quick_digest(source: media.Source) -> str:
    """Like `media.digest`, without reading all of the file."""
    return f"{fingerprint(source)} {source.start} {source.end} {source.page}"


def measure_all(data: TrainingData, decode: bool, workers: int | None) -> tuple[list[MeasuredRow], TokensFile]:
    """The rows of each split in order, and the starts of the usable training rows."""
    measured: list[MeasuredRow] = []
    starts = TokensFile()
    with _without_collecting_old_objects():
        for split, rows in data.splits.items():
            processes = max(1, min(workers or min(usable_cores(), MOST_WORKERS), len(rows)))
            # A forked worker need not import ms-swift and the plugins again.
            for index, outcome in map_rows(rows, partial(_measure, data, split, decode), processes, "fork"):
                measured.append(_numbered(outcome, split, index))
                if isinstance(outcome, _Report):
                    for start in outcome.starts:
                        starts.append(start)
    return measured, starts


def _numbered(outcome: _Report | RowError, split: str, index: int) -> MeasuredRow:
    by_index = Origin(split, index + 1)
    if isinstance(outcome, RowError):
        problem = Problem.of(outcome, "error", by_index)
        return MeasuredRow(split, outcome.origin or by_index, index, problems=[problem])
    origin = by_index if outcome.row.origin == NO_ORIGIN else outcome.row.origin
    problems = [Problem.of(warning, "warning", origin) for warning in outcome.warnings]
    return replace(outcome.row, origin=origin, index=index, problems=problems)


@contextmanager
def _without_collecting_old_objects() -> Iterator[None]:
    """Otherwise each full collection walks every imported module, and makes a worker copy their memory."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _measure(data: TrainingData, split: str, decode: bool, given: Record) -> _Report:
    """Raises a `RowError` if the row cannot be trained on."""
    row = MeasuredRow(split, Origin.of(given) or NO_ORIGIN)
    starts = []
    with data.job.settings.in_force(), media.collect_warnings() as media_warnings, data.template.adding_origin(given):
        examples = data.template.examples(given)
        plans = [plan for example in examples for plan in example.sequences]
        distinct_media = list(dict.fromkeys(span.media for plan in plans for span in plan.spans))
        if decode:
            _decode(data.template.preparer, distinct_media)
        warnings = [*_text_warnings(data.job, examples), *_media_warnings(data.template.preparer, distinct_media)]
        if split == "validation" and data.job.method == "supervised":
            # GRPO's template has already tested its row with the rewards.
            warnings += SelfTest.of(data.job).check(data.template, given)[1]

        quick_digest = cache(_quick_digest)
        if data.job.teaches_replies and split == "training":
            # Packs depend on the order of the media's hashes, so a job that shares needs training's own.
            identify = media_key if data.options.sharing > 1 else partial(media_key, digest=quick_digest)
            starts = [Tokens.of(plan, identify).shareable() for plan in plans]
        files = [quick_digest(source) for plan in distinct_media for source in plan.sources]
        row.label = Label.of(given, files, teaches_reply=data.job.teaches_replies)

    row.sizes = tuple(example.size for example in examples)
    row.lengths = tuple(map(len, plans))
    row.image_tokens = _media_tokens(plans, "image")
    row.video_tokens = _media_tokens(plans, "video")
    row.supervised = sum(plan.supervised for plan in plans)
    row.has_system = any(message["role"] == "system" for message in given["messages"][:1])
    row.has_boxes = bool(given.get("objects"))
    return _Report(row, starts, [*warnings, *media_warnings])


def _media_tokens(plans: Sequence[RowPlan], kind: str) -> int:
    return sum(span.length for plan in plans for span in plan.spans if span.media.kind == kind)


def _decode(preparer: Preparer, plans: Sequence[MediaPlan]) -> None:
    for plan in plans:
        for _ in preparer.frames(plan):
            pass


def _media_warnings(preparer: Preparer, plans: Sequence[MediaPlan]) -> Iterator[RowError]:
    for plan in plans:
        if warning := resizing(plan, preparer.limits):
            yield warning


def _text_warnings(job: Job, examples: Sequence[Example]) -> Iterator[RowError]:
    """The template's own notes, and each sequence that it has cut short."""
    for example in examples:
        for part, sequence in sequences(example.item):
            yield from sequence.get("notes") or ()
            if example.truncated and sequence.get("cut_from"):
                change = f"from {sequence['cut_from']} tokens to {len(row_plan(sequence))}"
                detail = f"--truncation_strategy {job.truncation} cuts the {part or 'row'} {change}."
                yield RowError("truncated", detail, "Raise --max_length to keep it whole.")
