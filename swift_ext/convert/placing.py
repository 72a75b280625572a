"""Puts each box where its object is in the upright image file, whatever size and turn the labels assumed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from swift_ext import media
from swift_ext.convert.labels import Corners, Labelled, Remarks, Shape, bounds, scaled
from swift_ext.data import file_tree
from swift_ext.errors import RowError
from swift_ext.geometry.plan import Size

UPRIGHT, STORED = "upright", "stored"
"""The two frames that boxes can be drawn in: before or after a photo's EXIF orientation is applied."""
FLIPS = {2: (1, 0), 3: (1, 1), 4: (0, 1), 6: (1, 0), 7: (1, 1), 8: (0, 1)}
"""Whether an orientation mirrors x and y. From 5 on, it swaps the two first."""
OVERHANG = 1.05
"""A box drawn a little past the edge says nothing about the frame."""
DECIMALS = 4


@dataclass(frozen=True)
class _Measured:
    """An image's labels beside its file's header."""

    image: Labelled
    size: Size
    """Upright."""
    orientation: int

    def size_in(self, frame: str) -> Size:
        width, height = self.size
        return (height, width) if frame == STORED and self.orientation >= 5 else self.size

    def drawn_size(self, frame: str) -> Size:
        """The size of the picture that the boxes were drawn on, if that was in `frame`."""
        listed = self.image.listed_size
        if listed is None:
            return self.size_in(frame)
        return listed if _same_shape(listed, self.size_in(frame)) else (listed[1], listed[0])

    def frames_that_fit(self) -> set[str]:
        """The frames that the boxes can be in, by all that this image shows."""
        by_size = {each for each in (UPRIGHT, STORED) if self.drawn_size(each) == self.image.listed_size}
        if self.image.in_fractions:
            return by_size or {UPRIGHT}
        by_boxes = set(filter(self._holds_the_boxes, (UPRIGHT, STORED)))
        if len(by_boxes) == 1:
            return by_boxes
        # A tool may read the size with a library that ignores the turn, and show the image in a browser, which turns.
        return {UPRIGHT} if by_size == {UPRIGHT} else {UPRIGHT, STORED}

    def _holds_the_boxes(self, frame: str) -> bool:
        width, height = self.drawn_size(frame)
        return all(x2 <= width * OVERHANG and y2 <= height * OVERHANG for _, (_, _, x2, y2) in self.image.shapes)


def place(images: list[Labelled], frame: str | None, remarks: Remarks) -> list[Labelled]:
    """The images that can be used, with their boxes in pixels of the upright file. `frame` is the user's word."""
    placed, measured = [], []
    for image in images:
        if isinstance(image.file, str):
            remarks.add("images at a URL, which are not compared with their labels", image.file)
            placed.append(_inside(image, (1, 1), remarks))
        elif found := _measure(image, remarks):
            measured.append(found)
    # One tool wrote all the labels, so the photos that show its habit decide for those that do not.
    shown = [each.frames_that_fit() for each in measured if each.orientation != 1 and each.image.shapes]
    habit = set[str]().union(*(frames for frames in shown if len(frames) == 1))
    for each in measured:
        frames = {UPRIGHT}
        if each.orientation != 1 and each.image.shapes:
            frames = {frame} if frame else each.frames_that_fit()
        if len(frames) > 1:
            frames = habit
        if len(frames) == 1:
            placed.append(_upright(each, min(frames), remarks))
        else:
            remarks.add(
                "EXIF-turned photos whose boxes fit either way (choose with --boxes upright or stored), left out",
                each.image.file,
            )
    return placed


def _measure(image: Labelled, remarks: Remarks) -> _Measured | None:
    try:
        str(image.file).encode()
    except UnicodeError:
        remarks.add("files whose path is not UTF-8, left out", ascii(str(image.file)))
        return None
    try:
        source = media.resolve(Path(image.file).absolute())
        if file_tree.kind_of(image.file) == "video":
            clip = media.video_header(source)
            return _Measured(image, (clip.width, clip.height), 1)
        # An answer holds for a whole document, but a box needs its page.
        header = media.image_header(source.at_page(1) if image.answers and not image.shapes else source)
    except RowError as error:
        remarks.add("files that cannot be used, left out", error.detail)
        return None
    size, listed = (header.width, header.height), image.listed_size
    found = _Measured(image, size, header.orientation)
    if listed and not any(_same_shape(listed, found.size_in(frame)) for frame in (UPRIGHT, STORED)):
        remarks.add(
            "images of another shape than is listed, as after a crop or a turn, left out",
            f"{image.file} is {size[0]} x {size[1]}, and is listed as {listed[0]} x {listed[1]}",
        )
        return None
    return found


def _same_shape(first: Size, second: Size) -> bool:
    """Whether one can be a resized copy of the other, whose sides were rounded."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= max(*first, *second)


def _upright(measured: _Measured, frame: str, remarks: Remarks) -> Labelled:
    image, drawn = measured.image, measured.drawn_size(frame)
    if image.shapes and drawn != measured.size_in(frame):
        remarks.add("images of another size than is listed, whose boxes are scaled", image.file)
    if frame == STORED:
        remarks.add("photos whose boxes are given the photo's EXIF turn", image.file)
    elif image.shapes and not _same_shape(image.listed_size or drawn, measured.size):
        remarks.add("photos whose listed size ignores their EXIF turn, and whose boxes do not", image.file)
    shapes = []
    for category, corners in image.shapes:
        fractions = corners if image.in_fractions else scaled(corners, 1 / drawn[0], 1 / drawn[1])
        if frame == STORED:
            fractions = _turned(fractions, measured.orientation)
        shapes.append(Shape(category, scaled(fractions, *measured.size)))
    return _inside(replace(image, shapes=shapes, in_fractions=False), measured.size, remarks)


def _turned(fractions: Corners, orientation: int) -> Corners:
    """Where a box of the stored picture is in the upright one."""
    flip_x, flip_y = FLIPS.get(orientation, (0, 0))
    flat = []
    for x, y in zip(fractions[0::2], fractions[1::2], strict=True):
        if orientation >= 5:
            x, y = y, x
        flat += [1 - x if flip_x else x, 1 - y if flip_y else y]
    return bounds(flat)[: len(fractions)]


def _inside(image: Labelled, size: Size, remarks: Remarks) -> Labelled:
    """The image with each of its boxes once, and cut to `size`."""
    shapes = list(_cut(image, size, remarks))
    distinct = list(dict.fromkeys(shapes))
    for _ in range(len(shapes) - len(distinct)):
        remarks.add("boxes that repeat another exactly, kept once", image.file)
    return replace(image, shapes=distinct)


def _cut(image: Labelled, size: Size, remarks: Remarks) -> Iterator[Shape]:
    for category, given in image.shapes:
        corners = tuple(round(value, DECIMALS) for value in given)
        inside = tuple(min(max(value, 0), edge) for value, edge in zip(corners, size * 2, strict=False))
        if len(corners) == 2:
            is_usable = inside == corners
        else:
            sides = inside[2] - inside[0], inside[3] - inside[1]
            is_usable = min(sides) > 0 and (image.in_fractions or max(sides) >= 1)
        if not is_usable:
            remarks.add("boxes with no area in their image, left out", f"{image.file}: {category} {list(corners)}")
            image.incomplete.add(category)
            continue
        if any(abs(new - old) > 0.01 for new, old in zip(inside, corners, strict=True)):
            remarks.add("boxes cut to their image's edge", f"{image.file}: {category} {list(corners)}")
        yield Shape(category, inside)
