"""Decode chosen frames of a video.

Frame `i` is the `i`-th that decoding from the start gives. Seeking is a shortcut to the same frame, taken only
while every frame bears the timestamp that the scan expects.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from swift_ext.media.image.pixels import upright_rgb, upright_size
from swift_ext.media.source import Source
from swift_ext.media.video.container import Broken, decode, open_video, packets_of
from swift_ext.media.video.scanned import ScannedVideo

# A seek throws away the frames that the decoder has in hand, so it must skip more than those.
_MIN_FRAMES_SKIPPED = 4

# A recording that was stopped abruptly loses its last few frames. The one before them stands in.
_MOST_SECONDS_REPEATED = 1

# The index of a frame and its pixels. The index is less than the one asked for where the video ended early.
SampledFrame = tuple[int, np.ndarray]


class _Lost(Exception):
    """A seek did not lead to the expected frames."""


def sample(source: Source, scanned: ScannedVideo, indices: Sequence[int], max_pixels: int) -> Iterator[SampledFrame]:
    """One sample for each of `indices`, which rise strictly."""
    wanted = deque(indices)
    try:
        yield from _pass(source, scanned, wanted, max_pixels, may_seek=bool(scanned.keys))
    except _Lost:
        yield from _pass(source, scanned, wanted, max_pixels, may_seek=False)


def _pass(
    source: Source, scanned: ScannedVideo, wanted: deque[int], max_pixels: int, may_seek: bool
) -> Iterator[SampledFrame]:
    """Takes each index off `wanted` as it is served."""
    reformatter = VideoReformatter()
    with open_video(source, scanned.demuxer, max_pixels) as (container, stream):
        frames = decode(stream, packets_of(container, stream))
        position, last, sought = -1, None, False
        while wanted:
            # The first frame is always decoded, to see that the stream starts where its timestamps do.
            key = _key_before(scanned, wanted[0]) if may_seek and last is not None else 0
            try:
                if key - position > _MIN_FRAMES_SKIPPED:
                    position, sought = key - 1, True
                    container.seek(scanned.stamps[key], stream=stream)
                    frames = _from_stamp(decode(stream, packets_of(container, stream)), scanned.stamps[key])
                frame = next(frames, None)
            except (Broken, av.FFmpegError):
                if sought:
                    raise _Lost from None
                raise
            if frame is None:
                if sought and position + 1 < scanned.header.frames:
                    raise _Lost
                break
            position, last = position + 1, frame
            if may_seek and (position >= len(scanned.stamps) or frame.pts != scanned.stamps[position]):
                if sought:
                    raise _Lost
                may_seek = False
            if position == wanted[0]:
                wanted.popleft()
                yield position, _to_rgb(frame, scanned, reformatter)
        if wanted:
            decoded, listed = position + 1, scanned.header.frames
            if last is None or listed - decoded > min(decoded, scanned.header.fps * _MOST_SECONDS_REPEATED):
                raise Broken(f"only {decoded} of its {listed} frames decode")
            ending = position, _to_rgb(last, scanned, reformatter)
            yield from (ending for _ in wanted)


def _key_before(scanned: ScannedVideo, index: int) -> int:
    count = bisect_right(scanned.keys, index)
    return scanned.keys[count - 1] if count else 0


def _from_stamp(frames: Iterator[av.VideoFrame], stamp: int) -> Iterator[av.VideoFrame]:
    """A seek may land on an earlier key frame."""
    return (frame for frame in frames if frame.pts is None or frame.pts >= stamp)


def _to_rgb(frame: av.VideoFrame, scanned: ScannedVideo, reformatter: VideoReformatter) -> np.ndarray:
    # A recorded call can change size on the way, so every frame is brought to the size of the first.
    width, height = upright_size(scanned.header.width, scanned.header.height, scanned.orientation)
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    # Bicubic is FFmpeg's default and so decord's. It matters wherever the colour planes are interpolated.
    converted = reformatter.reformat(frame, width, height, "rgba" if has_alpha else "rgb24", interpolation="BICUBIC")
    pixels = converted.to_ndarray()
    if has_alpha or scanned.orientation != 1:
        return np.array(upright_rgb(Image.fromarray(pixels), scanned.orientation))
    return np.ascontiguousarray(pixels)
