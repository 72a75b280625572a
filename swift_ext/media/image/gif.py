"""A GIF's blocks. Pillow may allocate a whole frame as it opens one, before its size can be refused."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import BinaryIO

from swift_ext.media.files import length_of, read_at


def size(file: BinaryIO) -> tuple[int, int]:
    """The canvas, enlarged to hold the first frame as Pillow enlarges it."""
    width, height = struct.unpack("<HH", read_at(file, 6, 4))
    if (first := next(frame_offsets(file), None)) is None:
        raise ValueError("it holds no picture")
    left, top, frame_width, frame_height = struct.unpack("<4H", read_at(file, first + 1, 8))
    return max(width, left + frame_width), max(height, top + frame_height)


def frame_offsets(file: BinaryIO) -> Iterator[int]:
    """Where each frame begins. Raises `EOFError` if the file ends inside a block."""
    length = length_of(file)
    at = 13 + _palette_bytes(read_at(file, 10, 1)[0])
    while at < length and (block := read_at(file, at, 1)) in b",!\0":
        if block == b"\0":  # Some writers end a block twice.
            at += 1
            continue
        if block == b",":
            yield at
        at += 11 + _palette_bytes(read_at(file, at + 9, 1)[0]) if block == b"," else 2
        while count := read_at(file, at, 1)[0]:
            at += 1 + count
        at += 1
    if at > length:
        raise EOFError


def _palette_bytes(flags: int) -> int:
    return 6 << (flags & 7) if flags & 0x80 else 0
