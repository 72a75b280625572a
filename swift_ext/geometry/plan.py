"""What a row will become, known before any pixel is decoded.

The plan binds: lengths, truncation, the checker and training all read the same one, and decoding yields
exactly the planned shape or fails.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

IGNORE = -100
"""The label of a token that takes no loss."""

Size = tuple[int, int]
"""Width and height in pixels."""


@dataclass(frozen=True)
class Grid:
    """Patches that attend to each other in the tower: an image, a tile, a frame or a whole clip."""

    frames: int
    rows: int
    columns: int

    @property
    def patches(self) -> int:
        return self.frames * self.rows * self.columns


@dataclass(frozen=True)
class MediaPlan:
    """One image or clip. With the content of its sources, this decides every pixel that the tower sees."""

    kind: Literal["image", "video"]
    sources: tuple[Any, ...]
    """One file, or the frames of a clip that is `listed`."""
    original: Size
    """The upright size as stored."""
    sizes: tuple[Size, ...]
    """What each frame is resized to. An image has one frame; a tiled one is cut up afterwards."""
    grids: tuple[Grid, ...]
    merge: int
    """A token stands for a window of `merge` x `merge` patches."""
    frames: tuple[int, ...] = (0,)
    """Which frames of the file or list to take, in order."""
    listed: bool = False
    first_size: Size | None = None
    """A size that listed frames take before their own, where the publisher resizes twice."""
    fast: tuple[bool, ...] = ()
    """For each frame, whether it gets the smaller grid. Empty for models without slow and fast frames."""
    times: tuple[float, ...] = ()
    """Each frame's timestamp in seconds, where the prompt shows one."""
    seconds_per_frame: float = 0.0

    def describe(self) -> str:
        """The text that cache keys hash. It is a stored format: a new field may add to it only when it is set."""
        return (
            f"MediaPlan(kind={self.kind!r}, sources={self.sources}, original={self.original}, sizes={self.sizes}, "
            f"grids={self.grids}, merge={self.merge}, frames={self.frames}, listed={self.listed}, "
            f"first_size={self.first_size}, fast={self.fast}, times={self.times}, "
            f"seconds_per_frame={self.seconds_per_frame})"
        )

    @cached_property
    def patches(self) -> int:
        return sum(grid.patches for grid in self.grids)

    @property
    def tokens(self) -> int:
        """How many tokens take a feature. Markers and timestamps come on top."""
        return self.patches // self.merge**2


@dataclass(frozen=True)
class Span:
    """The tokens of one image or clip within a row, markers and timestamps included. It is never cut."""

    start: int
    length: int
    offsets: tuple[int, ...]
    """Where the features of each of the media's grids begin, counted from `start`."""
    media: MediaPlan

    @property
    def end(self) -> int:
        return self.start + self.length

    def runs(self) -> list[tuple[int, int, Grid]]:
        """The start, end and grid of each stretch of the row that takes features."""
        window = self.media.merge**2
        return [
            (self.start + offset, self.start + offset + grid.patches // window, grid)
            for offset, grid in zip(self.offsets, self.media.grids, strict=True)
        ]

    def moved(self, by: int) -> Span:
        return replace(self, start=self.start + by)


@dataclass(frozen=True)
class RowPlan:
    """One token sequence. `labels` and `weights`, where present, are as long as `ids`."""

    ids: list[int]
    labels: list[int] | None = None
    weights: list[float] | None = None
    spans: tuple[Span, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def supervised(self) -> int:
        """How many tokens take a loss. The first never does: nothing predicts it."""
        return len(self.labels) - 1 - self.labels[1:].count(IGNORE) if self.labels else 0
