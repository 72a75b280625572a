"""An image or clip as the tower sees it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from PIL import Image

from swift_ext.families.frames import evenly
from swift_ext.families.spec import Preparer
from swift_ext.geometry.plan import MediaPlan
from swift_ext.report.pictures import FRAME_PIXELS, Figure, Frame, Outline, Picture

MOST_FRAMES = 24


def figure(preparer: Preparer, plan: MediaPlan, outlines: Sequence[Outline]) -> Figure:
    """The resized image with its grid or tiles, or the sampled frames."""
    parts = (Image.fromarray(frame.permute(1, 2, 0).contiguous().numpy()) for frame in preparer.frames(plan))
    if preparer.runs_own_forward:
        whole, frames = None, list[Frame]()
        if plan.kind == "image":
            whole = Picture.of(next(parts), outlines=outlines)
        else:
            frames = _video(parts, plan)[1]
        caption = (
            f"{plan.original[0]} × {plan.original[1]}, shown before the processor resizes it, {plan.tokens:,} tokens"
        )
        return Figure(plan.sources[0].name.rpartition("/")[2], caption, whole, frames)
    if plan.kind == "image":
        picture, frames, layout = _image(list(parts), plan, outlines)
    else:
        picture, frames, layout = _video(parts, plan)
    sizes = " and ".join(f"{width} × {height}" for width, height in dict.fromkeys(plan.sizes))
    caption = f"{plan.original[0]} × {plan.original[1]} → {sizes}, {layout}, {plan.tokens:,} tokens"
    return Figure(plan.sources[0].name.rpartition("/")[2], caption, picture, frames)


def _image(
    parts: Sequence[Image.Image], plan: MediaPlan, outlines: Sequence[Outline]
) -> tuple[Picture | None, list[Frame], str]:
    whole, tile = Image.new("RGB", plan.sizes[0]), parts[0]
    columns, rows = whole.width // tile.width, whole.height // tile.height
    for index, part in enumerate(parts[: columns * rows]):
        whole.paste(part, (index % columns * tile.width, index // columns * tile.height))
    thumbnails = [Frame(Picture.of(each, FRAME_PIXELS), "thumbnail") for each in parts[columns * rows :]]
    layout = f"{columns} × {rows} tiles"
    if thumbnails:
        layout += " and a thumbnail"
    if len(parts) == 1:
        columns, rows = plan.grids[0].columns // plan.merge, plan.grids[0].rows // plan.merge
        layout = f"a grid of {columns} × {rows}"
    return Picture.of(whole, outlines=outlines, grid=(columns, rows)), thumbnails, layout


def _video(pictures: Iterable[Image.Image], plan: MediaPlan) -> tuple[Picture | None, list[Frame], str]:
    count, frames = len(plan.frames), []
    shown = set(evenly(count, min(count, MOST_FRAMES))[0])
    for index, picture in enumerate(pictures):
        if index in shown:
            kind = ""
            if plan.fast:
                kind = "fast" if plan.fast[index] else "slow"
            when = f"{plan.times[index]:.1f} s" if plan.times else f"frame {plan.frames[index]}"
            frames.append(Frame(Picture.of(picture, FRAME_PIXELS), f"{when} {kind}".strip(), kind))
    layout = f"{count} frames"
    if plan.fast:
        layout += f" ({count - sum(plan.fast)} slow, {sum(plan.fast)} fast)"
    if len(shown) < count:
        layout += f", {len(shown)} of them shown"
    return None, frames, layout
