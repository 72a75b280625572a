"""Whether a file is shorter than its own structure says, without decoding it.

A complete file always passes, whatever follows its end. PNG and TIFF are checked as their headers are read.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import BinaryIO

from swift_ext.media.files import length_of, read_at
from swift_ext.media.image import gif

_EBML_SEGMENT = 0x18538067


def is_truncated(file: BinaryIO, kind: str) -> bool:
    check = _CHECKS.get(kind)
    try:
        return check is not None and check(file, length_of(file))
    except EOFError:
        return True


def jpeg_ends_after(file: BinaryIO, start: int) -> bool:
    """Look backwards for the end marker, which is not last when a phone appends a clip or a depth map."""
    end = length_of(file)
    step = 64
    while end - start >= 2:
        at = max(start, end - step)
        if b"\xff\xd9" in read_at(file, at, end - at):
            return True
        end, step = at + 1, 1 << 16
    return False


def _boxes(file: BinaryIO, length: int) -> bool:
    """MP4, MOV, AVIF and HEIC: a box of content overruns the file, or the index or the data never comes."""
    at = 0
    seen = set()
    while at + 8 <= length:
        size, name = struct.unpack(">I4s", read_at(file, at, 8))
        if size == 1 and name.isalpha():
            size = int.from_bytes(read_at(file, at + 8, 8), "big")
        seen.add(name)
        if size < 8:  # Zero means "to the end of the file".
            break
        at += size
        if at > length and name in (b"moov", b"moof", b"mdat", b"meta"):
            return True
    return not (b"meta" in seen or {b"moov", b"mdat"} <= seen)


def _riff(file: BinaryIO, length: int) -> bool:
    """WebP and AVI. A writer that could not seek back leaves the size at its largest value."""
    size = int.from_bytes(read_at(file, 4, 4), "little")
    return size != 0xFFFFFFFF and 8 + size > length


def _ebml(file: BinaryIO, length: int) -> bool:
    """MKV and WebM. A live recording leaves its outer sizes open, so the walk steps inside those elements."""
    at = 0
    while at < length:
        name, name_width = _ebml_number(file, at)
        if not 1 <= name_width <= 4:
            return False
        coded, width = _ebml_number(file, at + name_width)
        if not width:
            return False
        at += name_width + width
        mask = (1 << 7 * width) - 1
        if coded & mask != mask:
            at += coded & mask
            if name == _EBML_SEGMENT and coded & mask:
                break
    return at > length


def _ebml_number(file: BinaryIO, at: int) -> tuple[int, int]:
    """The number with its length marker, and its width in bytes, which is 0 where no number starts."""
    first = read_at(file, at, 1)[0]
    width = 9 - first.bit_length() if first else 0
    return int.from_bytes(read_at(file, at, width), "big"), width


def _gif(file: BinaryIO, length: int) -> bool:
    """Some writers omit the trailer, so a GIF is truncated only where the walk over its blocks runs out."""
    if read_at(file, length - 2, 2) != b"\x00;":
        for _ in gif.frame_offsets(file):
            pass
    return False


def _bmp(file: BinaryIO, length: int) -> bool:
    """Writers fill in the size field carelessly, so the size comes from the rows of an uncompressed picture."""
    start, header = struct.unpack("<II", read_at(file, 10, 8))
    if header < 40:
        return False
    width, height, _, bits, compression = struct.unpack("<iiHHI", read_at(file, 18, 16))
    stride = (width * bits + 31) // 32 * 4
    return compression in (0, 3) and start + stride * (abs(height) - 1) + (width * bits + 7) // 8 > length


_CHECKS: dict[str, Callable[[BinaryIO, int], bool]] = {
    "JPEG": lambda file, _: not jpeg_ends_after(file, 0),
    "MP4": _boxes,
    "AVIF": _boxes,
    "HEIC": _boxes,
    "WEBP": _riff,
    "AVI": _riff,
    "MKV": _ebml,
    "GIF": _gif,
    "BMP": _bmp,
}
