"""Keye-VL 1.5's video: frames that differ from the last slow frame are slow, and the others get a smaller grid.

keye-vl-utils 1.5.2 is the authority. It holds a whole clip at full size, so only its comparison of two
frames is called, and the rest is done here a frame at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from swift_ext import media
from swift_ext.families.frames import bicubic, channels_first, evenly, first_header, read
from swift_ext.families.keye import probes
from swift_ext.families.keye.prepare import KeyePreparer
from swift_ext.families.spec import VideoInput, media_key, token_id
from swift_ext.geometry import sizes
from swift_ext.geometry.plan import MediaPlan, Size

TOKEN_AREA = 28 * 28
PROBE_PIXELS = 256 * TOKEN_AREA
FAST_SHARE = 0.3
"""A fast frame's tokens, as a share of a slow frame's."""


class SlowFastPreparer(KeyePreparer):
    rate_options = ()
    writes_times = True

    def __init__(self, folder: Path, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(folder, config, tokenizer)
        self.limits = self.defaults = replace(
            self.defaults,
            video_min_pixels=48 * TOKEN_AREA,
            video_total_pixels=65536 * TOKEN_AREA,
            fps_min_frames=1,
            # No cap of its own: the total budget sets one.
            fps_max_frames=65536,
        )
        self.frame, self.fast_start, self.fast_end = (
            token_id(tokenizer, token) for token in ("<|frame|>", "<|fast_start|>", "<|fast_end|>")
        )
        self.marker_ids += (self.frame, self.fast_start, self.fast_end)
        # Keye's tokenizer never joins digits, so timestamps need no tokenizer, which would travel with each batch.
        self.digits = {character: token_id(tokenizer, character) for character in "0123456789."}

    def plan_video(self, clip: VideoInput) -> MediaPlan:
        limits = self.limits
        least, most, total = limits.video_min_pixels, limits.video_max_pixels, limits.video_total_pixels
        sampled = self._sample(clip, min(limits.fps_max_frames, total // least))
        size = sampled.first_size or sampled.original
        probe = replace(sampled, sizes=(sizes.fit(size, 28, least, PROBE_PIXELS),) * len(sampled.frames))
        fast = probes.remembered(media_key(probe), len(probe.frames), lambda: self._find_fast(probe))
        slow_and_fast = slow_and_fast_sizes(size, fast.count(False), sum(fast), self.unit, least, most, total)
        frame_sizes = tuple(slow_and_fast[is_fast] for is_fast in fast)
        return replace(sampled, sizes=frame_sizes, grids=tuple(map(self.grid, frame_sizes)), fast=fast)

    def _sample(self, clip: VideoInput, most: int) -> MediaPlan:
        """Which frames to take. Their sizes wait for the probe."""
        limits = self.limits
        if isinstance(clip, tuple):
            first = first_header(clip)
            original = first.width, first.height
            frames = evenly(len(clip), max(1, min(len(clip), most)))[1]
            size = sizes.fit(original, self.unit, limits.video_min_pixels, limits.video_max_pixels)
            return MediaPlan("video", clip, original, (), (), self.merge, frames, listed=True, first_size=size)
        header = media.video_header(clip)
        count = sizes.frame_count(header.frames, header.fps, limits.fps, limits.fps_min_frames, most)
        places, frames = evenly(header.frames, count, header)
        times = tuple(float(np.float32(1 / header.fps * place)) for place in places)
        return MediaPlan("video", (clip,), (header.width, header.height), (), (), self.merge, frames, times=times)

    def _find_fast(self, probe: MediaPlan) -> tuple[bool, ...]:
        from keye_vl_utils.vision_process import MIN_FRAME_SIMILARITY, get_frame_sim

        fast, last_slow = [], None
        for frame in self.frames(probe):
            # Two black frames have a similarity of NaN, which counts as alike.
            is_slow = last_slow is None or get_frame_sim(last_slow, frame) < MIN_FRAME_SIMILARITY
            last_slow = frame if is_slow else last_slow
            fast.append(not is_slow)
        return tuple(fast)

    def tokens(self, plan: MediaPlan) -> tuple[list[int], tuple[int, ...]]:
        if plan.kind == "image":
            return super().tokens(plan)
        stamps = [f"{time:.1f}" for time in plan.times] or [""] * len(plan.grids)
        ids, offsets = [self.start], []
        for grid, is_fast, stamp in zip(plan.grids, plan.fast, stamps, strict=True):
            ids += [self.frame, *(self.digits[character] for character in stamp)]
            if is_fast:
                ids.append(self.fast_start)
            offsets.append(len(ids))
            ids += [self.pads["video"]] * (grid.patches // self.merge**2)
            if is_fast:
                ids.append(self.fast_end)
        return [*ids, self.end], tuple(offsets)

    def frames(self, plan: MediaPlan) -> Iterator[Tensor]:
        if plan.kind == "image":
            return super().frames(plan)
        return (_bilinear(frame, size) for frame, size in zip(_unresized(plan), plan.sizes, strict=True))


def slow_and_fast_sizes(
    size: Size, slow: int, fast: int, unit: int, least: int, most: int, total: int
) -> tuple[Size, Size]:
    """Keye-VL 1.5's sizes for slow and for fast frames.

    A slow frame may take the smallest count of tokens at which the clip passes `total` pixels, so the
    total can be overshot by one token a frame.
    """
    area = unit**2
    low, high = least / unit / unit, most / unit / unit
    fewest = int(low)
    while low < high:
        tokens = int(low + high) // 2
        if (slow * tokens + fast * max(int(FAST_SHARE * tokens), fewest)) * area > total:
            high = tokens
        else:
            low = tokens + 1
    width, height = sizes.fit(size, unit, least, low * area)
    return (width, height), sizes.fit(size, unit, least, max(int(width * height // area * FAST_SHARE) * area, least))


def _unresized(plan: MediaPlan) -> Iterator[Tensor]:
    for frame in read(plan):
        yield channels_first(bicubic(frame, plan.first_size) if plan.first_size else frame)


def _bilinear(frame: Tensor, size: Size) -> Tensor:
    return F.interpolate(frame[None], (size[1], size[0]), mode="bilinear", antialias=True)[0]
