"""Puts a row's `objects` where its tags are, and refuses written coordinates that are not on the model's scale."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence

from swift_ext.data.messages import REPLY_ROLES
from swift_ext.data.records import Message
from swift_ext.data.rules import HIDDEN
from swift_ext.errors import RowError
from swift_ext.families.spec import BoxFormat
from swift_ext.geometry.plan import Size

_TAG = re.compile(r'</?tool_call>|(?<!\\)"<bbox>"|<bbox>|<ref-object>')

_NUMBER = r"-?\d{1,9}(?:\.\d{1,20})?"
_PAIR = rf"{_NUMBER}\s{{0,40}},\s{{0,40}}{_NUMBER}"
_COORDINATES = re.compile(
    rf"[\[(]\s{{0,40}}{_PAIR}(?:\s{{0,40}}\)?\s{{0,40}},\s{{0,40}}\(?\s{{0,40}}{_PAIR})?\s{{0,40}}[\])]"
    rf'|\sx\d{{0,3}}="{_NUMBER}"\s+y\d{{0,3}}="{_NUMBER}"'
)
"""`[x, y]`, `[x1, y1, x2, y2]`, `(x1,y1),(x2,y2)`, or the attributes of Qwen2.5-VL's `<points>`."""
_MARK = re.compile(r"(bbox|box_2d|point_2d|_box|box_start|<box>|<points?)[\W\d]{0,40}\Z", re.IGNORECASE)
"""What stands just before numbers that are certainly a place in the picture."""
_HINT = re.compile(r"box|coordinat|locat|ground|detect|\bfind|\bwhere|click|\bpoint|框|坐标|位置", re.IGNORECASE)


def fill_tags(
    messages: Sequence[Message], boxes: Sequence[list[int]], names: Sequence[str], box_format: BoxFormat
) -> tuple[int, int]:
    """Replace each `<bbox>` and `<ref-object>`, and return how many boxes and names that took.

    In a tool call a box is a list of numbers and a name is bare, since a program reads them.
    """
    used_boxes = used_names = 0
    in_call = False

    def filled(found: re.Match[str]) -> str:
        nonlocal used_boxes, used_names, in_call
        tag = found[0]
        if "tool_call" in tag:
            in_call = tag == "<tool_call>" or is_call
            return tag
        if tag == "<ref-object>":
            name, used_names = str(names[used_names]), used_names + 1
            if is_call:
                name = json.dumps(name, ensure_ascii=False)[1:-1]
            name = name.replace("<", HIDDEN)
            return name if in_call else box_format.write_name(name)
        box, used_boxes = boxes[used_boxes], used_boxes + 1
        return json.dumps(box) if in_call else tag.replace("<bbox>", box_format.write_box(box))

    for message in messages:
        if isinstance(message["content"], str):
            in_call = is_call = message["role"] == "tool_call"
            message["content"] = _TAG.sub(filled, message["content"])
    return used_boxes, used_names


def check_written(messages: Sequence[Message], stored: Sequence[Size], scales: Sequence[Size]) -> None:
    """Refuse a reply's box or point that fits none of `scales`, those of the row's pictures as the model counts.

    Numbers that nothing marks as a box count only where the row speaks of places and they fit a `stored` picture.
    """
    texts = [message for message in messages if isinstance(message["content"], str)]
    speaks_of_places = any(_HINT.search(message["content"]) for message in texts)
    for message in texts:
        if message["role"] not in REPLY_ROLES or message.get("loss") is False:
            continue
        for written, numbers, is_marked in _coordinates(message["content"]):
            is_fraction = max(numbers) <= 1 and any(number % 1 for number in numbers)
            if _fits(numbers, scales) and not (is_marked and is_fraction):
                continue
            if is_marked or (speaks_of_places and _fits(numbers, stored)):
                detail = f"A reply has {written}, but the model counts this picture as {scales[0][0]} x {scales[0][1]}."
                remedy = 'Write <bbox> in its place, and give the stored image\'s pixels in "objects": {"bbox": [...]}.'
                raise RowError("box_off_scale", detail, remedy)


def _coordinates(text: str) -> Iterator[tuple[str, list[float], bool]]:
    """Each group of two or four numbers as it is written, its values, and whether it is marked as a place."""
    is_marked, end = False, 0
    for found in _COORDINATES.finditer(text):
        before = text[max(end, found.start() - 60) : found.start()]
        # The mark of a list holds for all of its boxes.
        is_marked = bool(_MARK.search(before)) or (is_marked and not before.strip(", \n"))
        numbers = re.findall(rf"(?<![xy\d]){_NUMBER}", found[0])
        yield found[0].strip(), list(map(float, numbers)), is_marked
        end = found.end()


def _fits(numbers: Sequence[float], sizes: Sequence[Size]) -> bool:
    """Rounding may put a corner one step outside."""
    right, bottom = max(numbers[::2]), max(numbers[1::2])
    return min(numbers) >= -1 and any(right <= width + 1 and bottom <= height + 1 for width, height in sizes)
