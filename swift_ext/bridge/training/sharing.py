"""What preference training and GRPO have in common: rows that share a prompt, scored with one run of the tower."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from swift.arguments import RLHFArguments
from torch import Tensor, nn

from swift_ext.bridge.patches import TrainerMixin
from swift_ext.bridge.templates.chat import ChatTemplate
from swift_ext.families.spec import media_key
from swift_ext.geometry.plan import MediaPlan, RowPlan
from swift_ext.modeling.inputs import MediaItem
from swift_ext.modeling.loss import Scoring
from swift_ext.modeling.model import GenerativeModel
from swift_ext.modeling.vision.stage import FeatureStore
from swift_ext.runner.collate import Loaded
from swift_ext.runner.prefix_cache import MediaSpan, Tokens

logger = logging.getLogger("swift_ext")

Batch = dict[str, Any]
"""The collator's output: a model's keyword arguments."""


def common_prefix(rows: Sequence[RowPlan]) -> int:
    """How many tokens all of `rows` begin with, their media included. Each row keeps at least one of its own."""
    first, *others = (
        Tokens(np.array(row.ids), tuple(MediaSpan(span.start, span.end, media_key(span.media)) for span in row.spans))
        for row in rows
    )
    start = first.first(min(map(len, rows)) - 1)
    return min((start.common(other) for other in others), default=0)


@contextmanager
def swapped(owner: object, name: str, value: object) -> Iterator[None]:
    """Give an attribute another value within the block."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def load_once(template: ChatTemplate, row: RowPlan, decoded: dict[MediaPlan, Loaded], shared: int = 0) -> list[Loaded]:
    """What the tower needs for each of the row's spans after its first `shared` tokens. `decoded` remembers them."""
    for span in row.spans:
        if span.start >= shared and span.media not in decoded:
            loaded = template._load(span.media)
            decoded[span.media] = replace(loaded, key=loaded.key or media_key(span.media))
    return [decoded[span.media] if span.start >= shared else Loaded() for span in row.spans]


class TowerOutputs:
    """Keeps a frozen tower's outputs from one pass over some media for the later passes."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._kept: dict[str, Tensor] = {}
        self._feature_cache: FeatureStore | None = None

    def get(self, key: str) -> Tensor | None:
        return self._kept.get(key)

    def put(self, features: dict[str, Tensor]) -> None:
        self._kept.update(features)
        if self._feature_cache is not None:
            self._feature_cache.put(features)

    def _has(self, item: MediaItem) -> bool:
        return item.payload == "pixels" and item.key in self._kept

    @contextmanager
    def serving(self, model: GenerativeModel, batch: Batch) -> Iterator[Batch]:
        """`batch` without the pixels that the tower has seen, for `model` to run on within the block."""
        if not self._enabled or "pixel_values" not in batch:
            yield batch
            return
        media, encoder = batch["media"], model.vision_encoder()
        given = [item for item in media.items if item.payload == "pixels"]
        parts = batch["pixel_values"].split([encoder.pixel_count(item.span.media.grids) for item in given])
        unseen = [part for item, part in zip(given, parts, strict=True) if not self._has(item)]
        if len(unseen) < len(given):
            items = tuple(replace(item, payload="nothing") if self._has(item) else item for item in media.items)
            batch = {
                **batch,
                "media": replace(media, items=items),
                "pixel_values": torch.cat(unseen) if unseen else None,
            }
        self._feature_cache = model.vision_stage.store
        with swapped(model.vision_stage, "store", self):
            yield batch


@dataclass(frozen=True)
class RowScores:
    """`[rows, most supervised tokens]`: each row's supervised tokens from the left, and zeros where `mask` is false."""

    mask: Tensor
    logps: Tensor
    mean_logits: Tensor
    entropy: Tensor

    def __getitem__(self, rows: slice) -> RowScores:
        return RowScores(self.mask[rows], self.logps[rows], self.mean_logits[rows], self.entropy[rows])

    @property
    def counts(self) -> Tensor:
        return self.mask.sum(1)

    def token_mean(self, values: Tensor) -> Tensor:
        """The mean of `values` over all rows' supervised tokens."""
        return values.sum() / self.mask.sum()


def target_mask(batch: Batch) -> Tensor:
    """The `mask` of a batch's `RowScores`."""
    counts = batch["targets"]["rows"].bincount(minlength=len(batch["layout"].last_segments))
    return torch.arange(int(counts.max()), device=counts.device) < counts[:, None]


class Sharing(TrainerMixin):
    """The base of trainers that can compute a prompt once for several replies."""

    job: RLHFArguments
    """The run's flags, of which a trainer's own `args` are only a part."""
    shares: bool

    def decide_sharing(self, template: ChatTemplate, among: str, obstacles: Mapping[str, object]) -> None:
        """Set `shares`, and say why if sharing was asked for in vain. `obstacles` maps reasons to whether they hold."""
        self.shares = template.settings.share_prefix > 1
        if not self.shares:
            return
        obstacles = {**obstacles, "--tuner_type longlora pads every row": self.job.tuner_type == "longlora"}
        if reason := next((reason for reason, holds in obstacles.items() if holds), None):
            self.shares = False
            logger.warning("SWIFT_EXT_SHARE_PREFIX is set, but no prompt is shared: %s.", reason)
        else:
            logger.info("Each prompt is computed once for %s.", among)

    def base_of(self, model: nn.Module) -> GenerativeModel:
        """The model within its tuner's and DDP's or DeepSpeed's wrappers."""
        return self.template.get_base_model(self.accelerator.unwrap_model(model))

    def tower_outputs(self) -> TowerOutputs:
        """An empty store for one step. Every rank must ask for its first at the same point."""
        return TowerOutputs(self.shares and self._tower_is_fixed)

    @cached_property
    def _tower_is_fixed(self) -> bool:
        """Whether the tower gives the same output in every pass, the reference's included."""
        others = [] if self.ref_model is None else [self.base_of(self.ref_model).vision_encoder()]
        return not self.base_of(self.model).vision_encoder().why_not_frozen(others)

    def score_rows(self, model: nn.Module, batch: Batch, tower: TowerOutputs, scoring: Scoring) -> RowScores:
        """The supervised tokens' log-probabilities under `model`, from one call of it and with no full logits."""
        with tower.serving(self.base_of(model), batch) as inputs:
            scores = model(**{**inputs, "labels": None}, supervised_only=True, scoring=scoring)
        mask = target_mask(batch)
        columns = (scores[name].to(mask.device) for name in ("logps", "mean_logits", "entropy"))
        return RowScores(mask, *(each.new_zeros(mask.shape).masked_scatter(mask, each) for each in columns))
