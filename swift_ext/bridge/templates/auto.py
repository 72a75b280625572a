"""The template of `auto_ext`: rows are read as for every family, and written by the checkpoint's chat template."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from datasets import Dataset
from torch import nn
from transformers import PreTrainedTokenizerBase

from swift_ext.bridge.templates.base import FamilyTemplate
from swift_ext.bridge.templates.chat import ChatTemplate
from swift_ext.bridge.templates.sequences import PlannedInputs
from swift_ext.data import rules
from swift_ext.data.options import CLIP_OPTIONS
from swift_ext.errors import RowError
from swift_ext.families.auto.chat import ANY_MARK, MARKS, Turn
from swift_ext.families.auto.prepare import AutoPreparer
from swift_ext.families.spec import ChatFormat
from swift_ext.geometry.plan import RowPlan
from swift_ext.json_files import JsonObject
from swift_ext.modeling.any_model.verdict import Verdict
from swift_ext.nesting import parse_nested
from swift_ext.runner.collate import Batch

MODEL_INPUTS = ("media", "layout", "targets", "scoring")
"""ms-swift itself passes on the ids, the labels and the masks."""
ROLES = ("user", "assistant", "tool_call", "tool")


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

    @cached_property
    def _verdict(self) -> Verdict:
        return self.model_meta.prove()

    def splits_turns(self, rows: Dataset) -> bool:
        return False

    def _preprocess_tools(self, inputs: PlannedInputs) -> None:
        """ms-swift needs an agent template to read the tools into OpenAI's layout. Any will do, as it writes none."""
        if inputs.tools:
            reader = copy.copy(self)
            reader._agent_template = "hermes"
            ChatTemplate._preprocess_tools(reader, inputs)

    def _sequences(self, inputs: PlannedInputs) -> Iterator[RowPlan]:
        given = inputs.chat_template_kwargs.items()
        options = {name: value for name, value in given if value is not None and name not in CLIP_OPTIONS}
        for name in options:
            if name not in self.preparer.writer.source:
                detail = f"chat_template_kwargs has {name}, which the checkpoint's chat template does not read."
                raise RowError("unused_option", detail, "Remove it.")
        if inputs.tools:
            if "tools" not in self.preparer.writer.source:
                remedy = "Describe them in the system prompt, and write the calls into the replies as text."
                raise RowError("malformed_row", "The checkpoint's chat template takes no tools.", remedy)
            options["tools"] = inputs.tools
        images, videos = inputs.media_plans["image"], inputs.media_plans["video"]
        if videos and (fault := self._verdict.refusal_of_video(with_images=bool(images))):
            detail = f"auto_ext cannot give this model the row's video: {fault}."
            raise RowError("unsupported_media", detail, "Give some of its frames as images.")
        yield self.preparer.plan_row(self._turns(inputs), [*images, *videos], self.is_training, options)

    def _turns(self, inputs: PlannedInputs) -> list[Turn]:
        messages = [message for message in inputs.messages if message["content"] is not None]
        last_question = max((place for place, each in enumerate(messages) if each["role"] == "user"), default=0)
        turns: list[Turn] = []
        for place, message in enumerate(messages):
            role, content = message["role"], message["content"]
            if role not in ROLES or not isinstance(content, str) or message.get("loss_scale") is not None:
                detail = "auto_ext takes a system prompt, then user, assistant and tool messages with no loss_scale."
                raise RowError("malformed_row", detail, "Rewrite the row so.")
            taught = message.get("loss")
            if taught is None:
                taught = self.loss_scale.base_strategy == "default" or place >= last_question
            if role != "tool_call":
                turns.append(Turn(role, _with_marks(content), bool(taught) and role == "assistant"))
                continue
            if not turns or turns[-1].role != "assistant":
                turns.append(Turn("assistant", "", bool(taught)))
            turns[-1] = replace(turns[-1], calls=(*turns[-1].calls, _call_in(content)))
        if turns[0].role == "assistant":
            # A caption has no question, and its media make one.
            caption = turns[0]
            question = Turn("user", "".join(ANY_MARK.findall(caption.text)))
            turns[:1] = question, replace(caption, text=ANY_MARK.sub("", caption.text))
        if not self.is_training and turns[-1] == Turn("assistant", ""):
            turns.pop()
        system = self.template_meta.default_system if inputs.system is None else inputs.system
        return [Turn("system", _with_marks(system)), *turns] if system else turns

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


def _with_marks(text: str) -> str:
    for kind, mark in MARKS.items():
        text = text.replace(f"<{kind}>", mark)
    return rules.reveal(text)


def _call_in(text: str) -> JsonObject:
    """The name and the arguments that a `tool_call` message holds."""
    try:
        call = parse_nested(json.loads, rules.reveal(text))
        name, arguments = call["name"], call.get("arguments") or {}
        if isinstance(arguments, str):
            arguments = parse_nested(json.loads, arguments)
    except (ValueError, KeyError, TypeError):
        name = arguments = None
    if not isinstance(name, str) or not isinstance(arguments, dict):
        remedy = 'Write it as JSON: {"name": "f", "arguments": {"x": 1}}.'
        raise RowError("malformed_row", f"A tool call has no name and arguments: {text[:60]!r}.", remedy)
    return {"name": name, "arguments": arguments}
