"""What every format is read into: images with their boxes and answers, and remarks on what could not be used."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from swift_ext.geometry.plan import Size

Point = tuple[float, float]
Corners = tuple[float, ...]
"""x1, y1, x2, y2, or x, y for a point."""
Answer = str | list[str]

MOST_NAMED = 10
"""How many cases of each remark are named."""


class Shape(NamedTuple):
    """One object in an image."""

    category: str
    corners: Corners


@dataclass
class Labelled:
    """One image or clip, and all that its labels say."""

    file: Path | str
    """A local file, or a URL."""
    split: str = ""
    listed_size: Size | None = None
    """The size that the labels state, which the file may not have."""
    shapes: list[Shape] = field(default_factory=list)
    in_fractions: bool = False
    """Whether the shapes run from 0 to 1. If not, they are in pixels."""
    incomplete: set[str | None] = field(default_factory=set)
    """The categories of which an object was left out. None stands for an object of unknown category."""
    answers: dict[str, Answer] = field(default_factory=dict)
    """What was said of the image as a whole, by field."""
    question: str = ""
    """What the answers reply to, where the labels or their kind say."""

    def lists_all(self, category: str) -> bool:
        return not self.incomplete & {category, None}


class Remarks:
    """Counts what is left out or changed, and names the cases."""

    def __init__(self) -> None:
        self._cases: dict[str, list[str]] = defaultdict(list)

    def add(self, remark: str, case: object) -> None:
        self._cases[remark].append(str(case))

    def lines(self) -> Iterable[str]:
        for remark, cases in self._cases.items():
            yield f"swift-ext: {remark}: {len(cases):,}"
            names = list(dict.fromkeys(cases))
            for name in names[:MOST_NAMED]:
                yield f"  {name}"
            if len(names) > MOST_NAMED:
                yield f"  and {len(names) - MOST_NAMED:,} more"


def numbers(values: object) -> list[float]:
    """A list of finite numbers, which may be spelled as text. Raises `ValueError` for anything else."""
    if not isinstance(values, list | tuple):
        raise ValueError(f"{values!r:.60} is no list of numbers")
    try:
        found = [float(str(each)) for each in values]
    except ValueError:
        found = [math.nan]
    if not all(map(math.isfinite, found)):
        raise ValueError(f"{values!r:.60} holds something other than numbers")
    return found


def bounds(flat: Sequence[float]) -> Corners:
    """The box around the points x, y, x, y and so on."""
    if not flat or len(flat) % 2:
        raise ValueError(f"{len(flat)} numbers are no list of points")
    xs, ys = flat[0::2], flat[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def rotated(corners: Corners, degrees: float, pivot: Point) -> Corners:
    """The upright box around a box that is turned clockwise about `pivot`."""
    if not degrees:
        return corners
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    flat = []
    for x in corners[0::2]:
        for y in corners[1::2]:
            right, down = x - pivot[0], y - pivot[1]
            flat += [pivot[0] + right * cos - down * sin, pivot[1] + right * sin + down * cos]
    return bounds(flat)


def scaled(corners: Corners, across: float, down: float) -> Corners:
    """Multiply each x by `across`, and each y by `down`."""
    return tuple(value * factor for value, factor in zip(corners, (across, down) * 2, strict=False))


def size_of(width: object, height: object) -> Size | None:
    """A stated size. Tools that do not know it write 0, null or nothing."""
    try:
        across, down = map(round, numbers([width, height]))
    except ValueError:
        return None
    return (across, down) if across > 0 and down > 0 else None
