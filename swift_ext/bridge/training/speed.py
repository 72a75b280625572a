"""The decoder's and the tower's speed-ups, set up as training begins, and the log of where time goes."""

from __future__ import annotations

import logging
import time
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerCallback, TrainingArguments

from swift_ext.bridge.job import job_of
from swift_ext.bridge.patches import TrainerMixin
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.bridge.training.speedups import Speedups
from swift_ext.modeling.inputs import BatchLayout, MediaBatch

logger = logging.getLogger("swift_ext")

TALLIES = ("tokens", "slots", "padding", "seconds", "waited", "patches", "bucket_padding", "media", "hits")


class _Events(TrainerCallback):
    def __init__(self, trainer: Speed) -> None:
        self.trainer = trainer

    def on_step_end(self, *arguments: object, **keywords: object) -> None:
        self.trainer.end_step()


class Speed(TrainerMixin):
    """Switches the speed-ups on, and adds throughput figures to the log."""

    def __init__(
        self, *arguments: object, args: TrainingArguments, template: MediaTemplate, **keywords: object
    ) -> None:
        buckets = template.settings.vision_buckets(template.preparer.auto_buckets)
        speedups = Speedups(self, job_of(self.job), args, buckets)
        super().__init__(*arguments, args=args, template=template, **keywords)
        self._base = self.template.get_base_model(self.model)
        self._tally: Counter[str] = Counter()
        self._step_began = 0.0
        self._stage_counts = (0, 0)
        self.add_callback(speedups)
        self.add_callback(_Events(self))

    def get_batch_samples(self, *arguments: object) -> tuple[list[object], torch.Tensor | int | None]:
        self._step_began = time.perf_counter()
        batches, items = super().get_batch_samples(*arguments)
        self._stage_counts = self._base.vision_stage.patches, self._base.vision_stage.padding
        self._count(waited=time.perf_counter() - self._step_began)
        for batch in batches:
            # GRPO's batches are lists of rows as yet. It counts them once they have their completions.
            if isinstance(batch, dict):
                self.count_batch(batch)
        return batches, items

    def count_batch(self, batch: dict[str, object]) -> None:
        """Add a collated batch's tokens and media to the next line of the log."""
        for value in batch.values():
            if isinstance(value, BatchLayout):
                self._count(tokens=value.tokens, slots=value.slots, padding=value.padding)
            elif isinstance(value, MediaBatch):
                self._count(media=len(value.items), hits=sum(item.payload == "features" for item in value.items))

    def end_step(self) -> None:
        stage, (patches, padding) = self._base.vision_stage, self._stage_counts
        seconds = time.perf_counter() - self._step_began
        self._count(seconds=seconds, patches=stage.patches - patches, bucket_padding=stage.padding - padding)

    def _count(self, **amounts: Any) -> None:
        self._tally.update(amounts)

    def log(self, logs: dict[str, float], *arguments: object, **keywords: object) -> None:
        """Adds figures for the steps since the last line, over all ranks. Evaluation and saving do not count."""
        if "loss" in logs and self._tally:
            totals = torch.tensor([self._tally[name] for name in TALLIES], dtype=torch.float32, device=self.args.device)
            if dist.is_initialized():
                dist.all_reduce(totals)
            total, ranks = dict(zip(TALLIES, totals.tolist(), strict=True)), self.args.world_size
            self._tally.clear()
            logs["tokens_per_second"] = total["tokens"] / total["seconds"] * ranks
            logs["padding_share"] = total["padding"] / max(total["slots"], 1)
            logs["data_wait_seconds"] = total["waited"] / ranks
            if self._base.vision_stage.buckets:
                logs["bucket_padding_share"] = total["bucket_padding"] / max(
                    total["bucket_padding"] + total["patches"], 1
                )
            if self._base.vision_stage.store is not None:
                logs["feature_cache_hit_share"] = total["hits"] / max(total["media"], 1)
        super().log(logs, *arguments, **keywords)
