"""Ways to shorten a row. None cuts a media span, and none returns more than `limit` tokens."""

from __future__ import annotations

from typing import TypeVar

from swift_ext.geometry.plan import IGNORE, RowPlan

T = TypeVar("T")


def keep_start(row: RowPlan, limit: int) -> RowPlan | None:
    """Drop the end, with any media that does not fit whole. None if nothing is left."""
    end = _border_before(row, limit)
    return _select(row, [(0, end)]) if end else None


def keep_end(row: RowPlan, limit: int) -> RowPlan | None:
    """Drop the earliest text, since the reply depends on the media.

    Only where the media alone leave no room do the earliest go too, with all before them. None if even the
    last one does not fit.
    """
    spans, start = list(row.spans), 0
    while spans and sum(span.length for span in spans) >= limit:
        start = spans.pop(0).end
        if not spans:
            return None
    excess = max(0, len(row) - start - limit)
    kept = []
    for span in spans:
        dropped = min(excess, span.start - start)
        kept.append((start + dropped, span.end))
        start, excess = span.end, excess - dropped
    return _select(row, [*kept, (start + excess, len(row))])


def split(row: RowPlan, limit: int) -> list[RowPlan] | None:
    """Cut the row into consecutive pieces. None if one image or clip is itself too long."""
    pieces, start = [], 0
    while start < len(row):
        end = _border_before(row, start + limit)
        if end == start:
            return None
        pieces.append(_select(row, [(start, end)]))
        start = end
    return pieces


def _border_before(row: RowPlan, index: int) -> int:
    return next((span.start for span in row.spans if span.start < index < span.end), min(index, len(row)))


def _select(row: RowPlan, ranges: list[tuple[int, int]]) -> RowPlan:
    def take(values: list[T]) -> list[T]:
        return [value for start, end in ranges for value in values[start:end]]

    spans, done = [], 0
    for start, end in ranges:
        spans += [span.moved(done - start) for span in row.spans if start <= span.start < end]
        done += end - start
    return RowPlan(
        ids=take(row.ids),
        labels=row.labels and [IGNORE, *take(row.labels)[1:]],
        weights=row.weights and [0.0, *take(row.weights)[1:]],
        spans=tuple(spans),
    )
