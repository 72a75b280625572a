"""Measures where a training job's time goes, for the log."""

from __future__ import annotations

import logging
import time
from dataclasses import astuple, dataclass

from transformers import TrainerCallback, TrainingArguments

from swift_ext.modeling.inputs import BatchLayout, MediaBatch
from swift_ext.modeling.vision.stage import VisionStage
from swift_ext.runner.collate import Batch
from swift_ext.training.ranks import sum_over_ranks

logger = logging.getLogger("swift_ext")

WAITING_SHARE, WAITING_SECONDS = 0.1, 20
"""A rank that has waited for both this share of its time and this long is told so."""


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
        self._free_since = self._wait = 0.0
        self._patches_before = self._padding_before = 0
        self._is_first_step = True
        self._waited = self._seconds = 0.0
        """Of the whole run, without each epoch's first step, for which the workers have had no head start."""
        self._has_warned = False

    def on_epoch_begin(self, *arguments: object, **keywords: object) -> None:
        self._is_first_step = True
        self._trainer_is_free()

    def _trainer_is_free(self, *arguments: object, **keywords: object) -> None:
        self._free_since = time.perf_counter()

    on_log = on_evaluate = on_save = _trainer_is_free

    def on_step_begin(self, *arguments: object, **keywords: object) -> None:
        self._wait = time.perf_counter() - self._free_since
        self._counts.waited += self._wait
        self._patches_before, self._padding_before = self.stage.patches, self.stage.padding

    def on_step_end(self, args: TrainingArguments, *arguments: object, **keywords: object) -> None:
        seconds = time.perf_counter() - self._free_since
        self._counts.seconds += seconds
        if not self._is_first_step:
            self._waited, self._seconds = self._waited + self._wait, self._seconds + seconds
            self._warn_of_waiting(args)
        self._is_first_step = False
        self._counts.patches += self.stage.patches - self._patches_before
        self._counts.bucket_padding += self.stage.padding - self._padding_before
        self._trainer_is_free()

    def _warn_of_waiting(self, args: TrainingArguments) -> None:
        """Ranks fetch their batches together, so each machine's first speaks for all."""
        if self._has_warned or args.local_process_index:
            return
        if self._waited > max(WAITING_SECONDS, WAITING_SHARE * self._seconds):
            self._has_warned = True
            logger.warning(
                "Training has waited for data for %.0f%% of its time, with %d loader workers for each process. "
                "Raise --dataloader_num_workers if cores are free. Otherwise store the media smaller or on a faster "
                "disk, or set SWIFT_EXT_FEATURE_CACHE for later epochs.",
                100 * self._waited / self._seconds,
                args.dataloader_num_workers,
            )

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
