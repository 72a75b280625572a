"""Settles which metrics score which rows, before any model loads, and tallies the replies by them."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from swift_ext import metrics
from swift_ext.errors import RowError, SetupError
from swift_ext.metrics import choice, retrieval, selftest
from swift_ext.metrics.fields import reference_document
from swift_ext.metrics.tally import Tally
from swift_ext.score import searches
from swift_ext.score.answers import Answer

logger = logging.getLogger("swift_ext")

_NEEDS = {
    "iou": (lambda each: each.boxes, 'boxes, and no row\'s answer has one. Add "objects" and <bbox> tags.'),
    "point": (
        lambda each: each.targets,
        'points or boxes, and no row\'s answer has one. Add "objects" and <bbox> tags.',
    ),
    "json": (lambda each: reference_document(each.text) is not None, "answers that are JSON, and no row's is."),
    "call": (lambda each: each.calls, "rows that end in a tool call, and none does."),
}


class Judge:
    """The metrics of one command: those `given` to `--metric`, or else those that the first rows it sees call for."""

    def __init__(self, given: Sequence[str], embeds: bool) -> None:
        self.names = _named_metrics(given, embeds)
        self._chooses = not self.names

    def checked(self, expected: Sequence[Answer]) -> list[Answer]:
        """Return the rows' answers so far, with an error for each row on which a metric fails its self-test."""
        references = [answer.reference for answer in expected if answer.reference]
        if not references:
            raise SetupError(f"No row has an answer to compare with. The first: {expected[0].error}")
        self.names = self.names or choice.metrics_for(references)
        for name in _NEEDS.keys() & self.names:
            has, needed = _NEEDS[name]
            if not any(has(each) for reference in references for each in reference.each):
                raise SetupError(f"--metric {name} needs {needed}")
        warnings: list[RowError] = []
        answers = [self._checked(answer, warnings) for answer in expected]
        if not any(answer.reference for answer in answers):
            raise SetupError(f"No row can be scored. The first: {answers[0].error}")
        if warnings:
            logger.warning("%s Rows like it: %d.", warnings[0], len(warnings))
        return answers

    def _checked(self, answer: Answer, warnings: list[RowError]) -> Answer:
        if answer.reference is None or answer.error:
            return answer
        names = choice.suited(self.names, answer.reference) if self._chooses else self.names
        try:
            warnings += selftest.check_row(names, answer.reference)
        except RowError as error:
            return Answer(error=error)
        return replace(answer, passed_over=tuple(name for name in self.names if name not in names))

    def tallies(self, answers: Sequence[Answer]) -> dict[str, list[Tally]]:
        """For each metric, what each row adds to it."""
        if self.names == [retrieval.NAME]:
            return {retrieval.NAME: list(map(searches.tally, answers))}
        return {name: _tallies(name, answers) for name in self.names}


def _tallies(name: str, answers: Sequence[Answer]) -> list[Tally]:
    scored = {row: each for row, each in enumerate(answers) if each.is_scored and name not in each.passed_over}
    replies, references = [each.reply for each in scored.values()], [each.reference for each in scored.values()]
    found = dict(zip(scored, metrics.get(name).tallies(replies, references), strict=True))
    return [found.get(row, {}) for row in range(len(answers))]


def _named_metrics(given: Sequence[str], embeds: bool) -> list[str]:
    names = list(dict.fromkeys(name.strip() for each in given for name in each.split(",") if name.strip()))
    if embeds:
        if others := [name for name in names if name != retrieval.NAME]:
            raise SetupError(f"An embedder writes no replies for --metric {others[0]}. Use --metric {retrieval.NAME}.")
        return [retrieval.NAME]
    if retrieval.NAME in names:
        known = ", ".join(metrics.names())
        raise SetupError(f"--metric {retrieval.NAME} needs an embedding model. For replies: {known}.")
    return [metrics.get(name).name for name in names]
