"""The log-probability of each supervised token of a batch, from one call of the model and with no full logits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from swift_ext.modeling.loss import Scoring, TokenScores
from swift_ext.runner.collate import Batch


def score_tokens(model: nn.Module, batch: Batch, scoring: Scoring | None = None) -> TokenScores:
    """One score for each of the batch's `targets`. `model` may be wrapped by a tuner, DDP or DeepSpeed."""
    return model(**{**batch, "labels": None}, scoring=scoring or Scoring())


def supervised_loss(
    model: nn.Module, batch: Batch, keep: Callable[[Tensor], None] | None = None, router_weight: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The weighted sum of the supervised tokens' losses, and whether the model predicted each.

    `keep` is given the terms of the sum. For a mixture of experts, the sum also has the batch's router loss, times
    `router_weight`, once for each of those tokens.
    """
    scores = score_tokens(model, {**batch, "output_router_logits": True} if router_weight else batch)
    losses = -scores.logps * batch["targets"]["weights"].to(scores.logps.device)
    if keep is not None:
        keep(losses.detach())
    if scores.router_loss is not None:
        losses = losses + router_weight * scores.router_loss.to(losses.device)
    return losses.sum(), scores.correct


def with_tower_outputs(batch: Batch, outputs: dict[str, Tensor] | None) -> Batch:
    """The batch with `outputs` lent to the vision stage, which runs the tower only for media that is not in them."""
    return {**batch, "media": replace(batch["media"], tower_outputs=outputs)}


@dataclass(frozen=True)
class RowScores:
    """`[rows, most supervised tokens]`: each row's supervised tokens from the left, and zeros where `mask` is false."""

    mask: Tensor
    logps: Tensor
    mean_logits: Tensor
    entropy: Tensor

    def __getitem__(self, rows: slice) -> RowScores:
        return RowScores(self.mask[rows], self.logps[rows], self.mean_logits[rows], self.entropy[rows])

    @property
    def counts(self) -> Tensor:
        return self.mask.sum(1)

    def token_mean(self, values: Tensor) -> Tensor:
        """The mean of `values` over all rows' supervised tokens."""
        return values.sum() / self.mask.sum()


def target_mask(batch: Batch) -> Tensor:
    """The `mask` of a batch's `RowScores`."""
    counts = batch["targets"]["rows"].bincount(minlength=len(batch["layout"].last_segments))
    return torch.arange(int(counts.max()), device=counts.device) < counts[:, None]


def score_rows(model: nn.Module, batch: Batch, scoring: Scoring | None = None) -> RowScores:
    """The scores of `score_tokens`, arranged by row."""
    scores, mask = score_tokens(model, batch, scoring), target_mask(batch)

    def by_row(values: Tensor) -> Tensor:
        values = values.to(mask.device)
        return values.new_zeros(mask.shape).masked_scatter(mask, values)

    return RowScores(mask, by_row(scores.logps), by_row(scores.mean_logits), by_row(scores.entropy))
