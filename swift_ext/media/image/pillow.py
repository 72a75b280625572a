"""Open images with Pillow on our terms, whatever other libraries have done to its global switches."""

from __future__ import annotations

import os
import struct
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO

from PIL import ExifTags, Image, ImageFile, JpegImagePlugin

from swift_ext.errors import RowError
from swift_ext.media import errors, limits

if TYPE_CHECKING:
    from pillow_heif import HeifFile


class _Switches:
    """Holds Pillow's switches at our values while any thread is reading, and then puts them back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers = 0
        self._saved = ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS
        os.register_at_fork(before=self._lock.acquire, after_in_parent=self._lock.release, after_in_child=self._forked)

    def __enter__(self) -> None:
        with self._lock:
            if not self._readers:
                self._saved = ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS
            self._readers += 1
            ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = False, limits.MAX_IMAGE_PIXELS

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers:
                ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = self._saved

    def _forked(self) -> None:
        if self._readers:
            ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = self._saved
        self._readers = 0
        self._lock.release()


_switches = _Switches()


@contextmanager
def strictly(name: str) -> Iterator[None]:
    """Run Pillow with no tolerance for broken files, and turn whatever it raises into a `RowError`."""
    try:
        with _switches:
            yield
    except (RowError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise errors.too_many_pixels(name, None, limits.MAX_IMAGE_PIXELS) from error
    except Exception as error:  # Pillow's plugins raise a dozen types, from SyntaxError to struct.error.
        if isinstance(error, EOFError) or "truncated" in str(error).lower():
            raise errors.truncated(name) from error
        raise errors.damaged(name, error) from error


def open_as(file: BinaryIO, kind: str) -> ImageFile.ImageFile:
    """Read the header with one plugin. `Image.open` would try the others, and judge the size before we do."""
    Image.init()
    file.seek(0)
    # JPEG's own factory goes on to look for further pictures in the file.
    factory = JpegImagePlugin.JpegImageFile if kind == "JPEG" else Image.OPEN[kind][0]
    return factory(file, "")


def orientation_in(info: Mapping[Any, object]) -> int:
    """EXIF's orientation, or else XMP's, from a picture's `info`. Metadata that cannot be parsed says nothing."""
    # A bare image, since some plugins decode their pixels before they answer, or remember a failure.
    bare = Image.Image()
    bare.info.update(info)
    try:
        orientation = bare.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):
        return 1
    return orientation if isinstance(orientation, int) else 1


def load(image: Image.Image) -> None:
    """Decode. Pillow brings a PNG's samples to 8 bits but not its transparent colour, which then matches none."""
    key = image.info.get("transparency")
    tiles = getattr(image, "tile", None)
    packing = tiles[0].args if tiles and image.format == "PNG" else None
    image.load()
    if packing == "RGB;16B" and isinstance(key, tuple):
        image.info["transparency"] = tuple(sample >> 8 for sample in key)
    elif packing in ("L;2", "L;4") and isinstance(key, int):
        brightest = 3 if packing == "L;2" else 15
        image.info["transparency"] = (key & brightest) * (255 // brightest)


def open_heic(file: BinaryIO, name: str) -> HeifFile:
    """The primary picture, not yet decoded. libheif turns it upright, in its size and in its pixels."""
    try:
        import pillow_heif
    except ImportError as error:
        raise RowError(
            "missing_extra",
            f"The file {name} is a HEIC image, and the HEIC decoder is not installed.",
            "Run `pip install pillow-heif`, or convert the file to JPEG.",
        ) from error
    file.seek(0)
    return pillow_heif.open_heif(file)
