"""Plans a row's tokens from what the checkpoint's own processor makes of its media, and processes their pixels."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from swift_ext import media
from swift_ext.errors import RowError, SetupError
from swift_ext.families.auto.chat import IMAGE, PREFIX_TEMPLATE, VIDEO, ChatWriter, Turn
from swift_ext.families.auto.processor import (
    SEPARATOR,
    SMALL_IMAGE,
    Extent,
    Outline,
    call,
    configured,
    outline,
    placeholder,
    sampled_frames,
    stored_options,
    takes_video,
)
from swift_ext.families.frames import LISTED_FPS, bicubic, channels_first, first_header, read
from swift_ext.families.spec import Preparer, VideoInput
from swift_ext.geometry.plan import IGNORE, Grid, MediaPlan, RowPlan, Size, Span
from swift_ext.json_files import JsonObject
from swift_ext.limits import Limits
from swift_ext.modeling.inputs import ProcessedItem, ProcessedRow
from swift_ext.settings import LIMIT_VARIABLES, Settings

MOST_CLIP_BYTES = 2**31
"""The processor takes a clip's frames all at once, at their stored size."""
FEWER_FRAMES = """Set the frames that are taken, as in PROCESSOR_OPTIONS='{"video_processor": {"num_frames": 8}}'."""


def extent_of(plan: MediaPlan) -> Extent:
    if plan.kind == "image":
        return Extent(plan.sizes[0])
    # Frames that a control has shuffled keep the clip's times.
    frames = tuple(sorted(plan.frames))
    if plan.listed:
        return Extent(plan.sizes[0], frames, len(plan.sources), 1 / plan.seconds_per_frame)
    header = media.video_header(plan.sources[0])
    return Extent(plan.sizes[0], frames, header.frames, header.fps)


class AutoPreparer(Preparer):
    """A plan keeps its media's own size, since the processor resizes it. Its one grid only counts the pad tokens."""

    auto_buckets = ()
    rate_options = ("raw_fps", "sample_fps")
    runs_own_forward = True

    def __init__(self, folder: Path, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        self.folder, self.tokenizer = str(folder), tokenizer
        self.limits = self.defaults = Limits(processor_options="{}")
        processor = self.processor
        self.image_token = placeholder(processor, "image")
        text_options = processor.valid_processor_kwargs.__annotations__["text_kwargs"].__annotations__
        self.takes_suffix = "suffix" in text_options
        """Whether the model reads its whole prompt in both directions, and must be told where the reply begins."""
        source = processor.chat_template or tokenizer.chat_template
        if isinstance(source, dict):
            source = source.get("default")
        if not source and not self.takes_suffix:
            raise SetupError(f"{folder} has no chat template. Put the one to serve it with in chat_template.jinja.")
        self.writer = ChatWriter(PREFIX_TEMPLATE if self.takes_suffix else source, tokenizer)

        self.placeholders = {"image": self.image_token}
        """What a chat template writes for each kind of media that the processor takes."""
        pads = {getattr(config, "image_token_id", None), *processor.image_token_ids}
        if takes_video(processor):
            self.placeholders["video"] = placeholder(processor, "video")
            pads.update([getattr(config, "video_token_id", None), *processor.video_token_ids])
        self.pad_ids = tuple(sorted(each for each in pads if each is not None))
        others = [getattr(config, f"{kind}_token_id", None) for kind in ("video", "audio")]
        markers = {*pads, *others, tokenizer.convert_tokens_to_ids(self.image_token)}
        self.marker_ids = tuple(each for each in markers if each is not None)
        texts = tokenizer.convert_ids_to_tokens(list(self.marker_ids))
        self._marker_texts = [*filter(None, texts), *self.placeholders.values()]

    @property
    def processor(self) -> ProcessorMixin:
        return configured(self.folder, self.limits.processor_options)

    def writer_for(self, turns: Sequence[Turn]) -> ChatWriter:
        return self._video_writer if any(VIDEO in turn.text for turn in turns) else self.writer

    @cached_property
    def _video_writer(self) -> ChatWriter:
        """A processor may bring a template of its own for conversations with video."""
        return ChatWriter(self.writer.source, self.tokenizer, partial(_processors_text, self.folder), f"{VIDEO}Why?")

    def _outline(self, extents: Sequence[Extent], touching: Sequence[bool] = ()) -> Outline:
        touching = touching or [False] * (len(extents) - 1)
        return outline(self.folder, self.limits.processor_options, tuple(extents), tuple(touching))

    def chosen_limits(self, settings: Settings, max_pixels: int | None) -> dict[str, Any]:
        given = [name for name in LIMIT_VARIABLES if settings.text(name)] + ["--max_pixels"] * (max_pixels is not None)
        if given:
            raise SetupError(
                f"{given[0]} would do nothing for auto_ext, whose media the checkpoint's processor prepares. "
                """Set that processor's own options, as in PROCESSOR_OPTIONS='{"max_patches": 4}'."""
            )
        chosen = super().chosen_limits(settings, None)
        configured(self.folder, str(chosen.get("processor_options", "{}")))
        return chosen

    def plan_image(self, source: media.Source) -> MediaPlan:
        header = media.image_header(source)
        return self._plan(source, (header.width, header.height))

    def _plan(self, source: media.Source, size: Size) -> MediaPlan:
        return MediaPlan("image", (source,), size, (size,), self._grids(Extent(size)), merge=1)

    def _grids(self, extent: Extent) -> tuple[Grid]:
        return (Grid(1, 1, int(np.isin(self._outline([extent]).by_token["input_ids"], self.pad_ids).sum())),)

    def plan_video(self, clip: VideoInput) -> MediaPlan:
        """The processor chooses a file's frames. Listed frames are all taken."""
        if "video" not in self.placeholders:
            detail = f"{type(self.processor).__name__} takes no video."
            raise RowError("unsupported_media", detail, "Give some of its frames as images.")
        if isinstance(clip, tuple):
            first, fps = first_header(clip), self.limits.listed_fps or LISTED_FPS
            sources, extent = clip, Extent((first.width, first.height), tuple(range(len(clip))), len(clip), fps)
        else:
            sources, extent = (clip,), self._sampled(clip)
        (width, height), count = extent.size, len(extent.frames)
        if count * 3 * width * height > MOST_CLIP_BYTES:
            detail = f"{sources[0].name} gives {count} frames of {width} x {height}, too many to process at once."
            raise RowError("too_large", detail, FEWER_FRAMES)
        return MediaPlan(
            "video",
            sources,
            extent.size,
            (extent.size,) * count,
            self._grids(extent),
            merge=1,
            frames=extent.frames,
            listed=isinstance(clip, tuple),
            times=tuple(frame / extent.fps for frame in extent.frames),
            seconds_per_frame=1 / extent.fps,
        )

    def _sampled(self, file: media.Source) -> Extent:
        header = media.video_header(file)
        size = header.width, header.height
        try:
            frames = sampled_frames(self.processor, Extent(size, (), header.frames, header.fps))
            if not frames or max(frames) >= header.frames:
                raise ValueError(f"it has only {header.frames}.")
        except ValueError as error:
            detail = f"The checkpoint's processor cannot choose the frames of {file.name}: {str(error)[:200]}"
            raise RowError("unsupported_media", detail, FEWER_FRAMES) from error
        return Extent(size, frames, header.frames, header.fps)

    def dummy(self) -> MediaPlan:
        return self._plan(_black_dot(), SMALL_IMAGE.size)

    def tokens(self, plan: MediaPlan) -> tuple[list[int], tuple[int, ...]]:
        """Those of the media on its own. In a row, `plan_row` tokenises it together with the text around it."""
        (text,) = self._media_texts([plan])
        return self.tokenizer.encode(text, add_special_tokens=False), (0,)

    def _media_texts(self, plans: Sequence[MediaPlan]) -> list[str]:
        """What the processor writes for each image and clip. That may depend on the row's others."""
        return self._outline([*map(extent_of, plans)]).text.split(SEPARATOR)[1:-1] if plans else []

    def _between_media(self, written: str, plans: Sequence[MediaPlan]) -> tuple[list[str], list[MediaPlan]]:
        """The pieces of a template's text around its placeholders, and `plans` in the order of those."""
        pieces = re.split(f"({'|'.join(map(re.escape, self.placeholders.values()))})", written)
        waiting = {}
        for kind, token in self.placeholders.items():
            waiting[token] = [plan for plan in plans if plan.kind == kind]
            found, wanted = pieces[1::2].count(token), len(waiting[token])
            if found != wanted:
                detail = f"The checkpoint's chat template writes {found} of the row's {wanted} {kind}s."
                raise RowError("more_media_than_tags", detail, "Put each tag in a user message.")
        return pieces[::2], [waiting[token].pop(0) for token in pieces[1::2]]

    def plan_row(
        self, turns: Sequence[Turn], plans: Sequence[MediaPlan], training: bool, options: JsonObject | None = None
    ) -> RowPlan:
        """The tokens of a conversation, which has one of `MARKS` for each of `plans`. `options` are the template's."""
        for turn in turns:
            if token := next((token for token in self._marker_texts if token in turn.text), None):
                detail = f"A message has {token} as text, which this model would take for media."
                raise RowError("malformed_row", detail, "Remove it, or spell it otherwise.")
        written, taught = self.writer_for(turns).write(turns, training, options)
        (first, *pieces), plans = self._between_media(written, plans)

        # Each character is marked as taught or not, while the placeholders are replaced.
        is_taught = np.zeros(len(written), bool)
        for reply in taught:
            is_taught[reply.start : reply.stop] = True
        text, done = first, len(first)
        flags, places = [is_taught[:done]], []
        for plan, media_text, piece in zip(plans, self._media_texts(plans), pieces, strict=True):
            places.append((len(text), len(text) + len(media_text)))
            text += media_text + piece
            done += len(self.placeholders[plan.kind]) + len(piece)
            flags += [np.zeros(len(media_text), bool), is_taught[done - len(piece) : done]]
        taught_before = np.concatenate([[0], np.concatenate(flags).cumsum()])

        encoded = self.tokenizer(text, add_special_tokens=self._adds_start(text), return_offsets_mapping=True)
        ids, (starts, ends) = encoded["input_ids"], np.array(encoded["offset_mapping"]).T
        spans = []
        for (start, end), plan in zip(places, plans, strict=True):
            inside = np.flatnonzero((starts >= start) & (ends <= end) & (ends > start))
            spans.append(Span(int(inside[0]), int(inside[-1] + 1 - inside[0]), (0,), plan))
        labels = np.where(taught_before[ends] > taught_before[starts], ids, IGNORE)
        labels[0] = IGNORE
        return RowPlan(ids, labels.tolist() if training else None, None, tuple(spans))

    def _adds_start(self, text: str) -> bool:
        """As in transformers' `apply_chat_template`, the tokenizer adds no start token to a text that has one."""
        defaults = getattr(self.processor.valid_processor_kwargs, "_defaults", {}).get("text_kwargs", {})
        start = self.tokenizer.bos_token
        has_start = bool(start) and (text.startswith(start) or self.takes_suffix)
        return defaults.get("add_special_tokens", True) and not has_start

    def frames(self, plan: MediaPlan) -> Iterator[Tensor]:
        for frame in read(plan):
            is_odd = plan.listed and frame.size != plan.sizes[0]
            yield channels_first(bicubic(frame, plan.sizes[0]) if is_odd else frame)

    def pixels(self, plan: MediaPlan) -> Tensor:
        """`[frames, 3, height, width]`, as stored. `process` hands it to the processor with the row's other media."""
        return torch.stack(list(self.frames(plan)))

    def process(self, row: RowPlan, items: Sequence[ProcessedItem], start: int = 0, shared: int = 0) -> ProcessedRow:
        """The model's inputs for a row. `items` are its media after the first `shared` tokens."""
        touching = [first.end == second.start for first, second in pairwise(row.spans)]
        outline = self._outline([extent_of(span.media) for span in row.spans] or [SMALL_IMAGE], touching)

        # A pad token takes its values from the outline's, and other tokens from the one after the last pad.
        pads = np.flatnonzero(np.isin(outline.by_token["input_ids"], self.pad_ids))
        is_pad = np.isin(row.ids, self.pad_ids)
        if is_pad.sum() != len(pads) * bool(row.spans):
            raise SetupError(
                "A row has other pad tokens than the processor gives for its media. If truncation has taken one of "
                "them, use --truncation_strategy delete."
            )
        last_pad = np.concatenate([[-1], pads])[is_pad.cumsum()]
        places = torch.from_numpy(np.where(is_pad, last_pad, last_pad + 1))
        by_token = {name: each[places] for name, each in outline.by_token.items() if row.spans or each.ndim == 1}
        by_token["input_ids"] = torch.tensor(row.ids)
        if "mm_token_type_ids" in by_token:
            # A pad's kind may depend on markers that the chat template writes, and so the outline lacks.
            by_token["mm_token_type_ids"] = torch.tensor(self.processor.create_mm_token_type_ids([row.ids])[0])
        if self.takes_suffix:
            labels = torch.tensor(row.labels or [IGNORE] * len(row))
            by_token["token_type_ids"] = (labels != IGNORE).cummax(0).values.long()

        processed = ProcessedRow(by_token, outline.geometry if row.spans else {}, start, shared)
        raw = [item for item in items if item.pixels is not None]
        if not raw:
            return replace(processed, items=tuple(items))
        touching = [first.span.end == second.span.start for first, second in pairwise(raw)]
        extents = [extent_of(item.span.media) for item in raw]
        tokens, content = call(self.processor, extents, [cast(Tensor, item.pixels) for item in raw], touching)
        items = [replace(item, pixels=None) for item in items]
        return replace(processed, items=tuple(items), media=content, media_tokens=tokens)

    def processed_dummy(self) -> ProcessedRow:
        turns = [Turn("user", f"{IMAGE}Why?"), Turn("assistant", "So.", taught=True)]
        row = self.plan_row(turns, [self.dummy()], training=True)
        return self.process(row, [ProcessedItem(row.spans[0], pixels=SMALL_IMAGE.blank())])

    def server_settings(self) -> dict[str, JsonObject]:
        return stored_options(self.folder, self.limits.processor_options)


def _processors_text(folder: str, messages: list[JsonObject], **options: object) -> str:
    processor = configured(folder, "{}")
    return str(processor.apply_chat_template(messages, processor_kwargs={"do_sample_frames": False}, **options))


@cache
def _black_dot() -> media.Source:
    return media.resolve(Image.new("RGB", (1, 1)))
