"""What every trainer of our models gets: no rank left waiting, and no non-finite step in saved weights."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import torch
import torch.distributed as dist
from peft import PeftModel
from swift.utils import update_last_checkpoint_symlink
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.utils.data import DataLoader, Dataset
from transformers.trainer_utils import EvalLoopOutput, TrainOutput, rotate_checkpoints

from swift_ext.bridge import saving
from swift_ext.bridge.training.batches import Batch
from swift_ext.bridge.training.epochs import Epochs
from swift_ext.data.skipped import SkippedRows
from swift_ext.errors import Origin, RowError, SetupError
from swift_ext.runner.survey import from_all_ranks

logger = logging.getLogger("swift_ext")

MOST_SKIPPED_IN_A_ROW = 40
"""float16's loss scale takes up to 16 skipped steps to come down, twice that with DeepSpeed's hysteresis."""
MOST_NAMED = 32
_ADVICE = "Nothing more is saved. Resume from the last checkpoint with a lower learning rate, or in bfloat16."


class SynchronisedLoader:
    """Batches that every rank has, or else one error that every rank raises.

    torchrun ends only the ranks of the node on which one failed; those on other nodes would wait for it.
    """

    def __init__(self, batches: Iterable[Batch], device: torch.device) -> None:
        self.batches, self.device = batches, device

    def __getattr__(self, name: str) -> object:
        return getattr(self.batches, name)

    def __len__(self) -> int:
        return len(self.batches)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Batch]:
        batches = iter(self.batches)
        while True:
            batch = failure = None
            try:
                batch = next(batches, None)
            except Exception as error:
                failure = error
            if _on_any_rank(failure is not None, self.device):
                own = [(dist.get_rank(), "".join(str(failure).strip().splitlines()[-1:]))] if failure else []
                rank, message = from_all_ranks(own)[0]
                raise failure or RowError(message=f"Rank {rank} stopped the job: {message}")
            if batch is None:
                return
            yield batch


def _on_any_rank(holds: bool, device: torch.device) -> bool:
    if not dist.is_initialized():
        return holds
    flag = torch.tensor(int(holds), device=device)
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    return bool(flag)


class Guards(Epochs):
    """Stops all ranks together, skips and names a non-finite step, and saves only what can be resumed."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        super().__init__(*arguments, **keywords)
        if self.args.fsdp and not self.is_fsdp_enabled:
            raise SetupError("--fsdp needs GPUs and a launcher, such as NPROC_PER_NODE=2. Run the job without it.")
        # It would log the mean of earlier losses in place of one that is not finite.
        self.args.logging_nan_inf_filter = False
        self._skipped_in_a_row = self._idle_epochs = 0
        self._step_losses: list[tuple[tuple[Origin, ...], Tensor]] = []
        self._skipped_rows = SkippedRows(self.args.output_dir, quiet=self.args.process_index != 0)
        self.template.get_base_model(self.model).freeze_unused()

    def _load_from_checkpoint(self, *arguments: object, **keywords: object) -> None:
        super()._load_from_checkpoint(*arguments, **keywords)
        self.template.get_base_model(self.model).freeze_unused()

    def _patch_tasks(self) -> None:
        """ms-swift would unpack a padding-free embedder's output, which ours has pooled already."""

    def get_train_dataloader(self, *arguments: object, **keywords: object) -> DataLoader:
        return _own_generator(super().get_train_dataloader(*arguments, **keywords), self.args.seed)

    def get_eval_dataloader(self, eval_dataset: Dataset | str | None = None) -> DataLoader:
        return _own_generator(super().get_eval_dataloader(eval_dataset), self.args.seed)

    def _run_epoch(self, **keywords: object) -> None:
        """The trainer would start a stream that is too short for one step again and again, for ever."""
        step = self.state.global_step
        super()._run_epoch(**keywords)
        # One such epoch is normal after resuming at its end.
        self._idle_epochs = self._idle_epochs + 1 if self.state.global_step == step else 0
        if self._idle_epochs > 1:
            raise SetupError(
                "The dataset has too few rows for one optimiser step. "
                "Lower --gradient_accumulation_steps or the batch size, or leave out --streaming."
            )

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], *arguments: object) -> tuple[list[Batch], object]:
        return super().get_batch_samples(iter(self._synchronised(epoch_iterator)), *arguments)

    def evaluation_loop(self, dataloader: Iterable[Batch], *arguments: object, **keywords: object) -> EvalLoopOutput:
        return super().evaluation_loop(self._synchronised(dataloader), *arguments, **keywords)

    def _synchronised(self, batches: Iterable[Batch]) -> Iterable[Batch]:
        # A stream is read by the first rank alone, while the others already wait in a collective.
        streaming = not hasattr(self.train_dataset, "__len__")
        return batches if self.args.world_size == 1 or streaming else SynchronisedLoader(batches, self.args.device)

    def compute_loss(self, model: nn.Module, inputs: Batch, return_outputs: bool = False, **keywords: object) -> Tensor:
        """A loss that is not finite makes every gradient so, which the step then notices on all ranks."""
        result = super().compute_loss(model, inputs, return_outputs=return_outputs, **keywords)
        return result if return_outputs else result * torch.where(result.isfinite(), 1.0, math.nan).to(result.dtype)

    def training_step(self, model: nn.Module, inputs: Batch, *arguments: object, **keywords: object) -> Tensor:
        loss = super().training_step(model, inputs, *arguments, **keywords)
        self._step_losses.append((self._note.origins, loss))
        return loss

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor | None:
        norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        step = self.state.global_step + 1
        sound = norm is None or 0 <= float(norm) < math.inf
        if self.is_deepspeed_enabled:
            # DeepSpeed has stepped already, inside the backward pass.
            skipped = getattr(model.optimizer, "overflow", False)
            if not sound and not skipped:
                raise FloatingPointError(f"Step {step} had a non-finite gradient, which DeepSpeed applied. {_ADVICE}")
        elif skipped := not sound:
            model.zero_grad(set_to_none=True)
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped else 0
        if skipped:
            self._name_rows(step)
        self._step_losses.clear()
        if self._skipped_in_a_row > MOST_SKIPPED_IN_A_ROW:
            raise FloatingPointError(f"{self._skipped_in_a_row} steps in a row were non-finite. {_ADVICE}")
        return norm

    def _name_rows(self, step: int) -> None:
        """Say which rows a skipped step held on all ranks, and first those whose batch had a non-finite loss."""
        rows = from_all_ranks([(row, bool(loss.isfinite())) for batch, loss in self._step_losses for row in batch])
        suspects, others = [row for row, finite in rows if not finite], [row for row, finite in rows if finite]
        message = f"Step {step} is skipped: its loss or gradient is non-finite. The weights are unchanged."
        for row, _ in rows:
            self._skipped_rows.record(RowError("non_finite_step", message, "", row), "left out with its step")
        if suspects:
            message += f" The loss is non-finite for {_listed(suspects)}."
        if others:
            message += f" Its {'other rows' if suspects else 'rows'}: {_listed(others)}."
        self._warn(message)

    def _maybe_log_save_evaluate(self, tr_loss: Tensor, *arguments: object, **keywords: object) -> None:
        """ms-swift resets the running loss by subtracting it from itself, which leaves NaN for good."""
        super()._maybe_log_save_evaluate(tr_loss, *arguments, **keywords)
        if self._globalstep_last_logged == self.state.global_step:
            tr_loss.zero_()

    def _save_checkpoint(self, *arguments: object, **keywords: object) -> None:
        """Delete old checkpoints only once `last-checkpoint` points at the new one, so that a kill leaves it sound."""
        args = self.args
        learning = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        own = (getattr(parameter, "ds_tensor", parameter).detach() for parameter in learning)
        shards = (each.to_local() if hasattr(each, "to_local") else each for each in own)
        if _on_any_rank(not all(shard.isfinite().all() for shard in shards), args.device):
            raise FloatingPointError(f"The weights are non-finite at step {self.state.global_step}. {_ADVICE}")
        if args.use_flash_ckpt:
            super()._save_checkpoint(*arguments, **keywords)
            return
        limit, args.save_total_limit = args.save_total_limit, None
        try:
            super()._save_checkpoint(*arguments, **keywords)
        finally:
            args.save_total_limit = limit
        if args.should_save:
            rotate_checkpoints(args.output_dir, limit, self.state.best_model_checkpoint, use_mtime=True)

    def _finalize_training(self, *arguments: object, **keywords: object) -> TrainOutput:
        """With a limit of one checkpoint, the trainer is about to delete all but the best."""
        if self.args.should_save and self.args.save_total_limit == 1 and self.state.best_model_checkpoint:
            update_last_checkpoint_symlink(self.state.best_model_checkpoint)
        return super()._finalize_training(*arguments, **keywords)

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
        saving.complete(output_dir or self.args.output_dir, self.template.processor)


def _listed(rows: Sequence[Origin]) -> str:
    more = f" and {len(rows) - MOST_NAMED:,} more, which skipped_rows.jsonl names" if len(rows) > MOST_NAMED else ""
    return ", ".join(map(str, rows[:MOST_NAMED])) + more


def _own_generator(loader: DataLoader, seed: int) -> DataLoader:
    """Starting a loader draws a seed. From the global generator, that would shift dropout after a resume."""
    getattr(loader, "base_dataloader", loader).generator = torch.Generator().manual_seed(seed)
    return loader
