"""Turns an image into SmolVLM's tiles and tokens, as transformers' `Idefics3Processor` does.

1. The image is scaled, up or down, until its longer side is the "longest edge".
2. Split, it is stretched to whole tiles and cut up row by row, and a thumbnail of the whole comes last.
3. Unsplit, it is squeezed into one tile.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from transformers import Idefics3Config, Idefics3ImageProcessor, PreTrainedTokenizerBase
from transformers.image_utils import SizeDict
from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size

from swift_ext import media
from swift_ext.errors import RowError, SetupError
from swift_ext.families.frames import channels_first, read
from swift_ext.families.smolvlm.model import MEAN, STD
from swift_ext.families.spec import LlamaCppSettings, Preparer, VideoInput, token_id
from swift_ext.geometry.plan import Grid, MediaPlan, Size
from swift_ext.json_files import JsonObject, optional_json
from swift_ext.limits import Limits

ASSUMED = {"do_resize": True, "do_normalize": True, "image_mean": list(MEAN), "image_std": list(STD)}
"""What every published SmolVLM has in its processor's configuration."""


class SmolVLMPreparer(Preparer):
    """`MAX_NUM` caps an image's tiles, the thumbnail aside. It does so through the longest edge, as servers can."""

    auto_buckets = (1, 2, 4, 8)
    has_llama_cpp_layout = True

    def __init__(self, folder: Path, config: Idefics3Config, tokenizer: PreTrainedTokenizerBase) -> None:
        # transformers 5 saves the image processor inside processor_config.json, and then prefers that copy.
        self._nested = optional_json(folder / "processor_config.json").get("image_processor")
        stored = self._nested or optional_json(folder / "preprocessor_config.json")
        for key, value in ASSUMED.items():
            if stored.get(key, value) != value:
                raise SetupError(f"The image processor in {folder} has {key} {stored[key]}. SmolVLM's is {value}.")
        vision = config.vision_config
        self.tile, self.merge = vision.image_size, config.scale_factor
        self.grid = Grid(1, self.tile // vision.patch_size, self.tile // vision.patch_size)
        self.resample = stored.get("resample", Image.Resampling.LANCZOS)
        self.stored_edge = stored.get("size", {}).get("longest_edge", 4 * self.tile)
        # An export lowers the processor's edge, while config.json keeps the publisher's.
        self.largest_edge = max(self.stored_edge, getattr(vision, "size", {}).get("longest_edge", 0))
        across = math.ceil(self.stored_edge / self.tile) if stored.get("do_image_splitting", True) else 1
        self.limits = self.defaults = Limits(max_num=across**2)

        self.fence = token_id(tokenizer, "<fake_token_around_image>")
        self.pad_ids = (token_id(tokenizer, "<image>"),)
        places = range(1, math.ceil(self.largest_edge / self.tile) + 1)
        labels = ["<global-img>", *(f"<row_{row}_col_{column}>" for row in places for column in places)]
        # Each of these is one token in the small models' vocabulary, and several in the 2B's.
        self.ids = {text: tokenizer.encode(text, add_special_tokens=False) for text in (*labels, "\n", "\n\n")}
        self.marker_ids = (self.fence, *self.pad_ids, *(self.ids[t][0] for t in labels if len(self.ids[t]) == 1))

    @property
    def splits(self) -> bool:
        """Whether `MAX_NUM` leaves room for the smallest square grid, of 2 x 2 tiles."""
        return self.limits.max_num >= 4

    @property
    def longest_edge(self) -> int:
        if not self.splits or self.limits.max_num == self.defaults.max_num:
            return self.stored_edge
        return min(self.largest_edge, math.isqrt(self.limits.max_num) * self.tile)

    def plan_image(self, source: media.Source) -> MediaPlan:
        header = media.image_header(source)
        outline = torch.empty(header.height, header.width, device="meta")
        height, width = get_resize_output_image_size(outline, self.longest_edge)
        columns, rows = self._tile_grid((width, height)) if self.splits else (1, 1)
        tiles = columns * rows + 1 if columns * rows > 1 else 1
        original, size = (header.width, header.height), (columns * self.tile, rows * self.tile)
        return MediaPlan(
            "image", (source,), original, (size,), (self.grid,) * tiles, self.merge, first_size=(width, height)
        )

    def _tile_grid(self, size: Size) -> tuple[int, int]:
        """Columns and rows: the longer side is rounded up to whole tiles, and the shorter follows and is rounded up."""
        width, height = size
        across = math.ceil(max(size) / self.tile)
        if width >= height:
            return across, math.ceil(int(across * self.tile / (width / height)) / self.tile) or 1
        return math.ceil(int(across * self.tile * (width / height)) / self.tile) or 1, across

    def plan_video(self, clip: VideoInput) -> MediaPlan:
        raise RowError("unsupported_media", "SmolVLM takes no video.", "Give some of its frames as images.")

    def tokens(self, plan: MediaPlan) -> tuple[list[int], tuple[int, ...]]:
        """Each tile is a fence, its place and its pads. A newline ends each row of tiles, and two end the last."""
        ids: list[int] = []
        offsets = []

        def add_tile(label: str) -> None:
            ids.extend([self.fence, *self.ids[label]])
            offsets.append(len(ids))
            ids.extend(self.pad_ids * (plan.tokens // len(plan.grids)))

        if len(plan.grids) > 1:
            columns, rows = (side // self.tile for side in plan.sizes[0])
            for row in range(1, rows + 1):
                for column in range(1, columns + 1):
                    add_tile(f"<row_{row}_col_{column}>")
                ids.extend(self.ids["\n\n" if row == rows else "\n"])
        elif self.limits.llama_cpp_layout:
            ids.extend(self.ids["\n\n"])
        add_tile("<global-img>")
        return [*ids, self.fence], tuple(offsets)

    def frames(self, plan: MediaPlan) -> Iterator[Tensor]:
        picture = channels_first(next(read(plan)))
        for size in filter(None, (plan.first_size, plan.sizes[0])):
            picture = self._resize(picture, size)
        if len(plan.grids) > 1:
            for strip in picture.split(self.tile, dim=1):
                yield from strip.split(self.tile, dim=2)
        yield self._resize(picture, (self.tile, self.tile))

    def _resize(self, picture: Tensor, size: Size) -> Tensor:
        return _image_processor().resize(picture, SizeDict(width=size[0], height=size[1]), self.resample)

    def pixels(self, plan: MediaPlan) -> Tensor:
        """`[tiles, 3, side, side]`."""
        return torch.stack(list(self.frames(plan))).contiguous()

    def dummy(self) -> MediaPlan:
        size = self.tile, self.tile
        return MediaPlan("image", (media.resolve(Image.new("RGB", (1, 1))),), (1, 1), (size,), (self.grid,), self.merge)

    def server_settings(self) -> dict[str, JsonObject]:
        keys = self._processor_keys()
        if self._nested:
            return {"processor_config.json": {"image_processor": {**self._nested, **keys}}}
        return {"preprocessor_config.json": keys}

    def serving_notes(self, has_video: bool) -> list[str]:
        if self.limits.llama_cpp_layout and not self.splits:
            return ["It was trained with a blank line before each image, which only llama.cpp and swift_ext add."]
        return []

    def on_llama_cpp(self) -> LlamaCppSettings:
        if self.splits:
            remedy = "Train with MAX_NUM=1 LLAMA_CPP_LAYOUT=1 for the setting that was measured."
            return LlamaCppSettings(differences=[f"llama.cpp may cut an image into other tiles. {remedy}"])
        blank_line = "llama.cpp puts a blank line before each image, which changes some answers."
        differences = [] if self.limits.llama_cpp_layout else [f"{blank_line} Train with LLAMA_CPP_LAYOUT=1."]
        # Its converter does not read `do_image_splitting`, but with this edge an image has no tiles.
        return LlamaCppSettings(processor={"size": {"longest_edge": 0}}, differences=differences)

    def _processor_keys(self) -> JsonObject:
        return {"do_image_splitting": self.splits, "size": {"longest_edge": self.longest_edge}}


@cache
def _image_processor() -> Idefics3ImageProcessor:
    """Only for its resizing, whose kernel depends on torchvision's version."""
    return Idefics3ImageProcessor()
