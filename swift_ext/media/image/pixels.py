"""Turn any decoded picture into upright 8-bit RGB on white."""

from __future__ import annotations

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import TiffImageFile

from swift_ext.media.image import tiff

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def upright_size(width: int, height: int, orientation: int) -> tuple[int, int]:
    return (height, width) if orientation in (5, 6, 7, 8) else (width, height)


def upright_rgb(image: Image.Image, orientation: int) -> Image.Image:
    """Never changes `image`, but returns it when it needs no change."""
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        image = _on_white(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode == "La":
        image = image.convert("LA")
    if image.mode != "RGBA":
        image = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep greyscale, which Pillow's own conversion clips to white. Pillow scales deep colour itself."""
    values = np.asarray(image)
    if image.mode.startswith("I;16") and isinstance(image, TiffImageFile):
        grey = tiff.to_eight_bits(values, image.tag_v2)
    elif image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        grey = (values >> 8).astype(np.uint8)
    else:
        # 32-bit samples declare no range, so white is the first usual value that none of them exceeds.
        finite = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
        peak = float(finite.max())
        usual = (1, 255, 65535) if image.mode == "F" else (255, 65535)
        white = next((value for value in usual if peak <= value), peak)
        grey = np.rint(finite.clip(0) * (255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
