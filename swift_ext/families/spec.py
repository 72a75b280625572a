"""What the rest of the package knows about a model family."""

from __future__ import annotations

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from torch import Tensor

from swift_ext import media
from swift_ext.errors import SetupError
from swift_ext.geometry.plan import MediaPlan, RowPlan
from swift_ext.geometry.positions import flat_positions
from swift_ext.limits import Limits, chosen_limits
from swift_ext.settings import Settings

VideoInput = media.Source | tuple[media.Source, ...]
"""A video file, or a list of frames."""


@dataclass(frozen=True)
class Prompt:
    """A chat format, in ms-swift's notation."""

    prefix: list[Any]
    prompt: list[Any]
    chat_sep: list[Any] | None
    suffix: list[Any]
    system_prefix: list[Any] | None = None
    default_system: str | None = None
    stop_words: list[Any] = field(default_factory=list)
    agent_template: str | None = None


@dataclass(frozen=True)
class ServerMedia:
    """One image or clip as an inference server takes it: a placeholder that the server expands itself."""

    placeholder: list[int]
    data: Any
    options: dict[str, Any] = field(default_factory=dict)
    """For vLLM's `mm_processor_kwargs`. Lists have one entry for each clip, and are joined."""


class Preparer(ABC):
    """Turns media into plans, tokens and pixels for one checkpoint. It is small, and pickles with each batch."""

    pad_ids: tuple[int, ...]
    marker_ids: tuple[int, ...]
    """Every token that only media may produce, pads included."""
    defaults: Limits
    limits: Limits
    auto_buckets: ClassVar[tuple[int, ...]]
    untagged: ClassVar[str] = "{tag}"
    """What goes in front of a row for media that has no tag."""

    @abstractmethod
    def __init__(self, folder: Path, config: Any, tokenizer: Any) -> None: ...

    @abstractmethod
    def plan_image(self, source: media.Source) -> MediaPlan: ...

    @abstractmethod
    def plan_video(self, clip: VideoInput) -> MediaPlan: ...

    @abstractmethod
    def tokens(self, plan: MediaPlan) -> tuple[list[int], tuple[int, ...]]:
        """The span's ids, and where in them each grid's features begin."""

    @abstractmethod
    def frames(self, plan: MediaPlan) -> Iterator[Tensor]:
        """What the tower sees, one frame or tile at a time, as uint8 `[3, height, width]`."""

    @abstractmethod
    def pixels(self, plan: MediaPlan) -> Tensor:
        """The same, as the tower's uint8 input."""

    @abstractmethod
    def dummy(self) -> MediaPlan:
        """The smallest image that the tower and projector accept."""

    @abstractmethod
    def for_server(self, plan: MediaPlan, engine: str) -> ServerMedia: ...

    @abstractmethod
    def server_settings(self) -> tuple[str, dict[str, int]]:
        """The checkpoint file from which servers read image limits, and the limits in force under its keys."""

    def positions(self, row: RowPlan) -> np.ndarray:
        """`[axes, length]`."""
        return flat_positions(row)

    def chosen_limits(self, settings: Settings, max_pixels: int | None) -> dict[str, float]:
        """The limits that the user sets now, by the names of `Limits`. `max_pixels` is the flag."""
        return chosen_limits(self.defaults, settings, max_pixels)

    def with_limits(self, limits: Limits) -> Preparer:
        """A copy that plans under `limits`."""
        other = copy.copy(self)
        other.limits = limits
        return other


@dataclass(frozen=True)
class Family:
    name: str
    """ms-swift's model type and template name."""
    hub_id: str
    model: Any
    preparer: type[Preparer]
    prompt: Prompt
    task: Literal["causal_lm", "embedding"] = "causal_lm"
    trims_turns: bool = False
    """Whether the publisher's chat template strips the space around each turn."""
    server_system: str | None = None
    """The system prompt that servers add to a conversation that has none."""


def media_key(plan: MediaPlan, digest: Callable[[media.Source], str] = media.digest) -> str:
    """A hex hash of the media's content and its preprocessing: equal only where the tower's input is."""
    described = replace(plan, sources=tuple(map(digest, plan.sources)))
    return hashlib.sha256(described.describe().encode()).hexdigest()


def token_id(tokenizer: Any, token: str) -> int:
    ids = tokenizer.encode(token, add_special_tokens=False)
    if len(ids) != 1:
        raise SetupError(
            f"The tokenizer in {tokenizer.name_or_path} has no token {token}. "
            "Restore the tokenizer files of the original checkpoint."
        )
    return int(ids[0])
