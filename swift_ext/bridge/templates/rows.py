"""Encodes a row for any family: its rules, then its plan, then its tokens, and last its pixels."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

from swift.template import MaxLengthError, StdTemplateInputs, Template

from swift_ext.bridge.templates.base import FamilyTemplate
from swift_ext.bridge.templates.encoded import Encoded, as_encoded, row_plan
from swift_ext.bridge.templates.servers import SERVER_MODES, for_server
from swift_ext.data import planning, rules
from swift_ext.data.collate import Loaded
from swift_ext.errors import Origin, RowError, SetupError
from swift_ext.families.spec import media_key
from swift_ext.geometry.plan import MediaPlan, Span
from swift_ext.modeling.caches.features import FeatureCache

logger = logging.getLogger("swift_ext")

_encode_once = inspect.unwrap(Template.encode)
"""ms-swift tries a failing row three times, which would triple a decoding deadline."""


class UnfitRow(RowError, MaxLengthError):
    """A sound row that is too long or teaches nothing. ms-swift's own loaders know it by `MaxLengthError`."""


class PlannedInputs(StdTemplateInputs):
    """ms-swift's record of one sequence, with what `_preprocess_inputs` finds out about it."""

    media_plans: planning.MediaPlans
    warnings: Sequence[RowError] = ()
    side: str = "query"
    """Whether an embedder reads it as a "query" or a "passage"."""

    @classmethod
    def of(cls, inputs: StdTemplateInputs) -> PlannedInputs:
        """The same object, since ms-swift reads what a template changes in it."""
        inputs.__class__ = cls
        return inputs


class MediaTemplate(FamilyTemplate):
    """The template that every family's derives from."""

    feature_cache: FeatureCache | None = None
    """Where `load` looks before it decodes."""

    def plan(self, row: Any, **options: Any) -> Any:
        """`encode` without the pixels. Only a clip whose length depends on its content is decoded, once."""
        if isinstance(row, dict):
            # A dataset gives every row the columns of all the others, as nulls.
            row = {name: value for name, value in row.items() if value is not None}
        with self.naming(row):
            return _encode_once(self, row, **options)

    def encode(self, inputs: Any, return_template_inputs: bool = False, return_length: bool = False) -> Any:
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
    def naming(row: Any) -> Iterator[None]:
        """Whatever is wrong with `row` leaves as a `RowError` that says where the row is."""
        origin = Origin.of(row) if isinstance(row, dict) else None
        try:
            yield
        except RowError as error:
            error.origin = error.origin or origin
            raise
        except SetupError:
            raise
        except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
            detail = f"The row cannot be encoded ({type(error).__name__}: {str(error)[:300]})."
            raise RowError(
                "malformed_row", detail, "Compare it with the row shapes in docs/data.md.", origin
            ) from error

    def _preprocess_inputs(self, inputs: PlannedInputs) -> None:
        self._preprocess_tools(inputs)
        if inputs.audios:
            raise RowError("unsupported_media", f"{self.family.name} takes no audio.", 'Remove "audios" from the row.')
        if not inputs.messages:
            raise RowError("malformed_row", "The row has no user or assistant message.", 'Fill in "messages".')
        system = {"role": "system", "content": inputs.system}
        messages = [system, *inputs.messages]
        notes = [
            rules.settle_tags(messages, kind, given, self.preparer.untagged)
            for kind, given in (("image", inputs.images), ("video", inputs.videos))
        ]
        inputs.system, inputs.warnings = system["content"], [note for note in notes if note]
        max_pixels = inputs.chat_template_kwargs.get("max_pixels")
        inputs.media_plans = planning.plan_media(
            self.preparer, inputs.images, inputs.videos, self.root_image_dir, max_pixels
        )
        if self.is_training and self.task_type == "causal_lm":
            rules.check_replies(inputs.messages)
        if inputs.objects:
            sizes = [plan.original for plan in inputs.media_plans["image"]]
            rules.check_objects(inputs.objects, messages, sizes)
            inputs.objects["width"], inputs.objects["height"] = ([size[axis] for size in sizes] for axis in (0, 1))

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
        try:
            pieces = planning.fit(whole, self._length_limit(inputs), self.truncation_strategy)
        except RowError as error:
            raise UnfitRow(error.cause, error.detail, error.remedy) from None
        for warning in inputs.warnings:
            _warn_once(warning.message)
        served = self.mode in SERVER_MODES
        encoded = [for_server(piece, self.preparer, self.mode) if served else as_encoded(piece) for piece in pieces]
        for each in encoded:
            each.update(length=len(each["input_ids"]), notes=inputs.warnings or None)
            if len(whole) > each["length"] and not served:
                each["cut_from"] = len(whole)
        return encoded if len(encoded) > 1 else encoded[0]

    def _length_limit(self, inputs: PlannedInputs) -> int | None:
        limit: int | None = self.max_length
        return limit


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s `swift-ext check` names every such row.", message)
