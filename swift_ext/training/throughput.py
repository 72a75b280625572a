"""Measures where a training job's time goes, for the log."""

from __future__ import annotations

import time
from dataclasses import astuple, dataclass

from transformers import TrainerCallback, TrainingArguments

from swift_ext.modeling.inputs import BatchLayout, MediaBatch
from swift_ext.modeling.vision.stage import VisionStage
from swift_ext.runner.collate import Batch
from swift_ext.training.ranks import sum_over_ranks


@dataclass
class _Counts:
    """Since the last line of the log."""

    seconds: float = 0
    waited: float = 0
    tokens: float = 0
    slots: float = 0
    padding: float = 0
    patches: float = 0
    bucket_padding: float = 0
    media: float = 0
    cache_hits: float = 0


class Throughput(TrainerCallback):
    """Times each step, from the moment that the trainer is free to fetch it. Evaluation and saving do not count."""

    def __init__(self, stage: VisionStage) -> None:
        self.stage = stage
        self._counts = _Counts()
        self._free_since = 0.0
        self._patches_before = self._padding_before = 0

    def _trainer_is_free(self, *arguments: object, **keywords: object) -> None:
        self._free_since = time.perf_counter()

    on_epoch_begin = on_log = on_evaluate = on_save = _trainer_is_free

    def on_step_begin(self, *arguments: object, **keywords: object) -> None:
        self._counts.waited += time.perf_counter() - self._free_since
        self._patches_before, self._padding_before = self.stage.patches, self.stage.padding

    def on_step_end(self, *arguments: object, **keywords: object) -> None:
        self._counts.seconds += time.perf_counter() - self._free_since
        self._counts.patches += self.stage.patches - self._patches_before
        self._counts.bucket_padding += self.stage.padding - self._padding_before
        self._trainer_is_free()

    def count_batch(self, batch: Batch) -> None:
        """Add a collated batch's tokens and media."""
        for value in batch.values():
            if isinstance(value, BatchLayout):
                self._counts.tokens += value.tokens
                self._counts.slots += value.slots
                self._counts.padding += value.padding
            elif isinstance(value, MediaBatch):
                self._counts.media += len(value.items)
                self._counts.cache_hits += sum(item.payload in ("features", "projected") for item in value.items)

    def figures(self, args: TrainingArguments) -> dict[str, float]:
        """The figures for the steps since the last call, over all ranks."""
        total = _Counts(*sum_over_ranks(astuple(self._counts), args.device))
        self._counts = _Counts()
        if not total.seconds:
            return {}
        figures = {
            "tokens_per_second": total.tokens / total.seconds * args.world_size,
            "padding_share": total.padding / max(total.slots, 1),
            "data_wait_seconds": total.waited / args.world_size,
        }
        if self.stage.buckets:
            figures["bucket_padding_share"] = total.bucket_padding / max(total.bucket_padding + total.patches, 1)
        if self.stage.store is not None:
            figures["feature_cache_hit_share"] = total.cache_hits / max(total.media, 1)
        return figures
