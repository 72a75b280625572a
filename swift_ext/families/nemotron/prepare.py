"""Media to tiles and tokens for both Nemotron models."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from swift_ext import media
from swift_ext.errors import RowError
from swift_ext.families.frames import bicubic, channels_first, evenly, first_header, read
from swift_ext.families.nemotron.tiling import tile_grid
from swift_ext.families.spec import Preparer, VideoInput, token_id
from swift_ext.geometry import sizes
from swift_ext.geometry.plan import Grid, MediaPlan
from swift_ext.json_files import JsonObject, optional_json
from swift_ext.limits import Limits


class TilePreparer(Preparer):
    auto_buckets = (1, 2, 4, 8)

    def set_up(
        self,
        config: PreTrainedConfig,
        tokenizer: PreTrainedTokenizerBase,
        context: int,
        thumbnail: bool,
        defaults: Limits,
    ) -> None:
        self.tile, self.merge, self.thumbnail = config.tile, config.merge, thumbnail
        side = self.tile // config.vision_config.patch_size
        self.grid = Grid(1, side, side)
        self.start, self.end = token_id(tokenizer, "<img>"), token_id(tokenizer, "</img>")
        self.pad_ids = (context,)
        self.marker_ids = (self.start, self.end, context)
        self.limits = self.defaults = defaults

    def plan_image(self, source: media.Source) -> MediaPlan:
        header = media.image_header(source)
        original = header.width, header.height
        columns, rows = tile_grid(header.full_size, self.tile, self.limits.min_num, self.limits.max_num)
        tiles = columns * rows + (self.thumbnail and columns * rows > 1)
        size = columns * self.tile, rows * self.tile
        return MediaPlan("image", (source,), original, (size,), (self.grid,) * tiles, self.merge)

    def tokens(self, plan: MediaPlan) -> tuple[list[int], tuple[int, ...]]:
        offsets = range(1, 1 + plan.tokens, plan.tokens // len(plan.grids))
        return [self.start, *self.pad_ids * plan.tokens, self.end], tuple(offsets)

    def frames(self, plan: MediaPlan) -> Iterator[Tensor]:
        for frame, (width, height) in zip(read(plan), plan.sizes, strict=True):
            resized = channels_first(bicubic(frame, (width, height)))
            for strip in resized.split(self.tile, dim=1):
                yield from strip.split(self.tile, dim=2)
            if plan.kind == "image" and len(plan.grids) > width * height // self.tile**2:
                yield channels_first(bicubic(frame, (self.tile, self.tile)))

    def pixels(self, plan: MediaPlan) -> Tensor:
        """`[tiles, 3, side, side]`: row by row, and then the thumbnail."""
        return torch.stack(list(self.frames(plan))).contiguous()

    def dummy(self) -> MediaPlan:
        size = self.tile, self.tile
        return MediaPlan("image", (media.resolve(Image.new("RGB", (1, 1))),), (1, 1), (size,), (self.grid,), self.merge)


class NanoPreparer(TilePreparer):
    untagged = "{tag}\n"

    def __init__(self, folder: Path, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        stored = optional_json(folder / "preprocessor_config.json")
        defaults = Limits(
            min_num=1, max_num=stored.get("max_num_tiles", 12), fps=2.0, fps_min_frames=4, fps_max_frames=32
        )
        context = token_id(tokenizer, "<image>")
        self.set_up(config, tokenizer, context, stored.get("use_thumbnail", True), defaults)

    def plan_video(self, clip: VideoInput) -> MediaPlan:
        """Evenly spaced frames, a tile each, in one image block."""
        limits, listed = self.limits, isinstance(clip, tuple)
        header: media.ImageHeader | media.VideoHeader
        if isinstance(clip, tuple):
            header, sources = first_header(clip), clip
            frames = evenly(len(clip), min(len(clip), limits.fps_max_frames))[1]
        else:
            header, sources = media.video_header(clip), (clip,)
            count = sizes.frame_count(
                header.frames, header.fps, limits.fps, limits.fps_min_frames, limits.fps_max_frames
            )
            frames = evenly(header.frames, count, header)[1]
        tiles, grids = ((self.tile, self.tile),) * len(frames), (self.grid,) * len(frames)
        return MediaPlan("video", sources, (header.width, header.height), tiles, grids, self.merge, frames, listed)

    def server_settings(self) -> dict[str, JsonObject]:
        return {"preprocessor_config.json": {"max_num_tiles": self.limits.max_num}}


class EmbedPreparer(TilePreparer):
    def __init__(self, folder: Path, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        stored = {**config.official, **optional_json(folder / "processor_config.json")}
        most = stored.get("max_input_tiles", 6) if stored.get("dynamic_image_size", True) else 1
        context = stored.get("img_context_token_id") or token_id(tokenizer, "<IMG_CONTEXT>")
        self.set_up(config, tokenizer, context, stored.get("use_thumbnail", True), Limits(min_num=1, max_num=most))
        self.prefixes = {side: stored.get(f"{side}_prefix", f"{side}:") for side in ("query", "passage")}
        self.max_lengths = {"query": stored.get("q_max_length", 512), "passage": stored.get("p_max_length", 4096)}

    def plan_video(self, clip: VideoInput) -> MediaPlan:
        raise RowError("unsupported_media", "Nemotron Embed VL takes no video.", "Give a frame of it as an image.")

    def server_settings(self) -> dict[str, JsonObject]:
        return {"processor_config.json": {"max_input_tiles": self.limits.max_num}}
