"""Chooses metrics from what the rows' answers mean, for a user who names none."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from swift_ext.metrics.documents import Json
from swift_ext.metrics.fields import fields_of, reference_document
from swift_ext.metrics.places import NAME_KEYS, NAMES_KEYS, NUMBER, PLACE_KEY
from swift_ext.metrics.reference import Reference, split_reply
from swift_ext.metrics.text import as_number

SHORT_ANSWER = 40
"""Characters. Up to this median length an answer is right or wrong, and beyond it partly right."""
LEAST_VOTES = 5
NUMERIC_SHARE = 0.4
"""From this share of numbers among the answers, the rows are scored as ChartQA's are."""

_MARKED = re.compile(r"<\|(box|point)_start\|>|<(b?box|points?)[> ]")
_ASKS_WHERE = re.compile(
    r"\b(where|locat|detect|ground|b?box|bounding|click|tap\b|point (to|at)|coordinates)|框|位置|坐标", re.IGNORECASE
)
_SERIES = re.compile(r"\b(values?|data|series|numbers|counts|scores|years|chart|graph|plot|table)\b", re.IGNORECASE)
_CHART = re.compile(r"\b(chart|graph|plot|bar|axis)", re.IGNORECASE)


def metrics_for(references: Sequence[Reference]) -> list[str]:
    """Return the metrics that suit the references, with those for the commonest kind of row first."""
    kinds = defaultdict(list)
    for reference in references:
        for kind in _kinds(reference):
            kinds[kind].append(reference)
    if "iou" in kinds or "point" in kinds:
        # "There is no dog" is a row about boxes too.
        texts = [each for each in kinds.pop("text", []) if not each.nothing_to_find]
        if texts:
            kinds["text"] = texts
    names = []
    for kind in sorted(kinds, key=lambda kind: -len(kinds[kind])):
        names += _for_text(kinds[kind], len(references)) if kind == "text" else [kind]
    return names


def suited(chosen: Sequence[str], reference: Reference) -> list[str]:
    """Return those of the `chosen` metrics that this row calls for. Four numbers need not be a box."""
    if reference.nothing_to_find:
        return list(chosen)
    kinds = _kinds(reference)
    return [name for name in chosen if name not in ("iou", "point") or name in kinds]


def _kinds(reference: Reference) -> list[str]:
    if reference.calls:
        return ["call"]
    document = reference_document(reference.text, within_prose=False)
    other = "text" if document is None else "json"
    if not (reference.boxes or reference.points):
        return ["text" if reference.nothing_to_find and not document else other]
    kind, question = "iou" if reference.boxes else "point", _question(reference)
    keys = {key for path in fields_of(document) for key in path if isinstance(key, str)}
    is_marked = any(each.taught for each in (*reference.boxes, *reference.points)) or _MARKED.search(reference.text)
    if (
        is_marked
        or any(map(PLACE_KEY.search, keys))
        or (_ASKS_WHERE.search(question) and not _SERIES.search(str(keys)))
    ):
        return ["json", kind] if _has_other_fields(document) else [kind]
    if kind == "point" or _SERIES.search(f"{question} {keys}") or not _could_be_boxes(reference):
        return [other]
    # A bare list may answer anything, so both metrics are shown unless the question leaves no doubt.
    asks_something_else = len(question.split()) > 2 and not re.search(
        r"\b(find|outline|region)", question, re.IGNORECASE
    )
    return ["json", kind] if keys or (document and asks_something_else) else [kind]


def _question(reference: Reference) -> str:
    prompt, _ = split_reply(reference.row.get("messages") or ())
    return str(prompt[-1].get("content")) if prompt else ""


def _has_other_fields(document: Json) -> bool:
    """Whether JSON holds more than boxes, points and their names."""
    for path, value in fields_of(document).items():
        keys = [key for key in path if isinstance(key, str)]
        is_coordinate = isinstance(value, int | float) and isinstance(path[-1], int)
        if keys and not (
            is_coordinate or keys[-1].lower() in (*NAME_KEYS, *NAMES_KEYS) or any(map(PLACE_KEY.search, keys))
        ):
            return True
    return False


def _could_be_boxes(reference: Reference) -> bool:
    """Whether each box is bracketed and written from its top left to its bottom right, as a series seldom is."""
    numbers = list(map(float, re.findall(NUMBER, reference.text)))
    written = set(zip(numbers, numbers[1:], numbers[2:], numbers[3:], strict=False))
    for box in reference.boxes:
        left, top, right, bottom = box.corners
        if box.corners not in written or not (0 <= left < right and 0 <= top < bottom):
            return False
    return "[" in reference.text or "(" in reference.text


def _for_text(references: Sequence[Reference], all_rows: int) -> list[str]:
    has_repeats = any(len(set(each.votes)) < len(each.votes) for each in references)
    if has_repeats and median(len(each.votes) for each in references) >= LEAST_VOTES:
        return ["vqa"]
    if median(len(each.text) for each in references) > SHORT_ANSWER:
        return ["cer", "wer"]
    numbers = [each for each in references if as_number(each.text) is not None]
    if len(numbers) < NUMERIC_SHARE * all_rows:
        return ["exact", "anls"]
    # A count or a digit is right or wrong, so the strict metric ranks. A reading from a chart is not.
    if any(re.search("[.%]", each.text) or _CHART.search(_question(each)) for each in numbers):
        return ["relaxed", "exact", "anls"]
    return ["exact", "relaxed", "anls"]
