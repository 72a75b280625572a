"""Which of a video's frames lie in a time span."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from dataclasses import replace

from swift_ext.media import errors
from swift_ext.media.source import Source
from swift_ext.media.video.scanned import VideoHeader

# Timestamps are often rounded to milliseconds, and so are the times that people write.
_SLACK_SECONDS = 1e-3


def duration(header: VideoHeader) -> float:
    """Seconds from the start of the first frame to the end of the last."""
    by_rate = header.frames / header.fps
    return by_rate if header.times is None else max(by_rate, header.times[-1] + 1 / header.fps)


def cut(whole: VideoHeader, source: Source) -> tuple[int, VideoHeader]:
    """The file's index of the first frame in the source's time span, and the header of that span alone."""
    if source.is_whole:
        return 0, whole
    length = duration(whole)
    start, end = source.start, min(source.end or length, length)
    if start >= length:
        raise errors.bad_time_span(source.name, f"starts at {start:g} seconds, but the video lasts {length:g}")
    if whole.times is not None:
        return _cut_uneven(whole, whole.times, start, end)
    first, stop = _first_frame_from(start, whole.fps), _first_frame_from(end, whole.fps)
    if first == stop:
        fault = f"holds no frame: it runs from {start:g} to {end:g} seconds, at {whole.fps:g} frames a second"
        raise errors.bad_time_span(source.name, fault)
    return first, replace(whole, frames=stop - first)


def first_time(source: Source, header: VideoHeader) -> float:
    """The file's own time of the first frame in the source's time span. `header` is that of the span."""
    return source.start if header.times is not None else _first_frame_from(source.start, header.fps) / header.fps


def _first_frame_from(time: float, fps: float) -> int:
    return math.ceil(time * fps - min(_SLACK_SECONDS * fps, 0.25))


def _cut_uneven(whole: VideoHeader, times: tuple[float, ...], start: float, end: float) -> tuple[int, VideoHeader]:
    """A frame may stay on show for long, as in a screen recording, so the span opens with the one then on show."""
    first = bisect_right(times, start + _SLACK_SECONDS) - 1
    stop = max(first + 1, bisect_left(times, end - _SLACK_SECONDS))
    own = (0.0, *(time - start for time in times[first + 1 : stop]))
    return first, replace(whole, frames=len(own), fps=len(own) / (end - start), times=own)
