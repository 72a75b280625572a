"""Makes ms-swift's supervised trainer take the loss over supervised tokens alone, with no full logits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from swift_ext.bridge.patches import TrainerMixin
from swift_ext.job import Job
from swift_ext.runner.logprobs import supervised_loss
from swift_ext.swapping import swapped
from swift_ext.training.batch_info import BatchInfo
from swift_ext.training.loss_keeper import LossKeeper


class Supervised(TrainerMixin):
    """For ms-swift's `Seq2SeqTrainer`. Computes the chunked loss wherever it gives what ms-swift's own would."""

    job: Job
    batch_info: BatchInfo
    loss_keeper: LossKeeper
    label_smoother: Callable[..., Tensor] | None

    def _chunked(self, inputs: dict[str, Any]) -> bool:
        metrics_need_logits = not self.model.training and self.compute_metrics is not None
        return "targets" in inputs and not self.job.full_logits and not metrics_need_logits

    def _get_num_items_in_batch(self, batch_samples: list[dict[str, Any]], device: torch.device) -> Tensor | None:
        """`labels` holds a shared prefix once, and `targets` once for each of its rows."""
        counted = [{**b, "shift_labels": b["targets"]["ids"]} if "targets" in b else b for b in batch_samples]
        return super()._get_num_items_in_batch(counted, device)

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        # Under DeepSpeed the trainer would round the loss weights to the model's dtype.
        targets = inputs.get("targets")
        prepared = super()._prepare_inputs(inputs)
        if targets is not None:
            prepared["targets"] = {name: each.to(self.args.device) for name, each in targets.items()}
        return prepared

    def prepare_logits_to_keep(self, inputs: dict[str, Any]) -> None:
        if not self._chunked(inputs):
            super().prepare_logits_to_keep(inputs)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, object]:
        if not self._chunked(inputs):
            smoother = self.label_smoother
            if smoother is not None:
                # ms-swift would leave the labels unshifted, and divide by this batch's tokens and not the step's.
                smoother = partial(smoother, shift_labels=True, num_items_in_batch=num_items_in_batch)
            with swapped(self, "label_smoother", smoother):
                return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        rows = inputs["targets"]["rows"]
        keep = partial(self.loss_keeper.add_batch, self.batch_info, rows) if self.model.training else None
        total, correct = supervised_loss(model, inputs, keep, self.args.router_aux_loss_coef)
        if num_items_in_batch is None:
            loss = total / len(rows)
        else:
            # Ranks average their gradients, and the count of items is over all of them.
            ranks = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
            loss = total.to(self.args.device) / num_items_in_batch * ranks
        if self.args.acc_strategy == "seq":
            wrong = torch.zeros(len(inputs["layout"].last_segments), dtype=torch.long, device=correct.device)
            correct = wrong.index_add_(0, rows.to(correct.device), (~correct).long()) == 0
        self.custom_metrics["train" if self.model.training else "eval"][f"{self.args.acc_strategy}_acc"].update(correct)
        return (loss, {"loss": loss}) if return_outputs else loss
