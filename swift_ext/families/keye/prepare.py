"""Media to plans, tokens and pixels for Keye-VL Preview. 1.5 differs only in video."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import resize
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from swift_ext import media
from swift_ext.families.frames import LISTED_FPS, bicubic, channels_first, evenly, first_header, read
from swift_ext.families.spec import Keys, Preparer, ServerMedia, VideoInput, token_id
from swift_ext.geometry import sizes
from swift_ext.geometry.plan import Grid, MediaPlan, RowPlan, Size
from swift_ext.geometry.positions import spatial_positions
from swift_ext.json_files import optional_json
from swift_ext.limits import Limits

TOKEN_AREA = 28 * 28
VIDEO_ON_VLLM = (
    "vLLM 0.33.0 positions each frame of a Keye-VL Preview video like an image, unlike the publisher's code "
    "and training. For the trained behaviour, serve with --infer_backend transformers."
)


class KeyePreparer(Preparer):
    auto_buckets = (256, 1024, 2048, 4096, 6144, 8192, 12288, 16384)
    video_defaults = Limits(
        video_min_pixels=128 * TOKEN_AREA,
        video_max_pixels=768 * TOKEN_AREA,
        video_total_pixels=int(128000 * TOKEN_AREA * 0.9),
        fps=2.0,
        fps_min_frames=4,
        fps_max_frames=768,
    )

    def __init__(self, folder: Path, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        vision = config.vision_config
        self.patch, self.merge = vision.patch_size, vision.spatial_merge_size
        self.unit = self.patch * self.merge
        self.tokens_per_second = vision.tokens_per_second
        self.start, self.end, image, video = (
            getattr(config, f"{key}_token_id", None) or token_id(tokenizer, f"<|{token}|>")
            for key, token in [
                ("vision_start",) * 2,
                ("vision_end",) * 2,
                ("image", "image_pad"),
                ("video", "video_pad"),
            ]
        )
        self.pads = {"image": image, "video": video}
        self.pad_ids = (image, video)
        self.marker_ids = (self.start, self.end, image, video)
        stored = optional_json(folder / "preprocessor_config.json")
        size = stored.get("size") or {}
        self._stores_edges = "shortest_edge" in size
        self.limits = self.defaults = replace(
            self.video_defaults,
            min_pixels=stored.get("min_pixels") or size.get("shortest_edge") or 4 * TOKEN_AREA,
            max_pixels=stored.get("max_pixels") or size.get("longest_edge") or 1280 * TOKEN_AREA,
        )

    def plan_image(self, source: media.Source) -> MediaPlan:
        header = media.image_header(source)
        original = header.width, header.height
        size = sizes.fit(original, self.unit, self.limits.min_pixels, self.limits.max_pixels)
        return MediaPlan("image", (source,), original, (size,), (self.grid(size),), self.merge)

    def plan_video(self, clip: VideoInput) -> MediaPlan:
        if isinstance(clip, tuple):
            return self._plan_listed(clip)
        limits, header = self.limits, media.video_header(clip)
        count = sizes.paired_frame_count(
            header.frames, header.fps, limits.fps, limits.fps_min_frames, limits.fps_max_frames
        )
        least = limits.video_min_pixels
        most = max(min(limits.video_max_pixels, limits.video_total_pixels / count * 2), int(least * 1.05))
        frames = evenly(header.frames, count, header)[1]
        rate = count / header.frames * header.fps
        return self._clip((clip,), (header.width, header.height), least, most, frames, rate, listed=False)

    def _plan_listed(self, clip: tuple[media.Source, ...]) -> MediaPlan:
        """The publisher gives listed frames the image limits. Video limits hold too, once the user sets them."""
        limits, header = self.limits, first_header(clip)
        least, most = limits.min_pixels, limits.max_pixels
        if limits.video_min_pixels != self.defaults.video_min_pixels:
            least = limits.video_min_pixels
        if limits.video_max_pixels != self.defaults.video_max_pixels:
            most = limits.video_max_pixels
        frames, rate = (*range(len(clip)), *[len(clip) - 1] * (len(clip) % 2)), LISTED_FPS
        if len(frames) > limits.fps_max_frames:
            count = max(1, limits.fps_max_frames // 2 * 2)
            frames, rate = evenly(len(clip), count)[1], rate * count / len(clip)
        return self._clip(clip, (header.width, header.height), min(least, most), most, frames, rate, listed=True)

    def _clip(
        self,
        sources: tuple[media.Source, ...],
        original: Size,
        least: float,
        most: float,
        frames: tuple[int, ...],
        rate: float,
        listed: bool,
    ) -> MediaPlan:
        size = sizes.fit(original, self.unit, least, most)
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

    def grid(self, size: Size, frames: int = 1) -> Grid:
        return Grid(frames, size[1] // self.patch, size[0] // self.patch)

    def tokens(self, plan: MediaPlan) -> tuple[list[int], tuple[int, ...]]:
        return [self.start, *[self.pads[plan.kind]] * plan.tokens, self.end], (1,)

    def positions(self, row: RowPlan) -> np.ndarray:
        return spatial_positions(row, self.tokens_per_second)

    def frames(self, plan: MediaPlan) -> Iterator[Tensor]:
        for frame, (width, height) in zip(read(plan), plan.sizes, strict=True):
            if isinstance(frame, np.ndarray):
                yield resize(channels_first(frame), [height, width], InterpolationMode.BICUBIC, antialias=True)
            else:
                yield channels_first(bicubic(frame, (width, height)))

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

    def dummy(self) -> MediaPlan:
        size = self.unit, self.unit
        return MediaPlan(
            "image", (media.resolve(Image.new("RGB", size)),), size, (size,), (self.grid(size),), self.merge
        )

    def for_server(self, plan: MediaPlan, engine: str) -> ServerMedia:
        pad = -100 if engine == "lmdeploy" and plan.kind == "image" else self.pads[plan.kind]
        placeholder = [self.start, pad, self.end]
        # The media is resized already, so the server's limits must admit any size.
        options = {"min_pixels": self.unit**2, "max_pixels": max(2**26, self.limits.max_pixels * 2)}
        if plan.kind == "image":
            return ServerMedia(placeholder, bicubic(next(read(plan)), plan.sizes[0]), options)
        data, video_options = self.video_for_server(plan)
        return ServerMedia(placeholder, data, {**options, **video_options})

    def video_for_server(self, plan: MediaPlan) -> tuple[Tensor, dict[str, Any]]:
        _warn_of_video_positions()
        return torch.stack(list(self.frames(plan))), {"fps": [1 / plan.seconds_per_frame]}

    def server_settings(self) -> dict[str, Keys]:
        least, most = self.limits.min_pixels, self.limits.max_pixels
        size = {"size": {"shortest_edge": least, "longest_edge": most}} if self._stores_edges else {}
        return {"preprocessor_config.json": {"min_pixels": least, "max_pixels": most, **size}}

    def serving_notes(self, has_video: bool) -> list[str]:
        return [VIDEO_ON_VLLM] if has_video else []


@cache
def _warn_of_video_positions() -> None:
    logging.getLogger("swift_ext").warning(VIDEO_ON_VLLM)
