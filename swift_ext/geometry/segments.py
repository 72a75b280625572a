"""Which tokens attend to which."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens that attend to each other, and to all of their parent's.

    A list of segments covers its sequence in order and without gaps. Rows in a pack, images in a tower and
    padding are segments with no parent. Rows that share a prefix are children of that prefix.
    """

    length: int
    parent: int | None = None
    """The index of an earlier segment, which has no parent itself."""


def separate(lengths: Iterable[int]) -> tuple[Segment, ...]:
    """Segments that cannot see each other. Lengths of zero are left out."""
    return tuple(Segment(length) for length in lengths if length)
