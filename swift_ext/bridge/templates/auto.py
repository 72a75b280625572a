"""The template of `auto_ext`: rows are read as for every family, and written by the checkpoint's chat template."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from datasets import Dataset
from torch import nn
from transformers import PreTrainedTokenizerBase

from swift_ext.bridge.templates.base import FamilyTemplate
from swift_ext.bridge.templates.chat import ChatTemplate
from swift_ext.bridge.templates.sequences import PlannedInputs
from swift_ext.data import rules
from swift_ext.errors import RowError
from swift_ext.families.auto.chat import IMAGE, Turn
from swift_ext.families.auto.prepare import AutoPreparer
from swift_ext.families.spec import ChatFormat
from swift_ext.geometry.plan import RowPlan
from swift_ext.runner.collate import Batch

MODEL_INPUTS = ("media", "layout", "targets", "scoring")
"""ms-swift itself passes on the ids, the labels and the masks."""


class AutoTemplate(ChatTemplate):
    """Plans a conversation through `AutoPreparer`, in place of a format in ms-swift's notation."""

    preparer: AutoPreparer

    def init_processor(self, processor: PreTrainedTokenizerBase | None) -> None:
        if processor is None or self._processor_inited:
            return
        self.chat_format = ChatFormat()
        info = processor.model_info
        self.template_meta.suffix = [AutoPreparer(Path(info.model_dir), info.config, processor).writer.closing]
        FamilyTemplate.init_processor(self, processor)

    @property
    def reply_opening(self) -> str:
        return self.preparer.writer.opening

    def splits_turns(self, rows: Dataset) -> bool:
        return False

    def _preprocess_tools(self, inputs: PlannedInputs) -> None:
        if inputs.tools or any(message["role"].startswith("tool") for message in inputs.messages):
            remedy = "Write the calls into the replies as text, or use a model type that is made for this model."
            raise RowError("malformed_row", "auto_ext takes no tools, tool calls or tool responses.", remedy)

    def _sequences(self, inputs: PlannedInputs) -> Iterator[RowPlan]:
        options = {name: value for name, value in inputs.chat_template_kwargs.items() if value is not None}
        for name in options:
            if name not in self.preparer.writer.source:
                detail = f"chat_template_kwargs has {name}, which the checkpoint's chat template does not read."
                raise RowError("unused_option", detail, "Remove it.")
        yield self.preparer.plan_row(self._turns(inputs), inputs.media_plans["image"], self.is_training, options)

    def _turns(self, inputs: PlannedInputs) -> list[Turn]:
        messages = [message for message in inputs.messages if message["content"] is not None]
        last_question = max((place for place, each in enumerate(messages) if each["role"] == "user"), default=0)
        turns = []
        for place, message in enumerate(messages):
            role, content = message["role"], message["content"]
            if (
                role not in ("user", "assistant")
                or not isinstance(content, str)
                or message.get("loss_scale") is not None
            ):
                detail = "auto_ext takes a system prompt, then user and assistant messages of text with no loss_scale."
                raise RowError("malformed_row", detail, "Rewrite the row so.")
            taught = message.get("loss")
            if taught is None:
                taught = self.loss_scale.base_strategy == "default" or place >= last_question
            turns.append(Turn(role, _with_images(content), bool(taught) and role == "assistant"))
        if turns[0].role == "assistant":
            # A caption has no question, and its images make one.
            caption = turns[0]
            turns[:1] = (
                Turn("user", IMAGE * caption.text.count(IMAGE)),
                replace(caption, text=caption.text.replace(IMAGE, "")),
            )
        if not self.is_training and turns[-1] == Turn("assistant", ""):
            turns.pop()
        system = self.template_meta.default_system if inputs.system is None else inputs.system
        return [Turn("system", _with_images(system)), *turns] if system else turns

    def decode_generate_ids(self, generate_ids: list[int], **keywords: Any) -> str:
        """The reply as it stands in a dataset: without what the chat template puts around it."""
        reply, writer = super().decode_generate_ids(generate_ids, **keywords), self.preparer.writer
        inputs = keywords.get("template_inputs")
        continued = inputs is not None and inputs.messages[-1]["role"] == "assistant" and inputs.messages[-1]["content"]
        if keywords.get("first_token", True) and not continued:
            reply = reply.removeprefix(writer.opening)
        if keywords.get("is_finished", True):
            reply = reply.removesuffix(writer.closing.removesuffix(writer.closing.lstrip()))
        return reply

    def _post_encode(self, model: nn.Module, inputs: Batch) -> Batch:
        """The model's own `forward` runs the tower."""
        return {name: inputs[name] for name in MODEL_INPUTS if name in inputs}


def _with_images(text: str) -> str:
    return rules.reveal(text.replace("<image>", IMAGE))
