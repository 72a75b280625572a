"""Lets `--eval_metric` name the metrics of `swift-ext score`, so that the task's score picks the best checkpoint."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np
from accelerate.utils import gather_object
from swift.arguments import SftArguments
from swift.metrics import eval_metrics_map
from swift.trainers import TrainingArguments
from swift.utils import Serializer
from torch import Tensor, nn
from transformers import EvalPrediction

from swift_ext import metrics
from swift_ext.bridge.patches import TrainerMixin
from swift_ext.bridge.serving.references import scored_reference
from swift_ext.data.records import Record
from swift_ext.errors import RowError, SetupError
from swift_ext.families.spec import media_key
from swift_ext.metrics import retrieval
from swift_ext.metrics.fields import FAULTS
from swift_ext.metrics.intervals import summarise
from swift_ext.metrics.tally import Tally

logger = logging.getLogger("swift_ext")

Batch = dict[str, Any]
Step = tuple[Tensor | None, Tensor, Tensor]
"""A batch's loss, outputs and labels."""


def task_metrics(args: SftArguments | TrainingArguments) -> list[str]:
    """The metrics in `--eval_metric`, which commas separate. None if it is one of ms-swift's own."""
    if not args.eval_metric or args.eval_metric in eval_metrics_map:
        return []
    return [name.strip() for name in args.eval_metric.split(",")]


def set_up_task_metrics(args: SftArguments) -> None:
    """Refuse what cannot be scored, and turn on what scoring needs."""
    if not (names := task_metrics(args)):
        return
    embeds = args.task_type == "embedding"
    known = [retrieval.NAME] if embeds else metrics.names()
    if unknown := [name for name in names if name not in known]:
        raise SetupError(
            f"--eval_metric {unknown[0]} is not known for this model. Give one or more of {', '.join(known)}, "
            f"or one of ms-swift's: {', '.join(eval_metrics_map)}."
        )
    if getattr(args, "rlhf_type", None):
        raise SetupError("`rlhf` does not take --eval_metric. Score its checkpoints with `swift-ext score`.")
    if not (args.val_dataset or args.cached_val_dataset or args.split_dataset_ratio):
        raise SetupError(f"--eval_metric {args.eval_metric} needs rows. Give --val_dataset or --split_dataset_ratio.")
    if args.batch_eval_metrics or args.prediction_loss_only:
        raise SetupError(f"--eval_metric {args.eval_metric} takes no --batch_eval_metrics or --prediction_loss_only.")
    args.metric_for_best_model = args.metric_for_best_model or names[0]
    best, _, part = args.metric_for_best_model.removeprefix("eval_").partition("/")
    if not embeds:
        if best not in names:
            raise SetupError(f"Validation reports only {', '.join(names)}. Give one as --metric_for_best_model.")
        # A row's other answers, and whatever a user's metric reads, are columns that training would drop.
        args.predict_with_generate, args.remove_unused_columns = True, False
        if args.greater_is_better is None:
            args.greater_is_better = metrics.get(best).higher_is_better and part not in FAULTS


def metric_mixins(args: SftArguments) -> tuple[type, ...]:
    """The trainer's mixin for `--eval_metric`, if that needs one."""
    if not task_metrics(args):
        return ()
    return (RetrievalMetrics if args.task_type == "embedding" else ReplyMetrics,)


class _TaskMetrics(TrainerMixin):
    """Collects something for each validation row, and logs the scores once all are there."""

    _collected: list[Any]

    def create_loss_and_eval_metric(self, args: TrainingArguments) -> dict[str, object]:
        given, args.eval_metric = args.eval_metric, None
        found = super().create_loss_and_eval_metric(args)
        args.eval_metric, self._collected = given, []
        return {**found, "compute_metrics": self._task_scores}

    def _task_scores(self, _: EvalPrediction) -> dict[str, float]:
        values = {}
        for name in task_metrics(self.args):
            if (score := summarise(self._tallies(name))) is None:
                raise SetupError(f"--eval_metric {name} applies to no validation row. Choose another metric.")
            values.update({name: score.value, **{f"{name}/{part}": each.value for part, each in score.parts.items()}})
        self._collected = []
        return values

    def _tallies(self, name: str) -> list[Tally]:
        raise NotImplementedError


class ReplyMetrics(_TaskMetrics):
    """Scores the replies that ms-swift generates for the validation rows."""

    _warned_of_limit = False

    def prediction_step(self, model: nn.Module, inputs: Batch, *arguments: object, **keywords: object) -> Step:
        # ms-swift takes the last replies out of the rows.
        references = [self._reference(row) for row in inputs["_data"]]
        loss, replies, labels = super().prediction_step(model, inputs, *arguments, **keywords)
        pairs = list(zip(map(Serializer.from_tensor, replies), references, strict=True))
        # This also drops the rows that were repeated to fill the ranks' last batches.
        self._collected += self.accelerator.gather_for_metrics(pairs, use_gather_object=True)
        return loss, replies, labels

    def _reference(self, row: Record) -> metrics.Reference | None:
        try:
            reference = scored_reference(self.template, {**row, "messages": list(row["messages"])})
        except RowError as error:
            logger.warning("A validation row counts as wrong: %s", error)
            return None
        needed, limit = (
            len(self.template.tokenizer.tokenize(reference.text)),
            self.model.generation_config.max_new_tokens,
        )
        if limit and needed > limit and not self._warned_of_limit:
            self._warned_of_limit = True
            logger.warning(
                "A right answer has %d tokens, and replies are cut at %d. Raise --max_new_tokens.", needed, limit
            )
        return reference

    def _tallies(self, name: str) -> list[Tally]:
        return metrics.get(name).tallies(*zip(*self._collected, strict=True))


class RetrievalMetrics(_TaskMetrics):
    """Searches the passages of all validation rows with the embeddings that the loss is taken from."""

    def prediction_step(self, model: nn.Module, inputs: Batch, *arguments: object, **keywords: object) -> Step:
        keys = list(_sequence_keys(inputs))
        loss, vectors, labels = super().prediction_step(model, inputs, *arguments, **keywords)
        sequences = iter(zip(keys, vectors.float().cpu().numpy(), strict=True))
        # A row is its query, its positive, which is labelled 1, and its negatives, which are labelled 0.
        for label in labels.tolist():
            if label:
                self._collected.append([next(sequences)])
            self._collected[-1].append(next(sequences))
        return loss, vectors, labels

    def _tallies(self, name: str) -> list[Tally]:
        rows = gather_object(self._collected)
        passages: dict[Hashable, np.ndarray] = {key: vector for _, *own in rows for key, vector in own}
        # Ranks fill their last batches with rows that they have had already.
        queries = {
            (key, positive): retrieval.Query(key, vector, {positive}) for (key, vector), (positive, _), *_ in rows
        }
        return [retrieval.ranking_tally(places, 1) for places, _ in retrieval.search(list(queries.values()), passages)]


def _sequence_keys(batch: Batch) -> Iterator[Hashable]:
    """For each sequence of a batch, its tokens and its media's hashes."""
    layout, width, ids = batch["layout"], batch["input_ids"].shape[1], batch["input_ids"].flatten().tolist()
    borders = [0, *accumulate(segment.length for segment in layout.segments)]
    for start, end in ((borders[index], borders[index + 1]) for index in layout.last_segments):
        items = (item for item in batch["media"].items if start <= item.row * width + item.span.start < end)
        yield tuple(ids[start:end]), tuple(media_key(item.span.media) for item in items)
