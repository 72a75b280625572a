"""The stored size and orientation of JPEG, PNG and WebP files, from a few small reads.

Pillow takes several times longer over a JPEG, reads all of a WebP, and decodes a PNG to find late metadata.
These readers raise `EOFError` for a truncated file and `ValueError` for a malformed one.
"""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from swift_ext.media.files import length_of, read_at

_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_BARE_MARKERS = frozenset({0x00, 0x01, *range(0xD0, 0xDA)})
_JPEG_XMP = b"http://ns.adobe.com/xap/1.0/\x00"
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)(\d)')
_MAX_METADATA_BYTES = 1 << 20


class Layout(NamedTuple):
    """A picture's size as stored, and the EXIF orientation that turns it upright."""

    width: int
    height: int
    orientation: int = 1


def orientation_of(exif: bytes, xmp: bytes = b"") -> int:
    """EXIF's orientation, or else XMP's, as in Pillow. Metadata that cannot be parsed says nothing."""
    while exif.startswith(b"Exif\x00\x00"):
        exif = exif[6:]
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (table,) = struct.unpack_from(order + "I", exif, 4)
        (count,) = struct.unpack_from(order + "H", exif, table)
        for at in range(table + 2, table + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, at)
            if tag == 0x0112:
                return int(struct.unpack_from(order + ("I" if kind in (4, 9) else "H"), exif, at + 8)[0])
    except struct.error:
        pass
    match = _XMP_ORIENTATION.search(xmp)
    return int(match[1]) if match else 1


def _jpeg(file: BinaryIO) -> Layout:
    size = None
    exif = xmp = b""
    at = 2
    while True:
        lead, marker, count = struct.unpack(">BBH", read_at(file, at, 4))
        if lead != 0xFF or marker == 0xFF or marker in _JPEG_BARE_MARKERS:
            at += 1
            continue
        if marker == 0xDA:
            break
        if marker in _JPEG_FRAME_MARKERS:
            size = struct.unpack(">HH", read_at(file, at + 5, 4))
        elif marker == 0xE1 and count > 2:
            body = read_at(file, at + 4, count - 2)
            if body.startswith(b"Exif\x00\x00"):
                exif = exif or body
            elif body.startswith(_JPEG_XMP):
                xmp = body
        at += 2 + count
    if size is None:
        raise ValueError("its header gives no size")
    _find_jpeg_end(file, at)
    return Layout(size[1], size[0], orientation_of(exif, xmp))


def _find_jpeg_end(file: BinaryIO, scan: int) -> None:
    """Look backwards for the end marker, which is not last when a phone appends a clip or a depth map."""
    end = length_of(file)
    step = 64
    while end - scan >= 2:
        start = max(scan, end - step)
        if b"\xff\xd9" in read_at(file, start, end - start):
            return
        end, step = start + 1, 1 << 16
    raise EOFError


def _png(file: BinaryIO) -> Layout:
    length = length_of(file)
    first, width, height = struct.unpack(">4sII", read_at(file, 12, 12))
    if first != b"IHDR":
        raise ValueError("its header gives no size")
    exif = b""
    texts = {}
    at = 8
    while True:
        header = read_at(file, at, 8)
        count, name = struct.unpack(">I4s", header)
        if name == b"IEND":
            break
        if not name.isalpha():
            raise ValueError(f"no chunk starts at byte {at}")
        if name == b"IDAT":
            at = _last_of_run(file, at, header, count + 12, length)
        elif name == b"eXIf":
            exif = read_at(file, at + 8, min(count, _MAX_METADATA_BYTES))
        elif name in (b"tEXt", b"zTXt", b"iTXt"):
            key, _, body = read_at(file, at + 8, min(count, _MAX_METADATA_BYTES)).partition(b"\x00")
            if key in (b"XML:com.adobe.xmp", b"Raw profile type exif"):
                texts[key] = _png_text(name, body)
        at += count + 12
    exif = exif or _from_hex_profile(texts.get(b"Raw profile type exif", b""))
    return Layout(width, height, orientation_of(exif, texts.get(b"XML:com.adobe.xmp", b"")))


def _last_of_run(file: BinaryIO, at: int, header: bytes, stride: int, length: int) -> int:
    """Writers cut the pixels into thousands of equal chunks: bisect for the last rather than visit each."""
    low, high = 0, (length - at - 8) // stride
    while low < high:
        middle = (low + high + 1) // 2
        if read_at(file, at + middle * stride, 8) == header:
            low = middle
        else:
            high = middle - 1
    return at + low * stride


def _png_text(name: bytes, body: bytes) -> bytes:
    if name == b"tEXt":
        return body
    text = body[1:] if name == b"zTXt" else body[2:].split(b"\x00", 2)[-1]
    if name == b"iTXt" and body.startswith(b"\x00"):
        return text
    try:
        return zlib.decompressobj().decompress(text, _MAX_METADATA_BYTES)
    except zlib.error:
        return b""


def _from_hex_profile(text: bytes) -> bytes:
    """ImageMagick stores EXIF as three lines of heading and then hex digits."""
    try:
        return bytes.fromhex(b"".join(text.split(b"\n")[3:]).decode())
    except ValueError:
        return b""


def _webp(file: BinaryIO) -> Layout:
    first = read_at(file, 12, 4)
    if first == b"VP8 ":
        width, height = struct.unpack("<HH", read_at(file, 26, 4))
        return Layout(width & 0x3FFF, height & 0x3FFF)
    if first == b"VP8L":
        bits = int.from_bytes(read_at(file, 21, 4), "little")
        return Layout((bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1)
    if first != b"VP8X":
        raise ValueError("its header gives no size")
    bits = int.from_bytes(read_at(file, 24, 6), "little")
    end = 8 + int.from_bytes(read_at(file, 4, 4), "little")
    metadata = {b"EXIF": b"", b"XMP ": b""}
    at = 12
    while at + 8 <= end:
        name, count = struct.unpack("<4sI", read_at(file, at, 8))
        if name in metadata:
            metadata[name] = read_at(file, at + 8, min(count, _MAX_METADATA_BYTES))
        at += 8 + count + count % 2
    return Layout((bits & 0xFFFFFF) + 1, (bits >> 24) + 1, orientation_of(metadata[b"EXIF"], metadata[b"XMP "]))


READERS: dict[str, Callable[[BinaryIO], Layout]] = {"JPEG": _jpeg, "PNG": _png, "WEBP": _webp}
