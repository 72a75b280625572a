"""What a row says is right: its answers and its boxes."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from swift_ext.errors import Origin, RowError
from swift_ext.geometry.plan import Size
from swift_ext.metrics.boxes import Box, Match, match_boxes, read_boxes
from swift_ext.metrics.text import final_answer

THOUSANDTHS = (1000, 1000)
_TAG = re.compile("<bbox>|<ref-object>")


def _write_box(corners: list[int]) -> str:
    """ms-swift's default format."""
    return f"[{','.join(f'({x},{y})' for x, y in zip(corners[::2], corners[1::2], strict=True))}]"


@dataclass(frozen=True)
class Notation:
    """How a model writes the boxes of one row."""

    sizes: Sequence[Size] = ()
    """Each image's upright width and height, as stored."""
    scales: Sequence[Size] = ()
    """For each image, what x and y run up to in a reply. 1000 where none is given."""
    write_box: Callable[[list[int]], str] = _write_box
    write_name: Callable[[str], str] = str

    def scaled(self, corners: Sequence[float], image: int, extent: Size | None = None) -> tuple[float, ...]:
        """`corners` in a reply's units. They are in the image's pixels, or else run up to `extent`."""
        return _rescale(corners, extent or self.sizes[image], self._scale(image))

    def pixels(self, corners: Sequence[float], image: int) -> tuple[float, ...]:
        """A reply's `corners` in the pixels of the stored image."""
        return _rescale(corners, self._scale(image), self.sizes[image])

    def _scale(self, image: int) -> Size:
        return self.scales[image] if self.scales else THOUSANDTHS


def _rescale(corners: Sequence[float], old: Size, new: Size) -> tuple[float, ...]:
    return tuple(value / old[index % 2] * new[index % 2] for index, value in enumerate(corners))


@dataclass(frozen=True)
class Reference:
    """The right answers to one row, without their reasoning and trimmed."""

    answers: tuple[str, ...]
    boxes: tuple[Box, ...] = ()
    row: Mapping[str, Any] = field(default_factory=dict)
    """All the row's columns, for a metric of your own."""
    names_follow: bool = False
    """Whether the answer names each box after it, and not before."""

    @property
    def text(self) -> str:
        """The first answer."""
        return self.answers[0]

    @classmethod
    def of(
        cls, given: Reference | str | Sequence[str] | Mapping[str, Any], notation: Notation | None = None
    ) -> Reference:
        """From an answer, a list of answers, or a dataset row.

        A row's answer is its `solution`, else its last reply, else its `objects`. An `answers` column adds more.
        `notation` is needed where `objects` holds boxes in pixels.
        """
        if isinstance(given, Reference):
            return given
        row: Mapping[str, Any] = given if isinstance(given, Mapping) else {"solution": given}
        messages = list(row.get("messages") or ())
        reply = messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else None
        texts = [*(_texts(row.get("solution")) or _texts(reply)), *_texts(row.get("answers"))]
        asked = "".join(each["content"] for each in messages if isinstance(each.get("content"), str))
        objects = _Objects(row, asked, notation or Notation())
        if not (texts := texts or objects.as_answer()):
            remedy = 'End "messages" with the right reply, or add a "solution".'
            raise RowError("no_reference", "The row has no answer to compare with.", remedy, Origin.of(row))
        answers = tuple(dict.fromkeys(final_answer(objects.fill(text)) for text in texts))
        boxes, names_follow = objects.boxes_in(texts[0])
        return cls(answers, tuple(boxes or read_boxes(answers[0], objects.names)), row, names_follow)

    def match(self, reply: str) -> list[Match]:
        """The boxes of `reply`, each with the true box that it stands for."""
        found = read_boxes(reply, [box.name for box in self.boxes], self.names_follow)
        return match_boxes(found, self.boxes)


def _texts(value: object) -> list[str]:
    if value is None:
        return []
    several = isinstance(value, list | tuple) and not any(isinstance(each, dict | list) for each in value)
    values = value if several and isinstance(value, list | tuple) else [value]
    return [each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in values]


class _Objects:
    """The entries of a row's `objects` that its answer stands for. Tags in the prompt take the first ones."""

    def __init__(self, row: Mapping[str, Any], asked: str, notation: Notation) -> None:
        objects = row.get("objects") or {}
        self.notation, self.origin = notation, Origin.of(row)
        self.names = [str(name) for name in objects.get("ref") or ()][asked.count("<ref-object>") :]
        self.extent = (1, 1) if objects.get("bbox_type") == "norm1" else None
        boxes = objects.get("bbox") or []
        images = [*(objects.get("image_id") or ()), *[0] * len(boxes)]
        self.boxes = list(zip(boxes, images, strict=False))[asked.count("<bbox>") :]

    def as_answer(self) -> list[str]:
        tags = "<ref-object><bbox>" if len(self.names) == len(self.boxes) else "<bbox>"
        if len(self.names) == 1:
            return ["<ref-object>" + "<bbox>" * len(self.boxes)] if self.boxes else []
        return [" ".join([tags] * len(self.boxes))] if self.boxes else []

    def fill(self, text: str) -> str:
        """`text` as training teaches it, with its tags written out."""
        boxes = (self.notation.write_box(list(map(round, self._corners(*each)))) for each in self.boxes)
        entries = {"<bbox>": boxes, "<ref-object>": map(self.notation.write_name, self.names)}
        return _TAG.sub(lambda tag: next(entries[tag[0]], tag[0]), text)

    def boxes_in(self, text: str) -> tuple[list[Box], bool]:
        """The unrounded boxes of the tags in `text`, and whether their names follow them. Points are left out."""
        tags = _TAG.findall(text)
        names_follow = tags[:1] == ["<bbox>"] and tags[-1] == "<ref-object>"
        names, entries, boxes, named = self.names[: tags.count("<ref-object>")], iter(self.boxes), [], 0
        for tag in tags:
            if tag == "<ref-object>":
                named += 1
            elif (entry := next(entries, None)) and len(entry[0]) == 4:
                index = named if names_follow else named - 1
                boxes.append(
                    Box(self._corners(*entry), names[index].strip() if 0 <= index < len(names) else "", entry[1])
                )
        # Boxes within the reasoning are no part of the answer.
        return boxes[len(boxes) - min(len(boxes), final_answer(text).count("<bbox>")) :], names_follow

    def _corners(self, box: Sequence[float], image: int) -> tuple[float, ...]:
        if not self.extent and image >= len(self.notation.sizes):
            detail = f"The box {list(box)} is in pixels of image {image + 1}, whose size is not known."
            remedy = 'Add the image to the row, or give 0 to 1 with "bbox_type": "norm1".'
            raise RowError("bad_objects", detail, remedy, self.origin)
        xs, ys = sorted(box[::2]), sorted(box[1::2])
        return self.notation.scaled(
            [value for point in zip(xs, ys, strict=True) for value in point], image, self.extent
        )
