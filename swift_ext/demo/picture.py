"""Draws the demo's predictions on one sheet."""

from __future__ import annotations

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

from swift_ext.demo.digits import SIDE, Digit

COLUMNS, MARGIN, HEADING = 12, 12, 36
CELL_WIDTH, CELL_HEIGHT = SIDE + 12, SIDE + 30
RIGHT, WRONG = "#17692f", "#c4161c"


def draw_predictions(digits: Sequence[Digit], replies: Sequence[str]) -> Image.Image:
    """The first digits whatever their reply, and under them a line of mistakes."""
    pairs = list(zip(digits, replies, strict=True))
    first = pairs[: 2 * COLUMNS]
    mistakes = [(digit, reply) for digit, reply in pairs if reply != str(digit.value)]
    sections = {
        f"The first {len(first)} held-out digits, each with the model's reply": first,
        f"Mistakes: {len(mistakes)} of {len(pairs)}, with the right answer in brackets": mistakes[:COLUMNS],
    }
    heights = [HEADING + -(-len(shown) // COLUMNS) * CELL_HEIGHT for shown in sections.values()]
    sheet = Image.new("RGB", (COLUMNS * CELL_WIDTH + MARGIN, sum(heights)), "white")
    pen, font, top = ImageDraw.Draw(sheet), ImageFont.load_default(16), 0
    for (title, shown), height in zip(sections.items(), heights, strict=True):
        pen.text((MARGIN, top + 8), title, "black", font)
        for index, (digit, reply) in enumerate(shown):
            x, y = MARGIN + index % COLUMNS * CELL_WIDTH, top + HEADING + index // COLUMNS * CELL_HEIGHT
            right = reply == str(digit.value)
            sheet.paste(ImageOps.invert(digit.image), (x, y))
            pen.rectangle((x, y, x + SIDE, y + SIDE), outline="silver" if right else WRONG)
            caption = reply if right else f"{' '.join(reply.split())[:4]} ({digit.value})"
            pen.text((x + SIDE / 2, y + SIDE + 4), caption, RIGHT if right else WRONG, font, anchor="ma")
        top += height
    return sheet
