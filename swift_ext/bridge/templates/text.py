"""The part of every template that writes a conversation as text, in the family's chat format."""

from __future__ import annotations

import copy
from typing import Any

from swift.template import StdTemplateInputs
from swift.template.utils import get_last_user_round

from swift_ext.bridge.templates.base import FamilyTemplate


class TextTemplate(FamilyTemplate):
    """Writes turns, reasoning, tool calls and boxes as the model reads them."""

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


def _spaced(turn: str) -> str:
    return turn if turn.startswith("<image>") else f" {turn}"
