"""Trains every row once in each epoch, also across a resume with other ranks, batches or packs."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from swift.trainers.mixin import DataLoaderMixin
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from swift_ext.bridge.training.batches import NOTE, Batch, loader
from swift_ext.bridge.training.fillers import Fillers
from swift_ext.modeling.costs.sizes import ModelSizes
from swift_ext.runner.progress import Progress
from swift_ext.runner.rows import MOST_FAILING_IN_A_ROW, Rows
from swift_ext.runner.sampler import Dealing, EpochSampler

logger = logging.getLogger("swift_ext")


class Epochs(Fillers):
    """Deals the training rows itself, and saves with each checkpoint which of them the epoch has trained."""

    _sampler: EpochSampler | None = None
    """None where the host's loader is in use: for a stream, and after a checkpoint without a `Progress`."""
    _resumed: Progress | None = None
    _resumed_step = _epoch = _rounds_taken = _failing = 0
    _step_is_empty = False

    def train(self, resume_from_checkpoint: str | None = None, *arguments: object, **keywords: object) -> object:
        rows, args = self.train_dataset, self.args
        deals = isinstance(self, DataLoaderMixin) or args.train_sampling_strategy == "random"
        if isinstance(rows, Rows) and deals:
            self._sampler = EpochSampler(rows, self._dealing(), args.process_index, args, self._work(rows))
            if resume_from_checkpoint and not args.ignore_data_skip:
                self._resume(resume_from_checkpoint, rows)
        return super().train(resume_from_checkpoint, *arguments, **keywords)

    def _dealing(self) -> Dealing:
        # Preference trainers gather a value for each row from every rank.
        even = self.args.world_size > 1 and not self.train_dataset.options.generative
        return Dealing(self._train_batch_size, self.args.world_size, self.args.dataloader_drop_last, even)

    def _work(self, rows: Rows) -> list[float]:
        """Each item's FLOPs, if there are ranks to balance. An embedder's batch is its negatives, and stays random."""
        if self.args.world_size == 1 or not rows.is_measured or self.template.family.task == "embedding":
            return []
        shape = ModelSizes.of(self.template.get_base_model(self.model), self.template.preparer.patches_per_token)
        return [shape.flops(load) for load in rows.loads()]

    def _resume(self, checkpoint: str, rows: Rows) -> None:
        saved = Progress.load(checkpoint)
        if saved is None:
            self._sampler = None
            logger.info(
                "%s does not record which rows it has trained, so this run goes on by its count of steps. "
                "CheckpointPolicy the data, the packing and the number of ranks as they were.",
                checkpoint,
            )
            return
        if saved.data != rows.fingerprint:
            self._warn(
                f"The data has changed since {checkpoint} was saved: the rows differ, or their order does. "
                f"There were {len(saved.done):,} and are {len(rows.entries):,}. Epoch {saved.epoch + 1} starts again."
            )
            saved = replace(saved, done=np.zeros(len(rows.entries), bool))
        now = rows.options.described()
        if changes := [f"{name} from {was} to {now[name]}" for name, was in saved.packing.items() if was != now[name]]:
            self._warn(f"The packing settings have changed since {checkpoint} was saved: {', '.join(changes)}.")
        left = len(saved.done) - saved.done.sum()
        logger.info("Epoch %d goes on with %d of its %d rows.", saved.epoch + 1, left, len(saved.done))
        self._resumed = saved
        self._resumed_step = TrainerState.load_from_json(os.path.join(checkpoint, TRAINER_STATE_NAME)).global_step

    def _warn(self, message: str) -> None:
        if self.args.local_process_index == 0:
            logger.warning("%s", message)

    def get_train_dataloader(self, *arguments: object, **keywords: object) -> DataLoader:
        """The sampler knows what is done, so there are no batches to skip."""
        if self._sampler is None:
            return super().get_train_dataloader(*arguments, **keywords)
        if self._sampler.dealing != self._dealing():
            # `--auto_find_batch_size` has lowered the batch size.
            rows, work = self._sampler.rows, self._sampler.work
            self._sampler = EpochSampler(rows, self._dealing(), self.args.process_index, self.args, work)
        return loader(self._sampler, self.data_collator, self.args)

    def _steps(self, rounds: int) -> int:
        return math.ceil(rounds / self.args.gradient_accumulation_steps)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: DataLoader) -> tuple[int, ...]:
        """After a resume, count the steps that are left from the rows that are left."""
        epochs, epoch_steps, *others, max_steps = super().set_initial_training_values(args, dataloader)
        if self._sampler is not None and self._resumed:
            self._sampler.start(self._resumed.epoch, self._resumed.done)
            epoch_end = self._resumed_step + self._steps(len(self._sampler))
            extra = epoch_end - (self._resumed.epoch + 1) * epoch_steps
            if args.max_steps > 0:
                epochs = math.ceil((max_steps - extra) / epoch_steps)
            else:
                max_steps += extra
        return epochs, epoch_steps, *others, max_steps

    def _init_training_state(self, *arguments: object, **keywords: object) -> tuple[int, int]:
        by_steps = super()._init_training_state(*arguments, **keywords)
        return (self._resumed.epoch, 0) if self._resumed else by_steps

    def _run_epoch(self, **keywords: Any) -> None:
        epoch = keywords["epoch"]
        resumed = self._resumed if self._resumed and self._resumed.epoch == epoch else None
        if self._sampler is not None:
            self._sampler.start(epoch, resumed.done if resumed else None)
            self._epoch, self._rounds_taken = epoch, 0
            if resumed and resumed.done.any():
                keywords.update(self._rest_of_epoch(len(self._sampler), keywords["num_update_steps_per_epoch"]))
        super()._run_epoch(**keywords)

    def _rest_of_epoch(self, rounds: int, epoch_steps: int) -> dict[str, int]:
        """The trainer's counts for an epoch of which `rounds` are left."""
        steps_over = max(1, epoch_steps - self._steps(rounds))
        rounds_over = steps_over * self.args.gradient_accumulation_steps
        return {
            "steps_trained_in_current_epoch": rounds_over,
            "steps_in_epoch": rounds_over + rounds,
            "num_update_steps_per_epoch": steps_over + self._steps(rounds),
        }

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], *arguments: object) -> tuple[list[Batch], object]:
        batches, items = super().get_batch_samples(epoch_iterator, *arguments)
        if self._sampler is None or not batches:
            return batches, items
        rows, everyones = self._sampler.rows, len(batches) * self.args.world_size
        self._rounds_taken += len(batches)
        real = self._total(sum(not batch[NOTE].filler for batch in batches))
        self._step_is_empty = not real
        self._failing = 0 if real else self._failing + everyones * self._train_batch_size
        if self._failing >= MOST_FAILING_IN_A_ROW:
            raise rows.too_many_failures(self._failing)
        if real and not rows.options.generative and not rows.options.packing:
            self._loss_factor = everyones / real
        return batches, items

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor | None:
        """A step whose rows have all failed changes no weight, and is no part of the logged loss."""
        norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        if self._step_is_empty:
            self._globalstep_last_logged += 1
            if not self.is_deepspeed_enabled:
                model.zero_grad(set_to_none=True)
        return norm

    def _save_checkpoint(self, *arguments: object, **keywords: object) -> None:
        if self._sampler is not None and self.args.should_save:
            rows, over = self._sampler.rows, self._rounds_taken == len(self._sampler)
            done = np.zeros(len(rows.entries), bool) if over else self._sampler.done_after(self._rounds_taken)
            progress = Progress(self._epoch + over, done, rows.fingerprint, rows.options.described())
            progress.save(os.path.join(self.args.output_dir, f"checkpoint-{self.state.global_step}"))
        super()._save_checkpoint(*arguments, **keywords)
