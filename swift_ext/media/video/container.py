"""Open a video with FFmpeg, and decode it in order. Only the decoding process imports this."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import av
import av.logging
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from swift_ext.errors import RowError
from swift_ext.media import errors
from swift_ext.media.files import open_source
from swift_ext.media.source import Source

_REFUSED_SIZE = re.compile(r"Picture size (\d+)x(\d+)")


class Broken(Exception):
    """The stream is too damaged to use. `open_video` adds the file's name."""


@contextmanager
def open_video(source: Source, demuxer: str, max_pixels: int) -> Iterator[tuple[InputContainer, VideoStream]]:
    """FFmpeg gets one open file, one demuxer and no protocol, so it can reach nothing else."""
    # FFmpeg counts a frame's padding too. This bound only keeps it from allocating far more than the limit.
    bound = {"max_pixels": str(max_pixels + max_pixels // 8)}
    with open_source(source) as file, _complaints() as complaints:
        try:
            with av.open(
                file,
                "r",
                format=demuxer,
                options=bound,
                container_options={"protocol_whitelist": "none"},
                metadata_errors="replace",
            ) as container:
                stream = _picture_stream(container, source.name)
                stream.codec_context.options = bound
                # Loader workers supply the parallelism, and only one thread reports damage reliably.
                stream.codec_context.thread_count = 1
                yield container, stream
        except (av.FFmpegError, Broken) as error:
            for _, _, text in complaints:
                match = _REFUSED_SIZE.search(text)
                if match and int(match[1]) * int(match[2]) > max_pixels:
                    raise errors.too_many_pixels(source.name, None, max_pixels) from error
            raise errors.damaged(source.name, getattr(error, "strerror", error)) from error


@contextmanager
def _complaints() -> Iterator[list[tuple[int, str, str]]]:
    """FFmpeg's log, the only place where it says that it refused a frame for its size."""
    level = av.logging.get_level()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as lines:
            yield lines
    finally:
        av.logging.set_level(level)


def packets_of(container: InputContainer, stream: VideoStream) -> Iterator[av.Packet]:
    return (packet for packet in container.demux(stream) if packet.size)


def decode(stream: VideoStream, packets: Iterable[av.Packet]) -> Iterator[av.VideoFrame]:
    """The frames in the order of presentation. Damage ends them if it lasts to the end, and is `Broken` if not."""
    started = rejected = patched = False
    for packet in _then_flush(packets):
        started = started or packet is None or packet.is_keyframe
        try:
            frames = stream.codec_context.decode(packet)
        except av.FFmpegError:
            # A recording may begin between key frames, with packets that nothing can decode.
            rejected = started
            continue
        if rejected and packet is not None:
            raise Broken("a frame in the middle is damaged")
        for frame in frames:
            if frame.is_corrupt:
                patched = True
            elif patched:
                raise Broken("a frame in the middle is damaged")
            else:
                yield frame


def _then_flush(packets: Iterable[av.Packet]) -> Iterator[av.Packet | None]:
    yield from packets
    yield None


def _picture_stream(container: InputContainer, name: str) -> VideoStream:
    # Cover art is a video stream too.
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams:
        raise RowError("not_media", f"The file {name} has no video track.", "Give a video, or remove the row.")
    best = container.streams.best("video")
    stream = next((stream for stream in streams if stream is best), streams[0])
    if stream.codec_context is None:
        raise RowError("not_media", f"The video {name} uses a codec that PyAV lacks.", "Convert it to H.264.")
    return stream
