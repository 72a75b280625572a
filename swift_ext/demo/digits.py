"""Handwritten digits: UCI's Optical Recognition of Handwritten Digits (E. Alpaydin and C. Kaynak), via scikit-learn."""

from __future__ import annotations

import random
from typing import NamedTuple

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

SIDE = 56
HELD_OUT = 360


class Digit(NamedTuple):
    name: str
    image: Image.Image
    value: int


def load() -> tuple[list[Digit], list[Digit]]:
    """The training and the held-out digits, light on black, enlarged from 8 x 8 pixels."""
    data = load_digits()
    greys = (Image.fromarray((pixels * 255 / 16).astype(np.uint8)) for pixels in data.images)
    digits = [
        Digit(f"digit-{index}", grey.resize((SIDE, SIDE), Image.Resampling.BICUBIC), int(value))
        for index, (grey, value) in enumerate(zip(greys, data.target, strict=True))
    ]
    random.Random(0).shuffle(digits)
    return digits[HELD_OUT:], digits[:HELD_OUT]
