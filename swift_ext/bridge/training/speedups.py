"""Chooses a training job's speed-ups, and keeps them on while it trains."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

import torch
import torch.utils.checkpoint
from peft.tuners import lora
from swift.tuners.peft import keep_device_forward
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainingArguments

from swift_ext.bridge.training import cache_room
from swift_ext.bridge.training.activations import Activations
from swift_ext.bridge.training.costs import has_known_layers, memory_settings
from swift_ext.bridge.training.self_check import check_fast_paths
from swift_ext.geometry.load import Load
from swift_ext.geometry.segments import separate
from swift_ext.job import Job
from swift_ext.modeling import zero3
from swift_ext.modeling.caches.features import FeatureCache
from swift_ext.modeling.costs.sizes import Weights
from swift_ext.modeling.experts import inner_size
from swift_ext.modeling.speedups import fused_layers
from swift_ext.modeling.speedups.allocator import keep_freed_memory
from swift_ext.modeling.speedups.frozen_layers import FrozenLayers
from swift_ext.modeling.speedups.fused_layers import FusedLayers
from swift_ext.modeling.speedups.fused_lora import FusedLora
from swift_ext.modeling.speedups.saved_activations import SavedActivations
from swift_ext.modeling.speedups.selective_recompute import SelectiveRecompute
from swift_ext.modeling.speedups.speedup import Speedup
from swift_ext.modeling.speedups.tower import Buckets, CachedFeatures, CompiledTower
from swift_ext.runner.projections import CachedProjections
from swift_ext.runner.rows import Rows

logger = logging.getLogger("swift_ext")

UNPLANNED_TOKENS = 512
"""A guess at a row's length, where none is planned. It decides only whether fusing pays."""


class Speedups(TrainerCallback):
    """Switches on what the job asks for, once a resumed run has its weights and before any loader worker starts."""

    def __init__(self, trainer: Trainer, job: Job, args: TrainingArguments, buckets: Sequence[int]) -> None:
        """Call this before the trainer reads `args`. With buckets the tower is compiled in place of the whole model."""
        self.trainer, self.job, self.buckets = trainer, job, buckets
        self.active: list[Speedup] = []
        self._saved: SavedActivations | None = None
        self._compile_options: dict[str, str | None] = {}
        if args.torch_compile and buckets:
            self._compile_options = {"backend": args.torch_compile_backend, "mode": args.torch_compile_mode}
            args.torch_compile, args.torch_compile_backend, args.torch_compile_mode = False, None, None

    @cached_property
    def model(self) -> PreTrainedModel:
        return self.trainer.template.get_base_model(self.trainer.model)

    def on_train_begin(self, *arguments: object, **keywords: object) -> None:
        # ZeRO is there to save memory, and its gathering would fragment a heap that never shrinks.
        if self.trainer.args.device.type == "cpu" and not self.trainer.is_deepspeed_enabled:
            keep_freed_memory()
        if self.model.runs_own_forward:
            logger.info("Memory is not planned for this model, and its layers and its tower run as transformers' do.")
            check_fast_paths(self.trainer, self.job, self.model, [])
            self._tower()
            return
        zero3.release_layer_by_layer(self.model)
        self._lean_layers()
        fused = self._fused_layers()
        self._saved_activations()
        check_fast_paths(self.trainer, self.job, self.model, self.active)
        if self.saves_activations:
            self._activations.plan(self._largest_batch(), is_fused=bool(fused and fused.is_on))
        if self.job.settings.lean_layers and not self._layers_obstacle:
            self._switch_on(FrozenLayers(self.model), "SWIFT_EXT_LEAN_LAYERS", asked=False)
        self._tower()

    @property
    def saves_activations(self) -> bool:
        return self._saved is not None and self._saved.is_on

    def saving_nothing(self, as_long_row: bool) -> AbstractContextManager[None]:
        """For another attempt at a step that has run out of memory."""
        assert self._saved
        return self._activations.saving_nothing(self._saved, as_long_row)

    def on_train_end(self, *arguments: object, **keywords: object) -> None:
        while self.active:
            self.active.pop().switch_off()

    def _switch_on(self, speedup: Speedup, flag: str, asked: bool, job_obstacle: str = "") -> bool:
        """Returns whether it is on. If not, says why: as a warning where the user `asked` for it with `flag`."""
        if obstacle := job_obstacle or speedup.switch_on():
            level = logging.WARNING if asked else logging.INFO
            logger.log(level, "%s is off, so %s does not apply: %s.", speedup.name, flag, obstacle)
            return False
        self.active.append(speedup)
        return True

    @property
    def _layers_obstacle(self) -> str:
        return "" if has_known_layers(self.job.args) else "it needs LoRA or full tuning, without FSDP or compiling"

    def _lean_layers(self) -> None:
        if not self.job.settings.lean_layers:
            return
        flag, decoder = "SWIFT_EXT_LEAN_LAYERS", self.model.get_decoder()
        asked = bool(self.job.settings.text(flag))
        for speedup in (FusedSwiftLora(decoder), SelectiveRecompute(decoder)):
            self._switch_on(speedup, flag, asked, self._layers_obstacle)

    def _fused_layers(self) -> FusedLayers | None:
        decoder, asked = self.model.get_decoder(), self.job.settings.fused_layers
        sizes = len(decoder.layers), inner_size(decoder.config)
        pays = fused_layers.pays(self._tokens_to_come(), *sizes, self.trainer.args.device.type)
        if asked is False or not (asked or pays):
            return None
        fused = FusedLayers(decoder)
        if self._switch_on(fused, "SWIFT_EXT_FUSED_LAYERS", bool(asked), self._layers_obstacle):
            logger.info("Norms, SwiGLU and rotations are fused. The first steps compile them.")
        return fused

    def _saved_activations(self) -> None:
        settings, obstacle = self.job.settings, self._layers_obstacle
        self._activations = Activations(self.trainer, self.job, self.model)
        if self._activations.in_step and self.job.embeds and self._measured_rows is None:
            obstacle = "the ranks cannot foresee their largest batch (set --lazy_tokenize false)"
        self._saved = SavedActivations(self.model.get_decoder(), self._activations.choose, self._activations.guard)
        flag = "SWIFT_EXT_LONG_ROWS" if settings.long_rows else "SWIFT_EXT_ACTIVATION_GB"
        self._switch_on(self._saved, flag, bool(settings.long_rows or settings.activation_bytes), obstacle)

    def _tower(self) -> None:
        settings, stage = self.job.settings, self.model.vision_stage
        if self.buckets:
            self._switch_on(_SwiftBuckets(stage, self.buckets), "SWIFT_EXT_VISION_BUCKETS", asked=True)
        if self._compile_options:
            self._switch_on(CompiledTower(stage, **self._compile_options), "--torch_compile", asked=True)
            logger.info("The tower is compiled, once for each bucket: %s.", list(self.buckets))
        if settings.feature_cache:
            cap = settings.feature_cache_bytes
            # Training and validation load their media through one loader.
            media = self.trainer.train_dataset.media
            kind = CachedProjections if self.model.runs_own_forward else CachedFeatures
            cache = kind(self.model, media, settings.feature_cache, cap, self._other_models())
            if self._switch_on(cache, "SWIFT_EXT_FEATURE_CACHE", asked=True):
                self._fit_to_disk(stage.store, cache.token_bytes)

    def _fit_to_disk(self, cache: FeatureCache, token_bytes: int) -> None:
        """Leave room for the run's checkpoints, and say how much of the dataset the cache then holds."""
        args, job, asked = self.trainer.args, self.job, cache.cap_bytes
        settings = memory_settings(job, job.args, job.ranks, fused=False, on_cpu=args.device.type == "cpu")
        weights = Weights.of(self.model.parameters())
        one = cache_room.checkpoint_bytes(weights, settings, job.args.is_adapter, args.save_only_model)
        reserved = one * cache_room.most_checkpoints(args, self.trainer.state)
        cache.limit_growth(cache_room.spare_disk(cache.folder, Path(args.output_dir), reserved))
        tokens = None
        if rows := self._measured_rows:
            tokens = sum(load.patches for load in rows.loads()) // self.trainer.template.preparer.patches_per_token
        is_short = cache.cap_bytes < asked
        holds_all = tokens is not None and tokens * token_bytes <= cache.cap_bytes
        logger.log(
            logging.WARNING if not holds_all and (tokens or is_short) else logging.INFO,
            "The %s outputs are kept in %s, up to %.3g GB%s. %s",
            "projectors'" if cache.projectors else "tower's",
            cache.folder,
            cache.cap_bytes / 1e9,
            f", which leaves the disk {reserved / 1e9:.3g} GB for checkpoints" if is_short else "",
            cache_room.describe_share(cache.cap_bytes, token_bytes, tokens),
        )

    def _other_models(self) -> list[PreTrainedModel]:
        """The reference model and the teacher, which get the same batches."""
        trainer, others = self.trainer, []
        for name in ("ref_model", "teacher_model"):
            if (model := getattr(trainer, name, None)) is not None:
                others.append(trainer.template.get_base_model(trainer.accelerator.unwrap_model(model)))
        return others

    @property
    def _measured_rows(self) -> Rows | None:
        rows = self.trainer.train_dataset
        return rows if isinstance(rows, Rows) and rows.is_measured else None

    def _tokens_to_come(self) -> float:
        args, state, rows = self.trainer.args, self.trainer.state, self._measured_rows
        length = sum(rows.packed_length) / len(rows) if rows else UNPLANNED_TOKENS
        steps = state.max_steps - state.global_step
        return length * args.per_device_train_batch_size * args.gradient_accumulation_steps * steps

    def _largest_batch(self) -> Load:
        sequences = self.trainer.args.per_device_train_batch_size
        if rows := self._measured_rows:
            return rows.largest_batch(sequences, padded=not self.trainer.template.padding_free)
        length = max(self.trainer.template.max_length, self.job.pack_length or 0)
        if self.job.method == "grpo":
            length += self.job.args.max_completion_length
        elif self.job.is_rlhf:
            sequences *= 2
        return Load.of(separate([length] * sequences))


class FusedSwiftLora(FusedLora):
    """ms-swift wraps each `lora_B` to move its input to its device, and a wrapped module would be left unfused."""

    def _apply(self) -> None:
        for module in self.decoder.layers.modules():
            if type(module) is not lora.Linear or hasattr(module.base_layer, "_hf_hook"):
                continue
            for second in module.lora_B.values():
                is_wrapped = getattr(second.forward, "__func__", None) is keep_device_forward
                if is_wrapped and not hasattr(second, "_hf_hook") and second.weight.device == module.weight.device:
                    self._undo.callback(setattr, second, "forward", second.forward)
                    del second.forward
        super()._apply()


class _SwiftBuckets(Buckets):
    """ms-swift makes torch's `checkpoint` reentrant, and the compiler calls it expecting the other kind."""

    def _apply(self) -> None:
        super()._apply()
        module = torch.utils.checkpoint
        self._set(module, "checkpoint", getattr(module, "_old_checkpoint", module.checkpoint))
