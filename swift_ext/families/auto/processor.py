"""Opens and calls the checkpoint's own processor: on blank media for their tokens, on real ones for their pixels."""

from __future__ import annotations

import inspect
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoProcessor, BaseImageProcessor, ProcessorMixin
from transformers.video_utils import VideoMetadata

from swift_ext.errors import RowError, SetupError
from swift_ext.geometry.plan import Size
from swift_ext.json_files import JsonObject, optional_json

SEPARATOR = "@"
"""Stands for the text around media, where the processor is shown only those."""
FOR_VIDEO = "video_processor"
"""The key of `PROCESSOR_OPTIONS`, and of processor_config.json, that holds the video processor's settings."""
MOST_GEOMETRY = 1024
"""A tensor of up to this many values describes media, as a grid does. A larger one is their content."""


@dataclass(frozen=True)
class Extent:
    """All about an image or clip that its tokens depend on. An image has no `frames`."""

    size: Size
    frames: tuple[int, ...] = ()
    """Which of the `stored_frames` are taken."""
    stored_frames: int = 0
    fps: float = 0.0

    @property
    def kind(self) -> str:
        return "video" if self.stored_frames else "image"

    def metadata(self) -> VideoMetadata:
        duration = self.stored_frames / self.fps
        return VideoMetadata(self.stored_frames, self.fps, *self.size, duration, frames_indices=list(self.frames))

    def blank(self, device: str = "cpu") -> Tensor:
        """Black pixels, `[frames, 3, height, width]`. Only a clip's are put on `device`."""
        shape = len(self.frames) or 1, 3, *self.size[::-1]
        return torch.zeros(shape, dtype=torch.uint8, device=device if self.frames else "cpu")


SMALL_IMAGE = Extent((112, 112))


def open_processor(folder: str) -> ProcessorMixin:
    """A new copy of the checkpoint's processor. No code from the checkpoint runs."""
    try:
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except (ImportError, OSError, ValueError) as error:
        raise SetupError(f"transformers cannot open the processor in {folder}: {str(error).strip()}") from error
    if not hasattr(processor, "image_processor") or not getattr(processor, "image_token", None):
        raise SetupError(f"{folder} has no processor that names an image token. Restore the checkpoint's own files.")
    return processor


def placeholder(processor: ProcessorMixin, kind: str) -> str:
    """What stands for an "image" or a "video" in the text that the processor takes. It is usually the pad token."""
    return str(getattr(processor, f"{kind}_placeholder_token", None) or getattr(processor, f"{kind}_token"))


def takes_video(processor: ProcessorMixin) -> bool:
    return bool(getattr(processor, FOR_VIDEO, None) and getattr(processor, "video_token", None))


@cache
def configured(folder: str, options: str) -> ProcessorMixin:
    """The processor under `PROCESSOR_OPTIONS`. They are set as a file would set them, so an export does the same."""
    processor = open_processor(folder)
    own, for_images, for_video = _by_reader(processor, json.loads(options))
    try:
        vars(processor).update(own)
        if for_images:
            processor.image_processor = _with_options(processor.image_processor, for_images)
        if for_video:
            processor.video_processor = _with_options(processor.video_processor, for_video)
            sampled_frames(processor, Extent(SMALL_IMAGE.size, (), 2400, 24.0))
        # The first call also sets the tokenizer's padding, which two threads must not do at once.
        call(processor, [SMALL_IMAGE], [SMALL_IMAGE.blank()], ())
    except Exception as error:
        refused = f"PROCESSOR_OPTIONS {options}" if options != "{}" else "a plain image, so auto_ext cannot use it"
        raise SetupError(f"{type(processor).__name__} refuses {refused}: {error}") from error
    return processor


def _by_reader(processor: ProcessorMixin, chosen: JsonObject) -> tuple[JsonObject, JsonObject, JsonObject]:
    """The options of the processor itself, of its image processor and of its video processor."""
    fixed = getattr(processor.valid_processor_kwargs, "_defaults", {})
    of_images = set(processor.image_processor.valid_kwargs.__annotations__) - set(fixed.get("images_kwargs", ()))
    parameters = inspect.signature(type(processor)).parameters
    counts = {name for name in parameters if type(getattr(processor, name, None)) is int}
    _require_known(chosen, {*of_images, *counts, *[FOR_VIDEO] * takes_video(processor)}, processor)

    for_video = chosen.get(FOR_VIDEO, {})
    if not isinstance(for_video, dict):
        raise SetupError(f"""{FOR_VIDEO} in PROCESSOR_OPTIONS must be a JSON object, such as {{"num_frames": 8}}.""")
    if for_video:
        videos = processor.video_processor
        of_videos = set(videos.valid_kwargs.__annotations__) - set(fixed.get("videos_kwargs", ()))
        _require_known(for_video, of_videos, videos)
        if for_video.get("num_frames") or for_video.get("fps"):
            for_video = {"do_sample_frames": True, **for_video}
    own = {name: value for name, value in chosen.items() if name in counts}
    return own, {name: value for name, value in chosen.items() if name in of_images}, for_video


def _require_known(chosen: JsonObject, known: Collection[str], reader: object) -> None:
    if unknown := sorted(set(chosen) - set(known)):
        raise SetupError(
            f"PROCESSOR_OPTIONS has {unknown[0]}, which {type(reader).__name__} does not read from its files. "
            f"It takes {', '.join(sorted(known))}."
        )


def _with_options(part: BaseImageProcessor, options: JsonObject) -> BaseImageProcessor:
    """An older file may have a section such as `video_sampling`. It has had its effect, and would undo `options`."""
    known = part.valid_kwargs.__annotations__
    stored = {name: value for name, value in part.to_dict().items() if name in known or not isinstance(value, dict)}
    return type(part).from_dict({**stored, **options})


def stored_options(folder: str, options: str) -> dict[str, JsonObject]:
    """For each of the processor's files, the keys that make it follow `options`."""
    processor = configured(folder, options)
    own, for_images, for_video = _by_reader(processor, json.loads(options))
    files: dict[str, JsonObject] = {"processor_config.json": own}
    if for_video:
        own[FOR_VIDEO] = json.loads(processor.video_processor.to_json_string())
    if for_images:
        stored = json.loads(processor.image_processor.to_json_string())
        keys = {name: stored.get(name, value) for name, value in for_images.items()}
        # transformers 5 saves the image processor inside processor_config.json, and then prefers that copy.
        if nested := optional_json(Path(folder, "processor_config.json")).get("image_processor"):
            own["image_processor"] = {**nested, **keys}
        else:
            files["preprocessor_config.json"] = keys
    return {name: keys for name, keys in files.items() if keys}


def sampled_frames(processor: ProcessorMixin, clip: Extent) -> tuple[int, ...]:
    """The frames that the processor takes of a file: all, if it names no rate or count."""
    videos = processor.video_processor
    settings = {name: getattr(videos, name, None) for name in videos.valid_kwargs.__annotations__}
    if not any(settings.get(name) for name in ("do_sample_frames", "num_frames", "fps")):
        return tuple(range(clip.stored_frames))
    return tuple(map(int, videos.sample_frames(metadata=clip.metadata(), **settings)))


def media_arguments(extents: Sequence[Extent], pixels: Sequence[Tensor]) -> dict[str, Any]:
    """One row's media as the processor takes them. Each of `pixels` is `[frames, 3, height, width]`."""
    images, videos, metadata = [], [], []
    for extent, frames in zip(extents, pixels, strict=True):
        if extent.kind == "image":
            images.append(Image.fromarray(frames[0].permute(1, 2, 0).contiguous().numpy()))
        else:
            videos.append(frames)
            metadata.append(extent.metadata())
    arguments: dict[str, Any] = {"images": [images]} if images else {}
    if videos:
        arguments.update(videos=[videos], video_metadata=metadata, do_sample_frames=False)
    return arguments


def call(
    processor: ProcessorMixin, extents: Sequence[Extent], pixels: Sequence[Tensor], touching: Sequence[bool]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The processor's output for one row's media: what has an entry for each token, and the rest.

    `touching` says which of them have no text before the next one.
    """
    text = SEPARATOR
    for extent, touches in zip(extents, [*touching, False], strict=True):
        text += placeholder(processor, extent.kind) + SEPARATOR * (not touches)
    output = processor(text=[text], **media_arguments(extents, pixels), add_special_tokens=False, return_tensors="pt")
    names = [name for name in output if name not in ("attention_mask", "labels")]
    by_token = {name: output[name][0] for name in names if _is_by_token(name, output)}
    return by_token, {name: output[name] for name in names if name not in by_token}


def _is_by_token(name: str, output: Mapping[str, Any]) -> bool:
    value = output[name]
    is_as_long = isinstance(value, Tensor) and value.shape[:2] == output["input_ids"].shape
    return is_as_long and not name.startswith(("pixel", "image", "aspect", "spatial"))


@dataclass(frozen=True)
class Outline:
    """All that the processor gives for media of some extents, bar their content."""

    by_token: dict[str, Tensor]
    geometry: dict[str, Tensor]
    text: str


@lru_cache(maxsize=4096)
def outline(folder: str, options: str, extents: tuple[Extent, ...], touching: tuple[bool, ...]) -> Outline:
    processor = configured(folder, options)
    by_token, others = _call_on_blanks(processor, extents, touching)
    geometry = {}
    for name, value in others.items():
        is_small = isinstance(value, Tensor) and value.numel() <= MOST_GEOMETRY
        if is_small and not value.is_meta and not name.startswith("pixel"):
            geometry[name] = value
    text = processor.tokenizer.decode(by_token["input_ids"], clean_up_tokenization_spaces=False)
    return Outline(by_token, geometry, str(text).replace(_separator_as_decoded(processor), SEPARATOR))


def _call_on_blanks(
    processor: ProcessorMixin, extents: Sequence[Extent], touching: Sequence[bool]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A clip is first tried on the meta device, where its frames take no time or memory."""
    if any(extent.frames for extent in extents):
        with suppress(Exception):
            return call(processor, extents, [extent.blank("meta") for extent in extents], touching)
    try:
        return call(processor, extents, [extent.blank() for extent in extents], touching)
    except (ValueError, RuntimeError, ZeroDivisionError) as error:
        shapes = ", ".join(f"{extent.kind} of {extent.size[0]} x {extent.size[1]}" for extent in extents)
        detail = f"The checkpoint's processor refuses the row's {shapes}: {str(error)[:200]}"
        raise RowError("extreme_shape", detail, "Crop or resize it, or give each clip a row of its own.") from error


def _separator_as_decoded(processor: ProcessorMixin) -> str:
    """Some SentencePiece tokenizers put a space before all text that follows a special token."""
    tokenizer, token = processor.tokenizer, str(processor.image_token)
    text = tokenizer.decode(tokenizer.encode(token + SEPARATOR, add_special_tokens=False))
    return str(text).rpartition(token)[2]
