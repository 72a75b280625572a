"""GRPO's rows: each is planned as a prompt, exactly as inference would, with the answer that rewards compare with."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from datasets import Dataset as Table
from torch.utils.data import Dataset

from swift_ext import metrics
from swift_ext.bridge.datasets.rewards import SelfTest
from swift_ext.bridge.patches import extend
from swift_ext.bridge.templates.chat import ChatTemplate
from swift_ext.bridge.templates.encoded import Encoded, row_plan
from swift_ext.bridge.templates.question import Question
from swift_ext.errors import RowError, SetupError
from swift_ext.metrics.reference import split_reply
from swift_ext.runner.media import MediaLoader
from swift_ext.runner.rows import plan_rows
from swift_ext.runner.survey import Survey

logger = logging.getLogger("swift_ext")

INDEX = "swift_ext_index"
"""The key under which a row of `Prompts` holds its place there."""

Row = dict[str, Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupPrompt(Question):
    """The prompt that all completions of one row refer to."""

    index: int
    reference: metrics.Reference | None = None

    def __deepcopy__(self, memo: dict[int, object]) -> GroupPrompt:
        return self


class PromptTemplate(ChatTemplate):
    """Plans a row without its last reply, if it has one."""

    self_test: SelfTest

    @classmethod
    def of(cls, template: ChatTemplate, reward_names: Sequence[str]) -> PromptTemplate:
        """A copy of `template` for a run with these `--reward_funcs`."""
        own = extend(template.for_inference(), cls)
        own.self_test = SelfTest(tuple(reward_names))
        return own

    def plan(self, row: Row, **options: bool) -> Encoded:
        with self.adding_origin(row):
            messages, _ = split_reply(row.get("messages") or [])
            if all(message["role"] == "system" for message in messages):
                raise RowError("malformed_row", "The row has no prompt.", 'Add a user message to "messages".')
            encoded = super().plan({**row, "messages": messages}, **{**options, "return_template_inputs": True})
            encoded["reference"], warnings = self.self_test.check(self, row)
            encoded["notes"] = [*(encoded.get("notes") or ()), *warnings]
        return encoded

    def prompt(self, row: Row, index: int) -> GroupPrompt:
        encoded = self.plan(row)
        inputs, reference = encoded["template_inputs"], encoded.get("reference")
        return GroupPrompt(row_plan(encoded), inputs=inputs, index=index, reference=reference)


class Prompts(Dataset[Row]):
    """The rows of a split that can be planned. The others are named and left out."""

    def __init__(self, template: PromptTemplate, rows: Table, survey: Survey, media: MediaLoader) -> None:
        self.rows, self.media = rows, media
        self.indices = [entry.index for entry in plan_rows(template, rows, survey)]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Row:
        return {**self.rows[self.indices[index]], INDEX: index}

    def require_batch(self, size: int, split: str, flags: str) -> None:
        """GRPO drops a last batch that is not full, so fewer than `size` rows would give no step at all."""
        if len(self) < size:
            raise SetupError(
                f"One batch takes {size} prompts, but there are {len(self)} usable {split} rows of {len(self.rows)}. "
                f"Add rows, lower {flags}, or raise the number of generations."
            )
        if spare := len(self) % size:
            logger.info("GRPO takes whole batches, so each pass leaves out %d of %d %s rows.", spare, len(self), split)
