"""What every trainer of our models gets: no rank left waiting, and no non-finite step in saved weights."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from swift_ext.bridge import saving
from swift_ext.bridge.patches import TrainerMixin
from swift_ext.errors import RowError, SetupError

logger = logging.getLogger("swift_ext")

MOST_SKIPPED_IN_A_ROW = 40
"""float16's loss scale takes up to 16 skipped steps to come down, twice that with DeepSpeed's hysteresis."""


class SynchronisedLoader:
    """Batches that every rank has, or else one error that every rank raises.

    torchrun ends only the ranks of the node on which one failed; those on other nodes would wait for it.
    """

    def __init__(self, batches: Iterable[Any], device: torch.device) -> None:
        self.batches, self.device = batches, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self.batches, name)

    def __len__(self) -> int:
        return len(self.batches)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.batches)
        while True:
            batch = failure = None
            try:
                batch = next(batches, None)
            except Exception as error:
                failure = error
            if _on_any_rank(failure is not None, self.device):
                messages: list[Any] = [None] * dist.get_world_size()
                dist.all_gather_object(messages, failure and str(failure).strip().splitlines()[-1:])
                rank = next(rank for rank, message in enumerate(messages) if message is not None)
                raise failure or RowError(message=f"Rank {rank} stopped the job: {''.join(messages[rank])}")
            if batch is None:
                return
            yield batch


def _on_any_rank(holds: bool, device: torch.device) -> bool:
    if not dist.is_initialized():
        return holds
    flag = torch.tensor(int(holds), device=device)
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    return bool(flag)


class Guards(TrainerMixin):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # It would log the mean of earlier losses in place of one that is not finite.
        self.args.logging_nan_inf_filter = False
        self._skipped_in_a_row = self._idle_epochs = 0
        self.template.get_base_model(self.model).freeze_unused()

    def _load_from_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_checkpoint(*arguments, **keywords)
        self.template.get_base_model(self.model).freeze_unused()

    def _patch_tasks(self) -> None:
        """ms-swift would unpack a padding-free embedder's output, which ours has pooled already."""

    def get_train_dataloader(self, *arguments: Any, **keywords: Any) -> Any:
        return _own_generator(super().get_train_dataloader(*arguments, **keywords), self.args.seed)

    def get_eval_dataloader(self, *arguments: Any, **keywords: Any) -> Any:
        return _own_generator(super().get_eval_dataloader(*arguments, **keywords), self.args.seed)

    def _run_epoch(self, *arguments: Any, **keywords: Any) -> None:
        """The trainer would start a stream that is too short for one step again and again, for ever."""
        step = self.state.global_step
        super()._run_epoch(*arguments, **keywords)
        # One such epoch is normal after resuming at its end.
        self._idle_epochs = self._idle_epochs + 1 if self.state.global_step == step else 0
        if self._idle_epochs > 1:
            raise SetupError(
                "The dataset has too few rows for one optimiser step. "
                "Lower --gradient_accumulation_steps or the batch size, or leave out --streaming."
            )

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *arguments: Any) -> Any:
        return super().get_batch_samples(iter(self._synchronised(epoch_iterator)), *arguments)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
        return super().evaluation_loop(self._synchronised(dataloader), *arguments, **keywords)

    def _synchronised(self, batches: Any) -> Any:
        # A stream is read by the first rank alone, while the others already wait in a collective.
        streaming = not hasattr(self.train_dataset, "__len__")
        return batches if self.args.world_size == 1 or streaming else SynchronisedLoader(batches, self.args.device)

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **keywords: Any) -> Any:
        """A loss that is not finite makes every gradient so, which the step then notices on all ranks."""
        result = super().compute_loss(model, inputs, return_outputs=return_outputs, **keywords)
        return result if return_outputs else result * torch.where(result.isfinite(), 1.0, math.nan).to(result.dtype)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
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
        if skipped and self.args.local_process_index == 0:
            logger.warning("Step %d is skipped: its loss or gradient is non-finite. The weights are unchanged.", step)
        if self._skipped_in_a_row > MOST_SKIPPED_IN_A_ROW:
            raise FloatingPointError(f"{self._skipped_in_a_row} steps in a row were non-finite. {_ADVICE}")
        return norm

    def _maybe_log_save_evaluate(self, tr_loss: torch.Tensor, *arguments: Any, **keywords: Any) -> None:
        """ms-swift resets the running loss by subtracting it from itself, which leaves NaN for good."""
        super()._maybe_log_save_evaluate(tr_loss, *arguments, **keywords)
        if self._globalstep_last_logged == self.state.global_step:
            tr_loss.zero_()

    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> Any:
        learning = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        own = (getattr(parameter, "ds_tensor", parameter).detach() for parameter in learning)
        shards = (each.to_local() if hasattr(each, "to_local") else each for each in own)
        if _on_any_rank(not all(shard.isfinite().all() for shard in shards), self.args.device):
            raise FloatingPointError(f"The weights are non-finite at step {self.state.global_step}. {_ADVICE}")
        return super()._save_checkpoint(*arguments, **keywords)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict)
        saving.complete(output_dir or self.args.output_dir, self.template.processor)


_ADVICE = "Nothing more is saved. Resume from the last checkpoint with a lower learning rate, or in bfloat16."


def _own_generator(loader: Any, seed: int) -> Any:
    """Starting a loader draws a seed. From the global generator, that would shift dropout after a resume."""
    getattr(loader, "base_dataloader", loader).generator = torch.Generator().manual_seed(seed)
    return loader
