"""An image's header and pixels. Both come from one inspection of the file, so they agree."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from PIL import ExifTags, Image

from swift_ext.errors import RowError
from swift_ext.media import errors, formats, limits
from swift_ext.media.completeness import is_truncated, jpeg_ends_after
from swift_ext.media.files import open_source
from swift_ext.media.guard import in_force
from swift_ext.media.image import gif, opencv, png, tiff
from swift_ext.media.image.pillow import load, open_as, open_heic, orientation_in, strictly
from swift_ext.media.image.pixels import upright_rgb, upright_size
from swift_ext.media.source import Source


@dataclass(frozen=True)
class ImageHeader:
    """The size of the upright image."""

    width: int
    height: int


class _Stored(NamedTuple):
    """A picture's size as stored, and the EXIF orientation that turns it upright."""

    width: int
    height: int
    orientation: int = 1


def image_header(source: Source) -> ImageHeader:
    """The size that `read_image` gives, found without decoding pixels."""
    with open_source(source) as file, strictly(source.name):
        _, stored = _inspect(file, source.name)
    if guard := in_force.get():
        guard.count_image(source, stored.width, stored.height)
    return ImageHeader(*upright_size(*stored))


def read_image(source: Source) -> Image.Image:
    """The first frame as upright RGB, with transparency on white and no metadata."""
    with open_source(source) as file, strictly(source.name):
        kind, stored = _inspect(file, source.name)
        opened = _open(file, kind, source.name)
        if opened.size != (stored.width, stored.height):
            raise errors.damaged(source.name, "its headers disagree about its size")
        # Pillow would turn a TIFF by an orientation in XMP, which the size that it reports does not allow for.
        opened.info.pop("xmp", None)
        load(opened)
        image = upright_rgb(opened, stored.orientation)
        if image is opened and kind not in ("JPEG", "PPM"):
            # The other plugins keep a decoder, or the file, for their later frames.
            image = opened.copy()
    image.info = {}
    return image


def _open(file: BinaryIO, kind: str, name: str) -> Image.Image:
    if kind == "HEIC":
        return open_heic(file, name).to_pillow()
    if kind == "TIFF" and tiff.odd_depth(tags := tiff.read_tags(file)):
        return tiff.decode_odd_depth(file, tags)
    if kind == "JPEG2000" and (picture := opencv.deep_jpeg_2000(file)):
        return picture
    return open_as(file, kind)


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


def _inspect(file: BinaryIO, name: str) -> tuple[str, _Stored]:
    head = file.read(formats.HEAD_BYTES)
    kind = formats.sniff(head)
    if kind is None:
        raise errors.not_media(name, head, "an image")
    if kind not in formats.IMAGE_FORMATS:
        raise RowError(
            "video_as_image",
            f"The file {name} is a video, but the row gives it as an image.",
            "List it under `videos`, with a <video> tag in the text.",
        )
    if is_truncated(file, kind):
        raise errors.truncated(name)
    stored = _measure(file, kind, name)
    _check_size(name, stored.width, stored.height)
    return kind, stored


def _measure(file: BinaryIO, kind: str, name: str) -> _Stored:
    if kind == "HEIC":
        return _Stored(*open_heic(file, name).size)
    if kind == "GIF":
        return _Stored(*gif.size(file))
    if kind == "PNG":
        size, metadata = png.walk(file)
        return _Stored(*size, orientation_in(metadata))
    # A TIFF's decoder turns it upright, so no orientation is left to apply.
    if kind == "TIFF":
        tags = tiff.read_tags(file)
        return _Stored(*(tiff.upright_size(tags) if tiff.odd_depth(tags) else open_as(file, kind).size))
    image = open_as(file, kind)
    # Pillow has stopped reading where the pixel data begins, past any thumbnail with an end marker of its own.
    if kind == "JPEG" and not jpeg_ends_after(file, file.tell()):
        raise EOFError
    return _Stored(*image.size, orientation_in(image.info))


def _check_size(name: str, width: int, height: int) -> None:
    if width * height > limits.MAX_IMAGE_PIXELS:
        raise errors.too_many_pixels(name, (width, height), limits.MAX_IMAGE_PIXELS)
    if not width or not height:
        raise errors.damaged(name, f"its size is {width} x {height}")
