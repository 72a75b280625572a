"""Plans one conversation of a row: its rules, then its media's plans, then its tokens."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from swift.template import MaxLengthError, StdTemplateInputs

from swift_ext.bridge.templates.encoded import Encoded, as_encoded, row_plan
from swift_ext.bridge.templates.servers import SERVER_MODES, for_server
from swift_ext.bridge.templates.text import TextTemplate
from swift_ext.data import planning, rules, unused
from swift_ext.data.text_limit import check_text
from swift_ext.errors import Origin, RowError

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
        inputs.warnings = [*inputs.warnings, *filter(None, notes), *unused.in_text(messages), *planner.warnings]
        if inputs.objects:
            sizes = [plan.original for plan in inputs.media_plans["image"]]
            rules.check_objects(inputs.objects, messages, sizes)
            inputs.objects["width"], inputs.objects["height"] = ([size[axis] for size in sizes] for axis in (0, 1))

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
        """ms-swift reads only the size of each resized image, which the plan knows without decoding."""
        sizes = [plan.sizes[0] for plan in inputs.media_plans["image"]]
        images = [SimpleNamespace(width=width, height=height) for width, height in sizes]
        super().normalize_bbox(SimpleNamespace(objects=inputs.objects, images=images))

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
        whole = row_plan(self._encode(inputs))
        if self.task_type != "causal_lm":
            whole = replace(whole, labels=None, weights=None)
        with _as_unfit():
            pieces = planning.fit(whole, self._length_limit(inputs), self.truncation_strategy)
        for warning in inputs.warnings:
            _log(warning, inputs.origin)
        served = self.mode in SERVER_MODES
        encoded = [
            for_server(piece, self.preparer, self.mode, self.config) if served else as_encoded(piece)
            for piece in pieces
        ]
        for each in encoded:
            each.update(length=len(each["input_ids"]), notes=inputs.warnings or None)
            if len(whole) > each["length"] and not served:
                each["cut_from"] = len(whole)
        return encoded if len(encoded) > 1 else encoded[0]

    def _length_limit(self, inputs: PlannedInputs) -> int | None:
        limit: int | None = self.max_length
        return limit


@contextmanager
def _as_unfit() -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise UnfitRow(error.cause, error.detail, error.remedy) from None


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
        logger.warning("%s%s", RowError(warning.cause, warning.detail, warning.remedy, origin), last)
