"""The decoder's and the tower's speed-ups, set up as training begins, and the log of where time goes."""

from __future__ import annotations

import logging
import time
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from transformers import TrainerCallback, TrainingArguments

from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.bridge.training.decoder import DecoderSpeed
from swift_ext.modeling.caches.features import FeatureCache, tower_fingerprint
from swift_ext.modeling.inputs import BatchLayout, MediaBatch

logger = logging.getLogger("swift_ext")

TALLIES = ("tokens", "slots", "padding", "seconds", "waited", "patches", "bucket_padding", "media", "hits")


class _Events(TrainerCallback):
    def __init__(self, trainer: Speed) -> None:
        self.trainer = trainer

    def on_train_begin(self, *arguments: object, **keywords: object) -> None:
        """By now a resumed run has its weights, and no loader worker has started."""
        self.trainer.start_decoder()
        self.trainer.start_tower()

    def on_step_end(self, *arguments: object, **keywords: object) -> None:
        self.trainer.end_step()

    def on_train_end(self, *arguments: object, **keywords: object) -> None:
        if self.trainer.template.feature_cache is not None:
            self.trainer.template.feature_cache.flush()


class Speed(DecoderSpeed):
    """Switches the speed-ups on, and adds throughput figures to the log."""

    def __init__(
        self, *arguments: object, args: TrainingArguments, template: MediaTemplate, **keywords: object
    ) -> None:
        self.compile_tower: dict[str, str | None] | None = None
        if args.torch_compile and template.buckets:
            # With buckets the tower's shapes are static. The decoder's never are, so the trainer compiles nothing.
            self.compile_tower = {"backend": args.torch_compile_backend, "mode": args.torch_compile_mode}
            args.torch_compile, args.torch_compile_backend, args.torch_compile_mode = False, None, None
        super().__init__(*arguments, args=args, template=template, **keywords)
        self._base = self.template.get_base_model(self.model)
        self._tally: Counter[str] = Counter()
        self._step_began = 0.0
        self._stage_counts = (0, 0)
        self.add_callback(_Events(self))

    def start_tower(self) -> None:
        tower, encoder = self._base.tower, self._base.vision_encoder()
        logger.info("Media limits in force: %s", self.template.preparer.limits)
        if self.template.buckets:
            # ms-swift makes torch's own function reentrant, and the compiler calls it expecting the other kind.
            torch.utils.checkpoint.checkpoint = torch.utils.checkpoint._old_checkpoint  # type: ignore[attr-defined]
        if self.compile_tower:
            self._base.vision_stage.compile(**self.compile_tower)
            logger.info("The tower is compiled, once for each bucket: %s.", list(self.template.buckets))
        folder = self.template.settings.feature_cache
        if not folder:
            return
        obstacles = {
            "the tower is trainable (set --freeze_vit true to use it)": encoder.tower_is_trainable(),
            "the tower has dropout": getattr(tower.config, "attention_dropout", 0),
            "the reference model has a tower of its own": getattr(self, "ref_model", None) is not None,
            "FSDP shards the tower": self.is_fsdp_enabled,
        }
        if reason := next((reason for reason, holds in obstacles.items() if holds), None):
            logger.warning("SWIFT_EXT_FEATURE_CACHE is set, but the feature cache is off: %s.", reason)
            return
        cap = self.template.settings.feature_cache_bytes
        described = f"{type(tower).__name__} {tower.config.to_json_string(use_diff=False)}"
        cache = FeatureCache(folder, tower_fingerprint(encoder.tower_tensors(), described), cap)
        self.template.feature_cache = self._base.vision_stage.store = cache
        logger.info("The tower's outputs are kept in %s, up to %g GB.", cache.folder, cap / 1e9)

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
            if self.template.buckets:
                logs["bucket_padding_share"] = total["bucket_padding"] / max(
                    total["bucket_padding"] + total["patches"], 1
                )
            if self.template.feature_cache is not None:
                logs["feature_cache_hit_share"] = total["hits"] / max(total["media"], 1)
        super().log(logs, *arguments, **keywords)
