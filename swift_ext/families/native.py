"""What families of native resolution share: a picture keeps its shape, and each window of patches becomes a token."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np
from PIL import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import resize
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from swift_ext import media
from swift_ext.families.frames import bicubic, channels_first, evenly, read
from swift_ext.families.spec import Preparer, token_id
from swift_ext.geometry import sizes
from swift_ext.geometry.plan import Grid, MediaPlan, RowPlan, Size
from swift_ext.geometry.positions import spatial_positions
from swift_ext.json_files import JsonObject
from swift_ext.limits import Limits


class NativePreparer(Preparer):
    """Sizes, frame sampling, markers and positions as Qwen2-VL introduced them.

    `unit` is the side of one token in pixels: `merge` patches, each of side `patch`.
    """

    auto_buckets = (256, 1024, 2048, 4096, 6144, 8192, 12288, 16384)
    resizable: ClassVar[tuple[str, ...]] = ("image",)

    def __init__(self, folder: Path, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        vision = config.vision_config
        self.patch, self.merge = vision.patch_size, vision.spatial_merge_size
        self.unit = self.patch * self.merge
        self.tokens_per_second = getattr(vision, "tokens_per_second", 0)
        self.start, self.end, image, video = (
            getattr(config, f"{key}_token_id", None) or token_id(tokenizer, f"<|{token}|>")
            for key, token in [
                ("vision_start", "vision_start"),
                ("vision_end", "vision_end"),
                ("image", "image_pad"),
                ("video", "video_pad"),
            ]
        )
        self.pads = {"image": image, "video": video}
        self.pad_ids = (image, video)
        self.marker_ids = (self.start, self.end, image, video)
        stored, area = self.image_settings(folder), self.unit**2
        size = stored.get("size") or {}
        self._stores_edges = "shortest_edge" in size
        self.limits = self.defaults = Limits(
            min_pixels=stored.get("min_pixels") or size.get("shortest_edge") or 4 * area,
            max_pixels=stored.get("max_pixels") or size.get("longest_edge") or 1280 * area,
            video_min_pixels=128 * area,
            video_max_pixels=768 * area,
            video_total_pixels=int(128000 * area * 0.9),
            fps=2.0,
            fps_min_frames=4,
            fps_max_frames=768,
        )

    @abstractmethod
    def image_settings(self, folder: Path) -> JsonObject:
        """The settings of the checkpoint's image processor."""

    def plan_image(self, source: media.Source) -> MediaPlan:
        header = media.image_header(source)
        original = header.width, header.height
        size = self.asked_size() or sizes.fit(
            header.full_size, self.unit, self.limits.min_pixels, self.limits.max_pixels
        )
        return MediaPlan("image", (source,), original, (size,), (self.grid(size),), self.merge)

    def asked_size(self) -> Size | None:
        """The size that the row asks for, in whole tokens. As in ms-swift, the checkpoint's minimum gives way."""
        limits = self.limits
        least = limits.min_pixels if self.is_set("min_pixels") else min(limits.min_pixels, 4 * self.unit**2)
        return limits.resized and sizes.fit(limits.resized, self.unit, least, limits.max_pixels)

    def frame_count(self, header: media.VideoHeader) -> int:
        """How many frames to take from a file."""
        limits = self.limits
        return sizes.paired_frame_count(
            header.frames, header.fps, limits.fps, limits.fps_min_frames, limits.fps_max_frames
        )

    def listed_frames(self, total: int, rate: float) -> tuple[tuple[int, ...], float]:
        """Which frames to take from a list of `total` at `rate`, and their own rate. An odd list repeats its last."""
        if total + total % 2 <= self.limits.fps_max_frames:
            return in_pairs(tuple(range(total))), rate
        count = max(1, self.limits.fps_max_frames // 2 * 2)
        return evenly(total, count)[1], rate * count / total

    def frame_size(self, original: Size, count: int) -> Size:
        """The size of each of a clip's `count` frames. The total budget counts pairs of frames."""
        limits = self.limits
        most = min(limits.video_max_pixels, limits.video_total_pixels / count * 2)
        return sizes.fit(original, self.unit, limits.video_min_pixels, max(most, int(limits.video_min_pixels * 1.05)))

    def grid(self, size: Size, frames: int = 1) -> Grid:
        return Grid(frames, size[1] // self.patch, size[0] // self.patch)

    def tokens(self, plan: MediaPlan) -> tuple[list[int], tuple[int, ...]]:
        return [self.start, *[self.pads[plan.kind]] * plan.tokens, self.end], (1,)

    def positions(self, row: RowPlan) -> np.ndarray:
        return spatial_positions(row, self.tokens_per_second)

    def frames(self, plan: MediaPlan) -> Iterator[Tensor]:
        for frame, size in zip(read(plan), plan.sizes, strict=True):
            yield resize_frame(frame, size) if isinstance(frame, np.ndarray) else channels_first(bicubic(frame, size))

    def dummy(self) -> MediaPlan:
        size = self.unit, self.unit
        return MediaPlan(
            "image", (media.resolve(Image.new("RGB", size)),), size, (size,), (self.grid(size),), self.merge
        )

    def server_settings(self) -> dict[str, JsonObject]:
        least, most = self.limits.min_pixels, self.limits.max_pixels
        size = {"size": {"shortest_edge": least, "longest_edge": most}} if self._stores_edges else {}
        return {"preprocessor_config.json": {"min_pixels": least, "max_pixels": most, **size}}


def in_pairs(frames: tuple[int, ...]) -> tuple[int, ...]:
    """`frames`, with the last one repeated if their number is odd."""
    return (*frames, frames[-1]) if len(frames) % 2 else frames


def resize_frame(frame: Image.Image | np.ndarray, size: Size) -> Tensor:
    """Resize as the publishers do for video: with torchvision, whose values differ a little from Pillow's."""
    return resize(channels_first(frame), [size[1], size[0]], InterpolationMode.BICUBIC, antialias=True)
