"""The one trainer of our models. It stands in front of whichever trainer ms-swift chooses, and calls plain objects.

| Object | Job |
| --- | --- |
| `Epochs` | Deals each row once an epoch, and records which are done |
| `StepGuard` | Skips and names a non-finite step |
| `StepRetry` | Takes a step again that has run out of memory |
| `LossKeeper` | Keeps each row's loss, and saves it with each checkpoint |
| `Validation` | The figures of one pass over the validation rows |
| `Speedups`, `Throughput` | Callbacks that switch the speed-ups on, and time the steps |

One class for the training method stands behind it, and holds only that method's loss.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from peft import PeftModel
from swift.arguments import SftArguments
from swift.dataloader import DataLoaderDispatcher
from swift.metrics import MeanMetric
from swift.trainers.mixin import DataLoaderMixin
from swift.utils import update_last_checkpoint_symlink
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from transformers import TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput, rotate_checkpoints

from swift_ext import saving
from swift_ext.bridge.job import job_of
from swift_ext.bridge.patches import TrainerMixin, family_of
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.bridge.training.batches import InfoCollator, rows_loader, validation_loader
from swift_ext.bridge.training.embedding import Embedding
from swift_ext.bridge.training.preference import SharedDpo, SharedKto, SharedWithoutReference
from swift_ext.bridge.training.resuming import require_same_steps
from swift_ext.bridge.training.speedups import Speedups
from swift_ext.bridge.training.supervised import Supervised
from swift_ext.bridge.training.task_metrics import task_metrics
from swift_ext.bridge.training.validation import new_validation
from swift_ext.data.skipped import SkippedRows
from swift_ext.errors import SetupError
from swift_ext.geometry.plan import IGNORE
from swift_ext.job import Job
from swift_ext.outputs import RunFolder
from swift_ext.runner.collate import Batch
from swift_ext.runner.rows import Rows
from swift_ext.swapping import swapped
from swift_ext.training import ranks
from swift_ext.training.batch_info import INFO, BatchInfo, info_of
from swift_ext.training.bfloat16 import REPLACED, compensated, refuse_compensated_state, rounds_updates_away
from swift_ext.training.epochs import Epochs
from swift_ext.training.loader_workers import size_workers
from swift_ext.training.loss_keeper import LossKeeper
from swift_ext.training.out_of_memory import StepRetry
from swift_ext.training.steps import StepGuard, spread_to_gradients
from swift_ext.training.throughput import Throughput
from swift_ext.training.validation import Prediction, Validation

Metrics = dict[str, defaultdict[str, MeanMetric]]
"""ms-swift's running means, for "train" and for "eval"."""
PREFERENCE = {"dpo": SharedDpo, "orpo": SharedWithoutReference, "cpo": SharedWithoutReference, "kto": SharedKto}


def extend_trainer(original: Callable[..., type], factory: type, args: SftArguments) -> type:
    """The trainer's class for a run: ours, then the training method's, then ms-swift's."""
    host = original(factory, args)
    if not family_of(args):
        return host
    job = job_of(args)
    # ms-swift tells some trainers apart by their class's name.
    return type(host.__name__, (Trainer, _method(job), host), {"job": job})


def _method(job: Job) -> type:
    if job.method == "grpo":
        # It imports trl, which no other command needs.
        from swift_ext.bridge.training.grpo import Grpo

        return Grpo
    if job.is_rlhf:
        return PREFERENCE[str(job.method)]
    return Embedding if job.embeds else Supervised


class Trainer(TrainerMixin):
    """States the order of a run's steps. Its methods stand in the order in which transformers calls them."""

    job: Job
    custom_metrics: Metrics
    _step: int

    # Setting up

    def __init__(
        self, *arguments: object, args: TrainingArguments, template: MediaTemplate, **keywords: object
    ) -> None:
        speedups = Speedups(self, self.job, args, self.job.settings.vision_buckets(template.preparer.auto_buckets))
        # GRPO's trainer asks for a loader as it is built.
        self.epochs = Epochs(args)
        super().__init__(*arguments, args=args, template=template, **keywords)
        if args.fsdp and not self.is_fsdp_enabled:
            raise SetupError("--fsdp needs GPUs and a launcher, such as NPROC_PER_NODE=2. Run the job without it.")
        # It would log the mean of earlier losses in place of one that is not finite.
        args.logging_nan_inf_filter = False
        self.base_model = template.get_base_model(self.model)
        self.base_model.freeze_unused()
        self.batch_info = BatchInfo()
        """Of the batch that is being computed."""
        skipped_rows = SkippedRows(args.output_dir, quiet=args.process_index != 0)
        self.guard = StepGuard(skipped_rows, args.device, speaks=args.local_process_index == 0)
        self.loss_keeper = LossKeeper(saves=args.should_save)
        self.throughput = Throughput(self.base_model.vision_stage)
        self.speedups = speedups
        self.retry = StepRetry(self._start_step_over, speedups.saving_nothing)
        self.add_callback(speedups)
        self.add_callback(self.throughput)
        self._validation: Validation[Any] | None = None
        self._step_is_empty = False

    def _get_data_collator(self, args: TrainingArguments, template: MediaTemplate) -> InfoCollator:
        return InfoCollator(super()._get_data_collator(args, template))

    def create_loss_and_eval_metric(self, args: TrainingArguments) -> dict[str, object]:
        """ms-swift does not know our metrics, which `Validation` computes."""
        with swapped(args, "eval_metric", None if task_metrics(args) else args.eval_metric):
            return super().create_loss_and_eval_metric(args)

    def _patch_tasks(self) -> None:
        """ms-swift would unpack a padding-free embedder's output, which ours has pooled already."""

    # Starting or resuming a run

    def train(self, resume_from_checkpoint: str | None = None, *arguments: object, **keywords: object) -> TrainOutput:
        if isinstance(self, DataLoaderMixin) or self.args.train_sampling_strategy == "random":
            self.epochs.take_over(self.train_dataset, self.base_model, self.job, resume_from_checkpoint)
        if self._sizes_workers:
            machine = self.args.device, self.job.args.local_world_size
            self.args.dataloader_num_workers = size_workers(self.train_dataset, self.base_model, *machine)
        if resume_from_checkpoint and not (self.epochs.deals_rows or self.args.ignore_data_skip):
            require_same_steps(self.job.args, resume_from_checkpoint)
        if resume_from_checkpoint and self.job.resumes:
            self.loss_keeper.resume(resume_from_checkpoint)
        return super().train(resume_from_checkpoint, *arguments, **keywords)

    @property
    def _sizes_workers(self) -> bool:
        """Unless the user has named a count. ms-swift reads a stream with one, and on Windows takes none."""
        is_open = self.job.args.dataloader_num_workers is None and self.args.dataloader_num_workers
        return bool(is_open) and isinstance(self.train_dataset, Rows)

    def _load_from_checkpoint(self, *arguments: object, **keywords: object) -> None:
        super()._load_from_checkpoint(*arguments, **keywords)
        self.base_model.freeze_unused()

    def get_train_dataloader(self, *arguments: object, **keywords: object) -> DataLoader:
        if self.epochs.deals_rows:
            loader = rows_loader(self.epochs.sampler(self._train_batch_size), self.data_collator, self.args)
        else:
            loader = super().get_train_dataloader(*arguments, **keywords)
        _give_own_generator(loader, self.args.seed)
        if isinstance(loader, DataLoaderDispatcher) and not self.args.dataloader_drop_last:
            loader.base_dataloader = ranks.FilledLoader(loader.base_dataloader, self.job.ranks)
        return loader

    def set_initial_training_values(self, args: TrainingArguments, dataloader: DataLoader) -> tuple[int, ...]:
        epochs, epoch_steps, *others, max_steps = super().set_initial_training_values(args, dataloader)
        epochs, max_steps = self.epochs.length_of_run(epochs, epoch_steps, max_steps)
        return epochs, epoch_steps, *others, max_steps

    def _init_training_state(self, *arguments: object, **keywords: object) -> tuple[int, int]:
        """The epochs, and the further batches, that are over."""
        by_steps = super()._init_training_state(*arguments, **keywords)
        return (self.epochs.resumed.epoch, 0) if self.epochs.resumed else by_steps

    def create_optimizer(self, model: nn.Module | None = None) -> Optimizer:
        """DeepSpeed and FSDP keep float32 copies of bfloat16 weights. Without them the optimiser must compensate."""
        optimizer = super().create_optimizer(model)
        if not (self.is_deepspeed_enabled or self.is_fsdp_enabled) and rounds_updates_away(optimizer):
            optimizer = self.optimizer = self._optimizer_ori = compensated(optimizer)
        elif type(optimizer) in REPLACED:
            optimizer.register_load_state_dict_pre_hook(refuse_compensated_state)
        return optimizer

    # An epoch, and a step

    def _run_epoch(self, **keywords: Any) -> None:
        first_step = self.state.global_step
        self.loss_keeper.epoch = keywords["epoch"] + 1
        keywords.update(self.epochs.begin(keywords["epoch"], keywords["num_update_steps_per_epoch"]))
        super()._run_epoch(**keywords)
        self.epochs.end(self.state.global_step - first_step)

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], *arguments: object) -> tuple[list[Batch], object]:
        self.retry.begin_step()
        batches, targets = super().get_batch_samples(iter(self._synchronised(epoch_iterator)), *arguments)
        # GRPO's batches are lists of rows as yet. It counts them once they have their completions.
        if batches and isinstance(batches[0], dict):
            rows = ranks.weigh_batches(batches, self._loss_is_mean_over_rows, self.args.device)
            self._step_is_empty = not rows
            self.epochs.took(len(batches), rows)
            for batch in batches:
                self.count_batch(batch)
        return batches, targets

    @property
    def _loss_is_mean_over_rows(self) -> bool:
        """Supervised training divides by the whole step's tokens, and DPO with packing by its pairs."""
        return not self.job.teaches_replies and not (self.job.method == "dpo" and self.job.packing)

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: torch.device) -> Tensor | None:
        counted = []
        for batch in batch_samples:
            if info_of(batch).filler and "labels" in batch:
                batch = {"labels": torch.full_like(batch["labels"], IGNORE)}
            counted.append(batch)
        count = super()._get_num_items_in_batch(counted, device)
        return count.clamp(min=1) if isinstance(count, Tensor) else count

    def count_batch(self, batch: Batch) -> None:
        """Add a collated batch's tokens and media to the next line of the log."""
        self.throughput.count_batch(batch)

    def training_step(self, model: nn.Module, inputs: Batch, *arguments: object, **keywords: object) -> Tensor:
        if self._step_is_empty and self.is_deepspeed_enabled:
            # DeepSpeed steps inside the backward pass, and momentum would move the weights.
            return torch.zeros((), device=self.args.device)
        host_step, prepare, info = super().training_step, self._prepare_inputs, info_of(inputs)

        def run(prepare_inputs: Callable[[Batch], Batch]) -> Tensor:
            with self._computing(inputs, info), swapped(self, "_prepare_inputs", prepare_inputs):
                return host_step(model, inputs, *arguments, **keywords)

        def prepare_once(batch: Batch) -> Batch:
            """GRPO samples its completions here, which a second attempt must not do again."""
            prepared = prepare(batch)
            self.retry.remember(partial(run, lambda _: dict(prepared)))
            return dict(prepared)

        loss = self.retry.attempt(partial(run, prepare_once), info.origins, self._obstacle_to_retry)
        self.guard.add_batch(info.origins, loss)
        return loss

    @property
    def _obstacle_to_retry(self) -> str:
        if not self.speedups.saves_activations:
            return "No saved activations can be given up."
        if self.job.ranks > 1 or self.is_deepspeed_enabled:
            return "Only one process without DeepSpeed can take a step again. Set SWIFT_EXT_ACTIVATION_GB=0 first."
        return ""

    def _start_step_over(self, batches_done: int) -> None:
        self.model.zero_grad(set_to_none=True)
        self.loss_keeper.restart_step()
        if self.job.method == "grpo":
            # trl counts the batches, to tell when new completions are due.
            self._step -= batches_done

    def compute_loss(self, model: nn.Module, inputs: Batch, return_outputs: bool = False, **keywords: object) -> Tensor:
        result = super().compute_loss(model, inputs, return_outputs=return_outputs, **keywords)
        if return_outputs:
            return result
        return spread_to_gradients(result * self.batch_info.loss_weight)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor | None:
        """The last call before the optimiser's step, which changes nothing once the gradients are gone."""
        norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        if self._step_is_empty:
            self.guard.drop_step()
            # This leaves it out of the next logged loss.
            self._globalstep_last_logged += 1
            applied = False
        else:
            overflow = getattr(model.optimizer, "overflow", False) if self.is_deepspeed_enabled else None
            applied = self.guard.end_step(self.state.global_step + 1, norm, overflow)
        self.loss_keeper.end_step(self.state.global_step + 1, applied)
        if not applied and not self.is_deepspeed_enabled:
            model.zero_grad(set_to_none=True)
        return norm

    def _maybe_log_save_evaluate(self, tr_loss: Tensor, *arguments: object, **keywords: object) -> None:
        """ms-swift resets the running loss by subtracting it from itself, which leaves NaN for good."""
        super()._maybe_log_save_evaluate(tr_loss, *arguments, **keywords)
        if self._globalstep_last_logged == self.state.global_step:
            tr_loss.zero_()

    def log(self, logs: dict[str, float], *arguments: object, **keywords: object) -> None:
        if "loss" in logs:
            logs.update(self.throughput.figures(self.args))
        if "train_loss" in logs and self.state.global_step > self._initial_global_step:
            logs["train_loss"] = self.guard.mean_loss()
        super().log(logs, *arguments, **keywords)

    # Validation

    def get_eval_dataloader(self, eval_dataset: Dataset | None = None) -> DataLoader:
        if self._validates_as_host:
            loader = super().get_eval_dataloader(eval_dataset)
        else:
            rows = self.eval_dataset if eval_dataset is None else eval_dataset
            loader = validation_loader(rows, self.data_collator, self.args)
        _give_own_generator(loader, self.args.seed)
        return loader

    @property
    def _validates_as_host(self) -> bool:
        """GRPO samples its batches, and `--batch_eval_metrics` asks accelerate's loader which batch is the last."""
        return self.job.method == "grpo" or bool(self.args.batch_eval_metrics and self.compute_metrics)

    def evaluation_loop(self, dataloader: Iterable[Batch], *arguments: object, **keywords: Any) -> EvalLoopOutput:
        validation = self._validation = new_validation(self)
        if not self._validates_as_host:
            self.gather_function = lambda own: ranks.gather_predictions(own, self.batch_info.filler)
        # Each batch's loss is then the mean over its own tokens.
        with swapped(self.args, "average_tokens_across_devices", False):
            output = super().evaluation_loop(self._synchronised(dataloader), *arguments, **keywords)
        if validation is not None:
            prefix = keywords.get("metric_key_prefix", "eval")
            output.metrics.update({f"{prefix}_{name}": value for name, value in validation.figures().items()})
        return output

    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, **keywords: object
    ) -> Prediction:
        predict = partial(super().prediction_step, model, **keywords)
        with self._computing(inputs, info_of(inputs)):
            if self._validation is None:
                return predict(inputs, prediction_loss_only)
            return self._validation.step(predict, inputs, self.batch_info, prediction_loss_only)

    # Saving

    def _save_checkpoint(self, *arguments: object, **keywords: object) -> None:
        """Delete old checkpoints only once `last-checkpoint` points at the new one, so that a kill leaves it sound."""
        args, limit = self.args, self.args.save_total_limit
        self.guard.check_weights(self.model, self.state.global_step)
        if args.should_save:
            self.epochs.save_progress(self.state.global_step)
        self.loss_keeper.save(Path(args.output_dir, f"checkpoint-{self.state.global_step}"))
        if args.use_flash_ckpt:
            super()._save_checkpoint(*arguments, **keywords)
            return
        with swapped(args, "save_total_limit", None):
            super()._save_checkpoint(*arguments, **keywords)
        if args.should_save and self.state.best_model_checkpoint:
            RunFolder(Path(args.output_dir)).link_best(self.state.best_model_checkpoint)
        if args.should_save:
            rotate_checkpoints(args.output_dir, limit, self.state.best_model_checkpoint, use_mtime=True)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Under FSDP2 the trainer would save only the shards for resuming, which nothing else can open."""
        super().save_model(output_dir, _internal_call)
        if self.accelerator.is_fsdp2 and "SHARDED" in str(self.accelerator.state.fsdp_plugin.state_dict_type):
            adapter = isinstance(self.model, PeftModel)
            options = StateDictOptions(full_state_dict=True, cpu_offload=True, ignore_frozen_params=adapter)
            whole = get_model_state_dict(self.model, options=options)
            if self.args.should_save:
                self._save(output_dir, cast(dict[str, Tensor], whole))

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        super()._save(output_dir, state_dict)
        saving.complete(output_dir or self.args.output_dir, self.template.processor, self.state.log_history)

    def create_model_card(self, *arguments: object, **keywords: object) -> None:
        """`_save` has written the card, which the trainer would replace with a form of blanks before an upload."""

    def _finalize_training(self, *arguments: object, **keywords: object) -> TrainOutput:
        """With a limit of one checkpoint, the trainer is about to delete all but the best."""
        if self.args.should_save and self.args.save_total_limit == 1 and self.state.best_model_checkpoint:
            update_last_checkpoint_symlink(self.state.best_model_checkpoint)
        output = super()._finalize_training(*arguments, **keywords)
        return output._replace(training_loss=output.metrics["train_loss"])

    # What training and validation have in common

    def _synchronised(self, batches: Iterable[Batch]) -> Iterable[Batch]:
        # A stream is read by the first rank alone, while the others already wait in a collective.
        if self.job.ranks == 1 or self.job.streaming:
            return batches
        return ranks.SynchronisedLoader(batches, self.args.device)

    @contextmanager
    def _computing(self, batch: Batch, info: BatchInfo) -> Iterator[None]:
        """Take its `info` out of `batch`. While it is computed, keep fillers out of every metric."""
        self.batch_info = info
        if isinstance(batch, dict):
            batch.pop(INFO, None)
        with ExitStack() as stack:
            if info.filler:
                new_metric = self.custom_metrics["train"].default_factory
                unread: Metrics = {mode: defaultdict(new_metric) for mode in self.custom_metrics}
                stack.enter_context(swapped(self, "custom_metrics", unread))
            if self.job.method in PREFERENCE and self.job.ranks > 1:
                # These trainers gather each row's reward, for which accelerate needs batches of one size.
                gather = partial(ranks.gather_metric, filler=info.filler and not info.all_fillers)
                stack.enter_context(swapped(self.accelerator, "gather_for_metrics", gather))
            if self.job.method in PREFERENCE and info.all_fillers:
                stack.enter_context(swapped(self, "store_metrics", lambda *_, **__: None))
            yield


def _give_own_generator(loader: DataLoader, seed: int) -> None:
    """Starting a loader draws a seed. From the global generator, that would shift dropout after a resume."""
    getattr(loader, "base_dataloader", loader).generator = torch.Generator().manual_seed(seed)
