"""Metrics of plain text. Where a row has several right answers, the nearest counts."""

from __future__ import annotations

import math
from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein

from swift_ext.metrics.tally import Share

ANLS_THRESHOLD = 0.5
RELAXED_TOLERANCE = 0.05


def exact(reply: str, answers: Sequence[str]) -> float:
    """1 if the reply equals an answer."""
    return float(reply in answers)


def anls(reply: str, answers: Sequence[str]) -> float:
    """Normalised Levenshtein similarity, blind to case and spacing. Below a half it is 0."""
    similarity = max(Levenshtein.normalized_similarity(reply, answer, processor=_plain) for answer in answers)
    return similarity if similarity >= ANLS_THRESHOLD else 0.0


def relaxed(reply: str, answers: Sequence[str]) -> float:
    """ChartQA's accuracy: 1 for a number within 5% of an answer, or for the same text in any case."""
    given = as_number(reply)
    for answer in answers:
        wanted = as_number(answer)
        if given is None or wanted is None:
            right = reply.lower() == answer.lower()
        elif wanted == 0:
            right = given == 0
        else:
            right = abs(given - wanted) / abs(wanted) <= RELAXED_TOLERANCE
        if right:
            return 1.0
    return 0.0


def as_number(text: str) -> float | None:
    """Return the number that `text` is, with `25%` as 0.25. None if it is none."""
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        return None
    if not math.isfinite(number):
        return None
    return number / 100 if text.endswith("%") else number


def cer(reply: str, answers: Sequence[str]) -> Share:
    """Character edits, out of the answer's characters."""
    return _fewest_edits(reply, answers)


def wer(reply: str, answers: Sequence[str]) -> Share:
    """Word edits, out of the answer's words."""
    return _fewest_edits(reply.split(), [answer.split() for answer in answers])


def _plain(text: str) -> str:
    return " ".join(text.lower().split())


def _fewest_edits(reply: Sequence[str], answers: Sequence[Sequence[str]]) -> Share:
    shares = (Share(Levenshtein.distance(reply, answer), len(answer)) for answer in answers)
    return min(shares, key=lambda share: share.amount / max(share.total, 1))
