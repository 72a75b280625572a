"""Video. FFmpeg runs only in a child process, under a deadline."""

from __future__ import annotations

import logging
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from swift_ext.errors import RowError
from swift_ext.media import faults, formats, limits, pool
from swift_ext.media.clip import Clip, VideoHeader
from swift_ext.media.files import identity, open_source
from swift_ext.media.memo import Memo
from swift_ext.media.source import Source
from swift_ext.media.truncation import is_truncated

logger = logging.getLogger("swift_ext")

# Weighed in bytes, roughly.
_clips: Memo[Clip] = Memo(128 * 1024**2)


def video_header(source: Source) -> VideoHeader:
    """The size and count of the frames that `read_frames` gives. A file is scanned again only after it changes."""
    return _clip(source).header


def read_frames(source: Source, indices: Sequence[int]) -> Iterator[np.ndarray]:
    """One upright, writable `height x width x 3` uint8 array for each index. Indices ascend, and may repeat."""
    wanted = [operator.index(index) for index in indices]
    clip = _clip(source)
    if wanted != sorted(wanted) or (wanted and not 0 <= wanted[0] <= wanted[-1] < clip.header.frames):
        raise ValueError(f"Frame indices for {source.name} must ascend from 0 to at most {clip.header.frames - 1}.")
    return _frames(source, clip, Counter(wanted))


def _frames(source: Source, clip: Clip, copies: Counter[int]) -> Iterator[np.ndarray]:
    if not copies:
        return
    untimed = replace(clip, header=replace(clip.header, times=None))
    samples = pool.run("sample", source, (untimed, list(copies), limits.MAX_FRAME_PIXELS), len(copies))
    warned = False
    for index, (found, pixels) in zip(copies, samples, strict=True):
        if found < index and not warned:
            warned = True
            logger.warning(
                "The video %s lists %d frames, but only %d decode. The last is repeated in place of the rest.",
                source.name,
                clip.header.frames,
                found + 1,
            )
        for _ in range(copies[index] - 1):
            yield pixels.copy()
        yield pixels


def _clip(source: Source) -> Clip:
    key = identity(source)
    clip = _clips.get(key)
    if clip is None:
        (clip,) = pool.run("scan", source, (_demuxer(source), limits.MAX_FRAME_PIXELS, limits.MAX_VIDEO_FRAMES), 1)
        if clip.declared > clip.header.frames:
            logger.warning(
                "The video %s lists %d frames, but holds %d. Only those are sampled.",
                source.name,
                clip.declared,
                clip.header.frames,
            )
        _clips.put(key, clip, 1024 + 8 * (len(clip.stamps) + len(clip.keys)) + 32 * len(clip.header.times or ()))
    return clip


def _demuxer(source: Source) -> str:
    with open_source(source) as file:
        head = file.read(formats.HEAD_BYTES)
        kind = formats.sniff(head)
        if kind is None:
            raise faults.not_media(source.name, head, "a video")
        if kind not in formats.VIDEO_FORMATS:
            raise RowError(
                "image_as_video",
                f"The file {source.name} is an image ({kind}), but the row gives it as a video.",
                "List it under `images`, with an <image> tag in the text, or give the video as a list of frames.",
            )
        if is_truncated(file, kind):
            raise faults.truncated(source.name)
    return formats.VIDEO_FORMATS[kind]
