"""Trains and validates an embedder, knowing which of a batch's queries and passages are copies of each other."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from swift.loss import loss_map
from swift.loss.embedding import InfonceLoss, _parse_multi_negative_sentences
from swift.utils import get_env_args
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from swift_ext.bridge.patches import TrainerMixin
from swift_ext.bridge.templates.encoded import Encoded, row_plan, sequences
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.bridge.training.batches import Item, rows_of
from swift_ext.bridge.training.task_metrics import named_scores, task_metrics
from swift_ext.errors import SetupError
from swift_ext.families.spec import media_key
from swift_ext.metrics import retrieval
from swift_ext.runner.collate import Batch
from swift_ext.swapping import swapped
from swift_ext.training.batch_info import BatchInfo
from swift_ext.training.contrastive import EmbeddedRow, InfoNce, distinct_passages, similarity_figures
from swift_ext.training.validation import Predict, Prediction, Validation

KEYS = "swift_ext_keys"
"""The key of a batch's `RowKeys`."""


@dataclass(frozen=True)
class RowKeys:
    """For each row of a batch: a hash of each of its sequences, and its label."""

    keys: list[tuple[bytes, ...]]
    labels: list[float]

    def embedded(self, vectors: Tensor) -> list[EmbeddedRow]:
        """The rows, with the model's output for the batch."""
        parts = vectors.split([len(keys) for keys in self.keys])
        return list(map(EmbeddedRow, self.keys, parts, self.labels))


@dataclass(frozen=True)
class _KeyCollator:
    collate: Callable[[Sequence[Item]], Batch]

    def __call__(self, items: Sequence[Item]) -> Batch:
        keys, labels = [], []
        for row in rows_of(items):
            keys.append(tuple(_key(sequence) for _, sequence in sequences(row)))
            labels.append(row["labels"][0])
        return {**self.collate(items), KEYS: RowKeys(keys, labels)}


def _key(sequence: Encoded) -> bytes:
    """A hash of a sequence's tokens and of its media's content."""
    plan = row_plan(sequence)
    return hashlib.sha256(repr((plan.ids, [media_key(span.media) for span in plan.spans])).encode()).digest()


class Embedding(TrainerMixin):
    """For ms-swift's `EmbeddingTrainer`. Its InfoNCE becomes ours, and its other losses stay."""

    uses_infonce = False
    compute_loss_func: Callable[..., Tensor]

    def _get_data_collator(self, args: TrainingArguments, template: MediaTemplate) -> _KeyCollator:
        return _KeyCollator(super()._get_data_collator(args, template))

    def create_loss_and_eval_metric(self, args: TrainingArguments) -> dict[str, object]:
        # ms-swift's "infonce" metric takes copies for negatives too. `EmbeddingValidation` computes its figures.
        with swapped(args, "eval_metric", None if args.eval_metric == "infonce" else args.eval_metric):
            found = super().create_loss_and_eval_metric(args)
        self.uses_infonce = loss_map.get(args.loss_type) is InfonceLoss
        return {**found, "compute_loss_func": _InfoNceLoss()} if self.uses_infonce else found

    def compute_loss(self, model: nn.Module, inputs: Batch, return_outputs: bool = False, **keywords: object) -> Tensor:
        inputs = dict(inputs)
        keys, loss = inputs.pop(KEYS), self.compute_loss_func
        if not self.model.training:
            loss = _no_loss
        elif self.uses_infonce:
            loss = partial(loss, keys=keys, filler=self.batch_info.filler)
        with swapped(self, "compute_loss_func", loss):
            return super().compute_loss(model, inputs, return_outputs=return_outputs, **keywords)


def _no_loss(outputs: dict[str, Tensor], *_: object, **__: object) -> Tensor:
    """`EmbeddingValidation` takes the loss once it has all the rows."""
    return outputs["last_hidden_state"].new_zeros(())


class _InfoNceLoss:
    """`InfoNce` as ms-swift calls a loss, and with the variables that ms-swift's own reads."""

    def __init__(self) -> None:
        masks = get_env_args("INFONCE_MASK_FAKE_NEGATIVE", bool, False)
        self.loss = InfoNce(
            temperature=get_env_args("INFONCE_TEMPERATURE", float, 0.1),
            in_batch=get_env_args("INFONCE_USE_BATCH", bool, True),
            fake_negative_margin=get_env_args("INFONCE_FAKE_NEG_MARGIN", float, 0.1) if masks else None,
            query_to_query=get_env_args("INFONCE_INCLUDE_QQ", bool, False),
            passage_to_passage=get_env_args("INFONCE_INCLUDE_DD", bool, False),
        )
        self.hard_negatives: int | None = get_env_args("INFONCE_HARD_NEGATIVES", int, None)

    def __call__(
        self,
        outputs: dict[str, Tensor],
        labels: Tensor,
        *,
        keys: RowKeys,
        filler: bool = False,
        validating: bool = False,
        **_: object,
    ) -> Tensor:
        vectors = outputs["last_hidden_state"]
        rows = [] if filler else keys.embedded(vectors)
        if validating:
            return self.loss.validation_loss(rows)
        return self.loss.training_loss(list(map(self._with_hard_negatives, rows)), vectors)

    def _with_hard_negatives(self, row: EmbeddedRow) -> EmbeddedRow:
        """The row with its negatives cut or repeated to `INFONCE_HARD_NEGATIVES`. One that has none stays as it is."""
        if self.hard_negatives is None or len(row.keys) == 2:
            return row
        labels = torch.zeros(len(row.keys) - 1)
        labels[0] = 1
        (chosen,) = _parse_multi_negative_sentences(torch.arange(len(row.keys)), labels, self.hard_negatives)
        return replace(row, keys=tuple(row.keys[place] for place in chosen.tolist()), vectors=row.vectors[chosen])


class EmbeddingValidation(Validation[EmbeddedRow]):
    """Keeps every row's vectors. The loss and `--eval_metric retrieval` then rank against all passages."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.trainer = trainer

    def _run(
        self, predict: Predict, batch: Batch, info: BatchInfo, loss_only: bool
    ) -> tuple[Prediction, list[EmbeddedRow]]:
        _, vectors, labels = predict(batch, False)
        assert vectors is not None
        rows = [row.detached() for row in batch[KEYS].embedded(vectors.float())]
        return (None, None, None) if loss_only else (None, vectors, labels), rows

    def _figures(self, kept: list[EmbeddedRow]) -> dict[str, float]:
        wants_similarities = self.trainer.args.eval_metric == "infonce"
        ranks_passages = self.trainer.uses_infonce or wants_similarities or task_metrics(self.trainer.args)
        if ranks_passages and not any(row.label for row in kept):
            raise SetupError("Every validation pair is labelled 0, so no query has a passage to find. Add some.")
        figures = {"loss": self._loss(kept)}
        if wants_similarities:
            figures.update(similarity_figures(kept))
        if task_metrics(self.trainer.args):
            figures.update(_retrieval_scores(kept))
        return figures

    def _loss(self, rows: Sequence[EmbeddedRow]) -> float:
        """The job's own loss, of all rows as one batch."""
        vectors = torch.cat([row.vectors for row in rows])
        labels: list[float] = []
        for row in rows:
            labels += [row.label, *[0.0] * (len(row.keys) - 2)]
        loss = self.trainer.compute_loss_func
        if self.trainer.uses_infonce:
            keys = RowKeys([row.keys for row in rows], [row.label for row in rows])  # type: ignore[misc]
            loss = partial(loss, keys=keys, validating=True)
        return float(loss({"last_hidden_state": vectors}, torch.tensor(labels), num_items_in_batch=None))


def _retrieval_scores(rows: Sequence[EmbeddedRow]) -> dict[str, float]:
    passages = {key: vector.numpy() for key, vector in distinct_passages(rows).items()}
    queries = [retrieval.Query(row.keys[0], row.vectors[0].numpy(), {row.keys[1]}) for row in rows if row.label]
    tallies = [retrieval.ranking_tally(places, 1) for places, _ in retrieval.search(queries, passages)]
    return named_scores(retrieval.NAME, tallies)
