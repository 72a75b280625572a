"""The part of every template that concerns the model: its family, media limits, batches and forward pass."""

from __future__ import annotations

import copy
import inspect
import logging
import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import TypeVar

from swift.template import Template, TemplateMeta
from torch import nn
from transformers import PreTrainedTokenizerBase

from swift_ext import limits, saving
from swift_ext.bridge.patches import family_of
from swift_ext.bridge.templates.encoded import Encoded, loaded_row
from swift_ext.errors import SetupError
from swift_ext.families.registry import MODEL_TYPES
from swift_ext.families.spec import Family, Preparer
from swift_ext.runner.collate import Batch, LoadedRow, Way, collate, unshared
from swift_ext.settings import Settings

logger = logging.getLogger("swift_ext")

MEDIA_KEYS = ("media", "pixel_values", "tower_features")

T = TypeVar("T", bound="FamilyTemplate")


class FamilyTemplate(Template):
    """Binds a template to one checkpoint. `MediaTemplate` adds how a row is encoded."""

    support_padding_free = True
    family: Family
    preparer: Preparer
    settings: Settings
    fastest_way: Way = "shared"
    """The self-check lowers this where a faster way to lay out a batch gives wrong results."""

    def __init__(
        self,
        processor: PreTrainedTokenizerBase | None,
        template_meta: TemplateMeta,
        *arguments: object,
        settings: Settings | None = None,
        checkpoint: str | None = None,
        **keywords: object,
    ) -> None:
        """`checkpoint` is the folder whose training it follows, where that is not the model's own."""
        self.settings = settings or Settings.current()
        self.checkpoint = checkpoint
        self.norm_bbox = MODEL_TYPES[template_meta.template_type].norm_bbox
        super().__init__(processor, template_meta, *arguments, **keywords)

    def init_processor(self, processor: PreTrainedTokenizerBase | None) -> None:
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
        self._follow_training(self.checkpoint or self.model_info.model_dir)

    def for_checkpoint(self: T, folder: str | os.PathLike[str]) -> T:
        """A new template, as this one would be had it been built for the adapter or checkpoint in `folder`."""
        template = copy.copy(self)
        template.checkpoint = os.fspath(folder)
        template._follow_training(template.checkpoint)
        return template

    def for_inference(self: T) -> T:
        """A new template that writes prompts, where this one may write training rows."""
        template = copy.copy(self)
        template.set_mode("transformers")
        template.padding_free = template.packing = False
        return template

    def _follow_training(self, folder: str) -> None:
        """The last step of building: take what `folder` or else its model remembers, where the user sets nothing."""
        model_dir = self.model_info.model_dir
        saved = limits.read_saved(folder) or limits.read_saved(model_dir)
        chosen = self.preparer.chosen_limits(self.settings, self.max_pixels)
        if chosen.get("llama_cpp_layout") and not self.preparer.has_llama_cpp_layout:
            raise SetupError(f"LLAMA_CPP_LAYOUT is for SmolVLM, and would do nothing for {self.family.name}. Unset it.")
        self.preparer = self.preparer.with_limits(limits.resolve_limits(self.preparer.defaults, saved, chosen))

        root = self.settings.media_root
        if not root and (root := limits.read_saved_root(folder) or limits.read_saved_root(model_dir)):
            logger.info("ROOT_IMAGE_DIR is %s, as in training.", root)
        self.root_image_dir = root

        notes = saving.export_notes(self.processor)
        if notes.preparer is None or notes.preparer.limits != self.preparer.limits:
            logger.info("Media limits in force: %s (for %s)", self.preparer.limits, folder)
        notes.preparer = self.preparer
        notes.root = root and os.path.abspath(os.path.expanduser(root))

    @property
    def pad_id(self) -> int:
        return int(self.tokenizer.pad_token_id)

    def lay_out(self, rows: Sequence[LoadedRow], packed: bool, pad_left: bool = False, pad_to: int = 0) -> Batch:
        """The rows as one batch, shared and `packed` as far as `fastest_way` allows."""
        rows = rows if self.fastest_way == "shared" else unshared(rows)
        packed = packed and self.fastest_way != "padded"
        return collate(rows, self.preparer, self.pad_id, packed=packed, pad_left=pad_left, pad_to=pad_to)

    def _data_collator(self, batch: list[Encoded], *, padding_to: int | None = None) -> Batch:
        if self.use_megatron:
            raise SetupError(f"Megatron is not supported for {self.family.name}. Use --deepspeed zero3.")
        collated = self.lay_out(
            list(map(loaded_row, batch)),
            packed=bool(self.padding_free) and self.is_training,
            pad_left=self.padding_side == "left" or not self.is_training,
            pad_to=padding_to or 0,
        )
        channels = [each.get("channel") for each in batch]
        return {**collated, "channel": channels} if any(channels) else collated

    def _post_encode(self, model: nn.Module, inputs: Batch) -> Batch:
        """In training, run the vision stage. In generation `forward` does, once the request's adapter is on."""
        base = self.get_base_model(model)
        accepted = _parameters(type(base).forward)
        kept = {name: value for name, value in inputs.items() if name in accepted}
        if not self.is_training or "media" not in kept:
            return kept
        given = [kept.pop(name, None) for name in MEDIA_KEYS]
        embeds, decoder_inputs = base.embed(kept["input_ids"], *given, all_ranks_calling=True)
        return {**kept, "inputs_embeds": embeds, "decoder_inputs": decoder_inputs}


@cache
def _parameters(forward: Callable[..., object]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)
