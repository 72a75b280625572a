"""A TIFF's tags, and the pixels of one with 10, 12 or 14 bits a sample, which Pillow mostly cannot open."""

from __future__ import annotations

from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import ImageFileDirectory_v2 as Tags

from swift_ext.media.files import length_of, read_at
from swift_ext.media.image import opencv

_NAMES = ExifTags.Base
_ODD_DEPTHS = (10, 12, 14)
_WHITE_IS_ZERO, _RGB = 0, 2
# What a fourth sample is, by the ExtraSamples tag: padding, or alpha that the colours are multiplied by already.
_MODES: dict[tuple[int, ...], str] = {(0,): "RGBX", (1,): "RGBa"}


def read_tags(file: BinaryIO) -> Tags:
    """The first page's tags. Raises `EOFError` if they, or the pixel data that they point to, are cut off."""
    is_big_tiff = b"+" in read_at(file, 2, 2)
    tags, length = Tags(read_at(file, 0, 16 if is_big_tiff else 8)), length_of(file)
    if tags.next >= length:
        raise EOFError
    file.seek(tags.next)
    tags.load(file)
    for starts, counts in (_NAMES.StripOffsets, _NAMES.StripByteCounts), (_NAMES.TileOffsets, _NAMES.TileByteCounts):
        if any(sum(run) > length for run in zip(tags.get(starts, ()), tags.get(counts, ()), strict=False)):
            raise EOFError
    return tags


def odd_depth(tags: Tags) -> int | None:
    """10, 12 or 14 if the samples are packed at that depth, or are stored in 16 bits with that one's largest value."""
    stored = tags.get(_NAMES.BitsPerSample, (1,))[0]
    if tags.get(_NAMES.SampleFormat, (1,))[0] != 1 or tags.get(_NAMES.PhotometricInterpretation, 0) > _RGB:
        return None
    largest = max(tags.get(_NAMES.MaxSampleValue, (0,)))
    return next((depth for depth in _ODD_DEPTHS if stored == depth or (stored, largest) == (16, 2**depth - 1)), None)


def upright_size(tags: Tags) -> tuple[int, int]:
    width, height = tags[_NAMES.ImageWidth], tags[_NAMES.ImageLength]
    return (height, width) if tags.get(_NAMES.Orientation) in (5, 6, 7, 8) else (width, height)


def to_eight_bits(samples: np.ndarray, tags: Tags) -> np.ndarray:
    """Unsigned samples of 10 to 16 bits, with black as 0."""
    scaled = (samples >> ((odd_depth(tags) or 16) - 8)).clip(max=255).astype(np.uint8)
    return ~scaled if tags.get(_NAMES.PhotometricInterpretation) == _WHITE_IS_ZERO else scaled


def decode_odd_depth(file: BinaryIO, tags: Tags) -> Image.Image:
    """The upright picture, at 8 bits a sample."""
    stored = tags[_NAMES.BitsPerSample][0]
    in_one_plane = tags.get(_NAMES.PlanarConfiguration, 1) == 1
    is_rgb = tags.get(_NAMES.PhotometricInterpretation) == _RGB
    if tags.get(_NAMES.SamplesPerPixel, 1) > 1 and not (is_rgb and in_one_plane):
        raise ValueError(f"{odd_depth(tags)}-bit samples are read only as grey, or as RGB or RGBA in one plane")
    # OpenCV moves packed samples to the top of 16 bits.
    samples = to_eight_bits(opencv.decode(file, stored) >> (16 - stored), tags)
    return opencv.to_picture(samples, _MODES.get(tags.get(_NAMES.ExtraSamples, ()), "RGBA"))
