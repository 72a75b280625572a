"""The template that every family uses: row, then plan, then tokens, then pixels, then batch."""

from __future__ import annotations

import inspect
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from swift.template import MaxLengthError, Template

from swift_ext import media, settings
from swift_ext.bridge.patches import family_of
from swift_ext.data import collate, rules
from swift_ext.data.collate import Loaded
from swift_ext.errors import Origin, RowError, SetupError
from swift_ext.families.spec import Preparer, identity
from swift_ext.geometry import truncation
from swift_ext.geometry.plan import IGNORE, MediaPlan, RowPlan, Span

logger = logging.getLogger("swift_ext")

SERVER_MODES = ("vllm", "sglang", "lmdeploy")
STAND_INS = {"image": -201, "video": -202}
"""Hold a tag's place among the ids until its span is put there. No text encodes to them."""
MEDIA_KEYS = ("media", "pixel_values", "tower_features")

Encoded = dict[str, Any]

_encode_once = inspect.unwrap(Template.encode)
"""ms-swift tries a failing row three times, which would triple a decoding deadline."""


class UnfitRow(RowError, MaxLengthError):
    """A sound row that is too long or teaches nothing. ms-swift's own loaders know it by `MaxLengthError`."""


def row_plan(encoded: Encoded, prefix: str = "") -> RowPlan:
    ids, labels, weights, spans = (encoded.get(prefix + key) for key in ("input_ids", "labels", "loss_scale", "spans"))
    return RowPlan(list(ids or ()), labels, weights, tuple(spans or ()))


def _fields(plan: RowPlan) -> Encoded:
    return {"input_ids": plan.ids, "labels": plan.labels, "loss_scale": plan.weights, "spans": plan.spans}


class MediaTemplate(Template):
    support_padding_free = True
    preparer: Preparer
    features: Any = None
    """Where `load` looks before it decodes. It has `key(identity)` and `get(key)`."""

    def init_processor(self, processor: Any) -> None:
        if processor is None or self._processor_inited:
            return
        family, name = family_of(processor), self.template_meta.template_type
        if family is None or family.name != name:
            raise SetupError(
                f"The template {name} is only for model type {name}, not {processor.model_meta.model_type}."
            )
        if self.sequence_parallel_size > 1:
            raise SetupError(f"Sequence parallelism is not supported for {name}. Remove --sequence_parallel_size.")
        self.family = family
        self.placeholder_tokens: list[int] = []
        super().init_processor(processor)
        self.preparer = family.preparer(Path(self.model_info.model_dir), self.config, self.tokenizer)
        self.placeholder_tokens += self.preparer.pad_ids
        self.buckets = settings.vision_buckets(self.preparer.auto_buckets)
        self.restore_limits(self.model_info.model_dir)

    def restore_limits(self, folder: str | os.PathLike[str]) -> None:
        """Take the limits that `folder` was trained with, wherever the user sets no others."""
        saved = settings.read_saved(folder) or settings.read_saved(self.model_info.model_dir)
        limits = settings.resolve_limits(self.preparer.defaults, saved, self.max_pixels)
        if limits != getattr(self.processor, "swift_ext_limits", None):
            logger.info("Media limits in force: %s", limits)
        self.preparer = self.preparer.with_limits(limits)
        # Exports are handed the processor, but not the template.
        self.processor.swift_ext_limits, self.processor.swift_ext_served = limits, self.preparer.server_settings()

    # Rows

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
        if self.features is None:
            return Loaded(self.preparer.pixels(plan))
        key = self.features.key(identity(plan))
        stored = self.features.get(key)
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

    def _preprocess_inputs(self, inputs: Any) -> None:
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
        inputs.system, inputs.notes = system["content"], [note for note in notes if note]
        inputs.media_plans = self._plan_media(inputs)
        if self.is_training and self.task_type == "causal_lm":
            rules.check_replies(inputs.messages)
        if inputs.objects:
            sizes = [plan.original for plan in inputs.media_plans["image"]]
            rules.check_objects(inputs.objects, messages, sizes)
            inputs.objects["width"], inputs.objects["height"] = ([size[axis] for size in sizes] for axis in (0, 1))

    def _plan_media(self, inputs: Any) -> dict[str, list[MediaPlan]]:
        count = len(inputs.images) + len(inputs.videos)
        if count > media.MAX_MEDIA_PER_ROW:
            detail = f"The row has {count} images and videos, and the limit is {media.MAX_MEDIA_PER_ROW}."
            raise RowError("too_large", detail, "Split the row.")
        preparer = self.preparer
        if (most := inputs.chat_template_kwargs.get("max_pixels")) and preparer.limits.max_pixels:
            least = min(most, preparer.limits.min_pixels)
            preparer = preparer.with_limits(replace(preparer.limits, min_pixels=least, max_pixels=most))

        def find(value: Any) -> media.Source:
            return media.resolve(value, self.root_image_dir)

        def clip(value: Any) -> media.Source | tuple[media.Source, ...]:
            if not isinstance(value, list | tuple):
                return find(value)
            if not 0 < len(value) <= media.MAX_LISTED_FRAMES:
                detail = f"A video is a list of {len(value)} frames."
                cause = "too_large" if value else "bad_media_value"
                raise RowError(cause, detail, f"Give 1 to {media.MAX_LISTED_FRAMES} frames.")
            return tuple(map(find, value))

        plans: dict[str, list[MediaPlan]] = {"image": [], "video": []}
        for kind, sources in (("image", map(find, inputs.images)), ("video", map(clip, inputs.videos))):
            for source in sources:
                try:
                    plans[kind].append(getattr(preparer, f"plan_{kind}")(source))
                except RowError as error:
                    if error.cause == "extreme_shape":
                        error.detail = f"{(source[0] if isinstance(source, tuple) else source).name}: {error.detail}"
                    raise
        return plans

    def _swift_prepare_inputs(self, inputs: Any) -> None:
        if self.family.trims_turns:
            inputs.system = inputs.system and inputs.system.strip()
            for message in inputs.messages:
                if isinstance(message["content"], str):
                    message["content"] = message["content"].strip()
        super()._swift_prepare_inputs(inputs)

    def replace_tag(self, media_type: str, index: int, inputs: Any) -> list[Any]:
        return [[STAND_INS[media_type]]]

    def normalize_bbox(self, inputs: Any) -> None:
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

    def _encode(self, inputs: Any) -> Encoded:
        """Put each image's or clip's span where its tag stood. A span takes no loss."""
        text = row_plan(super()._encode(inputs))
        waiting = {STAND_INS[kind]: list(plans) for kind, plans in inputs.media_plans.items()}
        ids: list[int] = []
        labels: list[int] = []
        weights: list[float] = []
        spans, done = [], 0
        for place in [*(index for index, token in enumerate(text.ids) if token in waiting), len(text)]:
            ids += text.ids[done:place]
            labels += (text.labels or [])[done:place]
            weights += (text.weights or [])[done:place]
            if place < len(text):
                plan = waiting[text.ids[place]].pop(0)
                tokens, offsets = self.preparer.tokens(plan)
                spans.append(Span(len(ids), len(tokens), offsets, plan))
                ids += tokens
                labels += [IGNORE] * len(tokens)
                weights += [0.0] * len(tokens)
            done = place + 1
        if any(waiting.values()):
            detail = "Some of the row's media has no place in the prompt, as when its tag is in dropped reasoning."
            raise RowError("more_media_than_tags", detail, "Put each tag in a user or tool message.")
        return _fields(RowPlan(ids, text.labels and labels, text.weights and weights, tuple(spans)))

    def _encode_truncated(self, inputs: Any) -> Encoded | list[Encoded]:
        self._preprocess_inputs(inputs)
        whole = row_plan(self._encode(inputs))
        if self.task_type != "causal_lm":
            whole = replace(whole, labels=None, weights=None)
        pieces = self._fit(whole, self._length_limit(inputs))
        if whole.labels is not None:
            pieces = [piece for piece in pieces if piece.supervised]
            if not pieces and whole.supervised:
                detail = f"Cut from {len(whole)} tokens to max_length, the row has no supervised token left."
                raise UnfitRow("no_supervised_tokens", detail, "Raise --max_length or lower the media limits.")
            if not pieces:
                remedy = "Add an assistant reply that takes a loss."
                raise UnfitRow("no_supervised_tokens", "The row has no supervised token.", remedy)
        for note in inputs.notes:
            _warn_once(note.message)
        encoded = [self._for_server(piece) if self.mode in SERVER_MODES else _fields(piece) for piece in pieces]
        for each in encoded:
            each.update(length=len(each["input_ids"]), notes=inputs.notes or None)
            if len(whole) > each["length"] and self.mode not in SERVER_MODES:
                each["cut_from"] = len(whole)
        return encoded if len(encoded) > 1 else encoded[0]

    def _length_limit(self, inputs: Any) -> int | None:
        limit: int | None = self.max_length
        return limit

    def _fit(self, row: RowPlan, limit: int | None) -> list[RowPlan]:
        if limit is None or len(row) <= limit:
            return [row]
        if self.truncation_strategy == "split":
            pieces = truncation.split(row, limit)
        else:
            shorten = {"left": truncation.keep_end, "right": truncation.keep_start}.get(self.truncation_strategy)
            piece = shorten and shorten(row, limit)
            pieces = [piece] if piece else None
        if not pieces:
            of_media = sum(span.length for span in row.spans)
            detail = f"The row has {len(row)} tokens, {of_media} of them for media, and max_length is {limit}."
            raise UnfitRow("too_long", detail, "Raise --max_length, lower the media limits, or shorten the text.")
        return pieces

    def _for_server(self, row: RowPlan) -> Encoded:
        """The same row with each span folded back into the placeholder that the server expands itself."""
        encoded: Encoded = {"input_ids": []}
        options: dict[str, Any] = {}
        done = 0
        for span in row.spans:
            served = self.preparer.for_server(span.media, self.mode)
            encoded["input_ids"] += row.ids[done : span.start] + served.placeholder
            encoded.setdefault(f"{span.media.kind}s", []).append(served.data)
            for name, value in served.options.items():
                options[name] = options.get(name, []) + value if isinstance(value, list) else value
            done = span.end
        encoded["input_ids"] += row.ids[done:]
        return {**encoded, "mm_processor_kwargs": options} if options and self.mode == "vllm" else encoded

    # Batches

    def _data_collator(self, batch: list[Encoded], *, padding_to: int | None = None) -> dict[str, Any]:
        if self.use_megatron:
            raise SetupError(f"Megatron is not supported for {self.family.name}. Use --deepspeed zero3.")
        rows = [collate.Row(row_plan(each), each.get("loaded") or (), each.get("shared") or 0) for each in batch]
        collated = collate.collate(
            rows,
            self.preparer,
            self.tokenizer.pad_token_id,
            packed=bool(self.padding_free) and self.is_training,
            pad_left=self.padding_side == "left" or not self.is_training,
            pad_to=padding_to or 0,
            buckets=self.buckets,
        )
        channels = [each.get("channel") for each in batch]
        return {**collated, "channel": channels} if any(channels) else collated

    def _post_encode(self, model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        """In training, run the vision stage. In generation `forward` does, once the request's adapter is on."""
        base = self.get_base_model(model)
        accepted = _parameters(type(base).forward)
        kept = {name: value for name, value in inputs.items() if name in accepted}
        if not self.is_training or "media" not in kept:
            return kept
        given = [kept.pop(name, None) for name in MEDIA_KEYS]
        return {**kept, "inputs_embeds": base.vision_stage.embed(base, kept["input_ids"], *given, in_step=True)}


@cache
def _parameters(forward: Any) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s `swift-ext check` names every such row.", message)
