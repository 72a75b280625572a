"""The feature cache for a model that runs its own `forward`. It keeps what comes out of the projectors."""

from __future__ import annotations

from typing import cast

from torch import Tensor
from transformers.integrations import is_deepspeed_zero3_enabled

from swift_ext.families.auto.prepare import AutoPreparer
from swift_ext.modeling.any_model.model import AnyModel
from swift_ext.modeling.caches.features import FeatureCache, tower_fingerprint
from swift_ext.modeling.model import VisionLanguageModel
from swift_ext.modeling.speedups.tower import CachedFeatures
from swift_ext.runner.media import MediaLoader


class CachedProjections(CachedFeatures):
    """Its reader must be a `MediaLoader`, whose preparer knows the processor."""

    def obstacle(self) -> str:
        tensors = _vision_tensors(self.model)
        if fault := cast(AnyModel, self.model).verdict.cache_fault:
            return fault
        if is_deepspeed_zero3_enabled():
            return "under ZeRO-3 every rank must run the tower in every step"
        if learning := [name for name, tensor in tensors if tensor.requires_grad]:
            return f"{learning[0]} is trainable (freeze the tower and the projector to use it)"
        if any(".base_layer." in name or ".original_module." in name for name, _ in tensors):
            return "the tower or the projector has an adapter, which may be switched off"
        settings = self.model.config.to_dict().get("vision_config") or {}
        if any("drop" in name and isinstance(value, float) and value for name, value in settings.items()):
            return "the tower has dropout"
        if self.others and len({tower_fingerprint(_vision_tensors(m), "") for m in (self.model, *self.others)}) > 1:
            return "the reference model has another tower or projector"
        return ""

    def fingerprint(self) -> str:
        """A hash of all that decides an entry, bar its media."""
        # The processor's settings decide the pixels, and are no part of a media key.
        preparer = cast(AutoPreparer, cast(MediaLoader, self.reader).preparer)
        described = f"{self.model.config.to_json_string(use_diff=False)} {preparer.processor.to_json_string()}"
        return tower_fingerprint(_vision_tensors(self.model), described)

    def _apply(self) -> None:
        self.token_bytes = self.model.config.get_text_config().hidden_size * self.model.dtype.itemsize
        cache = FeatureCache(self.folder, self.fingerprint(), self.cap_bytes)
        self._undo.callback(cache.flush)
        self._set(self.model.vision_stage, "store", cache)
        self._set(self.reader, "feature_cache", cache)


def _vision_tensors(model: VisionLanguageModel) -> list[tuple[str, Tensor]]:
    """All that lies outside the decoder and the head. Some models have a learned newline beside their modules."""
    others = tuple(f"{name}." for name in (model.decoder_name, cast(AnyModel, model).head_name, *model.unused_names))
    return [item for item in model.state_dict(keep_vars=True).items() if not item[0].startswith(others)]
