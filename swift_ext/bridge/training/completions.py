"""GRPO's samples, and the template that turns them into batches for the passes that score them."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from swift.infer_engine.protocol import RolloutInferRequest
from swift.rl_core.data import GRPOSample

from swift_ext.bridge.datasets.rewards import REFERENCE, reward_columns
from swift_ext.bridge.patches import extend
from swift_ext.bridge.templates.chat import ChatTemplate
from swift_ext.bridge.templates.encoded import Encoded, as_encoded, row_plan
from swift_ext.bridge.training.prompts import GroupPrompt, Row
from swift_ext.geometry.plan import IGNORE, RowPlan
from swift_ext.metrics.reference import split_reply
from swift_ext.runner.collate import Batch, LoadedRow, share_start
from swift_ext.runner.logprobs import target_mask
from swift_ext.runner.media import MediaStore
from swift_ext.swapping import swapped

SAMPLE = "swift_ext_sample"


@dataclass(kw_only=True)
class PlannedSample(GRPOSample):
    """A row on its way through rollout, reward and loss, with its planned prompt."""

    planned: GroupPrompt

    @classmethod
    def from_row(cls, row: Row) -> PlannedSample:
        """ms-swift would drop a last reply, but leave its tool calls in the prompt."""
        return super().from_row({**row, "messages": split_reply(row["messages"])[0]})

    def to_template_dict(self) -> Row:
        return {**super().to_template_dict(), SAMPLE: self}

    def to_reward_row(self) -> Row:
        row = reward_columns(super().to_reward_row())
        return {**row, REFERENCE: self.planned.reference} if self.planned.reference else row

    def to_infer_request(self, include_extra: bool = False) -> RolloutInferRequest:
        """ms-swift checks the request's types, and would refuse a video that is a list of frames."""
        with swapped(self, "videos", []):
            request = super().to_infer_request(include_extra)
        request.videos = list(self.videos or ())
        return request


class CompletionTemplate(ChatTemplate):
    """A copy of the trainer's template for one generation batch, whose media it decodes once."""

    media: MediaStore
    shares: bool
    one_reply: bool
    """Whether a sample is just its prompt and one reply. Otherwise ms-swift encodes its conversation anew."""

    @classmethod
    def of(cls, template: ChatTemplate, media: MediaStore, shares: bool, one_reply: bool) -> CompletionTemplate:
        own = extend(copy.copy(template), cls)
        own.media, own.shares, own.one_reply = media, shares, one_reply
        # ms-swift would look for the rows of a pack by their first positions, which a continuation lacks.
        own.padding_free = template.padding_free and not shares
        return own

    def encode(self, inputs: Row, **options: bool) -> Encoded:  # type: ignore[override]
        """The very tokens that were prompted and sampled, so that truncation cannot set the two apart."""
        sample = inputs.pop(SAMPLE, None)
        if sample is not None and self.one_reply:
            prompt, reply = sample.planned.plan, sample.response_token_ids
            encoded = as_encoded(RowPlan(prompt.ids + reply, [IGNORE] * len(prompt) + reply, None, prompt.spans))
        else:
            encoded = self.plan(inputs, **options)
        return {**encoded, "group": sample and sample.planned.index}

    def _data_collator(self, batch: list[Encoded], *, padding_to: int | None = None) -> Batch:
        rows = []
        for _, members in groupby(batch, key=lambda row: row["group"]):
            group = [LoadedRow(plan, self.media.load_row(plan)) for plan in map(row_plan, members)]
            rows += share_start(group) if self.shares else group
        collated = self.lay_out(
            rows,
            packed=self.padding_free or self.shares,
            pad_left=self.padding_side == "left",
            pad_to=padding_to or 0,
        )
        collated["media"] = replace(collated["media"], sampled=True, tower_outputs=self.media.tower_outputs)
        if self.shares:
            # ms-swift reads `labels` only for the mask of the completions, which must match our scores.
            mask = target_mask(collated)
            collated["labels"] = torch.full(mask.shape, IGNORE).masked_scatter(mask, collated["targets"]["ids"])
        return collated
