"""A video's header and frames, as the decoding process finds them."""

from __future__ import annotations

import logging
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from cachetools import LRUCache, cached

from swift_ext.errors import RowError
from swift_ext.media import cache, errors, formats, limits
from swift_ext.media.completeness import is_truncated
from swift_ext.media.files import content_key, open_source
from swift_ext.media.source import Source
from swift_ext.media.video import pool
from swift_ext.media.video.scanned import ScannedVideo, VideoHeader

logger = logging.getLogger("swift_ext")


def video_header(source: Source) -> VideoHeader:
    """The size and count of the frames that `read_frames` gives. A file is scanned again only after it changes."""
    return _scan(source).header


def read_frames(source: Source, indices: Sequence[int]) -> Iterator[np.ndarray]:
    """One upright, writable `height x width x 3` uint8 array for each index. Indices ascend, and may repeat."""
    wanted = [operator.index(index) for index in indices]
    scanned = _scan(source)
    if wanted != sorted(wanted) or (wanted and not 0 <= wanted[0] <= wanted[-1] < scanned.header.frames):
        raise ValueError(f"Frame indices for {source.name} must ascend from 0 to at most {scanned.header.frames - 1}.")
    return _frames(source, scanned, Counter(wanted))


def _frames(source: Source, scanned: ScannedVideo, copies: Counter[int]) -> Iterator[np.ndarray]:
    if not copies:
        return
    untimed = replace(scanned, header=replace(scanned.header, times=None))
    samples = pool.run("sample", source, (untimed, list(copies), limits.MAX_FRAME_PIXELS), len(copies))
    warned = False
    for index, (found, pixels) in zip(copies, samples, strict=True):
        if found < index and not warned:
            warned = True
            logger.warning(
                "The video %s lists %d frames, but only %d decode. The last is repeated in place of the rest.",
                source.name,
                scanned.header.frames,
                found + 1,
            )
        for _ in range(copies[index] - 1):
            yield pixels.copy()
        yield pixels


def _bytes_held(scanned: ScannedVideo) -> int:
    return 1024 + 8 * (len(scanned.stamps) + len(scanned.keys)) + 32 * len(scanned.header.times or ())


@cached(LRUCache(128 * 1024**2, getsizeof=_bytes_held), key=content_key, lock=cache.lock)
def _scan(source: Source) -> ScannedVideo:
    (scanned,) = pool.run("scan", source, (_demuxer(source), limits.MAX_FRAME_PIXELS, limits.MAX_VIDEO_FRAMES), 1)
    if scanned.declared > scanned.header.frames:
        logger.warning(
            "The video %s lists %d frames, but holds %d. Only those are sampled.",
            source.name,
            scanned.declared,
            scanned.header.frames,
        )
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
