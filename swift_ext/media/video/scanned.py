"""What one pass over a video's packets finds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class VideoHeader:
    """The upright size, the number of frames and their average rate.

    `times` holds each frame's presentation time in seconds from the first, or is None when the rate is constant.
    """

    width: int
    height: int
    frames: int
    fps: float
    times: tuple[float, ...] | None = None


@dataclass(frozen=True)
class ScannedVideo:
    """A header, and what the decoder needs to find a frame again.

    `declared` is the container's own count of frames, or 0. The header counts those that a player shows.
    `stamps` holds their timestamps in the order of presentation, and `keys` the indices of the key frames among
    them. Both are empty where the timestamps cannot be trusted for seeking.
    """

    header: VideoHeader
    demuxer: str
    orientation: int
    declared: int
    stamps: Sequence[int]
    keys: Sequence[int]
