"""Answers rows whose truth is known, as the pile will be answered, and chooses the threshold from them."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from swift_ext.bridge.serving.batches import Output
from swift_ext.bridge.serving.checkpoints import CheckpointSettings
from swift_ext.data.in_order import RowOrError
from swift_ext.errors import SetupError
from swift_ext.json_files import optional_json
from swift_ext.label.confidence import confidence_of
from swift_ext.metrics.reference import split_reply
from swift_ext.metrics.threshold import Calibration, calibrate
from swift_ext.score.answers import Run
from swift_ext.score.asking import Outputs
from swift_ext.score.cards import question_of
from swift_ext.score.judging import Judge
from swift_ext.score.replies import Questions
from swift_ext.score.results import Results

logger = logging.getLogger("swift_ext")

MOST_NAMED = 5


def rows_like_the_pile(rows: Sequence[RowOrError], questions: Sequence[str]) -> list[RowOrError]:
    """The rows that ask one of `questions`. A promise from other questions would not hold for these."""
    if not questions:
        return list(rows)
    wanted = {_plain(question): question for question in questions}
    alike = [row for row in rows if row.error or _plain(question_of(row)) in wanted]
    lacking = wanted.keys() - {_plain(question_of(row)) for row in alike}
    others = {_plain(question_of(row)) for row in rows if not row.error}
    if lacking and len(questions) == len(others) == 1:
        logger.warning("The rows to calibrate on ask %r. They are asked --question in its place.", min(others))
        return [row if row.error else _asking(row, questions[0]) for row in rows]
    if lacking:
        raise SetupError(
            f"No row of --calibrate asks {wanted[min(lacking)]!r}, so nothing can be promised for it. "
            f"Word --question as the rows do, such as {min(others, default='')!r}."
        )
    if len(alike) < len(rows):
        logger.warning("%d rows of --calibrate ask other questions, and are not used.", len(rows) - len(alike))
    return alike


def _plain(question: str) -> str:
    return re.sub("<image>|<video>", "", question).strip()


def _asking(row: RowOrError, question: str) -> RowOrError:
    prompt, reply = split_reply(row.record["messages"])
    return replace(
        row, record={**row.record, "messages": [*prompt[:-1], {"role": "user", "content": question}, *reply]}
    )


def warn_if_trained_on(member: CheckpointSettings, datasets: Sequence[str]) -> None:
    trained = optional_json(Path(member.trained_in, "args.json")).get("dataset") or ()
    for name in datasets:
        if os.path.realpath(name) in map(os.path.realpath, trained):
            logger.warning("The model was trained on %s, so the promise will not hold on new files.", name)


def calibration_of(task: Questions, outputs: Outputs, judge: Judge, accuracy: float) -> Calibration:
    """A row that fails or is cut short is left out, as in the pile it would be reviewed whatever its confidence."""
    run = Run("", task.answers(outputs, False), template=task.template)
    run.tallies = judge.tallies(run.answers)
    results = Results(task.rows, [run], judge.names, False, {})
    confidences, rights, draws = [], [], []
    for index, answer in enumerate(run.answers):
        question = task.question(index)
        if answer.error or answer.cut or question is None or not isinstance(output := outputs[question.key], Output):
            continue
        applying = [name for name in judge.names if run.tallies[name][index]]
        confidences.append(float(np.nan_to_num(confidence_of(output))))
        rights.append(bool(results.is_right(run, index, applying[0] if applying else None)))
        draws.append(results.draws[index])
    for error in run.failures[:MOST_NAMED]:
        logger.warning("Not calibrated on: %s", error)
    if left_out := len(task.rows) - len(draws):
        logger.warning("%d rows of --calibrate failed or were cut short, and are not used.", left_out)
    return calibrate(confidences, rights, draws, accuracy)
