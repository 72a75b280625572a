"""Chooses, reads and resizes the frames of an image or clip, for any family."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from swift_ext import media
from swift_ext.geometry.plan import MediaPlan

LISTED_FPS = 2.0
"""The rate at which a list of frames is taken to have been sampled."""


def evenly(total: int, count: int, header: media.VideoHeader | None = None) -> tuple[list[int], tuple[int, ...]]:
    """`count` evenly spaced places among `total` frames, and the frame to decode for each.

    The two differ only at a variable frame rate, where the frame on show at the place's time is taken.
    """
    # The publishers round torch's float32 values, which numpy's differ from on long clips.
    places = torch.linspace(0, total - 1, count).round().long().clamp(max=total - 1).tolist()
    if header is None or header.times is None:
        return places, tuple(places)
    shown = np.searchsorted(header.times, np.array(places) / header.fps + 1e-3, side="right") - 1
    return places, tuple(shown.clip(min=0).tolist())


def read(plan: MediaPlan) -> Iterator[Image.Image | np.ndarray]:
    """The plan's frames at their stored size, one at a time: pictures, or arrays from a video file.

    A PDF's page has no stored size, so it is drawn at the one that it is planned to take.
    """
    if plan.kind == "image":
        yield media.read_image(plan.sources[0], plan.first_size or plan.sizes[0])
    elif not plan.listed:
        yield from media.read_frames(plan.sources[0], plan.frames)
    else:
        for index in plan.frames:
            yield media.read_image(plan.sources[index])


def bicubic(frame: Image.Image | np.ndarray, size: Sequence[int]) -> Image.Image:
    picture = Image.fromarray(frame) if isinstance(frame, np.ndarray) else frame
    return picture.resize((size[0], size[1]), Image.Resampling.BICUBIC)


def channels_first(frame: Image.Image | np.ndarray) -> Tensor:
    return torch.from_numpy(frame if isinstance(frame, np.ndarray) else np.array(frame)).permute(2, 0, 1)


def first_header(frames: Sequence[media.Source]) -> media.ImageHeader:
    """A list's size is its first frame's. Every header is read, so that a bad frame shows before training."""
    return [media.image_header(frame) for frame in frames][0]
