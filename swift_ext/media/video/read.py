"""A video's header and frames, as the decoding process finds them."""

from __future__ import annotations

import logging
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import lru_cache

import numpy as np
from cachetools import LRUCache, cached

from swift_ext.errors import RowError
from swift_ext.media import cache, errors, formats, limits
from swift_ext.media.completeness import is_truncated
from swift_ext.media.files import content_key, open_source
from swift_ext.media.guard import in_force
from swift_ext.media.source import Source
from swift_ext.media.video import pool, span
from swift_ext.media.video.scanned import ScannedVideo, VideoHeader

logger = logging.getLogger("swift_ext")


# Annotations often end a little after their video does.
_HARMLESS_OVERRUN_SECONDS = 1.0

_collected: ContextVar[list[RowError] | None] = ContextVar("video warnings", default=None)


@contextmanager
def collect_warnings() -> Iterator[list[RowError]]:
    """Within the block, what this thread would log about short videos goes into the list, each message once."""
    warnings: list[RowError] = []
    token = _collected.set(warnings)
    try:
        yield warnings
    finally:
        _collected.reset(token)


def video_header(source: Source) -> VideoHeader:
    """The size and count of the frames that `read_frames` gives. A file is scanned again only after it changes."""
    if source.page:
        raise errors.bad_page(
            f"The video {source.name} is given a page.", "Remove it, or list the file under `images`."
        )
    scanned = _scan(source)
    whole = scanned.header
    if guard := in_force.get():
        guard.check_frame(source, whole.width, whole.height)
    _, header = span.cut(whole, source)
    if scanned.declared > whole.frames:
        _warn(_short(source, scanned.declared, f"holds {whole.frames}. Only those are sampled"))
    if source.end and source.end > span.duration(whole) + _HARMLESS_OVERRUN_SECONDS:
        detail = (
            f"The time span of the video {source.name} ends at {source.end:g} seconds, but the video lasts "
            f"{span.duration(whole):g}. It is read to its end."
        )
        _warn(RowError("span_past_end", detail, "Check that the times are in seconds, and are this video's."))
    return header


def read_frames(source: Source, indices: Sequence[int]) -> Iterator[np.ndarray]:
    """One upright, writable `height x width x 3` uint8 array for each index. Indices ascend, and may repeat.

    They count from the first frame of the source's time span.
    """
    wanted = [operator.index(index) for index in indices]
    scanned = _scan(source)
    first, header = span.cut(scanned.header, source)
    if wanted != sorted(wanted) or (wanted and not 0 <= wanted[0] <= wanted[-1] < header.frames):
        raise ValueError(f"Frame indices for {source.name} must ascend from 0 to at most {header.frames - 1}.")
    return _frames(source, scanned, Counter(first + index for index in wanted))


def _frames(source: Source, scanned: ScannedVideo, copies: Counter[int]) -> Iterator[np.ndarray]:
    if not copies:
        return
    untimed = replace(scanned, header=replace(scanned.header, times=None))
    samples = pool.run("sample", source, (untimed, list(copies), limits.MAX_FRAME_PIXELS), len(copies))
    for index, (found, pixels) in zip(copies, samples, strict=True):
        if found < index:
            outcome = f"only {found + 1} decode. The last is repeated in place of the rest"
            _warn(_short(source, scanned.header.frames, outcome))
        for _ in range(copies[index] - 1):
            yield pixels.copy()
        yield pixels


def _short(source: Source, listed: int, outcome: str) -> RowError:
    detail = f"The video {source.name} lists {listed} frames, but {outcome}."
    return RowError("short_video", detail, "Encode it again if its end matters.")


def _warn(warning: RowError) -> None:
    collected = _collected.get()
    if collected is None:
        _log_once(warning.detail)
    elif all(warning.detail != each.detail for each in collected):
        collected.append(warning)


@lru_cache(10_000)
def _log_once(message: str) -> None:
    logger.warning(message)


def _bytes_held(scanned: ScannedVideo) -> int:
    return 1024 + 8 * (len(scanned.stamps) + len(scanned.keys)) + 32 * len(scanned.header.times or ())


@cached(LRUCache(128 * 1024**2, getsizeof=_bytes_held), key=content_key, lock=cache.lock)
def _scan(source: Source) -> ScannedVideo:
    (scanned,) = pool.run("scan", source, (_demuxer(source), limits.MAX_FRAME_PIXELS, limits.MAX_VIDEO_FRAMES), 1)
    return scanned


def _demuxer(source: Source) -> str:
    with open_source(source) as file:
        head = file.read(formats.HEAD_BYTES)
        kind = formats.sniff(head)
        if kind is None:
            raise errors.not_media(source.name, head, "a video")
        if kind not in formats.VIDEO_FORMATS:
            raise RowError(
                "image_as_video",
                f"The file {source.name} is an image ({kind}), but the row gives it as a video.",
                "List it under `images`, with an <image> tag in the text, or give the video as a list of frames.",
            )
        if is_truncated(file, kind):
            raise errors.truncated(source.name)
    return formats.VIDEO_FORMATS[kind]
