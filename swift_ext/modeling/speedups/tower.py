"""The tower's speed-ups: static shapes, compiling, and running it only once for each image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from transformers import PreTrainedModel

from swift_ext.modeling.caches.features import FeatureCache, tower_fingerprint
from swift_ext.modeling.model import VisionLanguageModel
from swift_ext.modeling.speedups.speedup import Speedup
from swift_ext.modeling.vision.stage import VisionStage


class Buckets(Speedup):
    """Pads the tower's input to one of a few `sizes`."""

    name = "Padding to buckets"

    def __init__(self, stage: VisionStage, sizes: Sequence[int]) -> None:
        super().__init__()
        self.stage, self.sizes = stage, tuple(sizes)

    def obstacle(self) -> str:
        return "" if self.sizes else "no sizes are given"

    def _apply(self) -> None:
        self._set(self.stage, "buckets", self.sizes)


class CompiledTower(Speedup):
    """Compiles the tower, once for each bucket. `options` are those of `torch.compile`."""

    name = "Compiling the tower"

    def __init__(self, stage: VisionStage, **options: object) -> None:
        super().__init__()
        self.stage, self.options = stage, options

    def obstacle(self) -> str:
        return "" if self.stage.buckets else "without buckets it would be compiled again for each shape"

    def _apply(self) -> None:
        compiled = torch.compile(self.stage.call_tower, dynamic=False, **self.options)  # type: ignore[call-overload]
        self._set(self.stage, "call_tower", compiled)


class FeatureReader(Protocol):
    """What loads a row's media, and takes a tower's stored output in place of pixels if it has a cache."""

    feature_cache: FeatureCache | None


class CachedFeatures(Speedup):
    """Keeps a frozen tower's outputs in `folder`, or its frozen projectors' if those are smaller.

    `others` are models that are run on the same batches.
    """

    name = "The feature cache"

    def __init__(
        self,
        model: VisionLanguageModel,
        reader: FeatureReader,
        folder: str,
        cap_bytes: int,
        others: Sequence[VisionLanguageModel] = (),
    ) -> None:
        super().__init__()
        self.model, self.reader, self.others = model, reader, others
        self.folder, self.cap_bytes = folder, cap_bytes
        self.token_bytes = 0
        """What one pad token takes in the cache, once that is on."""

    def obstacle(self) -> str:
        return self.model.vision_encoder().why_not_frozen([other.vision_encoder() for other in self.others])

    def _apply(self) -> None:
        encoder = self.model.vision_encoder()
        tower: PreTrainedModel = encoder.tower
        described = f"{type(tower).__name__} {tower.config.to_json_string(use_diff=False)}"
        (read, written), projectors = encoder.values_per_token(), ""
        if written < read and encoder.projectors_are_frozen([other.vision_encoder() for other in self.others]):
            # Of the model's configuration, only this Nemotron key changes what the projectors are given.
            order = str(getattr(self.model.config, "ps_version", ""))
            projectors = tower_fingerprint(encoder.projector_tensors(), order)
        self.token_bytes = (written if projectors else read) * next(tower.parameters()).itemsize
        fingerprint = tower_fingerprint(encoder.tower_tensors(), described)
        cache = FeatureCache(self.folder, fingerprint, self.cap_bytes, projectors)
        self._undo.callback(cache.flush)
        self._set(self.model.vision_stage, "store", cache)
        self._set(self.reader, "feature_cache", cache)
