"""Metrics of plain text. Where a row has several right answers, the nearest counts."""

from __future__ import annotations

import re
from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein

from swift_ext.metrics.tally import Share

ANLS_THRESHOLD = 0.5


def final_answer(reply: str) -> str:
    """A reply without its reasoning: what follows a `<think>` block, or what an `<answer>` block there holds."""
    text = re.sub(r"\A\s*<analysis>.*?</analysis>", "", reply, flags=re.DOTALL).split("</think>", 1)[-1].strip()
    if text.startswith("<think>"):
        return ""
    answer = re.fullmatch(r"<answer>(.*)</answer>", text, re.DOTALL)
    return answer[1].strip() if answer else text


def exact(reply: str, answers: Sequence[str]) -> float:
    """1 if the reply equals an answer."""
    return float(reply in answers)


def anls(reply: str, answers: Sequence[str]) -> float:
    """Normalised Levenshtein similarity, blind to case and spacing. It is 0 once half the characters differ."""
    distance = min(Levenshtein.normalized_distance(reply, answer, processor=_plain) for answer in answers)
    return 1 - distance if distance < ANLS_THRESHOLD else 0.0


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
