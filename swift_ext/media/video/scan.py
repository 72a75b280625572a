"""Read a video's header from its packets. Only the first frame is decoded, for its size and rotation."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

import av
import numpy as np
from av.video.stream import VideoStream

from swift_ext.errors import RowError
from swift_ext.media import errors
from swift_ext.media.image.pixels import upright_size
from swift_ext.media.source import Source
from swift_ext.media.video.container import Broken, decode, open_video, packets_of
from swift_ext.media.video.scanned import ScannedVideo, VideoHeader

# The other containers guess presentation times, or seek only roughly.
_SEEKABLE = ("mov", "matroska")

# FFmpeg's own default, for a single frame that declares no rate.
_DEFAULT_FPS = 25.0

# The signs of a display matrix's upper left corner, and the EXIF orientation that does the same.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


@dataclass
class _Tally:
    """Notes each packet as it passes."""

    name: str
    max_frames: int
    packets: int = 0
    shown: int = 0
    last_is_partial: bool = False
    stamps: array[int] = field(default_factory=lambda: array("q"))
    key_stamps: list[int] = field(default_factory=list)

    def note(self, packet: av.Packet) -> av.Packet:
        self.packets += 1
        self.last_is_partial = packet.is_corrupt
        _check_frames(self.name, self.packets, self.max_frames)
        if not packet.is_discard:
            self.shown += 1
            if packet.pts is not None:
                self.stamps.append(packet.pts)
                if packet.is_keyframe:
                    self.key_stamps.append(packet.pts)
        return packet


def scan(source: Source, demuxer: str, max_pixels: int, max_frames: int) -> Iterator[ScannedVideo]:
    """Yields one `ScannedVideo`: every job of the decoding process is a generator."""
    name = source.name
    with open_video(source, demuxer, max_pixels) as (container, stream):
        _check_pixels(name, stream.codec_context.width, stream.codec_context.height, max_pixels)
        _check_frames(name, stream.frames, max_frames)
        tally = _Tally(name, max_frames)
        packets = map(tally.note, packets_of(container, stream))
        first = next(decode(stream, packets), None)
        for _ in packets:
            pass
        if tally.last_is_partial or (demuxer == "mov" and _index_overruns(stream, container.size)):
            raise errors.truncated(name)
        if first is None:
            raise Broken("none of its frames decodes")
        _check_pixels(name, first.width, first.height, max_pixels)

        stamps = np.unique(np.asarray(tally.stamps))
        frames = tally.shown
        if len(stamps) != frames:
            stamps = stamps[:0]
        elif demuxer in _SEEKABLE and first.pts in stamps:
            # A recording may begin between key frames, with packets that give no picture.
            stamps = stamps[stamps >= first.pts]
            frames = len(stamps)
        fps, times = _timing(stream, stamps, exact_rate=demuxer == "mov" and stream.frames in (0, frames))
        orientation = _orientation(first)
        header = VideoHeader(*upright_size(first.width, first.height, orientation), frames, fps, times)
        if demuxer not in _SEEKABLE:
            stamps = stamps[:0]
        keys = np.flatnonzero(np.isin(stamps, tally.key_stamps))
        # An MP4 counts the frames that its edit list cuts away too.
        declared = 0 if demuxer == "mov" else stream.frames
    yield ScannedVideo(header, demuxer, orientation, declared, array("q", stamps), array("q", keys))


def _index_overruns(stream: VideoStream, length: int | None) -> bool:
    """An MP4 may leave the size of its data open, but its index still says where the last frame ends."""
    entries = stream.index_entries
    last = entries[len(entries) - 1] if len(entries) else None
    return last is not None and length is not None and last.pos + last.size > length


def _timing(stream: VideoStream, stamps: np.ndarray, exact_rate: bool) -> tuple[float, tuple[float, ...] | None]:
    """The average rate, and the times if they are uneven. Only MP4 and MOV measure the rate that they declare."""
    declared = float(stream.average_rate or stream.guessed_rate or _DEFAULT_FPS)
    if len(stamps) < 2 or stream.time_base is None:
        return declared, None
    times = (stamps - stamps[0]) * float(stream.time_base.numerator) / stream.time_base.denominator
    step = float(times[-1]) / (len(times) - 1)
    # Timestamps are rounded to the time base, and often to milliseconds before that.
    slack = min(max(float(stream.time_base), 1e-3), step / 4) * 1.001
    steps = np.arange(len(times))
    believed = (exact_rate and stream.average_rate) or abs(times[-1] - steps[-1] / declared) <= slack
    fps = declared if believed else 1 / step
    if np.abs(times - steps * step).max() <= slack:
        return fps, None
    return fps, tuple(times.tolist())


def _orientation(frame: av.VideoFrame) -> int:
    """The nearest quarter turn, with or without a mirror."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    corner = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)
    return _ORIENTATIONS.get(tuple(np.sign(corner).tolist()), 1)


def _check_pixels(name: str, width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise errors.too_many_pixels(name, (width, height), limit)


def _check_frames(name: str, frames: int, limit: int) -> None:
    if frames > limit:
        raise RowError("too_large", f"The video {name} has over {limit:,} frames.", "Cut it into shorter clips.")
