"""A PNG's size and metadata, from a walk over its chunks.

Pillow would decode the pixels to find metadata that follows them, or to see that the file is cut short.
"""

from __future__ import annotations

import struct
import zlib
from typing import BinaryIO

from swift_ext.media.files import length_of, read_at

_MAX_METADATA_BYTES = 1 << 20


def walk(file: BinaryIO) -> tuple[tuple[int, int], dict[str, bytes | str]]:
    """The size, and the EXIF and XMP under the keys of Pillow's `info`. Raises `EOFError` for a truncated file."""
    length = length_of(file)
    first, width, height = struct.unpack(">4sII", read_at(file, 12, 12))
    if first != b"IHDR":
        raise ValueError("its header gives no size")
    metadata: dict[str, bytes | str] = {}
    texts: dict[str, tuple[bytes, bytes]] = {}
    at = 8
    while True:
        header = read_at(file, at, 8)
        count, name = struct.unpack(">I4s", header)
        if name == b"IEND":
            return (width, height), metadata | {key: _text(*chunk).decode("latin-1") for key, chunk in texts.items()}
        if not name.isalpha():
            raise ValueError(f"no chunk starts at byte {at}")
        if name == b"IDAT":
            at = _last_of_run(file, at, header, count + 12, length)
        elif name == b"eXIf":
            metadata["exif"] = read_at(file, at + 8, min(count, _MAX_METADATA_BYTES))
        elif name in (b"tEXt", b"zTXt", b"iTXt"):
            key, _, body = read_at(file, at + 8, min(count, _MAX_METADATA_BYTES)).partition(b"\x00")
            if key in (b"XML:com.adobe.xmp", b"Raw profile type exif"):
                texts[key.decode()] = name, body
        at += count + 12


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


def _text(name: bytes, body: bytes) -> bytes:
    if name == b"tEXt":
        return body
    text = body[1:] if name == b"zTXt" else body[2:].split(b"\x00", 2)[-1]
    if name == b"iTXt" and body.startswith(b"\x00"):
        return text
    try:
        return zlib.decompressobj().decompress(text, _MAX_METADATA_BYTES)
    except zlib.error:
        return b""
