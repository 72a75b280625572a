"""A row's `objects`: the boxes and names that its tags stand for, and how a model writes them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from swift_ext.errors import RowError
from swift_ext.geometry.plan import Size
from swift_ext.metrics.boxes import Target
from swift_ext.metrics.places import Box, Corners, Places
from swift_ext.metrics.replies import final_answer

THOUSANDTHS = (1000, 1000)
_TAG = re.compile(r'<ref-object>|(\\?")<bbox>\1|<bbox>')
_CALL = re.compile(r"(<tool_call>.*?(?:</tool_call>|\Z))", re.DOTALL)


def _write_box(corners: list[int]) -> str:
    """ms-swift's default format."""
    return f"[{','.join(f'({x},{y})' for x, y in zip(corners[::2], corners[1::2], strict=True))}]"


@dataclass(frozen=True)
class Notation:
    """How a model writes the boxes of one row."""

    sizes: Sequence[Size] = ()
    """Each image's upright width and height, as stored."""
    scales: Sequence[tuple[float, float]] = ()
    """For each image, what x and y run up to in a reply. 1000 where none is given."""
    write_box: Callable[[list[int]], str] = _write_box
    write_name: Callable[[str], str] = str

    def scaled(self, corners: Sequence[float], image: int, extent: Size | None = None) -> Corners:
        """`corners` in a reply's units. They are in the image's pixels, or else run up to `extent`."""
        return _rescale(corners, extent or self.sizes[image], self.scale(image))

    def pixels(self, corners: Sequence[float], image: int) -> Corners:
        """A reply's `corners` in the pixels of the stored image."""
        return _rescale(corners, self.scale(image), self.sizes[image])

    def scale(self, image: int) -> tuple[float, float]:
        """What x and y run up to on that image."""
        return self.scales[image] if self.scales else THOUSANDTHS


def _filled(
    text: str,
    boxes: Iterable[Box],
    names: Iterable[str],
    write_box: Callable[[Box, bool], str],
    write_name: Callable[[str], str],
) -> str:
    boxes_left, names_left = iter(boxes), iter(names)

    def written(tag: re.Match[str], in_call: bool) -> str:
        if tag[0] == "<ref-object>":
            if (name := next(names_left, None)) is None:
                return tag[0]
            return json.dumps(name, ensure_ascii=False)[1:-1] if in_call else write_name(name)
        if (box := next(boxes_left, None)) is None:
            return tag[0]
        quote = "" if in_call else tag[1] or ""
        return quote + write_box(box, in_call) + quote

    # Every second piece is a tool call.
    pieces = enumerate(_CALL.split(text))
    return "".join(_TAG.sub(partial(written, in_call=index % 2 == 1), piece) for index, piece in pieces)


def _rescale(corners: Sequence[float], old: tuple[float, float], new: tuple[float, float]) -> Corners:
    return tuple(value / old[index % 2] * new[index % 2] for index, value in enumerate(corners))


class Objects:
    """The entries of a row's `objects` that its answer stands for. Tags in the prompt, `asked`, take the first ones."""

    def __init__(self, row: Mapping[str, Any], asked: str, notation: Notation) -> None:
        objects = row.get("objects") or {}
        self._notation = notation
        self._names = [str(name) for name in objects.get("ref") or ()][asked.count("<ref-object>") :]
        self._extent = (1, 1) if objects.get("bbox_type") == "norm1" else None
        boxes = objects.get("bbox") or []
        images = [*(objects.get("image_id") or ()), *[0] * len(boxes)]
        self._entries = list(zip(boxes, images, strict=False))[asked.count("<bbox>") :]
        self.are_none = objects.get("bbox") == []
        """Whether the row says that there is no box."""

    def as_answer(self) -> list[str]:
        """Return the answer of a row that has nothing but its boxes."""
        count = len(self._entries)
        if not count:
            return ["[]"] if self.are_none else []
        if len(self._names) == 1:
            return ["<ref-object>" + "<bbox>" * count]
        return [" ".join(["<ref-object><bbox>" if len(self._names) == count else "<bbox>"] * count)]

    def fill(self, text: str) -> str:
        """Return `text` as training teaches it, with its tags written out. In a tool call a box is a list."""

        def write_box(box: Box, in_call: bool) -> str:
            whole = list(map(round, box.corners))
            return str(whole) if in_call else self._notation.write_box(whole)

        return _filled(text, self._boxes(), self._names, write_box, self._notation.write_name)

    def places_in(self, text: str) -> tuple[list[Box], bool]:
        """Return the unrounded boxes and points of the answer in `text`, and whether their names follow them."""
        tagged: dict[Corners, list[Box]] = {}

        def write_box(box: Box, in_call: bool) -> str:
            numbers = [f"{value:.9f}" for value in box.corners]
            tagged.setdefault(tuple(map(float, numbers)), []).append(box)
            return f"<point>{' '.join(numbers)}</point>" if box.is_point else f"[{', '.join(numbers)}]"

        answer = final_answer(_filled(text, self._boxes(), self._names, write_box, "<ref>{}</ref>".format))
        places = Places(answer, () if tagged else self._names)
        # From the end, since boxes within the reasoning are no part of the answer.
        found = [
            replace(tagged[each.corners].pop(), name=each.name) if tagged.get(each.corners) else each
            for each in reversed(places.all)
        ]
        return found[::-1], places.names_follow

    def target(self, place: Box, text: str) -> Target:
        """Return where a point is right for `place`. A box that no tag of `text` takes is that of the point in it."""
        if not place.is_point:
            return Target(place, self._notation.scale(place.image))
        for entry in self._entries[text.count("<bbox>") :]:
            box = replace(self._box(*entry), name=place.name)
            around = Target(box, self._notation.scale(box.image))
            if not box.is_point and around.holds(place.corners):
                return around
        if not place.taught and any(value % 1 for value in place.corners):
            # Fractions are shares or percentages, beside which 5% of 1000 would be the whole image.
            for extent in (1, 100):
                if max(place.corners) <= extent:
                    return Target(place, (extent, extent))
        return Target(place, self._notation.scale(place.image))

    def _boxes(self) -> Iterator[Box]:
        return (self._box(*entry) for entry in self._entries)

    def _box(self, given: Sequence[float], image: int) -> Box:
        if not self._extent and image not in range(len(self._notation.sizes)):
            detail = (
                f"The box {list(given)} is in pixels of the image with image_id {image!r}, whose size is not known."
            )
            raise RowError("bad_objects", detail, 'Add the image to the row, or give 0 to 1 with "bbox_type": "norm1".')
        xs, ys = sorted(given[::2]), sorted(given[1::2])
        ordered = [value for point in zip(xs, ys, strict=True) for value in point]
        corners = self._notation.scaled(ordered, image, self._extent)
        # No model is taught shares of the image in whole numbers, but stored replies may hold them.
        in_shares = max(self._notation.scale(image)) <= 1
        return Box(corners, "", image, corners if in_shares else tuple(map(round, corners)))
