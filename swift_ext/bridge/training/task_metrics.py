"""Lets `--eval_metric` name the metrics of `swift-ext score`, so that the task's score picks the best checkpoint."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress

from swift.arguments import RLHFArguments, SftArguments
from swift.metrics import eval_metrics_map
from swift.trainers import TrainingArguments

from swift_ext import metrics
from swift_ext.bridge.given import was_given
from swift_ext.bridge.templates.references import scored_reference
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data.records import Record
from swift_ext.errors import RowError, SetupError
from swift_ext.metrics import retrieval
from swift_ext.metrics.fields import FAULTS
from swift_ext.metrics.intervals import summarise
from swift_ext.metrics.lengths import longest_in_tokens, reply_limit
from swift_ext.metrics.reference import reply_text, split_reply
from swift_ext.metrics.tally import Tally

logger = logging.getLogger("swift_ext")


def task_metrics(args: SftArguments | TrainingArguments) -> list[str]:
    """The metrics in `--eval_metric`, which commas separate. None if it is one of ms-swift's own."""
    if not args.eval_metric or args.eval_metric in eval_metrics_map:
        return []
    return [name.strip() for name in args.eval_metric.split(",")]


def set_up_task_metrics(args: SftArguments) -> None:
    """Refuse what cannot be scored, and turn on what scoring needs."""
    if names := task_metrics(args):
        _set_up(args, names)
    if args.predict_with_generate and not was_given(args, "max_new_tokens"):
        # Validation takes the limit from the references.
        args.max_new_tokens = None


def _set_up(args: SftArguments, names: list[str]) -> None:
    embeds = args.task_type == "embedding"
    known = [retrieval.NAME] if embeds else metrics.names()
    if unknown := [name for name in names if name not in known]:
        raise SetupError(
            f"--eval_metric {unknown[0]} is not known for this model. Give one or more of {', '.join(known)}, "
            f"or one of ms-swift's: {', '.join(eval_metrics_map)}."
        )
    if isinstance(args, RLHFArguments):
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


def named_scores(name: str, tallies: Sequence[Tally]) -> dict[str, float]:
    """A metric's score over all rows, and those of its parts, by their names in the log."""
    if (score := summarise(tallies)) is None:
        raise SetupError(f"--eval_metric {name} applies to no validation row. Choose another metric.")
    parts = {f"{name}/{part}": each.value for part, each in score.parts.items()}
    return {name: score.value, **parts}


def validation_reference(template: MediaTemplate, row: Record) -> metrics.Reference | None:
    """What a validation row says is right. None if that cannot be read, and any reply then counts as wrong."""
    try:
        return scored_reference(template, {**row, "messages": list(row["messages"])})
    except RowError as error:
        logger.warning("A validation row counts as wrong: %s", error)
        return None


def validation_reply_limit(template: MediaTemplate, rows: Iterable[Record], given: int | None) -> int:
    """The most tokens in a reply: the user's `--max_new_tokens`, or else what `swift-ext score` would allow."""
    texts = []
    for row in rows:
        texts.append(reply_text(split_reply(row["messages"])[1]))
        with suppress(RowError):
            texts += scored_reference(template, {**row, "messages": list(row["messages"])}).answers
    longest = longest_in_tokens(texts, template.tokenizer.tokenize)
    if given is not None and longest > given:
        logger.warning(
            "A right answer has %d tokens, and replies are cut at %d. Raise --max_new_tokens.", longest, given
        )
    return given or reply_limit(longest)
