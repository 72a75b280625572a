"""What is wrong with a row, or worth a look."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

from swift_ext import media
from swift_ext.errors import Facts, Origin, RowError
from swift_ext.geometry.plan import MediaPlan
from swift_ext.limits import Limits

Severity = Literal["error", "warning"]

SHRUNK_BELOW = 0.5
ENLARGED_ABOVE = 1.2
"""Both are of an image's or a frame's side."""


@dataclass(frozen=True, order=True)
class Problem:
    """An error is a row that cannot be trained on."""

    file: str
    line: int
    severity: Severity
    cause: str
    message: str
    facts: Facts = field(default=Facts(), compare=False)

    @classmethod
    def of(cls, error: RowError, severity: Severity, origin: Origin | None = None) -> Problem:
        where = error.origin or origin or Origin("(unknown)", 0)
        return cls(where.file, where.line, severity, error.cause, error.message, error.facts)

    def as_error(self) -> RowError:
        return RowError(self.cause, self.message, "", Origin(self.file, self.line), facts=self.facts)

    def as_json(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "facts"}


def resizing(plan: MediaPlan, limits: Limits) -> RowError | None:
    """A warning for an image that loses most of its detail, or for any media that gains tokens and no detail."""
    width, height = plan.original
    new_width, new_height = max(plan.sizes, key=math.prod)
    scale = math.sqrt(new_width * new_height / (width * height))
    name, change = plan.sources[0].name, f"from {width} x {height} to {new_width} x {new_height}"
    if plan.kind == "video":
        if scale <= ENLARGED_ABOVE:
            return None
        remedy = "That adds tokens and no detail. Use a larger original"
        if limits.video_min_pixels:
            remedy += f", or set VIDEO_MIN_PIXELS to {width * height} or less"
        return RowError("frames_enlarged", f"The frames of {name} go {change}.", f"{remedy}.")
    is_tiled = bool(limits.max_num)
    if scale < SHRUNK_BELOW:
        limit = "MAX_NUM" if is_tiled else "--max_pixels"
        remedy = f"If its small details matter, raise {limit} or crop it."
        return RowError("image_shrunk", f"{name} goes {change}.", remedy)
    # A PDF's page is drawn at its new size, and gains detail.
    if scale > ENLARGED_ABOVE and media.image_header(plan.sources[0]).detail <= 1:
        remedy = "Use a larger original"
        if not is_tiled:
            remedy += ", or lower MIN_PIXELS"
        elif len(plan.grids) > 1:
            remedy += ", or lower MAX_NUM"
        return RowError("image_enlarged", f"{name} goes {change}.", f"{remedy}.")
    return None
