"""What the collator tells the model besides tensors. All of it stays on the host, so reading it never waits."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from swift_ext.geometry.plan import MediaPlan, Span
from swift_ext.geometry.segments import Segment

Payload = Literal["pixels", "features", "projected", "nothing"]
"""What stands for an image or clip: the tower's input, its output, the projectors', or nothing, as one is at hand."""


@dataclass(frozen=True)
class MediaItem:
    """One image or clip in a batch."""

    row: int
    span: Span
    """Counted in the batch's columns."""
    payload: Payload
    """Whether it is next in `pixel_values` or `tower_features`, in `projected`, or left out as a cache has it."""
    key: str | None = None
    """A hash of what the tower sees, if its output is to be reused. The tower runs once for equal keys."""
    projected: Tensor | None = field(default=None, compare=False, repr=False)
    """The projectors' stored output, `[n, tokens, hidden]`."""


@dataclass(frozen=True, eq=False)
class ProcessedItem:
    """One image or clip of a `ProcessedRow`."""

    span: Span
    key: str | None = None
    pixels: Tensor | None = None
    """As stored, until the processor has had them."""
    features: Tensor | None = None
    """What the decoder gets for its pad tokens, `[tokens, hidden]`, where that is at hand."""


@dataclass(frozen=True, eq=False)
class ProcessedRow:
    """One row as the checkpoint's own processor gives it, for a model that runs its own `forward`."""

    by_token: dict[str, Tensor]
    """`input_ids`, and every other input that has an entry for each token: `[length, ...]`."""
    geometry: dict[str, Tensor]
    """What describes all of its media, such as their grids. Positions follow from it."""
    start: int
    """Where its tokens from `shared` on lie in the flattened batch."""
    shared: int
    items: tuple[ProcessedItem, ...] = ()
    """Its media after the first `shared` tokens."""
    media: dict[str, Any] = field(default_factory=dict)
    """The model's inputs for those of them that have no features."""
    media_tokens: dict[str, Tensor] = field(default_factory=dict)
    """The `by_token` of a text that holds only these."""

    @property
    def ids(self) -> Tensor:
        return self.by_token["input_ids"]


@dataclass(frozen=True)
class MediaBatch:
    """A batch's media, in reading order."""

    items: tuple[MediaItem, ...]
    rows: int
    """The batch's rows before generation repeats them for beams or samples."""
    pad_ids: tuple[int, ...]
    dummy: MediaPlan
    """The image that a rank without media runs instead, to keep its module calls equal to the others'."""
    sampled: bool = False
    """Whether the rows end in text that the model wrote, where a pad token is ordinary text."""
    tower_outputs: dict[str, Tensor] | None = field(default=None, compare=False, repr=False)
    """Lent by the caller, by key. The vision stage looks here before it uses pixels, and adds what it computes."""
    processed: tuple[ProcessedRow, ...] = field(default=(), compare=False, repr=False)
    """For a model that runs its own `forward`, in place of the batch's pixels."""
    processed_dummy: ProcessedRow | None = field(default=None, compare=False, repr=False)
    """For the same, where a training batch has no image."""

    def reaches(self, column: int) -> bool:
        """Whether any media lies at or after `column`."""
        return any(item.span.end > column for item in self.items)


@dataclass(frozen=True)
class BatchLayout:
    """How rows lie in a batch."""

    segments: tuple[Segment, ...]
    """They cover the flattened batch, padding included."""
    last_segments: tuple[int, ...]
    """For each row, the segment in which it ends."""
    packed: bool
    tokens: int
    """The rows' lengths, summed: what the batch teaches. A shared prefix counts once for each row."""
    padding: int

    @property
    def slots(self) -> int:
        """How many tokens the decoder computes."""
        return sum(segment.length for segment in self.segments)
