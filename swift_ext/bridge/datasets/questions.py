"""Rows whose last reply is to be generated: what is asked, and the reply to compare with."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import datasets
from swift.arguments import SftArguments
from torch.utils.data import Dataset, IterableDataset

from swift_ext.bridge.datasets.rewards import SelfTest
from swift_ext.bridge.datasets.skipping import skipped_on_all_ranks
from swift_ext.bridge.datasets.streaming import check_stream
from swift_ext.bridge.job import job_of
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data import grounding, rules
from swift_ext.data.records import Record
from swift_ext.data.skipped import SkippedRows
from swift_ext.errors import RowError, SetupError
from swift_ext.metrics.reference import reply_text, split_reply
from swift_ext.runner.survey import Survey

_TAG = re.compile("<bbox>|<ref-object>")


def question(row: Record) -> Record:
    """The row without its last reply."""
    return {**row, "messages": split_reply(row["messages"])[0]} if row.get("messages") else row


def last_reply(row: Record) -> object:
    """What the row's last reply says, with its tool calls. None if it ends in no reply."""
    _, reply = split_reply(row.get("messages") or ())
    if any(message["role"] == "tool_call" for message in reply):
        return reply_text(reply)
    return reply[0].get("content") if reply else None


def taught_reply(template: MediaTemplate, row: Record) -> object:
    """The last reply as training teaches it: with its boxes and their names in place of the tags."""
    reply = last_reply(row)
    if not (isinstance(reply, str) and row.get("objects") and _TAG.search(reply)):
        return reply
    inputs = template.plan(question(row), return_template_inputs=True)["template_inputs"]
    # Planning has scaled every box, and the question's own tags have taken the first ones.
    boxes = (inputs.objects.get("bbox") or ())[inputs.bbox_idx :]
    names = (inputs.objects.get("ref") or ())[inputs.ref_idx :]
    if reply.count("<bbox>") > len(boxes) or reply.count("<ref-object>") > len(names):
        detail = "The reply has more <bbox> or <ref-object> tags than objects has entries."
        raise RowError("bad_objects", detail, "Give one entry for each tag.")
    taught = {"role": "assistant", "content": reply}
    grounding.fill_tags([taught], boxes, names, template.box_format)
    return rules.reveal(taught["content"])


def _answerable(template: MediaTemplate, self_test: SelfTest, row: Record) -> object:
    """Raise a `RowError` unless the row's question can be encoded, pixels and all. Return its reply as one text.

    Our own metrics have a `self_test`, and read the whole row. ms-swift's compare with the taught reply.
    """
    with template.adding_origin(row):
        if self_test.names:
            self_test.check(template, row)
        elif last_reply(row) is None:
            raise RowError("no_reference", "The row has no reply to compare with.", "End it with the right reply.")
        template.encode(question(row))
        return last_reply(row) if self_test.names else taught_reply(template, row)


def _with_reply(row: Record, reply: object) -> Record:
    """ms-swift takes only an assistant's message for the reply, and would leave a tool call in the prompt."""
    if reply is None:
        return row
    return {**row, "messages": [*question(row)["messages"], {"role": "assistant", "content": reply}]}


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
    skipped = skipped_on_all_ranks(job_of(args), "validation")
    answerable = partial(_answerable, template.for_inference(), SelfTest.of(job_of(args)))
    if isinstance(rows, datasets.IterableDataset):
        return _QuestionStream(rows, answerable, skipped)
    replies = list(Survey(skipped, args.dataset_num_proc or 1).usable(rows, answerable))
    if not replies:
        raise SetupError(f"No validation row can be answered. {skipped.path} says why.")
    return _Questions(rows, replies)
