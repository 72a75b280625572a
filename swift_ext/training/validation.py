"""Validation whose figures are those of the whole set, however its rows fall into batches and ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from swift_ext.errors import SetupError
from swift_ext.runner.collate import Batch
from swift_ext.runner.survey import from_all_ranks
from swift_ext.training.batch_info import FILLER, INFO, BatchInfo

Prediction = tuple[Tensor | None, Tensor | None, Tensor | None]
"""A batch's loss, outputs and labels."""
Predict = Callable[[Batch, bool], Prediction]
"""Runs the model on a batch. With True it returns only the loss."""
Kept = TypeVar("Kept")


class Validation(Generic[Kept]):
    """One pass over the validation rows. It keeps something of each batch, and computes its figures from all of it."""

    def __init__(self) -> None:
        self._kept: list[Kept] = []
        self._has_run = False

    def step(self, predict: Predict, batch: Batch, info: BatchInfo, loss_only: bool) -> Prediction:
        """Run one batch."""
        prediction, kept = self._run(predict, batch, info, loss_only)
        self._has_run = True
        if not info.filler:
            self._kept += kept
        return prediction

    def figures(self) -> dict[str, float]:
        """The figures of all ranks' rows, by their names without "eval_"."""
        if not self._has_run:
            return {}
        if not (kept := from_all_ranks(self._kept)):
            raise SetupError("No validation row can be used. skipped_rows.jsonl says why.")
        return self._figures(kept)

    def _run(self, predict: Predict, batch: Batch, info: BatchInfo, loss_only: bool) -> tuple[Prediction, list[Kept]]:
        """The batch's prediction, and what to keep of it."""
        raise NotImplementedError

    def _figures(self, kept: list[Kept]) -> dict[str, float]:
        raise NotImplementedError


class TokenLoss(Validation[tuple[float, int]]):
    """The mean loss over all supervised tokens, from each batch's own mean."""

    def _run(
        self, predict: Predict, batch: Batch, info: BatchInfo, loss_only: bool
    ) -> tuple[Prediction, list[tuple[float, int]]]:
        loss, _, _ = prediction = predict(batch, loss_only)
        if loss is None or not info.targets:
            return prediction, []
        return prediction, [(float(loss), info.targets)]

    def _figures(self, kept: list[tuple[float, int]]) -> dict[str, float]:
        return {"loss": sum(loss * tokens for loss, tokens in kept) / sum(tokens for _, tokens in kept)}


@dataclass(frozen=True)
class OwnShare:
    """Collates one rank's share of the rows that all ranks take in a round, or a filler if it has none."""

    collate: Callable[[Sequence[object]], Batch]
    rank: int
    ranks: int

    def __call__(self, rows: Sequence[object]) -> Batch:
        if own := rows[self.rank :: self.ranks]:
            return self.collate(own)
        return {**self.collate(rows[:1]), INFO: FILLER}
