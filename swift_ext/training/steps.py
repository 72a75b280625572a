"""Keeps a non-finite step out of the weights, and out of the run's mean loss."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from swift_ext.data.skipped import SkippedRows
from swift_ext.errors import Origin, RowError, SetupError
from swift_ext.runner.survey import from_all_ranks
from swift_ext.training.ranks import on_any_rank, sum_over_ranks

logger = logging.getLogger("swift_ext")

MOST_SKIPPED_IN_A_ROW = 40
"""float16's loss scale takes up to 16 skipped steps to come down, twice that with DeepSpeed's hysteresis."""
MOST_NAMED = 32
_ADVICE = "Nothing more is saved. Resume from the last checkpoint with a lower learning rate, or in bfloat16."


class StepGuard:
    """Follows each optimiser step's batches, and judges the step by its gradient. Only a rank that `speaks` logs."""

    def __init__(self, skipped_rows: SkippedRows, device: torch.device, speaks: bool) -> None:
        self.skipped_rows, self.device, self.speaks = skipped_rows, device, speaks
        self._batches: list[tuple[Sequence[Origin], Tensor]] = []
        self._skipped_in_a_row = 0
        self._applied_steps = 0
        self._applied_loss = 0.0

    def add_batch(self, origins: Sequence[Origin], loss: Tensor) -> None:
        """Note a batch of the step under way. `loss` is its part of the step's loss."""
        self._batches.append((origins, loss))

    def drop_step(self) -> None:
        """End a step that had no rows."""
        self._batches.clear()

    def end_step(self, step: int, grad_norm: float | None, deepspeed_skipped: bool | None = None) -> bool:
        """Whether the step may change the weights. DeepSpeed has decided that already, inside the backward pass."""
        is_finite = grad_norm is None or 0 <= grad_norm < math.inf
        applied = is_finite if deepspeed_skipped is None else not deepspeed_skipped
        if applied and not is_finite:
            raise FloatingPointError(f"Step {step} had a non-finite gradient, which DeepSpeed applied. {_ADVICE}")
        if applied:
            self._skipped_in_a_row = 0
            self._applied_steps += 1
            self._applied_loss += float(sum(loss for _, loss in self._batches))
        else:
            self._skipped_in_a_row += 1
            self._name_rows(step)
        self._batches.clear()
        if self._skipped_in_a_row > MOST_SKIPPED_IN_A_ROW:
            raise FloatingPointError(f"{self._skipped_in_a_row} steps in a row were non-finite. {_ADVICE}")
        return applied

    def mean_loss(self) -> float:
        """The mean loss of the steps that changed the weights, over all ranks. If none did, the run has failed."""
        loss, steps = sum_over_ranks([self._applied_loss, self._applied_steps], self.device)
        if not steps:
            raise SetupError("No step has changed the weights, so nothing was learnt. skipped_rows.jsonl says why.")
        return loss / steps

    def check_weights(self, model: nn.Module, step: int) -> None:
        """Stop all ranks if any holds a learning weight that is not finite."""
        shards = (_own_shard(weight) for weight in model.parameters() if weight.requires_grad)
        if on_any_rank(not all(shard.isfinite().all() for shard in shards), self.device):
            raise FloatingPointError(f"The weights are non-finite at step {step}. {_ADVICE}")

    def _name_rows(self, step: int) -> None:
        """Say which rows a skipped step held on all ranks, and first those whose batch had a non-finite loss."""
        message = f"Step {step} is skipped: its loss or gradient is non-finite. The weights are unchanged."
        own = [(origins, bool(loss.isfinite())) for origins, loss in self._batches]
        suspects: list[Origin] = []
        others: list[Origin] = []
        for origins, is_finite in from_all_ranks(own):
            (others if is_finite else suspects).extend(origins)
            for origin in origins:
                self.skipped_rows.record(RowError("non_finite_step", message, "", origin), "left out with its step")
        if suspects:
            message += f" The loss is non-finite for {listed(suspects)}."
        if others:
            message += f" Its {'other rows' if suspects else 'rows'}: {listed(others)}."
        if max(len(suspects), len(others)) > MOST_NAMED:
            message += " skipped_rows.jsonl names them all."
        if self.speaks:
            logger.warning("%s", message)


def spread_to_gradients(loss: Tensor) -> Tensor:
    """`loss`, such that if it is not finite no gradient is. The step then notices on all ranks."""
    return loss * torch.where(loss.isfinite(), 1.0, math.nan).to(loss.dtype)


def _own_shard(weight: Tensor) -> Tensor:
    """This rank's part of a weight that ZeRO-3 or FSDP has sharded, or else all of it."""
    shard = getattr(weight, "ds_tensor", weight).detach()
    return shard.to_local() if hasattr(shard, "to_local") else shard


def listed(rows: Sequence[Origin]) -> str:
    """The rows' origins, in words."""
    more = f" and {len(rows) - MOST_NAMED:,} more" if len(rows) > MOST_NAMED else ""
    return ", ".join(map(str, rows[:MOST_NAMED])) + more
