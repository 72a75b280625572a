"""Still images. The header and the pixels come from one reading of the layout, so they agree."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import BinaryIO

from PIL import ExifTags, Image, TiffImagePlugin

from swift_ext.errors import RowError
from swift_ext.media import faults, formats, limits
from swift_ext.media.files import length_of, open_source
from swift_ext.media.layout import READERS, Layout, orientation_of
from swift_ext.media.pillow import load, open_as, open_heic, strictly
from swift_ext.media.pixels import upright_rgb, upright_size
from swift_ext.media.source import Source
from swift_ext.media.truncation import is_truncated


@dataclass(frozen=True)
class ImageHeader:
    """The size of the upright image."""

    width: int
    height: int


def image_header(source: Source) -> ImageHeader:
    """The size that `read_image` gives, found without decoding pixels."""
    with open_source(source) as file, strictly(source.name):
        _, layout = _inspect(file, source.name)
    return ImageHeader(*upright_size(*layout))


def read_image(source: Source) -> Image.Image:
    """The first frame as upright RGB, with transparency on white and no metadata."""
    with open_source(source) as file, strictly(source.name):
        kind, layout = _inspect(file, source.name)
        stored = open_heic(file, source.name).to_pillow() if kind == "HEIC" else open_as(file, kind)
        if stored.size != (layout.width, layout.height):
            raise faults.damaged(source.name, "its headers disagree about its size")
        # Pillow would turn a TIFF by an orientation in XMP, which the size that it reports does not allow for.
        stored.info.pop("xmp", None)
        load(stored)
        image = upright_rgb(stored, layout.orientation)
        if image is stored and kind not in ("JPEG", "PPM"):
            # The other plugins keep a decoder, or the file, for their later frames.
            image = stored.copy()
    image.info = {}
    return image


def snapshot(image: Image.Image, name: str) -> bytes:
    """An image in memory as an upright, uncompressed RGB file, which later changes to the image do not reach."""
    _check_size(name, *image.size)
    with strictly(name):
        load(image)
        image = upright_rgb(image, _loaded_orientation(image))
        return b"P6 %d %d 255\n" % image.size + image.tobytes()


def _loaded_orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):
        return 1


def _inspect(file: BinaryIO, name: str) -> tuple[str, Layout]:
    head = file.read(formats.HEAD_BYTES)
    kind = formats.sniff(head)
    if kind is None:
        raise faults.not_media(name, head, "an image")
    if kind not in formats.IMAGE_FORMATS:
        raise RowError(
            "video_as_image",
            f"The file {name} is a video, but the row gives it as an image.",
            "List it under `videos`, with a <video> tag in the text.",
        )
    if is_truncated(file, kind):
        raise faults.truncated(name)
    layout = READERS[kind](file) if kind in READERS else _layout_from_library(file, kind, name)
    _check_size(name, layout.width, layout.height)
    return kind, layout


def _layout_from_library(file: BinaryIO, kind: str, name: str) -> Layout:
    if kind == "HEIC":
        return Layout(*open_heic(file, name).size)
    image = open_as(file, kind)
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return _tiff_layout(image, length_of(file))
    return Layout(*image.size, orientation_of(image.info.get("exif", b""), image.info.get("xmp", b"")))


def _tiff_layout(image: TiffImagePlugin.TiffImageFile, length: int) -> Layout:
    """Pillow turns a TIFF upright itself, so no orientation is left to apply."""
    tags, names = image.tag_v2, ExifTags.Base
    for starts, counts in (names.StripOffsets, names.StripByteCounts), (names.TileOffsets, names.TileByteCounts):
        if any(
            start + count > length for start, count in zip(tags.get(starts, ()), tags.get(counts, ()), strict=False)
        ):
            raise EOFError
    return Layout(*image.size)


def _check_size(name: str, width: int, height: int) -> None:
    if width * height > limits.MAX_IMAGE_PIXELS:
        raise faults.too_many_pixels(name, (width, height), limits.MAX_IMAGE_PIXELS)
    if not width or not height:
        raise faults.damaged(name, f"its size is {width} x {height}")
