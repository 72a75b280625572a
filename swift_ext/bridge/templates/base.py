"""The part of every template that concerns the model: its family, media limits, batches and forward pass."""

from __future__ import annotations

import copy
import inspect
import logging
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from swift.template import StdTemplateInputs, Template, TemplateMeta
from swift.template.utils import get_last_user_round
from torch import nn
from transformers import PreTrainedTokenizerBase

from swift_ext import limits
from swift_ext.bridge import saving
from swift_ext.bridge.patches import family_of
from swift_ext.bridge.templates.encoded import Encoded, row_plan
from swift_ext.data import collate
from swift_ext.errors import SetupError
from swift_ext.families.registry import FAMILIES
from swift_ext.families.spec import Family, Preparer
from swift_ext.settings import Settings

logger = logging.getLogger("swift_ext")

MEDIA_KEYS = ("media", "pixel_values", "tower_features")


class FamilyTemplate(Template):
    """Binds a template to one checkpoint. `MediaTemplate` adds how a row is encoded."""

    support_padding_free = True
    family: Family
    preparer: Preparer
    settings: Settings

    def __init__(
        self,
        processor: PreTrainedTokenizerBase | None,
        template_meta: TemplateMeta,
        *arguments: object,
        **keywords: object,
    ) -> None:
        self.norm_bbox = FAMILIES[template_meta.template_type].norm_bbox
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
        self.family, self.settings = family, Settings.read()
        self.placeholder_tokens: list[int] = []
        super().init_processor(processor)
        self.preparer = family.preparer(Path(self.model_info.model_dir), self.config, self.tokenizer)
        self.placeholder_tokens += self.preparer.pad_ids
        self.box_format = family.box_format(self.settings)
        self.buckets = self.settings.vision_buckets(self.preparer.auto_buckets)
        self.restore_limits(self.model_info.model_dir)

    def restore_limits(self, folder: str | os.PathLike[str]) -> None:
        """Take the limits that `folder` was trained with, wherever the user sets no others."""
        saved = limits.read_saved(folder) or limits.read_saved(self.model_info.model_dir)
        chosen = self.preparer.chosen_limits(self.settings, self.max_pixels)
        self.preparer = self.preparer.with_limits(limits.resolve_limits(self.preparer.defaults, saved, chosen))
        notes = saving.export_notes(self.processor)
        if notes.preparer is None or notes.preparer.limits != self.preparer.limits:
            logger.info("Media limits in force: %s (for %s)", self.preparer.limits, folder)
        notes.preparer = self.preparer
        saving.restore_root(self, folder)

    def _swift_prepare_inputs(self, inputs: StdTemplateInputs) -> None:
        if self.family.trims_turns:
            inputs.system = inputs.system and inputs.system.strip()
            for message in inputs.messages:
                if isinstance(message["content"], str):
                    message["content"] = message["content"].strip()
                    if self.family.tidy_reply and message["role"] == "assistant":
                        message["content"] = self.family.tidy_reply(message["content"])
        super()._swift_prepare_inputs(inputs)
        if self._spaces_turns:
            for message in inputs.messages:
                content = message["content"]
                if isinstance(content, str):
                    message["content"] = _spaced(content)
                elif (
                    message["role"] == "assistant"
                    and isinstance(content, list)
                    and content
                    and isinstance(content[0], str)
                ):
                    # ms-swift keeps the parts of a reply, such as its text and a tool call, as a list.
                    content[0] = _spaced(content[0])

    def _is_add_non_thinking_round(self, messages: list[dict[str, object]], i: int, start_idx: int) -> bool:
        """Earlier turns get no empty reasoning block, since a served prompt has none. `--preserve_thinking` adds it."""
        if not self.preserve_thinking:
            start_idx = get_last_user_round(messages, include_tool=False)
        return bool(super()._is_add_non_thinking_round(messages, i, start_idx))

    def _remove_history_thinking(self, inputs: StdTemplateInputs) -> None:
        """A thinking model's chat template keeps all reasoning since the user last spoke, across tool calls."""
        if self.template_meta.is_thinking:
            inputs = copy.copy(inputs)
            inputs.messages = inputs.messages[: get_last_user_round(inputs.messages, include_tool=False) + 1]
        super()._remove_history_thinking(inputs)

    def replace_ref(self, ref: str, index: int, inputs: StdTemplateInputs) -> list[str]:
        return [self.box_format.ref.format(name=ref)]

    def replace_bbox(self, bbox: list[int], index: int, inputs: StdTemplateInputs) -> list[str]:
        return [self.box_format.box.format(points=self._get_bbox_str(bbox), numbers=", ".join(map(str, bbox)))]

    @property
    def _spaces_turns(self) -> bool:
        return self.family.spaces_turns and self.use_chat_template and self.template_backend == "swift"

    def _get_system(self, inputs: StdTemplateInputs) -> str | None:
        system: str | None = super()._get_system(inputs)
        if system and inputs.tools and self.family.trims_tools:
            system = system.removeprefix("\n\n")
        return _spaced(system) if system and self._spaces_turns else system

    def decode_generate_ids(self, generate_ids: list[int], **keywords: Any) -> str:
        """The reply as it stands in a dataset: without the space that the chat format puts before it."""
        reply: str = super().decode_generate_ids(generate_ids, **keywords)
        inputs = keywords.get("template_inputs")
        continued = inputs is not None and inputs.messages[-1]["role"] == "assistant" and inputs.messages[-1]["content"]
        opens_turn = keywords.get("first_token", True) and not continued
        return reply.removeprefix(" ") if opens_turn and self._spaces_turns else reply

    def _data_collator(self, batch: list[Encoded], *, padding_to: int | None = None) -> dict[str, Any]:
        if self.use_megatron:
            raise SetupError(f"Megatron is not supported for {self.family.name}. Use --deepspeed zero3.")
        rows = [collate.LoadedRow(row_plan(each), each.get("loaded") or (), each.get("shared") or 0) for each in batch]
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

    def _post_encode(self, model: nn.Module, inputs: dict[str, Any]) -> dict[str, Any]:
        """In training, run the vision stage. In generation `forward` does, once the request's adapter is on."""
        base = self.get_base_model(model)
        accepted = _parameters(type(base).forward)
        kept = {name: value for name, value in inputs.items() if name in accepted}
        if not self.is_training or "media" not in kept:
            return kept
        given = [kept.pop(name, None) for name in MEDIA_KEYS]
        embeds, decoder_inputs = base.embed(kept["input_ids"], *given, all_ranks_calling=True)
        return {**kept, "inputs_embeds": embeds, "decoder_inputs": decoder_inputs}


def _spaced(turn: str) -> str:
    return turn if turn.startswith("<image>") else f" {turn}"


@cache
def _parameters(forward: Callable[..., object]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)
