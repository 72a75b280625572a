"""Finds the box around one of Label Studio's brush masks."""

from __future__ import annotations

from collections.abc import Iterator

from swift_ext.convert.labels import Corners
from swift_ext.geometry.plan import Size

CHANNELS = 4
"""A mask is an RGBA picture, and its alpha says what is painted."""


def painted_box(code: bytes, size: Size) -> Corners:
    """The box in pixels. Raises `ValueError` if `code` is no mask of that size, or has nothing painted."""
    width, height = size
    columns, rows = [], []
    for start, end in _nonzero_runs(code, width * height * CHANNELS):
        # The pixels whose alpha, their last value, lies in the run.
        first, last = start // CHANNELS, end // CHANNELS - 1
        if first <= last:
            rows += [first // width, last // width]
            columns += [first % width, last % width] if rows[-2] == rows[-1] else [0, width - 1]
    if not rows:
        raise ValueError("the mask is empty")
    return min(columns), min(rows), max(columns) + 1, max(rows) + 1


def _nonzero_runs(code: bytes, total: int) -> Iterator[tuple[int, int]]:
    """Where the values are not 0, in the run-length code of thi.ng's rle-pack."""
    bits, place = "".join(f"{byte:08b}" for byte in code), 0

    def take(count: int) -> int:
        nonlocal place
        place += count
        if place > len(bits):
            raise ValueError("the mask is cut short")
        return int(bits[place - count : place], 2)

    if take(32) != total:
        raise ValueError("the mask has another size than its image")
    value_bits = take(5) + 1
    length_bits = [take(4) + 1 for _ in range(4)]
    done = 0
    while done < total:
        is_repeat = take(1)
        length = take(length_bits[take(2)]) + 1
        for step in [length] if is_repeat else [1] * length:
            if take(value_bits):
                yield done, done + step
            done += step
