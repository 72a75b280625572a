"""Pictures for a page: pixels in a data URI, with a grid and boxes to draw over them."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field

from PIL import Image

IMAGE_PIXELS, FRAME_PIXELS = 2_500_000, 150_000
"""The most that is stored. A page of small print stays legible when it is enlarged."""
LONGEST_SIDE = 16_000
"""JPEG holds up to 65,500."""


@dataclass(frozen=True)
class Outline:
    """A box to draw."""

    corners: Sequence[float]
    """x and y of two corners, or of one point, from 0 to 1."""
    name: str
    kind: str = ""
    """A CSS class."""

    @property
    def place(self) -> tuple[float, float, float, float]:
        """Left, top, width and height, cut to the picture."""
        xs, ys = (sorted(min(max(value, 0), 1) for value in self.corners[axis::2]) for axis in (0, 1))
        return xs[0], ys[0], xs[-1] - xs[0], ys[-1] - ys[0]


@dataclass(frozen=True)
class Picture:
    uri: str
    width: int
    height: int
    outlines: Sequence[Outline] = ()
    grid: tuple[int, int] | None = None
    """Columns and rows."""

    @classmethod
    def of(
        cls,
        image: Image.Image,
        most_pixels: int = IMAGE_PIXELS,
        outlines: Sequence[Outline] = (),
        grid: tuple[int, int] | None = None,
    ) -> Picture:
        scale = min(1, (most_pixels / (image.width * image.height)) ** 0.5, LONGEST_SIDE / max(image.size))
        image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
        data = io.BytesIO()
        image.save(data, "JPEG", quality=85, subsampling=0)
        return cls(f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}", *image.size, outlines, grid)

    @property
    def shown_width(self) -> int:
        """In CSS pixels. A long receipt is not shrunk to fit a height, and a tiny image is not blown up to fill one."""
        return min(440, max(min(260, self.width), round(380 * self.width / self.height)), max(140, 2 * self.width))

    @property
    def enlarged_width(self) -> int:
        return max(self.width, 2 * self.shown_width, min(1200, round(800 * self.width / self.height)))


@dataclass(frozen=True)
class Frame:
    """A small picture with a label under it."""

    picture: Picture
    label: str
    kind: str = ""
    """A CSS class."""


@dataclass(frozen=True)
class Figure:
    """An image, or the frames of a clip, with a caption."""

    name: str
    caption: str
    picture: Picture | None = None
    frames: Sequence[Frame] = field(default_factory=list)
