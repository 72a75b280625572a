"""The report: the first suspects, each with its media, its label, the model's answer and the surprising tokens."""

from __future__ import annotations

import math
from dataclasses import dataclass

from swift_ext.audit.evidence import Evidence
from swift_ext.audit.ranking import Suspect
from swift_ext.audit.run import Audit
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.metrics.reference import reply_text, split_reply
from swift_ext.redaction import redact
from swift_ext.report import render_page
from swift_ext.report.pictures import Figure
from swift_ext.score import cards

MOST_FAILURES = 500
SURPRISING = math.log(2)
"""The loss of a token that the model thinks less likely than not."""


@dataclass(frozen=True)
class Card:
    origin: str
    suspect: Suspect
    figures: list[Figure]
    question: str
    label: str
    evidence: Evidence


def render(result: Audit) -> str:
    """The page, as HTML."""
    shown = [_card(*each, result.template) for each in zip(result.suspects, result.evidence, strict=False)]
    failures = [redact(str(error)) for error in result.failures[:MOST_FAILURES]]
    return render_page("audit.html", result=result, cards=shown, failures=failures, surprising=SURPRISING)


def _card(suspect: Suspect, evidence: Evidence, template: MediaTemplate | None) -> Card:
    row, reference = evidence.row, evidence.answer.reference
    if row.record.get("objects") and reference:
        # Its boxes are written out, as the model writes them.
        label = reference.answers[0]
    else:
        label = reply_text(split_reply(row.record.get("messages") or [])[1])
    figures = list(cards.figures_of(template, row, []))
    return Card(redact(str(suspect.origin)), suspect, figures, cards.question_of(row), label, evidence)
