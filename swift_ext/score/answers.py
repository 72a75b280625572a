"""What one model, or one file of replies, gave for each row."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

from swift_ext.bridge.templates.references import scored_reference
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data.entries import as_list
from swift_ext.data.form import check_form
from swift_ext.data.in_order import RowOrError
from swift_ext.errors import RowError
from swift_ext.metrics.lengths import check_reply
from swift_ext.metrics.objects import THOUSANDTHS, Notation
from swift_ext.metrics.reference import Reference
from swift_ext.metrics.replies import without_reasoning
from swift_ext.metrics.selftest import UNSCORABLE
from swift_ext.metrics.tally import Tally


@dataclass(frozen=True)
class Answer:
    """A reply with what it should have been, or the reason why there is none."""

    reference: Reference | None = None
    reply: str | None = None
    error: RowError | None = None
    cut: bool = False
    """Whether the limit on new tokens ended the reply."""
    passed_over: tuple[str, ...] = ()
    """The metrics that were chosen for other kinds of row."""
    places: tuple[int, ...] = ()
    """For an embedder: where the row's own passages rank, from 1."""
    found: tuple[tuple[RowOrError, float], ...] = ()
    """For an embedder: the passages that rank first, each with its similarity."""

    @property
    def is_scored(self) -> bool:
        """A row that fails counts as wrong, unless the fault is that a metric cannot use its reference."""
        return self.error is None or self.error.cause not in (UNSCORABLE, "reference_too_long")

    def replied(self, reply: str, row: RowOrError, cut: bool = False) -> Answer:
        """This answer with a reply, or with a fault if that is too long to compare."""
        try:
            check_reply(without_reasoning(reply))
        except RowError as error:
            return self.failed(error, row)
        return replace(self, reply=reply, cut=cut)

    def failed(self, error: RowError, row: RowOrError) -> Answer:
        """This answer with a fault. An image's error is shared by its rows, so each gets its own copy."""
        return replace(self, reply=None, error=error.at(row.origin))


@dataclass(frozen=True)
class Comparison:
    """A server's replies beside those of the checkpoint that it should be serving."""

    rows: int
    """How many rows both have answered."""
    unlike: int | None
    """Of those, how many prompts have another length. None if the server does not count its tokens."""
    same_answers: int
    gap: float | None
    """For the median row, the largest difference in log-probability among the likeliest first tokens."""
    causes: tuple[str, ...]


@dataclass(eq=False)
class Run:
    """One column of the results."""

    name: str
    answers: list[Answer]
    role: Literal["scored", "baseline", "control", "served"] = "scored"
    template: MediaTemplate | None = None
    path: str | None = None
    """The checkpoint's folder, or the file of replies."""
    control: Run | None = None
    """The same model on blank media."""
    comparison: Comparison | None = None
    """For a server that was scored beside the checkpoint that it should serve."""
    tallies: dict[str, list[Tally]] = field(default_factory=dict)
    """For each metric, what each row adds to it."""

    @property
    def failures(self) -> list[RowError]:
        return [answer.error for answer in self.answers if answer.error]


def expected(row: RowOrError, template: MediaTemplate | None) -> Answer:
    """The row's answer so far: only its reference, in the notation of `template`."""
    if row.error:
        return Answer(error=row.error)
    try:
        return Answer(scored_reference(template, row.record))
    except RowError as error:
        return Answer(_for_counting(row.record)).failed(error, row)


def _for_counting(record: dict[str, object]) -> Reference | None:
    """A row whose image is missing still has a number of boxes, all of which count as missed."""
    try:
        check_form(record)
        return Reference.of(record, Notation([THOUSANDTHS] * len(as_list(record.get("images")))), reply_first=True)
    except RowError:
        return None
