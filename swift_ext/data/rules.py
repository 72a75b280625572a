"""The rules for a row's tags, replies, boxes and label. docs/data.md states them for users."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from swift_ext.data.records import Message, Record, describe
from swift_ext.errors import RowError
from swift_ext.geometry.plan import Size

ROLES = "system, user, assistant, tool_call and tool_response"
LABELS = {
    **dict.fromkeys(("true", "yes", "1", "+1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0", "-1", "-1.0"), False),
}
TOO_MANY_REVERSED = ((1, 1.0), (2, 0.25), (10, 0.05))
"""Counts of reversed boxes, each with a share. Read as corners, most of x, y, width, height are. Slips are rare."""

HIDDEN = "<\ufdd0"
"""Opens a tag that is only text, so that ms-swift does not see it. U+FDD0 is reserved for such private use."""


def settle_tags(messages: list[Message], kind: str, media: Sequence[Any], untagged: str) -> RowError | None:
    """Leave exactly one `<image>` or `<video>` tag for each of `media`, or raise. May return a warning."""
    tag = f"<{kind}>"
    texts = [message for message in messages if isinstance(message.get("content"), str)]
    replies = [message for message in texts if message["role"] in ("assistant", "tool_call")]
    prompts = [message for message in texts if message["role"] not in ("assistant", "tool_call")]
    tags = sum(message["content"].count(tag) for message in prompts)
    if tags + sum(message["content"].count(tag) for message in replies) == len(media):
        return None
    _hide(replies, tag)
    if tags == len(media):
        return None
    found = f"The row has {tags} {tag} tag{'s' * (tags != 1)} and {len(media)} {kind}{'s' * (len(media) != 1)}."
    # A caption has no user message, and its image goes before it.
    if tags == 0 and (first := next((message for message in texts if message["role"] in ("user", "assistant")), None)):
        first["content"] = untagged.format(tag=tag) * len(media) + first["content"]
        return None
    if tags < len(media):
        remedy = f"Write one {tag} for each {kind}, or none at all to put them first."
        if kind == "video" and all(isinstance(each, str) for each in media):
            nested = json.dumps([[each[-80:] for each in media[:2]]], ensure_ascii=False)
            remedy = f'Frames of one video go in a nested list: "videos": {nested}. Otherwise: {remedy}'
        raise RowError("more_media_than_tags", found, remedy)
    edges = [message["content"].strip() for message in prompts if message["role"] == "user"]
    if media or any(text.startswith(tag) or text.endswith(tag) for text in edges):
        raise RowError("more_tags_than_media", found, f'Add the missing files to "{kind}s", or remove the spare tags.')
    _hide(prompts, tag)
    return RowError("tag_as_text", f"{found} The tag is taken as text.", f'If it stands for a file, add "{kind}s".')


def _hide(messages: list[Message], tag: str) -> None:
    for message in messages:
        message["content"] = message["content"].replace(tag, HIDDEN + tag[1:])


def reveal(text: str) -> str:
    return text.replace(HIDDEN, "<")


def check_replies(messages: list[Message]) -> None:
    """An empty reply would teach the model to say nothing. Before a tool call, or with no loss, it is fine."""
    for message, following in zip(messages, [*messages[1:], {}], strict=True):
        content = message.get("content")
        blank = message["role"] == "assistant" and isinstance(content, str) and not content.strip()
        if blank and message.get("loss") is not False and following.get("role") not in ("assistant", "tool_call"):
            raise RowError("empty_reply", "An assistant message is empty.", "Write the reply, or remove the turn.")


def kto_label(value: object) -> bool:
    """Whether a KTO row's reply is desirable. ms-swift would take any text, and -1, for true."""
    label = LABELS.get(str(value).strip().lower())
    if label is None:
        detail = (
            "The row has no label." if value in (None, "") else f"The label {value!r:.40} is neither true nor false."
        )
        raise RowError("malformed_row", detail, 'Give "label": true for a desirable reply, and false otherwise.')
    return label


def with_boxes(objects: object) -> Record:
    """A row's `objects` with a list of boxes, each a list of numbers."""
    if not isinstance(objects, dict) or not isinstance(objects.get("bbox") or [], list | tuple):
        remedy = 'Write it as {"ref": ["a dog"], "bbox": [[x1, y1, x2, y2]]}, or give the column another name.'
        raise RowError("bad_objects", f"objects is {describe(objects)}.", remedy)
    return {**objects, "bbox": [_numbers(box) for box in objects.get("bbox") or []]}


@dataclass
class BoxCount:
    """Counts a file's boxes, to tell `[x, y, width, height]` from corners."""

    boxes: int = 0
    reversed: int = 0
    example: Sequence[float] = ()

    def add(self, boxes: Sequence[Sequence[float]]) -> None:
        for box in (box for box in boxes if len(box) == 4):
            self.boxes += 1
            if box[0] > box[2] or box[1] > box[3]:
                self.reversed += 1
                self.example = self.example or box

    def faults(self) -> Iterator[RowError]:
        """The error for every row with a box, if too many are reversed to be slips. Those in order are wrong too."""
        share = self.reversed / (self.boxes or 1)
        if any(self.reversed >= count and share >= least for count, least in TOO_MANY_REVERSED):
            detail = (
                f"The boxes look like x, y, width, height: as corners, {self.reversed:,} of {self.boxes:,} are "
                f"reversed, such as {list(self.example)}."
            )
            remedy = "Write [left, top, right, bottom]. `swift-ext convert coco` does that for a COCO file."
            yield RowError("boxes_look_like_xywh", detail, remedy)


def check_objects(objects: Record, messages: list[Message], sizes: Sequence[Size]) -> None:
    """Order each box's corners, and refuse one that is off its upright image by more than a pixel."""
    boxes = objects["bbox"] = with_boxes(objects)["bbox"]
    for tag, key in (("<bbox>", "bbox"), ("<ref-object>", "ref")):
        tags = sum(message["content"].count(tag) for message in messages if isinstance(message.get("content"), str))
        if tags > len(objects.get(key) or []):
            detail = f"The row has {tags} {tag} tags and {len(objects.get(key) or [])} entries in objects.{key}."
            raise RowError("bad_objects", detail, "Give one entry for each tag.")
    kind = objects.get("bbox_type") or "real"
    if kind not in ("real", "norm1"):
        raise RowError("bad_objects", f"objects.bbox_type is {kind!r}.", 'Use "real" for pixels or "norm1" for 0 to 1.')
    image_ids = objects.get("image_id") or []
    for number, box in enumerate(boxes if sizes else []):
        image = image_ids[number] if number < len(image_ids) else 0
        if not isinstance(image, int) or not 0 <= image < len(sizes):
            detail = f"Box {number + 1} belongs to image_id {image!r}, but the row has {len(sizes)} images."
            raise RowError("bad_objects", detail, "Count image_id from 0.")
        given = list(box)
        for axis, pixels in enumerate(sizes[image]):
            extent = pixels if kind == "real" else 1
            values = sorted(box[axis::2])
            if values[0] < -extent / pixels or values[-1] > extent + extent / pixels:
                raise RowError(
                    "box_outside_image",
                    f"The box {given} lies outside its image, which is {sizes[image][0]} x {sizes[image][1]} upright.",
                    'Give pixels of the image as a viewer shows it, or 0 to 1 with "bbox_type": "norm1".',
                )
            box[axis::2] = [min(max(value, 0), extent) for value in values]


def _numbers(box: Any) -> list[Any]:
    values = list(box) if isinstance(box, list | tuple) else []
    if len(values) not in (2, 4) or not all(isinstance(each, Real) and math.isfinite(each) for each in values):
        raise RowError("bad_objects", f"{box!r} is no box.", "Give [x1, y1, x2, y2], or [x, y] for a point.")
    return values
