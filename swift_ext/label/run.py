"""From the command's options to its table."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

from tqdm import tqdm

from swift_ext.bridge.serving.batches import Output
from swift_ext.bridge.serving.checkpoints import CheckpointSettings, SharedModel
from swift_ext.bridge.serving.scored_rows import load_rows
from swift_ext.bridge.templates.question import Question
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data.in_order import RowOrError
from swift_ext.data.records import Record
from swift_ext.errors import RowError, SetupError
from swift_ext.job import Job
from swift_ext.label import calibrating
from swift_ext.label.lines import LineWriter
from swift_ext.label.options import LabelOptions
from swift_ext.label.table import Table
from swift_ext.metrics.threshold import Calibration
from swift_ext.score.asking import Asking, say_resuming
from swift_ext.score.folders import one_checkpoint
from swift_ext.score.judging import Judge
from swift_ext.score.piles import holds_media, pile_of
from swift_ext.score.replies import Questions

MOST_REPLY_TOKENS = 1024
"""Unless the user gives a limit, or the rows to calibrate on have longer answers."""
BATCHES_IN_A_ROUND = 4
"""The rows that are planned at a time, among which those about one file find each other."""
MOST_SHOWN = 30


@dataclass
class Labelling:
    """The table, and what is to be said of it."""

    checkpoint: str
    template: MediaTemplate
    calibration: Calibration | None
    table: Table = field(default_factory=Table)
    lines: int = 0
    failed: int = 0
    to_review: int = 0
    _least_sure: list[tuple[float, int, RowOrError, Record]] = field(default_factory=list)

    def add(self, row: RowOrError, line: Record) -> None:
        """Take a line, and mark it for review if it needs one."""
        confidence = line["confidence"]
        line["review"] = ""
        if self.calibration:
            needs_review = confidence is None or self.calibration.needs_review(confidence)
            line["review"] = "yes" if needs_review else "no"
            self.to_review += needs_review
        self.table.add(line)
        self.lines += 1
        self.failed += confidence is None
        if confidence is not None:
            keep = heapq.heappush if len(self._least_sure) < MOST_SHOWN else heapq.heappushpop
            keep(self._least_sure, (-confidence, -self.lines, row, line))

    @property
    def least_sure(self) -> list[tuple[RowOrError, Record]]:
        return [(row, line) for _, _, row, line in sorted(self._least_sure, reverse=True)]

    def failures(self, most: int) -> list[Record]:
        """The first lines that have an error."""
        return list(islice(self.table, min(most, self.failed)))


def label(job: Job, options: LabelOptions) -> Labelling:
    """Answer every row of the pile. `job`, from `read_scoring_job`, holds the flags of `swift infer`."""
    for source in options.sources:
        if holds_media(source) and not options.question:
            raise SetupError(f"Say what to ask about each file of {source}, with --question.")
        if not holds_media(source) and options.question:
            raise SetupError(f"{source} is no folder. Rows ask their own questions, so they take no --question.")
    member = CheckpointSettings(one_checkpoint(options.adapters, options.model, best=True), job.words)
    if member.job.embeds:
        raise SetupError(f"{member.trained_in} is an embedder, and `swift-ext label` needs replies.")
    job = replace(job, settings=member.job.settings, variables=member.job.variables)
    with job.settings.in_force():
        piles = [pile_of(job, source, options.question) for source in options.sources]
        asking, calibration = _calibrate(job, member, options)
        template = asking.shared.template
        result = Labelling(member.trained_in, template, calibration)
        folder = Path(options.output).expanduser().absolute().parent
        writer = LineWriter(template, folder, options.form.choices if options.form else ())
        answered = _answered(asking, member, chain(*piles), max(1, len(options.question)))
        for row, output in tqdm(answered, "Labelling", sum(map(len, piles)), unit="row", dynamic_ncols=True):
            result.add(row, writer.line(row, output))
    if asking.kept:
        say_resuming(asking.kept, result.lines)
    return result


def _calibrate(job: Job, member: CheckpointSettings, options: LabelOptions) -> tuple[Asking, Calibration | None]:
    """How the pile is to be asked, and what comes of asking the rows of `--calibrate` in just that way."""
    shared = SharedModel([member])

    def asking_for(most_tokens: int) -> Asking:
        request = shared.request(max(MOST_REPLY_TOKENS, most_tokens), options.form, with_confidence=True)
        return Asking(shared, request, options.max_batch_size, options.fresh)

    if options.accuracy is None:
        return asking_for(0), None
    calibrating.warn_if_trained_on(member, options.calibrate)
    judge = Judge([options.metric] if options.metric else [], False)
    rows = calibrating.rows_like_the_pile(load_rows(job, options.calibrate), options.question)
    task = Questions(rows, shared.template, judge)
    asking = asking_for(task.most_tokens())
    outputs = asking.ask({member: task.prompts(False)})[member]
    asking.kept = 0
    return asking, calibrating.calibration_of(task, outputs, judge, options.accuracy)


def _answered(
    asking: Asking, member: CheckpointSettings, rows: Iterator[RowOrError], rows_for_a_file: int
) -> Iterator[tuple[RowOrError, Output | RowError]]:
    size = rows_for_a_file * max(1, BATCHES_IN_A_ROUND * asking.batch_size // rows_for_a_file)
    while some := list(islice(rows, size)):
        planned = _planned(asking.shared.template, some)
        outputs = asking.ask({member: [each for each in planned if isinstance(each, Question)]}, quiet=True)[member]
        for row, each in zip(some, planned, strict=True):
            yield row, each if isinstance(each, RowError) else outputs[each.key]


def _planned(template: MediaTemplate, rows: Sequence[RowOrError]) -> list[Question | RowError]:
    planned: list[Question | RowError] = []
    for row in rows:
        try:
            planned.append(row.error or Question.of(template, row.record))
        except RowError as error:
            planned.append(error)
    return planned
