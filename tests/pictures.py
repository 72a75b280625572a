"""Pictures that look alike, and copies of them."""

import io

from PIL import Image, ImageDraw, ImageFont


def form(number):
    """One template, filled in with a name and a total."""
    picture, font = Image.new("RGB", (420, 560), "white"), ImageFont.load_default(14)
    draw = ImageDraw.Draw(picture)
    draw.rectangle((20, 20, 400, 60), fill=(30, 60, 140))
    for top in range(90, 520, 60):
        draw.line((20, top, 400, top), fill="black")
        draw.text((30, top + 8), f"Field {top}:", font=font, fill="black")
    draw.text((200, 98), f"Customer {number * 7919 % 10_000}", font=font, fill="black")
    draw.text((200, 458), f"{number * 31 % 997}.50", font=font, fill="black")
    return picture


def copy_of(picture, scale=1.0, quality=None, resample=Image.Resampling.LANCZOS):
    """The file of a resized picture: a JPEG of that quality, or else a PNG."""
    resized = picture.resize((round(picture.width * scale), round(picture.height * scale)), resample)
    resized.save(file := io.BytesIO(), **({"format": "JPEG", "quality": quality} if quality else {"format": "PNG"}))
    return file.getvalue()
