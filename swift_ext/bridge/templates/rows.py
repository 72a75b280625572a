"""Encodes a row for any family: its rules, then its plan, then its tokens, and last its pixels."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, TypeAlias

from swift.dataset import RowPreprocessor
from swift.infer_engine import InferRequest
from swift.template import MaxLengthError, StdTemplateInputs, Template, TemplateInputs
from swift.template.template_inputs import normalize_openai_tool_calls

from swift_ext.bridge.templates.base import FamilyTemplate
from swift_ext.bridge.templates.encoded import Encoded, as_encoded, row_plan
from swift_ext.bridge.templates.servers import SERVER_MODES, for_server
from swift_ext.data import entries, layouts, parts, planning, records, rules, unused
from swift_ext.data.collate import Loaded
from swift_ext.data.records import Record
from swift_ext.data.text_limit import check_text
from swift_ext.errors import ORIGIN_KEY, Origin, RowError, SetupError
from swift_ext.families.spec import media_key
from swift_ext.geometry.plan import MediaPlan, Span
from swift_ext.modeling.caches.features import FeatureCache

logger = logging.getLogger("swift_ext")

Row: TypeAlias = Record | InferRequest | TemplateInputs

MOST_LOGGED = 5
"""How many rows each process logs for each cause of a warning."""

_encode_once = inspect.unwrap(Template.encode)
"""ms-swift tries a failing row three times, which would triple a decoding deadline."""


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


class _OwnCopy(TemplateInputs):
    """Made from a row for one encoding, so ms-swift need not copy it again."""

    def __deepcopy__(self, memo: dict[int, object]) -> _OwnCopy:
        return self


class MediaTemplate(FamilyTemplate):
    """The template that every family's derives from."""

    feature_cache: FeatureCache | None = None
    """Where `load` looks before it decodes."""

    def set_mode(self, mode: str) -> None:
        super().set_mode(mode)
        takes_loss = self.is_training and self.task_type == "causal_lm"
        if takes_loss and self.template_backend == "jinja" and self._loss_scale != "all":
            raise SetupError(
                "--template_backend jinja cannot tell a reply from its prompt, so both would take a loss. "
                "Remove the flag for training, or give --loss_scale all if that is meant."
            )

    def plan(self, row: Row, **options: bool) -> Any:
        """`encode` without the pixels. Only a clip whose length depends on its content is decoded, once."""
        if isinstance(row, InferRequest):
            row = vars(row)
        with self.naming(row):
            inputs = row if isinstance(row, TemplateInputs) else self._inputs(records.without_nulls(row))
            return _encode_once(self, inputs, **options)

    def anchored(self, row: Record) -> Record:
        """The row with paths that lead to its media even without its origin."""
        return entries.anchored(row, self.root_image_dir)

    def _inputs(self, given: Record) -> TemplateInputs:
        """ms-swift's record of the row, in which each sequence knows where the row came from."""
        row = standard_row(given)
        if self.mode == "kto":
            row["label"] = rules.kto_label(row.get("label"))
            # KTO pairs each row with another's reply, and ms-swift would refuse the row where the two are alike.
            if row.get("rejected_response") == row["messages"][-1]["content"]:
                row = parts.flatten({**row, "rejected_messages": row["messages"]})
        inputs = _OwnCopy.from_dict(row)
        if self.mode == "rlhf" and inputs.rejected is None:
            remedy = 'Add "rejected_response", or give the two replies as "chosen" and "rejected".'
            raise RowError("malformed_row", "The row has no rejected reply.", remedy)
        origin, folder = Origin.of(row), records.folder_of(row)
        for each in filter(None, [inputs.chosen, inputs.rejected, *inputs.positive, *inputs.negative]):
            sequence = PlannedInputs.of(each)
            sequence.origin, sequence.folder = origin, folder
        inputs.chosen.warnings = [note for note in records.notes_of(row) if note.cause != unused.NO_REPLY]
        return inputs

    def encode(self, inputs: Row, return_template_inputs: bool = False, return_length: bool = False) -> Any:
        planned = self.plan(inputs, return_template_inputs=return_template_inputs, return_length=return_length)
        with self.naming(inputs):
            for encoded in planned if isinstance(planned, list) else [planned]:
                self.load(encoded)
        return planned

    def load(self, encoded: Encoded) -> None:
        """Add what the tower needs to a planned row, except for media in a prefix that it shares."""

        def for_spans(spans: tuple[Span, ...]) -> list[Loaded]:
            return [self._load(span.media) if span.start >= encoded.get("shared", 0) else Loaded() for span in spans]

        for key in [key for key in encoded if key.endswith("spans")]:
            spans = encoded[key]
            loaded = [for_spans(each) for each in spans] if key == "negative_spans" else for_spans(spans)
            encoded[key.removesuffix("spans") + "loaded"] = loaded

    def _load(self, plan: MediaPlan) -> Loaded:
        if self.feature_cache is None:
            return Loaded(self.preparer.pixels(plan))
        key = self.feature_cache.key(media_key(plan))
        stored = self.feature_cache.get(key)
        return Loaded(self.preparer.pixels(plan) if stored is None else stored, key)

    @staticmethod
    @contextmanager
    def naming(row: object) -> Iterator[None]:
        """Whatever is wrong with `row` leaves as a `RowError` that says where the row is."""
        given = row if isinstance(row, dict) else {}
        try:
            yield
        except RowError as error:
            error.origin = error.origin or Origin.of(given)
            error.remedy = unused.explained(error, given)
            raise
        except SetupError:
            raise
        except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise RowError("malformed_row", *_in_words(error), Origin.of(given)) from error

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


def standard_row(given: Record) -> Record:
    """The row with text in every message. One that no loader has seen gets the warnings that loading would add."""
    if "messages" not in given:
        raise layouts.unknown(given)
    # Tool responses are put in the order of their calls before their media is listed.
    ordered = {
        name: normalize_openai_tool_calls(given[name])
        for name in ("messages", "rejected_messages")
        if parts.is_conversation(given.get(name))
    }
    row = parts.flatten({**given, **ordered})
    if row.get("objects"):
        row["objects"] = rules.with_boxes(row["objects"])
    if ORIGIN_KEY not in row:
        boxes = rules.suspect_boxes([row["objects"]["bbox"]]) if row.get("objects") else []
        records.add_notes(row, [*unused.in_columns(row, RowPreprocessor.standard_keys), *filter(None, boxes)])
    return row


def _in_words(error: Exception) -> tuple[str, str]:
    """The detail and the remedy for what ms-swift raises on a row."""
    text = str(error)
    if text.startswith(("query_role", "response_role")):
        detail = f"A message with the role {text.partition(': ')[2][:40]} is out of place."
        return (
            detail,
            f"Use the roles {rules.ROLES}. A system message comes first, and a reply follows each tool response.",
        )
    if text.startswith("rejected_response: "):
        same = layouts.same_replies()
        return same.detail, same.remedy
    return f"ms-swift cannot encode the row ({type(error).__name__}: {text[:300]}).", layouts.REMEDY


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
