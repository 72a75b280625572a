"""Trains every row once in each epoch, also across a resume with other ranks, batches or packs."""

from __future__ import annotations

import logging
import math
import os
from dataclasses import replace

import numpy as np
from torch.utils.data import Dataset
from transformers import TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME

from swift_ext.errors import SetupError
from swift_ext.job import Job
from swift_ext.modeling.costs.sizes import ModelSizes
from swift_ext.modeling.model import VisionLanguageModel
from swift_ext.runner.progress import Progress
from swift_ext.runner.rows import MOST_FAILING_IN_A_ROW, Rows
from swift_ext.runner.sampler import Dealing, EpochSampler

logger = logging.getLogger("swift_ext")


class Epochs:
    """Deals the training rows, and saves with each checkpoint which of them the epoch has trained.

    A *round* is one batch on each rank. A stream, and a run from a checkpoint without a `Progress`, keep transformers'
    loader and its count of steps.
    """

    def __init__(self, args: TrainingArguments) -> None:
        self.args = args
        self._rows: Rows | None = None
        self.resumed: Progress | None = None
        self._sampler: EpochSampler | None = None
        self._work: list[float] = []
        self._resumed_step = self._epoch = self._rounds_taken = self._failing = self._idle_epochs = 0

    @property
    def deals_rows(self) -> bool:
        return self._rows is not None

    def take_over(self, rows: Dataset, model: VisionLanguageModel, job: Job, checkpoint: str | None) -> None:
        """Deal the rows in transformers' place if they are planned, and go on where `checkpoint` has stopped."""
        if not isinstance(rows, Rows):
            return
        if checkpoint and not self.args.ignore_data_skip:
            self.resumed = self._read_progress(checkpoint, rows)
            if self.resumed is None:
                return
        self._rows = rows
        # An embedder's batch is its negatives, and stays random.
        if job.ranks > 1 and rows.is_measured and model.runs_own_forward:
            self._work = [float(load.tokens) for load in rows.loads()]
        elif job.ranks > 1 and rows.is_measured and not job.embeds:
            sizes = ModelSizes.of(model, rows.template.preparer.patches_per_token)
            self._work = [sizes.flops(load) for load in rows.loads()]

    def sampler(self, batch_size: int) -> EpochSampler:
        """This rank's batches. `--auto_find_batch_size` asks again, with a lower size."""
        assert self._rows is not None
        args = self.args
        dealing = Dealing(batch_size, args.world_size, args.dataloader_drop_last)
        if self._sampler is None or self._sampler.dealing != dealing:
            self._sampler = EpochSampler(self._rows, dealing, args.process_index, args, self._work)
        return self._sampler

    def length_of_run(self, epochs: int, epoch_steps: int, max_steps: int) -> tuple[int, int]:
        """The run's epochs and steps. After a resume, the steps that are left follow from the rows that are left."""
        if self._sampler is None or self.resumed is None:
            return epochs, max_steps
        self._sampler.start(self.resumed.epoch, self.resumed.done)
        epoch_end = self._resumed_step + self._steps(len(self._sampler))
        extra = epoch_end - (self.resumed.epoch + 1) * epoch_steps
        if self.args.max_steps > 0:
            return math.ceil((max_steps - extra) / epoch_steps), max_steps
        return epochs, max_steps + extra

    def begin(self, epoch: int, epoch_steps: int) -> dict[str, int]:
        """Start an epoch. For the rest of a resumed one, returns the counts that transformers must go by."""
        if self._sampler is None:
            return {}
        self._epoch, self._rounds_taken = epoch, 0
        if self.resumed is None or self.resumed.epoch != epoch or not self.resumed.done.any():
            self._sampler.start(epoch)
            return {}
        self._sampler.start(epoch, self.resumed.done)
        rounds = len(self._sampler)
        steps_over = max(1, epoch_steps - self._steps(rounds))
        rounds_over = steps_over * self.args.gradient_accumulation_steps
        return {
            "steps_trained_in_current_epoch": rounds_over,
            "steps_in_epoch": rounds_over + rounds,
            "num_update_steps_per_epoch": steps_over + self._steps(rounds),
        }

    def took(self, rounds: int, rows: int) -> None:
        """Note that a step has taken `rounds`, in which `rows` loaded. Stop if too many in a row have not."""
        if self._sampler is None:
            return
        self._rounds_taken += rounds
        dealing = self._sampler.dealing
        self._failing = 0 if rows else self._failing + rounds * dealing.ranks * dealing.batch_size
        if self._failing >= MOST_FAILING_IN_A_ROW:
            raise self._sampler.rows.too_many_failures(self._failing)

    def end(self, steps: int) -> None:
        """End an epoch of that many steps. transformers would repeat a stream that is too short for one for ever."""
        # One such epoch is normal after resuming at its end.
        self._idle_epochs = 0 if steps else self._idle_epochs + 1
        if self._idle_epochs > 1:
            raise SetupError(
                "The dataset has too few rows for one optimiser step. "
                "Lower --gradient_accumulation_steps or the batch size, or leave out --streaming."
            )

    def save_progress(self, step: int) -> None:
        """Write into the checkpoint of `step` which rows are done."""
        if self._sampler is None:
            return
        rows = self._sampler.rows
        if self._rounds_taken == len(self._sampler):
            epoch, done = self._epoch + 1, np.zeros(len(rows.entries), bool)
        else:
            epoch, done = self._epoch, self._sampler.done_after(self._rounds_taken)
        progress = Progress(epoch, done, rows.fingerprint, rows.options.described())
        progress.save(os.path.join(self.args.output_dir, f"checkpoint-{step}"))

    def _read_progress(self, checkpoint: str, rows: Rows) -> Progress | None:
        saved = Progress.load(checkpoint)
        if saved is None:
            message = "%s does not record which rows it has trained, so this run goes on by its count of steps."
            logger.info(message, checkpoint)
            return None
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
        self._resumed_step = TrainerState.load_from_json(os.path.join(checkpoint, TRAINER_STATE_NAME)).global_step
        return saved

    def _steps(self, rounds: int) -> int:
        return math.ceil(rounds / self.args.gradient_accumulation_steps)

    def _warn(self, message: str) -> None:
        if self.args.local_process_index == 0:
            logger.warning("%s", message)
