"""Chooses the grid of tiles for an image. The floating-point form is part of the rule, since it decides ties."""

from __future__ import annotations

from functools import cache

from swift_ext.geometry.plan import Size

TILE_AREA_CAP = 0.6
"""A grid earns nothing for covering more than this share of the image's area."""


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
