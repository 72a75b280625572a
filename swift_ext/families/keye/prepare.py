"""Media to plans, tokens and pixels for Keye-VL Preview. 1.5 differs only in video."""

from __future__ import annotations

from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from swift_ext import media
from swift_ext.families.frames import LISTED_FPS, evenly, first_header
from swift_ext.families.native import NativePreparer
from swift_ext.families.spec import VideoInput
from swift_ext.geometry import sizes
from swift_ext.geometry.plan import MediaPlan, Size
from swift_ext.json_files import JsonObject, optional_json


class KeyePreparer(NativePreparer):
    joined_frames = True
    rate_options: ClassVar[tuple[str, ...]] = ("sample_fps", "raw_fps")

    def image_settings(self, folder: Path) -> JsonObject:
        return optional_json(folder / "preprocessor_config.json")

    def plan_video(self, clip: VideoInput) -> MediaPlan:
        if isinstance(clip, tuple):
            return self._plan_listed(clip)
        header = media.video_header(clip)
        original, count = (header.width, header.height), self.frame_count(header)
        frames = evenly(header.frames, count, header)[1]
        rate = count / header.frames * header.fps
        return self._clip((clip,), original, self.frame_size(original, count), frames, rate, listed=False)

    def _plan_listed(self, clip: tuple[media.Source, ...]) -> MediaPlan:
        """The publisher gives listed frames the image limits. Video limits hold too, once the user sets them."""
        limits, header = self.limits, first_header(clip)
        least = limits.video_min_pixels if self.is_set("video_min_pixels") else limits.min_pixels
        most = limits.video_max_pixels if self.is_set("video_max_pixels") else limits.max_pixels
        original = header.width, header.height
        size = sizes.fit(original, self.unit, min(least, most), most)
        frames, rate = self.listed_frames(len(clip), limits.listed_fps or LISTED_FPS)
        return self._clip(clip, original, size, frames, rate, listed=True)

    def _clip(
        self,
        sources: tuple[media.Source, ...],
        original: Size,
        size: Size,
        frames: tuple[int, ...],
        rate: float,
        listed: bool,
    ) -> MediaPlan:
        grids = (self.grid(size, len(frames)),)
        return MediaPlan(
            "video",
            sources,
            original,
            (size,) * len(frames),
            grids,
            self.merge,
            frames,
            listed,
            seconds_per_frame=1 / rate,
        )

    def pixels(self, plan: MediaPlan) -> Tensor:
        """`[patches, 3, 14, 14]`, by frame, row and column."""
        side = self.patch
        patches, done = torch.empty(plan.patches, 3, side, side, dtype=torch.uint8), 0
        for frame in self.frames(plan):
            cut = frame.unflatten(2, (-1, side)).unflatten(1, (-1, side)).permute(1, 3, 0, 2, 4)
            count = cut.shape[0] * cut.shape[1]
            patches[done : done + count].view(cut.shape).copy_(cut)
            done += count
        return patches
