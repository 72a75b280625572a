"""Draws each demo's predictions on one sheet."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

from swift_ext.demo.cards import QUESTIONS, Card
from swift_ext.demo.digits import SIDE, Digit

COLUMNS, MARGIN, HEADING = 12, 12, 36
CELL_WIDTH, CELL_HEIGHT = SIDE + 12, SIDE + 30
CARD_SIDE, CARD_WIDTH, CARDS_SHOWN = 132, 500, 8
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


def draw_answers(cards: Sequence[Card], before: Sequence[str], after: Sequence[str]) -> Image.Image:
    """The first cards whatever their replies, in two columns, each with its replies before and after tuning."""
    shown, height = cards[:CARDS_SHOWN], CARD_SIDE + MARGIN
    sheet = Image.new("RGB", (2 * CARD_WIDTH + MARGIN, -(-len(shown) // 2) * height + MARGIN), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    replies = zip(before, after, strict=True)
    for index, card in enumerate(shown):
        x, y = MARGIN + index % 2 * CARD_WIDTH, MARGIN + index // 2 * height
        sheet.paste(card.image.resize((CARD_SIDE, CARD_SIDE), Image.Resampling.LANCZOS), (x, y))
        columns = [x + CARD_SIDE + offset for offset in (10, 100, 280)]
        for left, title in zip(columns[1:], ("before", "after"), strict=True):
            pen.text((left, y), title, "gray", font)
        for line, name in enumerate(QUESTIONS, 1):
            top = y + 26 * line
            pen.text((columns[0], top), name, "gray", font)
            for left, reply in zip(columns[1:], next(replies), strict=True):
                colour = RIGHT if reply == card.answers[name] else WRONG
                pen.text((left, top), textwrap.shorten(reply, 24, placeholder="..."), colour, font)
    return sheet
