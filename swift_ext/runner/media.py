"""Loads what the tower needs for a row's images and clips: their pixels, or the tower's stored output."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from torch import Tensor

from swift_ext.families.spec import Preparer, media_key
from swift_ext.geometry.plan import MediaPlan, RowPlan
from swift_ext.modeling.caches.features import FeatureCache
from swift_ext.modeling.inputs import Payload


@dataclass(frozen=True)
class Loaded:
    """What has been loaded for one image or clip."""

    payload: Payload = "nothing"
    data: Tensor | None = None
    key: str | None = None
    """Its `media_key`, where the tower's output is to be looked up or stored."""


@dataclass
class MediaLoader:
    """A dataset's way to its media. The trainer lends it the feature cache, once the tower's weights are known."""

    preparer: Preparer
    feature_cache: FeatureCache | None = None

    def load(self, plan: MediaPlan) -> Loaded:
        if self.feature_cache is None:
            return Loaded("pixels", self.preparer.pixels(plan))
        key = media_key(plan)
        if self.feature_cache.projectors and (stored := self.feature_cache.get(key, projected=True)) is not None:
            return Loaded("projected", stored, key)
        stored = self.feature_cache.get(key)
        if stored is None:
            return Loaded("pixels", self.preparer.pixels(plan), key)
        return Loaded("features", stored, key)


@dataclass
class MediaStore:
    """The media of a few rows, each decoded once, and each run through a frozen tower once."""

    loader: MediaLoader
    loaded: dict[str, Loaded] = field(default_factory=dict)
    """By `media_key`."""
    tower_outputs: dict[str, Tensor] | None = field(default_factory=dict)
    """For the vision stage to read and fill. None where the tower's output may change from pass to pass."""

    def load(self, plan: MediaPlan, key: str | None = None) -> Loaded:
        """`key` is the plan's `media_key`, for a caller that has it."""
        key = key or media_key(plan)
        if key not in self.loaded:
            if key in (self.tower_outputs or ()):
                return Loaded(key=key)
            self.loaded[key] = replace(self.loader.load(plan), key=key)
        return self.loaded[key]

    def load_row(self, row: RowPlan) -> list[Loaded]:
        return [self.load(span.media) for span in row.spans]
