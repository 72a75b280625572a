"""The publishers' rules for image sizes and frame counts that several families share.

The floating-point form of each rule is part of it: servers round the same way, and rounding decides ties.
"""

from __future__ import annotations

import math

from swift_ext.errors import RowError
from swift_ext.geometry.plan import Size

MAX_SIDE_RATIO = 200


def fit(size: Size, unit: int, least: float, most: float) -> Size:
    """The size nearest to `size` whose sides are multiples of `unit`, with `least` to `most` pixels."""
    width, height = size
    if max(size) / min(size) > MAX_SIDE_RATIO:
        raise RowError(
            "extreme_shape",
            f"The picture is {width} x {height}: one side is over {MAX_SIDE_RATIO} times the other.",
            "Crop it, or cut it into several pictures.",
        )
    columns, rows = (max(1, round(side / unit)) for side in size)
    if columns * rows * unit**2 > most:
        shrink = math.sqrt(width * height / most)
        columns, rows = (max(1, math.floor(side / shrink / unit)) for side in size)
    elif columns * rows * unit**2 < least:
        grow = math.sqrt(least / (width * height))
        columns, rows = (math.ceil(side * grow / unit) for side in size)
    return columns * unit, rows * unit


def paired_frame_count(total: int, rate: float, fps: float, least: int, most: int) -> int:
    """`fps` frames a second within the limits, rounded down to an even number, or the only one there is."""
    wanted = max(total / rate * fps, least + least % 2)
    count = min(wanted, most, total)
    return max(1, math.floor(count / 2) * 2)


def frame_count(total: int, rate: float, fps: float, least: int, most: int) -> int:
    """`fps` frames for each second of the clip, within the limits, and never more than it has."""
    return max(1, min(max(int(total / rate * min(fps, rate)), least), most, total))
