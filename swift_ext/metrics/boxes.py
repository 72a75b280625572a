"""Matches a reply's boxes and points with the true ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from swift_ext.metrics.places import Box, Corners, plain_name
from swift_ext.metrics.tally import MAIN, Share, Tally

if TYPE_CHECKING:
    import numpy as np

HIT = 0.5
"""The overlap from which a box counts as found."""
NEAR = 0.05
"""How far a point may be from the true one, as a share of the image's width and height."""


@dataclass(frozen=True)
class Match:
    """A box of a reply, with the true box that it was matched to, if any. It is taken to be on that one's image."""

    box: Box
    true: Box | None = None
    overlap: float = 0.0


@dataclass(frozen=True)
class Target:
    """Where a point is right: inside a box, or else near a point."""

    place: Box
    extent: tuple[float, float]
    """What x and y run up to."""

    def holds(self, point: Corners) -> bool:
        x, y = point
        if self.place.is_point:
            true_x, true_y = self.place.corners
            return round(math.hypot((x - true_x) / self.extent[0], (y - true_y) / self.extent[1]), 9) <= NEAR
        for left, top, right, bottom in filter(None, (self.place.corners, self.place.taught)):
            if left <= x <= right and top <= y <= bottom:
                return True
        return False


def centre(corners: Corners) -> Corners:
    """Return the middle of a box. A point is its own."""
    return (corners[0] + corners[-2]) / 2, (corners[1] + corners[-1]) / 2


def overlaps(found: Sequence[Box], true: Sequence[Box]) -> np.ndarray:
    """Return `[found, true]`: each pair's intersection over union, or 0 where their names differ."""
    import numpy as np

    table = np.zeros((len(found), len(true)))
    corners = np.array([box.corners for box in found], dtype=float).reshape(-1, 4)
    names = np.array([plain_name(box.name) for box in found], dtype=object)
    areas = (corners[:, 2:] - corners[:, :2]).prod(1)
    for column, box in enumerate(true):
        left, top, right, bottom = box.corners
        if not (area := (right - left) * (bottom - top)):
            continue
        sides = np.minimum(corners[:, 2:], (right, bottom)) - np.maximum(corners[:, :2], (left, top))
        shared = sides.clip(0).prod(1)
        table[:, column] = shared / (areas + area - shared)
        table[(corners == (box.taught or box.corners)).all(1), column] = 1
        if box.name:
            table[names != plain_name(box.name), column] = 0
    return table


def _best_pairs(table: np.ndarray) -> list[tuple[int, int]]:
    """Pair rows and columns one to one, so that their entries sum to the most."""
    from scipy.optimize import linear_sum_assignment

    pairs = zip(*linear_sum_assignment(table, maximize=True), strict=True)
    return [(row, column) for row, column in pairs if table[row, column] > 0]


def match_boxes(found: Sequence[Box], true: Sequence[Box]) -> list[Match]:
    """Pair boxes of the same name one to one, so that the overlaps sum to the most. One `Match` for each of `found`."""
    matches = [Match(box) for box in found]
    table = overlaps(found, true)
    for row, column in _best_pairs(table):
        matches[row] = Match(replace(found[row], image=true[column].image), true[column], float(table[row, column]))
    return matches


def overlap(found: Sequence[Box], true: Sequence[Box]) -> Tally:
    """The mean overlap of the true boxes, with precision and recall at `HIT`."""
    total, hits = 0.0, 0
    if found and true:
        table = overlaps(found, true)
        total = sum(float(table[pair]) for pair in _best_pairs(table))
        hits = _coco_hits(table)
    return {MAIN: Share(total, len(true)), "precision": Share(hits, len(found)), "recall": Share(hits, len(true))}


def _coco_hits(table: np.ndarray) -> int:
    """Count as pycocotools does: each box in turn takes the free true box that it overlaps most, the last of equals."""
    # Rescaling a box must not push an overlap of exactly a half below it.
    left, hits = table.round(9)[:, ::-1], 0
    for row in left:
        if row[column := row.argmax()] >= HIT:
            left[:, column] = 0
            hits += 1
    return hits


def overlap_reward(tally: Tally) -> float:
    """Spare boxes count too, or a model would learn to cover the image with them."""
    most = max(tally["precision"].total, tally["recall"].total)
    return tally[MAIN].amount / most if most else 1.0


def pointing(found: Sequence[Box], targets: Sequence[Target]) -> Tally:
    """The share of the targets that a point of their own hits. A spare point is a miss, and a box its centre."""
    import numpy as np

    points, names = [centre(each.corners) for each in found], [plain_name(each.name) for each in found]
    table = np.zeros((len(found), len(targets)))
    for column, target in enumerate(targets):
        wanted = plain_name(target.place.name)
        table[:, column] = [wanted in ("", name) and target.holds(at) for at, name in zip(points, names, strict=True)]
    hits = len(_best_pairs(table))
    return {
        MAIN: Share(hits, max(len(found), len(targets))) if found or targets else Share(1),
        "precision": Share(hits, len(found)),
        "recall": Share(hits, len(targets)),
    }
