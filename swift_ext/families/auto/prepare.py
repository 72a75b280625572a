"""Asks the checkpoint's own processor what images become: blank ones for their tokens, real ones for their pixels."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import AutoProcessor, PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from swift_ext import media
from swift_ext.errors import RowError, SetupError
from swift_ext.families.auto.chat import IMAGE, PREFIX_TEMPLATE, ChatWriter, Turn
from swift_ext.families.frames import channels_first, read
from swift_ext.families.spec import Preparer, VideoInput
from swift_ext.geometry.plan import IGNORE, Grid, MediaPlan, RowPlan, Size, Span
from swift_ext.json_files import JsonObject, optional_json
from swift_ext.limits import Limits
from swift_ext.modeling.inputs import ProcessedRow
from swift_ext.settings import LIMIT_VARIABLES, Settings

SEPARATOR = "@"
"""Stands for the text around images, where the processor is shown only those."""
DUMMY_SIZE = (112, 112)
MOST_GEOMETRY = 1024
"""An integer tensor of up to this many values describes images, as a grid does. A larger one is their content."""


def open_processor(folder: str) -> ProcessorMixin:
    """A new copy of the checkpoint's processor. No code from the checkpoint runs."""
    try:
        processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except (ImportError, OSError, ValueError) as error:
        raise SetupError(f"transformers cannot open the processor in {folder}: {str(error).strip()}") from error
    if not hasattr(processor, "image_processor") or not getattr(processor, "image_token", None):
        raise SetupError(f"{folder} has no processor that names an image token. Restore the checkpoint's own files.")
    return processor


@cache
def _processor(folder: str, options: str) -> ProcessorMixin:
    """The options are set as a file would set them, so that an export's processor does the same."""
    processor, chosen = open_processor(folder), json.loads(options)
    images = processor.image_processor
    fixed = getattr(processor.valid_processor_kwargs, "_defaults", {}).get("images_kwargs", {})
    known = sorted(set(images.valid_kwargs.__annotations__) - set(fixed))
    if unknown := sorted(set(chosen) - set(known)):
        raise SetupError(
            f"PROCESSOR_OPTIONS has {unknown[0]}, which {type(processor).__name__} does not read from its files. "
            f"It takes {', '.join(known)}."
        )
    try:
        if chosen:
            processor.image_processor = type(images).from_dict({**images.to_dict(), **chosen})
        # The first call also sets the tokenizer's padding, which two threads must not do at once.
        _call(processor, [Image.new("RGB", DUMMY_SIZE)], ())
    except Exception as error:
        refused = f"PROCESSOR_OPTIONS {options}" if chosen else "a plain image, so auto_ext cannot use it"
        raise SetupError(f"{type(processor).__name__} refuses {refused}: {error}") from error
    return processor


def _call(processor: ProcessorMixin, images: Sequence[Image.Image], touching: Sequence[bool]) -> dict[str, Any]:
    """The processor's output for one row's images. `touching` says which have no text before the next one."""
    token = str(processor.image_token)
    text = SEPARATOR + token + "".join(SEPARATOR * (not touches) + token for touches in touching) + SEPARATOR
    output = processor(text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt")
    return {name: value for name, value in output.items() if name not in ("attention_mask", "labels")}


def _is_by_token(name: str, output: Mapping[str, Any]) -> bool:
    value = output[name]
    is_as_long = isinstance(value, Tensor) and value.shape[:2] == output["input_ids"].shape
    return is_as_long and not name.startswith(("pixel", "image", "aspect", "spatial"))


@dataclass(frozen=True)
class _Outline:
    """All that the processor gives for images of some sizes, bar their content."""

    by_token: dict[str, Tensor]
    geometry: dict[str, Tensor]
    text: str


@lru_cache(maxsize=4096)
def _outline(folder: str, options: str, sizes: tuple[Size, ...], touching: tuple[bool, ...]) -> _Outline:
    processor = _processor(folder, options)
    try:
        output = _call(processor, [Image.new("RGB", size) for size in sizes], touching)
    except (ValueError, RuntimeError, ZeroDivisionError) as error:
        shapes = ", ".join(f"{width} x {height}" for width, height in sizes)
        detail = f"The checkpoint's processor refuses images of {shapes}: {str(error)[:200]}"
        raise RowError("extreme_shape", detail, "Crop or resize the image.") from error
    by_token, geometry = {}, {}
    for name, value in output.items():
        if _is_by_token(name, output):
            by_token[name] = value[0]
        elif isinstance(value, Tensor) and not value.is_floating_point() and value.numel() <= MOST_GEOMETRY:
            geometry[name] = value
    text = processor.tokenizer.decode(by_token["input_ids"], clean_up_tokenization_spaces=False)
    return _Outline(by_token, geometry, str(text).replace(_separator_as_decoded(processor), SEPARATOR))


def _separator_as_decoded(processor: ProcessorMixin) -> str:
    """Some SentencePiece tokenizers put a space before all text that follows a special token."""
    tokenizer, token = processor.tokenizer, str(processor.image_token)
    text = tokenizer.decode(tokenizer.encode(token + SEPARATOR, add_special_tokens=False))
    return str(text).rpartition(token)[2]


class AutoPreparer(Preparer):
    """A plan keeps an image's own size, since the processor resizes it. Its one grid only counts the pad tokens."""

    auto_buckets = ()
    runs_own_forward = True

    def __init__(self, folder: Path, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        self.folder, self.tokenizer = str(folder), tokenizer
        self.limits = self.defaults = Limits(processor_options="{}")
        processor = self.processor
        self.image_token = str(processor.image_token)
        text_options = processor.valid_processor_kwargs.__annotations__["text_kwargs"].__annotations__
        self.takes_suffix = "suffix" in text_options
        """Whether the model reads its whole prompt in both directions, and must be told where the reply begins."""
        source = processor.chat_template or tokenizer.chat_template
        if isinstance(source, dict):
            source = source.get("default")
        if not source and not self.takes_suffix:
            raise SetupError(f"{folder} has no chat template. Put the one to serve it with in chat_template.jinja.")
        self.writer = ChatWriter(PREFIX_TEMPLATE if self.takes_suffix else source, tokenizer)

        pads = {getattr(config, "image_token_id", None), *processor.image_token_ids}
        self.pad_ids = tuple(sorted(each for each in pads if each is not None))
        others = [getattr(config, f"{kind}_token_id", None) for kind in ("video", "audio")]
        markers = {*pads, *others, tokenizer.convert_tokens_to_ids(self.image_token)}
        self.marker_ids = tuple(each for each in markers if each is not None)
        self._marker_texts = list(filter(None, tokenizer.convert_ids_to_tokens(list(self.marker_ids))))

    @property
    def processor(self) -> ProcessorMixin:
        return _processor(self.folder, self.limits.processor_options)

    def _outline(self, sizes: Sequence[Size], touching: Sequence[bool] = ()) -> _Outline:
        touching = touching or [False] * (len(sizes) - 1)
        return _outline(self.folder, self.limits.processor_options, tuple(sizes), tuple(touching))

    def chosen_limits(self, settings: Settings, max_pixels: int | None) -> dict[str, Any]:
        given = [name for name in LIMIT_VARIABLES if settings.text(name)] + ["--max_pixels"] * (max_pixels is not None)
        if given:
            raise SetupError(
                f"{given[0]} would do nothing for auto_ext, whose images the checkpoint's processor resizes. "
                """Set that processor's own options, as in PROCESSOR_OPTIONS='{"max_patches": 4}'."""
            )
        chosen = super().chosen_limits(settings, None)
        _processor(self.folder, str(chosen.get("processor_options", "{}")))
        return chosen

    def plan_image(self, source: media.Source) -> MediaPlan:
        header = media.image_header(source)
        return self._plan(source, (header.width, header.height))

    def _plan(self, source: media.Source, size: Size) -> MediaPlan:
        pads = int(np.isin(self._outline([size]).by_token["input_ids"], self.pad_ids).sum())
        return MediaPlan("image", (source,), size, (size,), (Grid(1, 1, pads),), merge=1)

    def plan_video(self, clip: VideoInput) -> MediaPlan:
        raise RowError("unsupported_media", "auto_ext takes no video.", "Give some of its frames as images.")

    def dummy(self) -> MediaPlan:
        return self._plan(_black_dot(), DUMMY_SIZE)

    def tokens(self, plan: MediaPlan) -> tuple[list[int], tuple[int, ...]]:
        """Those of an image on its own. In a row, `plan_row` tokenises it together with the text around it."""
        (text,) = self._image_texts([plan])
        return self.tokenizer.encode(text, add_special_tokens=False), (0,)

    def _image_texts(self, plans: Sequence[MediaPlan]) -> list[str]:
        """What the processor writes for each image. That may depend on the row's other images."""
        return self._outline([plan.sizes[0] for plan in plans]).text.split(SEPARATOR)[1:-1] if plans else []

    def plan_row(
        self, turns: Sequence[Turn], plans: Sequence[MediaPlan], training: bool, options: JsonObject | None = None
    ) -> RowPlan:
        """The tokens of a conversation, which has an `IMAGE` for each of `plans`. `options` are the template's."""
        for turn in turns:
            if token := next((token for token in self._marker_texts if token in turn.text), None):
                detail = f"A message has {token} as text, which this model would take for media."
                raise RowError("malformed_row", detail, "Remove it, or spell it otherwise.")
        written, taught = self.writer.write(turns, training, options)
        first, *pieces = written.split(self.image_token)
        if len(pieces) != len(plans) or sum(turn.text.count(IMAGE) for turn in turns) != len(plans):
            detail = f"The checkpoint's chat template writes {len(pieces)} of the row's {len(plans)} images."
            raise RowError("more_media_than_tags", detail, "Put each tag in a user message.")

        # Each character gets the number of its image, and whether it is taught.
        is_taught = np.zeros(len(written), bool)
        for reply in taught:
            is_taught[reply.start : reply.stop] = True
        text, done = first, len(first)
        flags, images = [is_taught[:done]], []
        for image_text, piece in zip(self._image_texts(plans), pieces, strict=True):
            images.append((len(text), len(text) + len(image_text)))
            text += image_text + piece
            done += len(self.image_token) + len(piece)
            flags += [np.zeros(len(image_text), bool), is_taught[done - len(piece) : done]]
        taught_before = np.concatenate([[0], np.concatenate(flags).cumsum()])

        encoded = self.tokenizer(text, add_special_tokens=self._adds_start(text), return_offsets_mapping=True)
        ids, (starts, ends) = encoded["input_ids"], np.array(encoded["offset_mapping"]).T
        spans = []
        for (start, end), plan in zip(images, plans, strict=True):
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
        yield channels_first(next(read(plan)))

    def pixels(self, plan: MediaPlan) -> Tensor:
        """`[3, height, width]`, as stored. `process` hands it to the processor with the row's other images."""
        return next(self.frames(plan))

    def process(self, row: RowPlan, pixels: Sequence[Tensor], start: int = 0, shared: int = 0) -> ProcessedRow:
        """The model's inputs for a row. `pixels` are those of its images after the first `shared` tokens."""
        ids = torch.tensor(row.ids)
        touching = [first.end == second.start for first, second in pairwise(row.spans)]
        outline = self._outline([span.media.sizes[0] for span in row.spans] or [DUMMY_SIZE], touching)

        # A pad token takes its values from the outline's, and other tokens from the one after the last pad.
        pads = np.flatnonzero(np.isin(outline.by_token["input_ids"], self.pad_ids))
        is_pad = np.isin(row.ids, self.pad_ids)
        if is_pad.sum() != len(pads) * bool(row.spans):
            raise SetupError(
                "A row has other pad tokens than the processor gives for its images. If truncation has taken one of "
                "them, use --truncation_strategy delete."
            )
        last_pad = np.concatenate([[-1], pads])[is_pad.cumsum()]
        places = torch.from_numpy(np.where(is_pad, last_pad, last_pad + 1))
        by_token = {name: each[places] for name, each in outline.by_token.items() if row.spans or each.ndim == 1}
        by_token["input_ids"] = ids
        if self.takes_suffix:
            labels = torch.tensor(row.labels or [IGNORE] * len(row))
            by_token["token_type_ids"] = (labels != IGNORE).cummax(0).values.long()

        content = {}
        if pixels:
            images = [Image.fromarray(each.permute(1, 2, 0).contiguous().numpy()) for each in pixels]
            output = _call(self.processor, images, touching[len(row.spans) - len(images) :])
            content = {name: value for name, value in output.items() if not _is_by_token(name, output)}
        return ProcessedRow(by_token, outline.geometry if row.spans else {}, content, start, shared)

    def processed_dummy(self) -> ProcessedRow:
        plan = self.dummy()
        row = self.plan_row([Turn("user", f"{IMAGE}Why?"), Turn("assistant", "So.", taught=True)], [plan], True)
        return self.process(row, [torch.zeros(3, *DUMMY_SIZE, dtype=torch.uint8)])

    def server_settings(self) -> dict[str, JsonObject]:
        chosen = json.loads(self.limits.processor_options)
        if not chosen:
            return {}
        stored = self.processor.image_processor.to_dict()
        keys = json.loads(json.dumps({name: stored.get(name, value) for name, value in chosen.items()}))
        # transformers 5 saves the image processor inside processor_config.json, and then prefers that copy.
        if nested := optional_json(Path(self.folder, "processor_config.json")).get("image_processor"):
            return {"processor_config.json": {"image_processor": {**nested, **keys}}}
        return {"preprocessor_config.json": keys}


@cache
def _black_dot() -> media.Source:
    return media.resolve(Image.new("RGB", (1, 1)))
