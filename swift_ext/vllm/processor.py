"""Takes the place of transformers' processor in vLLM: a request's media goes through the family's preparer."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image
from transformers import BatchFeature
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems
from vllm.multimodal.media import MediaWithBytes
from vllm.multimodal.parse import MultiModalDataItems, MultiModalDataParser, ProcessorBatchItems
from vllm.multimodal.processing import (
    BaseDummyInputsBuilder,
    BaseMultiModalProcessor,
    BaseProcessingInfo,
    InputProcessingContext,
    PromptReplacement,
    PromptUpdateDetails,
)
from vllm.multimodal.video import VIDEO_LOADER_REGISTRY, VideoLoader
from vllm.transformers_utils.chat_templates import registry as chat_templates
from vllm.transformers_utils.repo_utils import get_non_weight_snapshot_path

from swift_ext import limits, media
from swift_ext.errors import RowError, SetupError
from swift_ext.families.spec import Preparer, VideoInput
from swift_ext.settings import Settings
from swift_ext.vllm.chat_template import chat_template, trained_system
from swift_ext.vllm.prepared import Prepared, placeholders
from swift_ext.vllm.registration import UNDECODED
from swift_ext.vllm.support import family_for

KINDS = ("image", "video")
FIELDS = ("pixels", "grids", "ids", "positions")
"""The tensors of a `Prepared`. vLLM knows each under its kind's name, as in `image_pixels`."""

Item = Prepared | VideoInput | None
"""Media that swift-ext has prepared, or that is yet to be. None stands for media that vLLM has in its cache."""


@VIDEO_LOADER_REGISTRY.register(UNDECODED)
class UndecodedVideo(VideoLoader):
    """Decodes nothing. vLLM passes the file's bytes on beside the frames."""

    @classmethod
    def load_bytes(cls, data: bytes, **_: object) -> tuple[np.ndarray, dict[str, object]]:
        return np.zeros((1, 1, 1, 3), dtype=np.uint8), {"video_backend": UNDECODED}


class Items(ProcessorBatchItems):
    """A request's images, or its clips."""

    def get_item_for_hash(self, index: int) -> str:
        item = self.data[index]
        if isinstance(item, Prepared):
            return item.key
        return f"frames {list(map(media.digest, item))}" if isinstance(item, tuple) else item and media.digest(item)


class Parser(MultiModalDataParser):
    """Keeps each file as it was sent, for the decoders that training used."""

    def _get_subparsers(self) -> Mapping[str, Callable[[object], Items]]:
        return {kind: partial(self._items, kind) for kind in KINDS}

    def _items(self, kind: str, data: object) -> Items:
        is_frames = kind == "video" and isinstance(data, list) and data and isinstance(data[0], Image.Image)
        given = data if isinstance(data, list) and not is_frames else [data]
        return Items([_item(kind, each) for each in given], kind)


def _item(kind: str, given: object) -> Item:
    """A clip is a file, or frames. Frames may come in a pair with vLLM's metadata, and be sent as JPEG files."""
    if given is None or isinstance(given, Prepared):
        return given
    if kind == "image":
        return _source(given)
    if isinstance(given, MediaWithBytes) and isinstance(given.media, tuple):
        given = given.media if given.media[1].get("video_backend") == "jpeg_sequence" else given
    if isinstance(given, tuple) and isinstance(given[-1], dict):
        given = given[0]
    return tuple(map(_source, given)) if isinstance(given, list | tuple | np.ndarray) else _source(given)


def _source(given: object) -> media.Source:
    if isinstance(given, MediaWithBytes):
        return media.resolve(given.original_bytes)
    if isinstance(given, media.Source | bytes | Image.Image | np.ndarray):
        return media.resolve(Image.fromarray(given) if isinstance(given, np.ndarray) else given)
    detail = f"swift_ext's plugin takes no {type(given).__name__} as media."
    raise RowError("bad_media_value", detail, "Give a file's bytes, a PIL image or a uint8 array.")


class Info(BaseProcessingInfo):
    """What vLLM asks about a checkpoint's media."""

    def __init__(self, ctx: InputProcessingContext) -> None:
        super().__init__(ctx)
        config, model = ctx.model_config, ctx.model_config.model
        self.folder = Path(get_non_weight_snapshot_path(model, config.revision, token=config.hf_token))
        self.family = family_for(config.hf_config.model_type)
        # vLLM would take the tokenizer's template, which is for text alone or differs from training.
        chat_templates._MODEL_TYPE_TO_CHAT_TEMPLATE_FALLBACK[config.hf_config.model_type] = self._chat_template_file
        chat_templates._MODEL_TYPES_OVERRIDING_TOKENIZER_CHAT_TEMPLATE.add(config.hf_config.model_type)

    @cached_property
    def preparer(self) -> Preparer:
        """Its limits are those of `--mm-processor-kwargs`, else of the variables, else those saved in training."""
        preparer = self.family.preparer(self.folder, self.get_hf_config(), self.get_tokenizer())
        given, known = (
            self.ctx.get_mm_config().mm_processor_kwargs or {},
            [*preparer.defaults.in_force(), "llama_cpp_layout"],
        )
        if unknown := set(given) - set(known):
            raise SetupError(f"--mm-processor-kwargs takes {', '.join(known)}, but not {', '.join(sorted(unknown))}.")
        chosen = {**preparer.chosen_limits(Settings.read(), None), **given}
        return preparer.with_limits(limits.resolve_limits(preparer.defaults, limits.read_saved(self.folder), chosen))

    @cached_property
    def placeholders(self) -> dict[str, list[int]]:
        return placeholders(self.preparer)

    def placeholder_text(self, kind: str) -> str:
        return "".join(self.get_tokenizer().convert_ids_to_tokens(self.placeholders[kind]))

    def _chat_template_file(self, tokenizer_name: str) -> Path:
        texts = {kind: self.placeholder_text(kind) for kind in self.placeholders}
        return _as_file(chat_template(self.family, trained_system(self.family, self.folder), texts))[1]

    def get_data_parser(self) -> Parser:
        return Parser()

    def get_video_frame_limits(self) -> dict[str, int]:
        return {}

    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return dict.fromkeys(self.placeholders)

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Mapping[str, int]) -> Mapping[str, int]:
        """Bounds under the limits in force. vLLM sizes its cache of features so that the largest item fits."""
        in_force, smallest = self.preparer.limits, self.preparer.dummy()
        area = math.prod(smallest.sizes[0])
        # Each side is rounded to whole tokens, and a tiled image has a thumbnail on top.
        image = smallest.tokens * max(math.ceil(in_force.max_pixels / area), in_force.max_num + 1)
        frame = max(image, math.ceil(in_force.video_max_pixels / area)) if in_force.max_pixels else smallest.tokens
        bounds = {"image": image, "video": frame * in_force.fps_max_frames}
        return {kind: min(bounds[kind], seq_len) for kind in self.placeholders}


@cache
def _as_file(template: str) -> tuple[TemporaryDirectory[str], Path]:
    """vLLM takes a template only as a file. The cache keeps its folder alive."""
    folder = TemporaryDirectory(prefix="swift_ext-")
    path = Path(folder.name, "chat_template.jinja")
    path.write_text(template)
    return folder, path


class DummyInputs(BaseDummyInputsBuilder):
    """The largest media, from which vLLM learns how much memory to leave for the tower."""

    info: Info

    def get_dummy_text(self, mm_counts: Mapping[str, int]) -> str:
        return "".join(self.info.placeholder_text(kind) * count for kind, count in mm_counts.items())

    def get_dummy_mm_data(self, seq_len: int, mm_counts: Mapping[str, int], mm_options: object) -> dict[str, object]:
        bounds = self.info.get_mm_max_tokens_per_item(self.info.ctx.model_config.max_model_len, mm_counts)
        return {
            kind: [self._blank(min(bounds["image"], bounds[kind]), bounds[kind])] * n for kind, n in mm_counts.items()
        }

    def _blank(self, image_tokens: int, tokens: int) -> Prepared:
        """About `tokens` tokens: copies of the largest image, or of one tile."""
        preparer = self.info.preparer
        plan = preparer.dummy()
        if preparer.limits.max_pixels:
            side = plan.sizes[0][0] * math.isqrt(tokens // math.ceil(tokens / image_tokens))
            plan = preparer.plan_image(media.resolve(Image.new("RGB", (side, side))))
        one, copies = Prepared.of(plan, preparer), max(1, tokens // plan.tokens)
        ids = torch.full((plan.tokens * copies,), preparer.pad_ids[0])
        positions = torch.arange(len(ids) + 1).repeat(len(one.positions), 1)
        return Prepared(
            f"blank {tokens}", torch.cat([one.pixels] * copies), one.grids.repeat(copies, 1), ids, positions
        )


class Processor(BaseMultiModalProcessor):
    """Prepares each image and clip by itself, so that vLLM can cache it, and puts its span into the prompt."""

    info: Info

    def _call_hf_processor(
        self, hf_data: Mapping[str, Sequence[Item]], hf_kwargs: Mapping[str, object]
    ) -> BatchFeature:
        if hf_kwargs:
            detail = f"The request sets mm_processor_kwargs {sorted(hf_kwargs)}, but media is prepared as in training."
            raise RowError("malformed_row", detail, "Leave them out, or give limits to the server when it starts.")
        tensors = {}
        for kind in KINDS:
            prepared = [self._prepare(kind, item) for item in hf_data.get(f"{kind}s", ())]
            tensors.update({f"{kind}_{name}": [getattr(each, name) for each in prepared] for name in FIELDS})
        return BatchFeature(tensors)

    def _prepare(self, kind: str, item: Item) -> Prepared:
        if isinstance(item, Prepared):
            return item
        preparer = self.info.preparer
        return Prepared.of(getattr(preparer, f"plan_{kind}")(item), preparer)

    def _get_mm_fields_config(
        self, hf_inputs: BatchFeature, hf_processor_mm_kwargs: Mapping[str, object]
    ) -> Mapping[str, MultiModalFieldConfig]:
        return {
            f"{kind}_{name}": MultiModalFieldConfig.batched(kind, keep_on_cpu=name != "pixels")
            for kind in KINDS
            for name in FIELDS
        }

    def _get_prompt_updates(
        self,
        mm_items: MultiModalDataItems,
        hf_processor_mm_kwargs: Mapping[str, object],
        out_mm_kwargs: MultiModalKwargsItems,
    ) -> list[PromptReplacement]:
        def span(kind: str, index: int) -> PromptUpdateDetails:
            ids = out_mm_kwargs[kind][index][f"{kind}_ids"].data.tolist()
            return PromptUpdateDetails.select_token_ids(ids, list(self.info.preparer.pad_ids))

        return [PromptReplacement(kind, ids, partial(span, kind)) for kind, ids in self.info.placeholders.items()]
