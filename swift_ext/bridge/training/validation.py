"""What each training method computes from its validation rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from swift.utils import Serializer
from torch import Tensor
from transformers import Trainer

from swift_ext import metrics
from swift_ext.bridge.training.embedding import EmbeddingValidation
from swift_ext.bridge.training.task_metrics import (
    named_scores,
    task_metrics,
    validation_reference,
    validation_reply_limit,
)
from swift_ext.data.records import Record
from swift_ext.runner.collate import Batch
from swift_ext.swapping import swapped
from swift_ext.training.batch_info import BatchInfo
from swift_ext.training.validation import Predict, Prediction, TokenLoss, Validation


def new_validation(trainer: Trainer) -> Validation[Any] | None:
    """What one pass over the validation rows computes. None for GRPO, whose rewards ms-swift logs."""
    job = trainer.job
    if job.method == "grpo":
        return None
    if job.is_rlhf:
        return PreferenceValidation(trainer)
    if job.embeds:
        return EmbeddingValidation(trainer)
    if trainer.args.predict_with_generate:
        return ReplyValidation(trainer)
    return TokenLoss()


ScoredReply = tuple[str, Record]
"""A reply, and the row that it answers."""


class ReplyValidation(Validation[ScoredReply]):
    """Has ms-swift generate each row's reply, and scores it by `--eval_metric`. ms-swift's own metrics stay its own."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.trainer, self.names = trainer, task_metrics(trainer.args)
        self.limit = validation_reply_limit(trainer.template, trainer.eval_dataset, trainer.job.args.max_new_tokens)

    def _run(
        self, predict: Predict, batch: Batch, info: BatchInfo, loss_only: bool
    ) -> tuple[Prediction, list[ScoredReply]]:
        # ms-swift takes the last replies out of the rows.
        rows = [{**row, "messages": list(row["messages"])} for row in batch["_data"]]
        writer = self.trainer.jsonl_writer
        if info.filler:
            # All ranks write predict.jsonl together, so a filler must take part, with no rows.
            append = writer.append
            writer = SimpleNamespace(append=lambda _, **options: append([], **options))
        with (
            swapped(self.trainer, "jsonl_writer", writer),
            swapped(self.trainer.model.generation_config, "max_new_tokens", self.limit),
        ):
            _, replies, _ = prediction = predict(batch, False)
        assert replies is not None
        return prediction, list(zip(map(Serializer.from_tensor, replies), rows, strict=True))

    def _figures(self, kept: list[ScoredReply]) -> dict[str, float]:
        if not self.names:
            return {}
        replies = [reply for reply, _ in kept]
        references = [validation_reference(self.trainer.template, row) for _, row in kept]
        figures: dict[str, float] = {}
        for name in self.names:
            figures.update(named_scores(name, metrics.get(name).tallies(replies, references)))
        return figures


Outputs = dict[str, Tensor] | tuple[Tensor | None, ...]
"""Of one model on one batch: vectors with a value for each row, and means over the batch's tokens."""


@dataclass(frozen=True)
class _PreferenceBatch:
    passes: list[Outputs]
    """The model's, and then any reference model's."""
    targets: int
    labels: list[bool]
    """KTO's."""


class PreferenceValidation(Validation[_PreferenceBatch]):
    """Keeps each batch's log-probabilities, and has ms-swift take its loss and rewards once, as if of one batch.

    A mean of the batches' losses would depend on their size, through the supervised term and KTO's KL term.
    """

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.trainer = trainer
        self.forward_name = "forward" if trainer.job.method == "kto" else "concatenated_forward"
        self._predict: Predict | None = None

    def _run(
        self, predict: Predict, batch: Batch, info: BatchInfo, loss_only: bool
    ) -> tuple[Prediction, list[_PreferenceBatch]]:
        forward, passes = getattr(self.trainer, self.forward_name), []

        def recorded(*arguments: object, **keywords: object) -> Outputs:
            outputs = forward(*arguments, **keywords)
            passes.append(_merge([outputs], [1], torch.device("cpu")))
            return outputs

        self._predict = predict
        with swapped(self.trainer, "store_metrics", lambda *_, **__: None):
            self._predict_with(recorded, batch)
        return (None, None, None), [_PreferenceBatch(passes, info.targets, list(batch.get("label", ())))]

    def _figures(self, kept: list[_PreferenceBatch]) -> dict[str, float]:
        tokens = [batch.targets for batch in kept]
        passes = zip(*(batch.passes for batch in kept), strict=True)
        whole = (_merge(outputs, tokens, self.trainer.args.device) for outputs in passes)
        labels = [label for batch in kept for label in batch.labels]
        return {"loss": float(self._predict_with(lambda *_, **__: next(whole), {"label": labels}))}

    def _predict_with(self, forward: Callable[..., Outputs], batch: Batch) -> Tensor:
        """ms-swift's loss of what `forward` returns, on this rank alone."""
        assert self._predict is not None
        with (
            swapped(self.trainer, self.forward_name, forward),
            swapped(self.trainer.accelerator, "gather_for_metrics", torch.atleast_1d),
        ):
            loss, _, _ = self._predict(batch, True)
        assert loss is not None
        return loss


def _merge(parts: Sequence[Any], tokens: Sequence[int], device: torch.device) -> Any:
    """Several batches' `Outputs`, or one entry of each, as one batch's. Whole logits become their mean."""
    first = parts[0]
    if first is None:
        return None
    if isinstance(first, dict):
        return {name: _merge([part[name] for part in parts], tokens, device) for name in first}
    if isinstance(first, tuple):
        return tuple(_merge(entries, tokens, device) for entries in zip(*parts, strict=True))
    if first.dim() == 1:
        return torch.cat(list(parts)).to(device)
    total = sum(float(part.mean()) * count for part, count in zip(parts, tokens, strict=True))
    return torch.tensor(total / max(sum(tokens), 1), device=device)
