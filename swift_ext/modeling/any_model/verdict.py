"""What has been proved for a model that we have no code for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from transformers.integrations import is_deepspeed_zero3_enabled

UNPROVED = "it has not been proved for this model"


@dataclass(frozen=True)
class Verdict:
    """The fastest way to compute a batch that gives the results of each row alone. A fault is "" if there is none."""

    holds: Literal["shared", "packed", "padded"]
    reason: str = ""
    """Why the next faster way is off."""
    images_apart: bool = False
    """Whether each row's images must go through the tower on their own, as several rows' cannot be joined."""
    video_fault: str = ""
    clips_apart: bool = False
    """The same, for a batch that has video."""
    mixes_kinds: bool = True
    """Whether a row may have both images and video."""
    encodes_clips_first: bool = False
    """Whether clips must be encoded as `generate` does it, since `forward` does not pass on all that they need."""
    cache_fault: str = UNPROVED
    sharding_fault: str = UNPROVED
    """Why ZeRO-3 would not be safe."""
    borrowed: tuple[tuple[str, str], ...] = ()
    """Weights that are read outside their own module's call: the reader's class, and the weight's name within it."""

    @property
    def packs(self) -> bool:
        return self.holds != "padded"

    @property
    def shares(self) -> bool:
        return self.holds == "shared"

    def refusal_of_video(self, with_images: bool) -> str:
        """Why a row with video cannot be computed, or "" if it can."""
        if is_deepspeed_zero3_enabled():
            return "under ZeRO-3 the ranks' calls would differ, so use --deepspeed zero2"
        if with_images and not self.mixes_kinds:
            return "it takes no images in the same row"
        return self.video_fault

    def __str__(self) -> str:
        if self.shares:
            return "Proved on a small twin of the model: packing and shared prefixes give plain transformers' results."
        if self.packs:
            return f"Proved on a small twin of the model: packing holds. Shared prefixes are off: {self.reason}."
        return (
            f"Batches are padded, and each row is computed alone. Packing and shared prefixes are off: {self.reason}."
        )
