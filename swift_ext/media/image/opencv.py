"""Decodes the deep images that Pillow cannot open, or gets wrong."""

from __future__ import annotations

from typing import BinaryIO

import numpy as np
from PIL import Image

_CODESTREAM = b"\xff\x4f\xff\x51"


def decode(file: BinaryIO, depth: int) -> np.ndarray:
    """16-bit samples: grey, BGR or BGRA. `depth` is for the error."""
    import cv2  # It takes a while to import, and few files need it.

    file.seek(0)
    samples = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise ValueError(f"its {depth}-bit samples are damaged, or stored in a way that OpenCV does not read")
    return samples


def to_picture(samples: np.ndarray, mode: str = "RGBA") -> Image.Image:
    """8-bit samples in OpenCV's order. `mode` says what a fourth is."""
    if samples.ndim == 2:
        return Image.fromarray(samples)
    bands = [Image.fromarray(samples[..., band]) for band in (2, 1, 0, 3)[: samples.shape[2]]]
    return Image.merge(mode[: len(bands)], bands)


def deep_jpeg_2000(file: BinaryIO) -> Image.Image | None:
    """The picture, if it has several components of over 8 bits. Pillow rounds their white up to 256, which is black."""
    file.seek(0)
    start = file.read().find(_CODESTREAM)
    file.seek(start + 40)
    size = file.read(3)
    if start < 0 or len(size) < 3:
        return None
    components, depth = int.from_bytes(size[:2], "big"), (size[2] & 0x7F) + 1
    if components == 1 or depth <= 8:
        return None
    return to_picture((decode(file, depth) >> (min(depth, 16) - 8)).astype(np.uint8))
