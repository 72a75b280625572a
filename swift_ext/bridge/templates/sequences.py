"""Plans one conversation of a row: its rules, then its media's plans, then its tokens."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from swift.template import MaxLengthError, StdTemplateInputs, TemplateInputs

from swift_ext.bridge.templates.encoded import Encoded, as_encoded, row_plan
from swift_ext.bridge.templates.servers import SERVER_MODES, for_server
from swift_ext.bridge.templates.text import TextTemplate
from swift_ext.data import grounding, planning, rules, turns
from swift_ext.data.records import Message
from swift_ext.data.text_limit import check_text
from swift_ext.errors import Origin, RowError
from swift_ext.geometry.plan import IGNORE, RowPlan

logger = logging.getLogger("swift_ext")

MOST_LOGGED = 5
"""How many rows each process logs for each cause of a warning."""


class UnfitRow(RowError, MaxLengthError):
    """A sound row that is too long or teaches nothing. ms-swift's own loaders know it by `MaxLengthError`."""


class PlannedInputs(StdTemplateInputs):
    """ms-swift's record of one sequence, with what `_preprocess_inputs` finds out about it."""

    media_plans: planning.MediaPlans
    warnings: Sequence[RowError] = ()
    origin: Origin | None = None
    folder: str | None = None
    """That of the row's dataset file."""
    side: str = "query"
    """Whether an embedder reads it as a "query" or a "passage"."""
    is_rejected: bool = False
    """Whether its reply is an example of what not to write, and so may have any fault."""

    @classmethod
    def of(cls, inputs: StdTemplateInputs) -> PlannedInputs:
        """The same object, since ms-swift reads what a template changes in it."""
        inputs.__class__ = cls
        return inputs


class SequenceTemplate(TextTemplate):
    """Turns a conversation into token sequences, in which spans stand for its media."""

    def _preprocess_inputs(self, given: StdTemplateInputs) -> None:
        inputs = PlannedInputs.of(given)
        if self.truncation_strategy != "split":  # Splitting is how a whole book is trained on.
            with _as_unfit():
                texts = inputs.system, inputs.messages, inputs.tools, inputs.objects, inputs.chat_template_kwargs
                check_text(*texts, limit=self.settings.max_text_bytes)
        self._preprocess_tools(inputs)
        self._check_messages(inputs)
        system = {"role": "system", "content": inputs.system}
        messages = [system, *inputs.messages]
        notes = [
            rules.settle_tags(messages, kind, media, self.preparer.untagged)
            for kind, media in (("image", inputs.images), ("video", inputs.videos))
        ]
        inputs.system = system["content"]
        planner = planning.MediaPlanner(self.preparer, self.root_image_dir, inputs.folder, inputs.chat_template_kwargs)
        inputs.media_plans = planner.plan(inputs.images, inputs.videos)
        inputs.warnings = [*inputs.warnings, *filter(None, notes), *planner.warnings]
        if self._teaches_text(inputs) and not inputs.is_rejected:
            self._check_replies(inputs)
        if inputs.objects:
            self._fill_objects(inputs, messages)
            inputs.system = system["content"]

    def _teaches_text(self, inputs: PlannedInputs) -> bool:
        """Whether the replies are a dataset's and take a loss. Those that GRPO samples come as token ids."""
        is_text = isinstance(inputs.messages[-1]["content"], str)
        return self.is_training and self.task_type == "causal_lm" and is_text

    def _check_replies(self, inputs: PlannedInputs) -> None:
        if self._writes_chat and self.chat_format.thinks:
            turns.check_reasoning(inputs.messages)
        if plans := [plan for each in inputs.media_plans.values() for plan in each]:
            scales = [plan.sizes[0] for plan in plans] if self.norm_bbox == "none" else [(1000, 1000)]
            grounding.check_written(inputs.messages, [plan.original for plan in plans], scales)

    def _fill_objects(self, inputs: PlannedInputs, messages: list[Message]) -> None:
        """Scale the boxes and write them out now, so that reasoning that is dropped later takes its own along."""
        objects, plans = inputs.objects, inputs.media_plans["image"]
        rules.check_objects(objects, messages, [plan.original for plan in plans])
        objects["width"], objects["height"] = ([plan.original[axis] for plan in plans] for axis in (0, 1))
        if plans:
            # ms-swift reads only the size of each resized image, which the plan knows without decoding.
            images = [SimpleNamespace(width=plan.sizes[0][0], height=plan.sizes[0][1]) for plan in plans]
            super().normalize_bbox(SimpleNamespace(objects=objects, images=images))
        inputs.bbox_idx, inputs.ref_idx = grounding.fill_tags(
            messages, objects["bbox"], objects.get("ref") or [], self.box_format
        )

    def _rlhf_encode(self, inputs: TemplateInputs, check_rejected: bool = True) -> Encoded:
        if inputs.rejected is not None:
            PlannedInputs.of(inputs.rejected).is_rejected = True
        PlannedInputs.of(inputs.chosen).is_rejected = self.mode == "kto" and not inputs.chosen.label
        encoded: Encoded = super()._rlhf_encode(inputs, check_rejected)
        return encoded

    def _check_messages(self, inputs: PlannedInputs) -> None:
        if inputs.audios:
            raise RowError("unsupported_media", f"{self.family.name} takes no audio.", 'Remove "audios" from the row.')
        if not inputs.messages and (inputs.images or inputs.videos) and not self.is_training:
            # A caption row without its caption. The reply goes on from the media, as it did in training.
            inputs.messages = [{"role": "assistant", "content": ""}]
        if not inputs.messages:
            raise RowError("malformed_row", "The row has no user or assistant message.", 'Fill in "messages".')
        if isinstance(inputs.messages[-1]["content"], str):
            self._replace_start_image_tags(inputs)
        if self.is_training and self.task_type == "causal_lm":
            rules.check_replies(inputs.messages)

    def replace_tag(self, media_type: str, index: int, inputs: PlannedInputs) -> list[list[int]]:
        return [[planning.PLACEHOLDER_IDS[media_type]]]

    def normalize_bbox(self, inputs: PlannedInputs) -> None:
        """`_fill_objects` has done it."""

    def _tokenize(self, context: str, **keywords: Any) -> list[int]:
        """Only a span holds media tokens. One in someone's text is spelled out as ordinary characters."""
        tokenize = super()._tokenize
        ids: list[int] = tokenize(rules.reveal(context), **keywords)
        markers = self.preparer.marker_ids
        if set(markers).isdisjoint(ids):
            return ids

        def spelled(token: int) -> list[int]:
            text = self.tokenizer.convert_ids_to_tokens(token)
            return [*tokenize(text[:1]), *tokenize(text[1:])]

        return [each for token in ids for each in (spelled(token) if token in markers else [token])]

    def _encode(self, inputs: PlannedInputs) -> Encoded:
        return as_encoded(planning.insert_spans(row_plan(super()._encode(inputs)), inputs.media_plans, self.preparer))

    def _encode_truncated(self, given: StdTemplateInputs) -> Encoded | list[Encoded]:
        inputs = PlannedInputs.of(given)
        self._preprocess_inputs(inputs)
        pieces = self._fit(list(self._sequences(inputs)), self._length_limit(inputs))
        for warning in inputs.warnings:
            _log(warning, inputs.origin)
        served = self.mode in SERVER_MODES
        encoded: list[Encoded] = []
        for piece, whole_length in pieces:
            each = for_server(piece, self.preparer, self.mode, self.config) if served else as_encoded(piece)
            each.update(length=len(each["input_ids"]), notes=None if encoded else inputs.warnings or None)
            if whole_length > len(piece) and not served:
                each["cut_from"] = whole_length
            encoded.append(each)
        return encoded if len(encoded) > 1 else encoded[0]

    def _fit(self, sequences: list[RowPlan], limit: int | None) -> list[tuple[RowPlan, int]]:
        """The pieces to use, each with the length that it was cut from."""
        pieces: list[tuple[RowPlan, int]] = []
        for sequence in sequences:
            try:
                with _as_unfit():
                    fitted = planning.fit(sequence, limit, self.truncation_strategy)
            except UnfitRow as error:
                if error.cause != "no_supervised_tokens" or not (pieces or sequence is not sequences[-1]):
                    raise
                # Truncation has taken this turn. The turns before it stay, as they would in one sequence.
                pieces[-1:] = [(piece, len(sequence)) for piece, _ in pieces[-1:]]
            else:
                pieces += [(piece, len(sequence)) for piece in fitted]
        return pieces

    def _sequences(self, inputs: PlannedInputs) -> Iterator[RowPlan]:
        """The conversation's tokens: one sequence, or several where its turns read otherwise as history."""
        conversations = [inputs.messages]
        if self.mode == "train" and self._teaches_text(inputs):
            self.trim(inputs)
            only_last = self.loss_scale.base_strategy == "last_round"
            conversations = self.turn_writer(inputs.chat_template_kwargs).sequences(inputs.messages, only_last)
        if conversations == [inputs.messages]:
            whole = row_plan(self._encode(inputs))
            yield whole if self.task_type == "causal_lm" else replace(whole, labels=None, weights=None)
            return
        before: list[int] = []
        for messages in conversations:
            beginning = copy.copy(inputs)
            beginning.messages = messages
            texts = [inputs.system or "", *(str(message["content"]) for message in messages)]
            beginning.media_plans = {
                kind: plans[: sum(text.count(f"<{kind}>") for text in texts)]
                for kind, plans in inputs.media_plans.items()
            }
            plan = row_plan(self._encode(beginning))
            # Under `--loss_scale all`, the sequence before has taught the prompt that the two have in common.
            common = len(os.path.commonprefix([before, plan.ids]))
            yield replace(plan, labels=[IGNORE] * common + (plan.labels or [])[common:])
            before = plan.ids

    def _length_limit(self, inputs: PlannedInputs) -> int | None:
        limit: int | None = self.max_length
        return limit


@contextmanager
def _as_unfit() -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise UnfitRow(error.cause, error.detail, error.remedy, facts=error.facts) from None


_logged: dict[str, set[object]] = {}
"""The rows that this process has warned of, by cause."""


def _log(warning: RowError, origin: Origin | None) -> None:
    rows, row = _logged.setdefault(warning.cause, set()), origin or warning.detail
    if row not in rows and len(rows) < MOST_LOGGED:
        rows.add(row)
        last = (
            " No more rows are logged for this cause: `swift-ext check` names them all."
            if len(rows) == MOST_LOGGED
            else ""
        )
        logger.warning("%s%s", warning.at(origin), last)
