"""An image's header and pixels. Both come from one inspection of the file, so they agree."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple, cast

from PIL import ExifTags, Image

from swift_ext.errors import RowError
from swift_ext.media import errors, formats, limits
from swift_ext.media.completeness import is_truncated, jpeg_ends_after
from swift_ext.media.files import open_source
from swift_ext.media.guard import in_force
from swift_ext.media.image import gif, opencv, pdf, png, tiff, tiff_pages
from swift_ext.media.image.pillow import load, open_as, open_heic, orientation_in, strictly
from swift_ext.media.image.pixels import upright_rgb, upright_size
from swift_ext.media.source import Source


@dataclass(frozen=True)
class ImageHeader:
    """The size of the upright image: in pixels, or for a PDF's page in points."""

    width: int
    height: int
    orientation: int = field(default=1, compare=False, repr=False)
    """The EXIF orientation that has been applied to the stored picture."""
    detail: int = field(default=1, compare=False, repr=False)
    """How many pixels each unit of the size is worth. Only a PDF's page, which is drawn at any size, has over 1."""

    @property
    def full_size(self) -> tuple[int, int]:
        """The size that shows all the detail, which a model's limits are applied to."""
        return self.width * self.detail, self.height * self.detail


class _Stored(NamedTuple):
    """A picture's size as stored, and the EXIF orientation that turns it upright."""

    width: int
    height: int
    orientation: int = 1


def image_header(source: Source) -> ImageHeader:
    """The size that `read_image` gives, found without decoding pixels."""
    with open_source(source) as file, strictly(source.name):
        kind, _, stored = _inspect(file, source)
    header = ImageHeader(*upright_size(*stored), stored.orientation, pdf.PIXELS_PER_POINT if kind == "PDF" else 1)
    if guard := in_force.get():
        guard.count_image(source, *header.full_size)
    return header


def page_count(source: Source) -> int:
    """How many pages a PDF or TIFF has. Any other image has one."""
    with open_source(source) as file, strictly(source.name):
        return _page_count(source, _kind(file, source.name))


def read_image(source: Source, page_size: tuple[int, int] | None = None) -> Image.Image:
    """The page, or the first frame, as upright RGB, with transparency on white and no metadata.

    A PDF's page is drawn at `page_size`, if that is given. Any other image has the size of its header.
    """
    with open_source(source) as whole, strictly(source.name):
        kind, file, stored = _inspect(whole, source)
        if kind == "PDF":
            return pdf.render(source, (source.page or 1) - 1, page_size or (stored.width, stored.height))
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


def _inspect(file: BinaryIO, source: Source) -> tuple[str, BinaryIO, _Stored]:
    """The file's format, the file as its decoder is to see it, and the size of the source's page."""
    kind = _kind(file, source.name)
    if is_truncated(file, kind):
        raise errors.truncated(source.name)
    index = _page_index(source, _page_count(source, kind))
    if kind == "PDF":
        width, height = pdf.page_sizes(source)[index]
        _check_size(source.name, width * pdf.PIXELS_PER_POINT, height * pdf.PIXELS_PER_POINT)
        return kind, file, _Stored(width, height)
    if kind == "TIFF":
        file = cast(BinaryIO, tiff_pages.StartingAt(file, tiff_pages.directories(source)[index]))
    stored = _measure(file, kind, source.name)
    _check_size(source.name, stored.width, stored.height)
    return kind, file, stored


def _page_count(source: Source, kind: str) -> int:
    if kind == "PDF":
        return len(pdf.page_sizes(source))
    return len(tiff_pages.directories(source)) if kind == "TIFF" else 1


def _page_index(source: Source, pages: int) -> int:
    if source.page is None and pages > 1:
        raise errors.bad_page(
            f"The file {source.name} has {pages} pages, and the row does not say which.",
            'Give the image as {"path": ..., "page": 2}, counted from 1, or add a column "page". '
            "For several pages, list the file once for each.",
        )
    if (source.page or 1) > pages:
        detail = f"The row asks for page {source.page} of {source.name}, which has {pages}."
        raise errors.bad_page(detail, "Count pages from 1, in the order in which the file holds them.")
    return (source.page or 1) - 1


def _kind(file: BinaryIO, name: str) -> str:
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
    return kind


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
