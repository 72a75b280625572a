"""An image or clip as the tower sees it, in HTML: pixels in a data URI, with grids and boxes drawn over them."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

from PIL import Image
from torch import Tensor

from swift_ext.families.frames import evenly
from swift_ext.families.spec import Preparer
from swift_ext.geometry.plan import MediaPlan

IMAGE_SIDE, FRAME_SIDE = 896, 224
"""The most that is stored, which keeps the page small."""
MOST_FRAMES = 24


@dataclass(frozen=True)
class Box:
    corners: tuple[float, ...]
    """x and y of two corners, or of one point, from 0 to 1."""
    name: str


def figure(preparer: Preparer, plan: MediaPlan, boxes: Sequence[Box]) -> str:
    pictures = map(_picture, preparer.frames(plan))
    body, caption = _image(pictures, plan, boxes) if plan.kind == "image" else _video(pictures, plan)
    name = escape(plan.sources[0].name.rpartition("/")[2])
    sizes = " and ".join(f"{width} × {height}" for width, height in dict.fromkeys(plan.sizes))
    about = f"{plan.original[0]} × {plan.original[1]} → {sizes}, {caption}, {plan.tokens:,} tokens"
    return f'<figure><div class="strip">{body}</div><figcaption><b>{name}</b> {about}</figcaption></figure>'


def _picture(frame: Tensor) -> Image.Image:
    return Image.fromarray(frame.permute(1, 2, 0).contiguous().numpy())


def _img(picture: Image.Image, side: int, alt: str) -> str:
    picture.thumbnail((side, side))
    data = io.BytesIO()
    picture.save(data, "JPEG", quality=88, subsampling=0)
    return f'<img alt="{alt}" src="data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}">'


def _image(pictures: Iterable[Image.Image], plan: MediaPlan, boxes: Sequence[Box]) -> tuple[str, str]:
    parts, whole = list(pictures), Image.new("RGB", plan.sizes[0])
    tile = parts[0]
    columns, rows = whole.width // tile.width, whole.height // tile.height
    for index, part in enumerate(parts[: columns * rows]):
        whole.paste(part, (index % columns * tile.width, index // columns * tile.height))
    thumbnails = parts[columns * rows :]
    caption = f"{columns} × {rows} tiles" + " and a thumbnail" * len(thumbnails)
    if len(parts) == 1:
        columns, rows = plan.grids[0].columns // plan.merge, plan.grids[0].rows // plan.merge
        caption = f"a grid of {columns} × {rows}"
    lines = "".join(f"M{x} 0V{rows}" for x in range(1, columns)) + "".join(f"M0 {y}H{columns}" for y in range(1, rows))
    grid = f'<svg viewBox="0 0 {columns} {rows}" preserveAspectRatio="none"><path d="{lines}"/></svg>'
    width = min(440, round(240 * whole.width / whole.height))
    drawn = _img(whole, IMAGE_SIDE, "The resized image") + grid + "".join(map(_box, boxes))
    extra = "".join(_frame(_img(each, FRAME_SIDE, "The thumbnail tile"), "thumbnail", "") for each in thumbnails)
    return f'<div class="picture" style="width:{width}px">{drawn}</div>{extra}', caption


def _box(box: Box) -> str:
    (left, right), (top, bottom) = ((min(box.corners[axis::2]), max(box.corners[axis::2])) for axis in (0, 1))
    place = f"left:{left:.2%};top:{top:.2%};width:{right - left:.2%};height:{bottom - top:.2%}"
    return f'<div class="box" style="{place}"><span>{escape(box.name)}</span></div>'


def _frame(img: str, label: str, kind: str) -> str:
    return f'<div class="frame {kind}">{img}<span>{label}</span></div>'


def _video(pictures: Iterable[Image.Image], plan: MediaPlan) -> tuple[str, str]:
    count, frames = len(plan.frames), []
    shown = set(evenly(count, min(count, MOST_FRAMES))[0])
    for index, picture in enumerate(pictures):
        if index in shown:
            kind = ("fast" if plan.fast[index] else "slow") if plan.fast else ""
            when = f"{plan.times[index]:.1f} s" if plan.times else f"frame {plan.frames[index]}"
            frames.append(_frame(_img(picture, FRAME_SIDE, "A sampled frame"), f"{when} {kind}".strip(), kind))
    speeds = f" ({count - sum(plan.fast)} slow, {sum(plan.fast)} fast)" * bool(plan.fast)
    return "".join(frames), f"{count} frames{speeds}" + f", {len(shown)} of them shown" * (len(shown) < count)
