"""The publishers' rules for image sizes, frame counts and tile grids.

The floating-point form of each rule is part of it: servers round the same way, and rounding decides ties.
"""

from __future__ import annotations

import math
from functools import cache

from swift_ext.errors import RowError
from swift_ext.geometry.plan import Size

MAX_SIDE_RATIO = 200
FAST_SHARE = 0.3
"""A fast frame's tokens, as a share of a slow frame's."""
TILE_AREA_CAP = 0.6
"""A grid earns nothing for covering more than this share of the image's area."""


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
    """Keye-VL Preview takes an even number of frames, or the only one there is."""
    wanted = max(total / rate * fps, least + least % 2)
    count = min(wanted, most, total)
    return max(1, math.floor(count / 2) * 2)


def frame_count(total: int, rate: float, fps: float, least: int, most: int) -> int:
    """`fps` frames for each second of the clip, within the limits, and never more than it has."""
    return max(1, min(max(int(total / rate * min(fps, rate)), least), most, total))


def slow_and_fast_sizes(
    size: Size, slow: int, fast: int, unit: int, least: int, most: int, total: int
) -> tuple[Size, Size]:
    """Keye-VL 1.5's sizes for slow and for fast frames.

    A slow frame may take the smallest count of tokens at which the clip passes `total` pixels, so the
    total can be overshot by one token a frame.
    """
    area = unit**2
    low, high = least / unit / unit, most / unit / unit
    fewest = int(low)
    while low < high:
        tokens = int(low + high) // 2
        if (slow * tokens + fast * max(int(FAST_SHARE * tokens), fewest)) * area > total:
            high = tokens
        else:
            low = tokens + 1
    width, height = fit(size, unit, least, low * area)
    return (width, height), fit(size, unit, least, max(int(width * height // area * FAST_SHARE) * area, least))


@cache
def _tile_grids(least: int, most: int) -> list[tuple[int, int]]:
    return [
        (columns, count // columns)
        for count in range(least, most + 1)
        for columns in range(1, count + 1)
        if count % columns == 0
    ]


def tile_grid(size: Size, tile: int, least: int, most: int) -> tuple[int, int]:
    """Columns and rows of the first grid, by tile count and then columns, that suits the image best."""
    width, height = size
    shape = width / height

    def score(grid: tuple[int, int]) -> float:
        columns, rows = grid
        cover = min(columns * rows * tile * tile / (width * height), TILE_AREA_CAP)
        return cover * min((columns / rows) / shape, shape / (columns / rows))

    return max(_tile_grids(least, most), key=score)
