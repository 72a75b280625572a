"""Reads boxes from a reply, in any family's format, and matches them with the true ones."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from swift_ext.metrics.tally import MAIN, Share, Tally

HIT = 0.5
"""The overlap from which a box counts as found."""

_NUMBER = r"\s*(-?\d{1,9}(?:\.\d+)?)\s*"
_POINT = rf"{_NUMBER},{_NUMBER}"
_BOX = re.compile(rf"[(\[]{_POINT}(?:[)\]]\s*,\s*[(\[]|,){_POINT}[)\]]")
"""`(x1,y1),(x2,y2)` or `[x1, y1, x2, y2]`, whatever is around it."""
_MARKED_NAME = re.compile(
    r'(?:<\|object_ref_start\|>|<ref>)(.*?)(?:<\|object_ref_end\|>|</ref>)|"(?:label|name)"\s*:\s*"([^"]*)"'
)
_MARKUP = re.compile(r"<\|\w+\|>|</?\w+>|```\w*")
_FILLER = re.compile(r"\A(?:\W|\b(?:and|or)\b)+|\W+\Z")


@dataclass(frozen=True)
class Box:
    """A box, in the units that the replies use."""

    corners: tuple[float, ...]
    """Left, top, right and bottom."""
    name: str = ""
    """A true box without a name matches a box of any name."""
    image: int = 0
    """Which of the row's images it is on."""


@dataclass(frozen=True)
class Match:
    """A box of a reply, with the true box that it was matched to, if any. It is taken to be on that one's image."""

    box: Box
    true: Box | None = None
    overlap: float = 0.0


def read_boxes(text: str, known: Sequence[str] = (), names_follow: bool = False) -> list[Box]:
    """Each box in `text`, named by the words before it, or after it if `names_follow`, or by its JSON object.

    Where those words are prose, the one of the `known` names that is nearest to the box is taken.
    """
    found = list(_BOX.finditer(text))
    gaps = _BOX.split(text)[:: _BOX.groups + 1]
    boxes: list[Box] = []
    for match, before, after in zip(found, gaps, gaps[1:], strict=False):
        opened, closed = re.search(r"\{[^{}]*\Z", before), re.match(r"[^{}]*\}", after)
        words = opened[0] + closed[0] if opened and closed else after if names_follow else before
        # Several boxes in a row share one name.
        name = _name(words, known, names_follow) or (boxes[-1].name if boxes else "")
        x1, y1, x2, y2 = map(float, match.groups())
        boxes.append(Box((min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)), name))
    return boxes


def _name(words: str, known: Sequence[str], first: bool) -> str:
    if marked := _MARKED_NAME.findall(words):
        return "".join(marked[0 if first else -1]).strip()
    words = _MARKUP.sub(" ", words)
    if longest_first := sorted(filter(None, known), key=len, reverse=True):
        pattern = rf"(?<![a-z0-9])(?:{'|'.join(map(re.escape, longest_first))})(?![a-z0-9])"
        if mentioned := re.findall(pattern, words, re.IGNORECASE):
            return str(mentioned[0 if first else -1])
    return "" if words.startswith("{") else _FILLER.sub("", words)


def match_boxes(found: Sequence[Box], true: Sequence[Box]) -> list[Match]:
    """Pair boxes of the same name one to one, so that the overlaps sum to the most. One `Match` for each of `found`."""
    matches = [Match(box) for box in found]
    if not found or not true:
        return matches
    import torch
    from scipy.optimize import linear_sum_assignment
    from torchvision.ops import box_iou

    corners = (torch.tensor([box.corners for box in side], dtype=torch.float64) for side in (found, true))
    named_alike = [[other.name.casefold() in ("", box.name.casefold()) for other in true] for box in found]
    overlaps = box_iou(*corners).nan_to_num().numpy() * named_alike
    for row, column in zip(*linear_sum_assignment(overlaps, maximize=True), strict=True):
        if overlaps[row, column] > 0:
            matches[row] = Match(
                replace(found[row], image=true[column].image), true[column], float(overlaps[row, column])
            )
    return matches


def overlap(matches: Sequence[Match], true: Sequence[Box]) -> Tally:
    """The mean overlap of the true boxes, with precision and recall at `HIT`."""
    # Rescaling a box must not push an overlap of exactly a half below it.
    hits = sum(round(match.overlap, 9) >= HIT for match in matches)
    return {
        MAIN: Share(sum(match.overlap for match in matches), len(true)),
        "precision": Share(hits, len(matches)),
        "recall": Share(hits, len(true)),
    }


def overlap_reward(tally: Tally) -> float:
    """Spare boxes count too, or a model would learn to cover the image with them."""
    most = max(tally["precision"].total, tally["recall"].total)
    return tally[MAIN].amount / most if most else 1.0
