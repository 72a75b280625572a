"""Rotary positions of a row, from its spans alone."""

from __future__ import annotations

import numpy as np

from swift_ext.geometry.plan import RowPlan


def flat_positions(row: RowPlan) -> np.ndarray:
    """`[1, length]`: every token counts up."""
    return np.arange(len(row), dtype=np.int64)[None]


def time_positions(frames: np.ndarray, seconds_per_frame: float, tokens_per_second: float) -> np.ndarray:
    """The time of each numbered frame. The publisher multiplies in float32, in this order, and truncates once."""
    seconds = frames.astype(np.float32) * np.float32(seconds_per_frame)
    return (seconds * np.float32(tokens_per_second)).astype(np.int64)


def spatial_positions(row: RowPlan, tokens_per_second: float) -> np.ndarray:
    """`[3, length]`: time, row and column.

    Text counts up on all three axes. A grid that starts at position p puts its token at (frame, row,
    column) on (p + the frame's time, p + row, p + column). Text goes on from the largest position so far.
    """
    positions = np.empty((3, len(row)), dtype=np.int64)
    done = position = 0
    for span in row.spans:
        merge = span.media.merge
        for start, end, grid in span.runs():
            positions[:, done:start] = np.arange(position, position + start - done)
            position += start - done
            place = np.indices((grid.frames, grid.rows // merge, grid.columns // merge)).reshape(3, -1)
            place[0] = time_positions(place[0], span.media.seconds_per_frame, tokens_per_second)
            positions[:, start:end] = place + position
            position += int(place.max()) + 1
            done = end
    positions[:, done:] = np.arange(position, position + len(row) - done)
    return positions
