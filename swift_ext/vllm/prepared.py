"""An image or clip as the plugin's model takes it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from swift_ext.families.spec import Preparer, media_key
from swift_ext.geometry.plan import Grid, MediaPlan, RowPlan, Span


@dataclass(frozen=True)
class Prepared:
    """All that the engine needs of one image or clip, in tensors that vLLM can cache and send to its workers."""

    key: str
    """Equal only where the rest is."""
    pixels: Tensor
    """The tower's uint8 input."""
    grids: Tensor
    """`[grids, 4]`: frames, rows, columns and the side of a merge window."""
    ids: Tensor
    """The span's tokens, markers and timestamps included."""
    positions: Tensor
    """`[axes, len(ids) + 1]`, for a span that starts at 0. The last column is that of the token after the span."""

    @classmethod
    def of(cls, plan: MediaPlan, preparer: Preparer) -> Prepared:
        """Decode the planned media."""
        ids, offsets = preparer.tokens(plan)
        positions = preparer.positions(RowPlan([*ids, 0], spans=(Span(0, len(ids), offsets, plan),)))
        grids = torch.tensor([(grid.frames, grid.rows, grid.columns, plan.merge) for grid in plan.grids])
        return cls(media_key(plan), preparer.pixels(plan), grids, torch.tensor(ids), torch.from_numpy(positions))


def outline(grids: Tensor) -> MediaPlan:
    """As much of a plan as a vision encoder reads, from `Prepared.grids`."""
    rows = grids.tolist()
    return MediaPlan("image", (), (0, 0), (), tuple(Grid(*row[:3]) for row in rows), merge=rows[0][3])


def placeholders(preparer: Preparer) -> dict[str, list[int]]:
    """The tokens that hold the place of an image, and of a clip if the model takes any: a pad between two markers."""
    first, *_, last = preparer.tokens(preparer.dummy())[0]
    image, *video = preparer.pad_ids
    if not preparer.defaults.fps:
        return {"image": [first, image, last]}
    # Where clips have no pad of their own, two of the image's tell them apart.
    return {"image": [first, image, last], "video": [first, *(video or [image, image]), last]}
