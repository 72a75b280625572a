"""The pretrained demo's task: a handwritten digit, in one of four inks, on one side of a photograph.

All of it ships with scikit-learn: the digits (see `digits`), and two photographs under CC BY 2.0, by the Flickr users
danielbuechele (the temple) and vultilion (the flower).
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

from swift_ext.demo.digits import Digit

SIDE, DIGIT_SIZE = 320, (140, 190)
VALUES = 5
"""Only the digits 0 to 4, so that a few dozen cards hold several hands of each."""
INKS = {"red": "#d01010", "green": "#0a8a1a", "blue": "#1030e0", "black": "#000000"}
PHOTOGRAPHS = {"temple": "china.jpg", "flower": "flower.jpg"}
QUESTIONS = {
    "digit": "Which digit is written here?",
    "ink": "What colour is the ink?",
    "side": "On which side is the digit?",
    "background": "What is in the background?",
}


class Card(NamedTuple):
    name: str
    image: Image.Image
    answers: dict[str, str]
    """Under the keys of `QUESTIONS`."""


def draw_cards(digits: Sequence[Digit], count: int, seed: int) -> list[Card]:
    """`count` cards that take the values in turn, each in handwriting of its own from `digits`."""
    rng = random.Random(seed)
    by_value = {value: [digit for digit in digits if digit.value == value] for value in range(VALUES)}
    return [_draw(by_value[number % VALUES][number // VALUES], rng) for number in range(count)]


def _draw(digit: Digit, rng: random.Random) -> Card:
    ink, side, background = (rng.choice(list(each)) for each in (INKS, ("left", "right"), PHOTOGRAPHS))
    photograph = Image.fromarray(load_sample_image(PHOTOGRAPHS[background]))
    left, top = rng.randint(40, 200), rng.randint(0, photograph.height - SIDE)
    card = photograph.crop((left, top, left + SIDE, top + SIDE))
    card = Image.blend(card, Image.new("RGB", card.size, "white"), 0.55)
    # The digits are 8 x 8 pixels, so their blur is sharpened into strokes. Their sides are mostly blank.
    middle = (digit.image.width * 0.1, 0, digit.image.width * 0.9, digit.image.height)
    strokes = ImageOps.autocontrast(digit.image.resize(DIGIT_SIZE, Image.Resampling.BICUBIC, middle))
    strokes = strokes.point(lambda grey: min(255, max(0, (grey - 110) * 5)))
    card.paste(INKS[ink], (10 if side == "left" else SIDE - 10 - DIGIT_SIZE[0], rng.randint(30, 90)), strokes)
    return Card(digit.name, card, {"digit": str(digit.value), "ink": ink, "side": side, "background": background})
