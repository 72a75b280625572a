"""Tries each metric on a row's own answer and on an empty reply, which shows a reference that it misreads."""

from __future__ import annotations

from collections.abc import Sequence

from swift_ext.errors import Origin, RowError
from swift_ext.metrics import registry
from swift_ext.metrics.reference import Reference
from swift_ext.metrics.registry import Metric
from swift_ext.metrics.replies import CALL_TAGS

UNSCORABLE = "unscorable_reference"
DOUBTFUL = "doubtful_reward"

_FORMS = {
    "iou": "Write each box as [x1, y1, x2, y2] with some width and height, and no box as [].",
    "point": "Write each point as [x, y] or its box as [x1, y1, x2, y2], and no point as [].",
    "json": "Write the answer as valid JSON, with double quotes.",
    "call": 'Write the call as {"name": ..., "arguments": {...}}, in a message with the role tool_call.',
}


def check_row(names: Sequence[str], reference: Reference, *, must_apply: bool = False) -> list[RowError]:
    """Raise a `RowError` if one of our metrics in `names` fails on the row, and return warnings about users' own.

    The row's own answer must get the best mark that the row allows, and an empty reply must not, unless there is
    nothing to find. With `must_apply`, it is also an error that all the metrics pass the row over.
    """
    warnings: list[RowError] = []
    applies = False
    for metric in map(registry.get, names):
        own, empty = _own_mark(metric, reference), metric.reward_of("", reference)
        if own is None:
            continue
        applies = True
        if not metric.is_built_in:
            warnings += filter(None, [doubt(metric.name, own, empty, reference)])
        elif own < metric.best(reference) - 1e-9:
            raise _unscorable(metric.name, f"gives the row's own answer {own:.2f}", reference)
        elif empty is not None and empty >= own and not _may_be_empty(metric.name, reference):
            raise _unscorable(metric.name, "gives an empty reply full marks against", reference)
    if applies:
        return warnings
    for name in names:
        if _is_misread(name, reference.text):
            raise _unscorable(name, "cannot read the row's answer", reference)
    if must_apply and names:
        detail = f"The reward {' or '.join(names)} finds nothing to compare with in {reference.text[:80]!r}."
        remedy = "Give the row an answer of that kind, or add a reward that fits it."
        raise RowError("no_reference", detail, remedy, Origin.of(reference.row))
    return []


def doubt(name: str, own: float, empty: float | None, reference: Reference) -> RowError | None:
    """Return a warning unless a user's reward puts the row's own answer above an empty reply."""
    if empty is None or own > empty or not reference.text or reference.nothing_to_find:
        return None
    detail = f"{name} gives the row's own answer {reference.text[:80]!r} {own:.2f}, and an empty reply {empty:.2f}."
    return RowError(DOUBTFUL, detail, "If it should reward right answers, mend it.", Origin.of(reference.row))


def _own_mark(metric: Metric, reference: Reference) -> float | None:
    """Return the best reward of the row's answers. None if the metric applies to none."""
    marks = []
    for each in reference.each:
        mark = metric.reward_of(each.written or each.text, reference)
        if mark is not None:
            marks.append(mark)
        if mark is None or mark >= 1:
            break
    return max(marks, default=None)


def _may_be_empty(name: str, reference: Reference) -> bool:
    return any(each.nothing_to_find and (name in ("iou", "point") or not each.text) for each in reference.each)


def _is_misread(name: str, text: str) -> bool:
    """Whether an answer that the metric passes over was meant for it. Plain text is simply no JSON and no call."""
    if name == "json":
        return text.startswith(("{", "[", "```"))
    if name == "call":
        return any(tag in text for tag in CALL_TAGS)
    return name in ("iou", "point")


def _unscorable(name: str, fault: str, reference: Reference) -> RowError:
    remedy = _FORMS.get(name, "Write the answer after any reasoning, and close that with </think>.")
    detail = f"The metric {name} {fault}: {reference.text[:80]!r}."
    return RowError(UNSCORABLE, detail, remedy, Origin.of(reference.row))
