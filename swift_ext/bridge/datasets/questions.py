"""Rows whose last reply is to be generated: what is asked, and the reply to compare with."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import datasets
from swift.arguments import SftArguments
from swift.metrics import eval_metrics_map
from torch.utils.data import Dataset, IterableDataset

from swift_ext.bridge.datasets.skipping import skipped_on_all_ranks
from swift_ext.bridge.datasets.streaming import check_stream
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data.records import Record
from swift_ext.data.skipped import SkippedRows
from swift_ext.errors import RowError, SetupError
from swift_ext.runner.survey import Survey

_TAG = re.compile("<bbox>|<ref-object>")


def question(row: Record) -> Record:
    """The row without its last reply."""
    return {**row, "messages": row["messages"][:-1]} if last_reply(row) is not None else row


def last_reply(row: Record) -> object:
    """What the row's last message says, if that is the assistant's. Otherwise None."""
    messages = row.get("messages")
    return messages[-1].get("content") if messages and messages[-1].get("role") == "assistant" else None


def taught_reply(template: MediaTemplate, row: Record) -> object:
    """The last reply as training teaches it: with its boxes and their names in place of the tags."""
    reply = last_reply(row)
    if not (isinstance(reply, str) and row.get("objects") and _TAG.search(reply)):
        return reply
    inputs = template.plan(question(row), return_template_inputs=True)["template_inputs"]
    # Planning has scaled every box, and the question's own tags have taken the first ones.
    boxes, names = (list(enumerate(inputs.objects.get(key) or ())) for key in ("bbox", "ref"))
    texts = {
        "<bbox>": [template.replace_bbox(box, index, inputs) for index, box in boxes[inputs.bbox_idx :]],
        "<ref-object>": [template.replace_ref(name, index, inputs) for index, name in names[inputs.ref_idx :]],
    }
    if any(reply.count(tag) > len(texts[tag]) for tag in texts):
        detail = "The reply has more <bbox> or <ref-object> tags than objects has entries."
        raise RowError("bad_objects", detail, "Give one entry for each tag.")
    return _TAG.sub(lambda tag: "".join(texts[tag[0]].pop(0)), reply)


def _answerable(template: MediaTemplate, compares_text: bool, row: Record) -> object:
    """Raise a `RowError` unless the row's question can be encoded, pixels and all.

    Returns the taught reply where the metric `compares_text` with it. Our own metrics read the whole row.
    """
    with template.naming(row):
        if compares_text and last_reply(row) is None:
            raise RowError("no_reference", "The row has no reply to compare with.", "End it with the right reply.")
        template.encode(question(row))
        return taught_reply(template, row) if compares_text else None


def _with_reply(row: Record, reply: object) -> Record:
    if reply is None:
        return row
    return {**row, "messages": [*row["messages"][:-1], {**row["messages"][-1], "content": reply}]}


@dataclass(frozen=True)
class _Questions(Dataset[Record]):
    rows: datasets.Dataset
    replies: list[tuple[int, object]]
    """The index of each usable row, and the reply to put in place of its own, if any."""

    def __len__(self) -> int:
        return len(self.replies)

    def __getitem__(self, place: int) -> Record:
        index, reply = self.replies[place]
        return _with_reply(self.rows[index], reply)


@dataclass(frozen=True)
class _QuestionStream(IterableDataset[Record]):
    rows: datasets.IterableDataset
    answerable: Callable[[Record], object]
    skipped: SkippedRows

    def __iter__(self) -> Iterator[Record]:
        read = 0
        for row in self.rows:
            read += 1
            try:
                yield _with_reply(row, self.answerable(row))
            except RowError as error:
                self.skipped.skip(error)
        check_stream(self.skipped, self.rows, read, ended=True)


def for_generation(
    template: MediaTemplate, rows: datasets.Dataset | datasets.IterableDataset, args: SftArguments
) -> Dataset[Record]:
    """The validation rows that `--predict_with_generate` can answer. The others are skipped."""
    skipped = skipped_on_all_ranks(args, "validation")
    answerable = partial(
        _answerable, template.for_inference(), not args.eval_metric or args.eval_metric in eval_metrics_map
    )
    if isinstance(rows, datasets.IterableDataset):
        return _QuestionStream(rows, answerable, skipped)
    replies = list(Survey(skipped, args.dataset_num_proc or 1).usable(rows, answerable))
    if not replies:
        raise SetupError(f"No validation row can be answered. {skipped.path} says why.")
    return _Questions(rows, replies)
