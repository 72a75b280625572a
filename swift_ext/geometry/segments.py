"""Which tokens attend to which."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

SCAN_CHUNK = 64
"""Linear attention computes a segment in chunks of this many tokens."""


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens that attend to each other, and to all of their ancestors'.

    A list of segments covers its sequence in order and without gaps. Rows in a pack, images in a tower and
    padding are segments with no parent. Rows that share a prefix are children of that prefix, to any depth.
    """

    length: int
    parent: int | None = None
    """The index of an earlier segment."""


def separate(lengths: Iterable[int]) -> tuple[Segment, ...]:
    """Segments that cannot see each other. Lengths of zero are left out."""
    return tuple(Segment(length) for length in lengths if length)


def prefix_tree(lengths: Sequence[int], shared: Sequence[int]) -> tuple[tuple[Segment, ...], tuple[int, ...]]:
    """The segments of rows that lie one after another, and for each row the segment in which it ends.

    A row leaves out its first `shared` tokens, which the row before has too. It is cut where later rows branch off.
    """
    segments: list[Segment] = []
    last_segments = []
    ending_at: dict[int, int] = {}
    for length, start, cuts in zip(lengths, shared, _branch_points(shared), strict=True):
        for end in [*cuts, length]:
            if end <= start or (start and start not in ending_at):
                raise ValueError("A row can share only a start of the row before, and must keep a token of its own.")
            segments.append(Segment(end - start, ending_at[start] if start else None))
            ending_at[end] = len(segments) - 1
            start = end
        last_segments.append(len(segments) - 1)
    return tuple(segments), tuple(last_segments)


def _branch_points(shared: Sequence[int]) -> list[list[int]]:
    """For each row, the places among its own tokens at which later rows branch off, in rising order."""
    points: list[list[int]] = []
    waiting: list[int] = []
    for start in reversed(shared):
        own = []
        while waiting and waiting[-1] >= start:
            own.append(waiting.pop())
        points.append([place for place in reversed(own) if place > start])
        waiting.append(start)
    return points[::-1]


def ancestry(segments: Sequence[Segment], index: int) -> list[int]:
    """The indices of a segment's ancestors, from the root, and then its own."""
    chain = [index]
    while (parent := segments[chain[-1]].parent) is not None:
        chain.append(parent)
    return chain[::-1]


def scan_chunks(length: int) -> int:
    """How many chunks linear attention makes of a segment."""
    return -(-length // SCAN_CHUNK)
