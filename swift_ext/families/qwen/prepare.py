"""Media to plans, tokens and pixels for the Qwen models, whose patches span two frames.

Images follow the checkpoint's processor, and clips the publisher's qwen-vl-utils.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from swift_ext import media
from swift_ext.errors import RowError, SetupError
from swift_ext.families.frames import bicubic, evenly, first_header, read
from swift_ext.families.native import NativePreparer, in_pairs, resize_frame
from swift_ext.families.qwen import processor_files
from swift_ext.families.spec import LlamaCppSettings, ServerMedia, VideoInput, token_id
from swift_ext.geometry.plan import MediaPlan
from swift_ext.geometry.positions import time_positions
from swift_ext.json_files import JsonObject
from swift_ext.limits import chosen_limits
from swift_ext.settings import Settings, positive_integer

TOKEN_VARIABLES = {
    "min_pixels": "IMAGE_MIN_TOKEN_NUM",
    "max_pixels": "IMAGE_MAX_TOKEN_NUM",
    "video_min_pixels": "VIDEO_MIN_TOKEN_NUM",
    "video_max_pixels": "VIDEO_MAX_TOKEN_NUM",
}
SAMPLED_BY_SERVER = (
    "A server that is given a video file picks its frames and their size by a rule of its own. "
    "For the trained ones, serve with `swift-ext deploy`, which samples and resizes first."
)
OUTER_MARKERS = (
    "vLLM on transformers 5.10 to 5.24 puts one more pair of vision markers around a clip than the publisher's code "
    "and training do. Serve video with `swift-ext deploy`, or on transformers 5.25 or later."
)


class QwenPreparer(NativePreparer):
    """Qwen2.5-VL: a clip is one block of pads, whose positions tell the time."""

    resizable = ("image", "video")
    rate_options: ClassVar[tuple[str, ...]] = ("sample_fps", "raw_fps")

    def __init__(self, folder: Path, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(folder, config, tokenizer)
        self._nested = processor_files.nested_settings(folder)

    def image_settings(self, folder: Path) -> JsonObject:
        return processor_files.image_settings(folder)

    def chosen_limits(self, settings: Settings, max_pixels: int | None) -> dict[str, float]:
        """As in ms-swift, a variable in tokens wins over its twin in pixels, which is cut to whole tokens."""
        chosen, area = chosen_limits(self.defaults, settings, None), self.unit**2
        for name, variable in TOKEN_VARIABLES.items():
            if text := settings.text(variable):
                chosen[name] = positive_integer(variable, text) * area
            elif name in chosen:
                chosen[name] = max(1, chosen[name] // area) * area
        if max_pixels is not None:
            flag = positive_integer("--max_pixels", max_pixels)
            chosen["max_pixels"] = min(flag, chosen.get("max_pixels", flag))
        return chosen

    def plan_video(self, clip: VideoInput) -> MediaPlan:
        if isinstance(clip, tuple):
            first = first_header(clip)
            sources, original, stored_rate = (
                clip,
                (first.width, first.height),
                self.limits.listed_fps or self.limits.fps,
            )
            frames, rate = self.listed_frames(len(clip), stored_rate)
            # A repeated last frame has a time of its own.
            places = list(range(len(frames)) if len(frames) > len(clip) else frames)
        else:
            header = media.video_header(clip)
            sources, original, stored_rate = (clip,), (header.width, header.height), header.fps
            places, frames = evenly(header.frames, self.frame_count(header), header)
            rate = len(frames) / header.frames * header.fps
        frames = in_pairs(frames)
        size = self.asked_size() or self.frame_size(original, len(frames))
        return MediaPlan(
            "video",
            sources,
            original,
            (size,) * len(frames),
            (self.grid(size, len(frames) // 2),),
            self.merge,
            frames,
            listed=isinstance(clip, tuple),
            times=tuple(place / stored_rate for place in in_pairs(tuple(places))),
            seconds_per_frame=2 / rate,
        )

    def frames(self, plan: MediaPlan) -> Iterator[Tensor]:
        if plan.kind == "image":
            return super().frames(plan)
        return (resize_frame(frame, size) for frame, size in zip(read(plan), plan.sizes, strict=True))

    def pixels(self, plan: MediaPlan) -> Tensor:
        """`[patches, 3, 2, side, side]`, by pair of frames and then by merge window. An image fills both frames."""
        side, merge = self.patch, self.merge
        columns, rows = (length // self.unit for length in plan.sizes[0])
        pairs = (len(plan.frames) + 1) // 2
        patches = torch.empty(pairs, rows, columns, merge, merge, 3, 2, side, side, dtype=torch.uint8)
        for index, frame in enumerate(self.frames(plan)):
            cut = frame.reshape(3, 1, rows, merge, side, columns, merge, side).permute(2, 5, 3, 6, 0, 1, 4, 7)
            half = slice(None) if plan.kind == "image" else slice(index % 2, index % 2 + 1)
            patches[index // 2, ..., half, :, :] = cut
        return patches.flatten(0, 4)

    def for_server(self, plan: MediaPlan) -> ServerMedia:
        placeholder, options = self.placeholder(plan), {"do_resize": False}
        if plan.kind == "image":
            return ServerMedia(placeholder, bicubic(next(read(plan)), plan.sizes[0]), options)
        data, video_options = self.video_for_server(plan, torch.stack(list(self.frames(plan))))
        return ServerMedia(placeholder, data, {**options, **video_options})

    def placeholder(self, plan: MediaPlan) -> list[int]:
        """The ids that vLLM expands into the media's span."""
        return [self.start, self.pads[plan.kind], self.end]

    def video_for_server(self, plan: MediaPlan, frames: Tensor) -> tuple[object, JsonObject]:
        """The resized `frames` with whatever tells a server their times, and the processor's options."""
        count = len(frames)
        rate = 2 / self._seconds_for_server(plan)
        metadata = {"fps": rate, "frames_indices": list(range(count)), "total_num_frames": count}
        return (frames, metadata), {"do_sample_frames": False}

    def _seconds_for_server(self, plan: MediaPlan) -> float:
        """The float32 seconds between pairs from which vLLM, multiplying in float64, gets the trained positions."""
        pairs = np.arange(plan.grids[0].frames)
        trained = time_positions(pairs, plan.seconds_per_frame, self.tokens_per_second)
        seconds = np.float32(plan.seconds_per_frame)
        # Float32 may round a product up to a whole number. A step or two more then makes float64 reach it too.
        for _ in range(3):
            if np.array_equal(trained, np.trunc(pairs * (float(seconds) * self.tokens_per_second))):
                return float(seconds)
            seconds = np.nextafter(seconds, np.float32(np.inf))
        raise RowError(
            "unsupported_media",
            f"vLLM cannot give the frames of {plan.sources[0].name} the time positions that they have in training.",
            "Use --infer_backend transformers, or a slightly shorter span of the clip.",
        )

    def server_settings(self) -> dict[str, JsonObject]:
        settings = super().server_settings()
        if self._nested:
            nested = {**self._nested, **settings["preprocessor_config.json"]}
            settings[processor_files.NESTED_FILE] = {"image_processor": nested}
        return settings

    def serving_notes(self, has_video: bool) -> list[str]:
        return [SAMPLED_BY_SERVER] if has_video else []

    def on_llama_cpp(self) -> LlamaCppSettings:
        least, most = (pixels // self.unit**2 for pixels in (self.limits.min_pixels, self.limits.max_pixels))
        differences = [
            "llama.cpp resizes and pads an image in its own way, which moves the log-probabilities. Train on, and "
            f"send, images that need no resizing: within the limits, with sides that are multiples of {self.unit}. "
            "For Qwen3-VL it also stretches the tower's positions otherwise, except at 768 x 768.",
            "llama.cpp takes no video, or picks its own frames. Train on the frames as images.",
        ]
        flags = ["--image-min-tokens", str(max(least, 1)), "--image-max-tokens", str(most)]
        return LlamaCppSettings(flags, differences=differences)


class TimestampPreparer(QwenPreparer):
    """Qwen3-VL and Qwen3.5: each pair of frames is laid out like an image, after a text such as `<0.3 seconds>`."""

    rate_options = ("raw_fps", "sample_fps")
    writes_times = True

    def __init__(self, folder: Path, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(folder, config, tokenizer)
        if "reasoning_effort" in str(tokenizer.chat_template):
            raise SetupError(
                f"{folder} has Qwen3.8's chat format, with a reasoning effort in the system prompt, which swift_ext "
                "does not write. Leave out --model_type to use ms-swift's own support for it."
            )
        # Qwen's tokenizers never join digits, so timestamps need no tokenizer, which would travel with each batch.
        self.characters = {character: token_id(tokenizer, character) for character in "<0123456789."}
        self.seconds = tokenizer.encode(" seconds>", add_special_tokens=False)

    def plan_video(self, clip: VideoInput) -> MediaPlan:
        plan = super().plan_video(clip)
        return replace(plan, grids=(self.grid(plan.sizes[0]),) * plan.grids[0].frames, seconds_per_frame=0.0)

    def tokens(self, plan: MediaPlan) -> tuple[list[int], tuple[int, ...]]:
        if plan.kind == "image":
            return super().tokens(plan)
        pads = [self.pads["video"]] * (plan.tokens // len(plan.grids))
        ids: list[int] = []
        offsets = []
        for stamp in _timestamps(plan):
            ids += [*(self.characters[character] for character in f"<{stamp}"), *self.seconds, self.start]
            offsets.append(len(ids))
            ids += [*pads, self.end]
        return ids, tuple(offsets)

    def placeholder(self, plan: MediaPlan) -> list[int]:
        """vLLM writes the markers of each pair, and would keep those around the placeholder too."""
        return [self.pads["video"]] if plan.kind == "video" else super().placeholder(plan)

    def video_for_server(self, plan: MediaPlan, frames: Tensor) -> tuple[object, JsonObject]:
        """Servers work timestamps out from frame numbers, so the frames are numbered in tenths of a second."""
        tenths = [round(float(stamp) * 10) for stamp in _timestamps(plan) for _ in range(2)]
        metadata = {"fps": 10.0, "frames_indices": tenths, "total_num_frames": tenths[-1] + 1}
        return (frames, metadata), {"do_sample_frames": False}

    def serving_notes(self, has_video: bool) -> list[str]:
        return [SAMPLED_BY_SERVER, OUTER_MARKERS] if has_video else []


def _timestamps(plan: MediaPlan) -> list[str]:
    return [f"{(first + second) / 2:.1f}" for first, second in zip(plan.times[::2], plan.times[1::2], strict=True)]
