"""The part of every template that writes a conversation as text, in the checkpoint's chat format."""

from __future__ import annotations

import copy
import logging
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from datasets import Dataset, IterableDataset
from swift.template import StdTemplateInputs, TemplateMeta
from transformers import PreTrainedTokenizerBase

from swift_ext import saving
from swift_ext.bridge.templates.base import FamilyTemplate
from swift_ext.data import chat_templates
from swift_ext.data.records import Message, Record
from swift_ext.data.reply_style import ReplyStyle
from swift_ext.data.thinking import rows_reason
from swift_ext.data.turns import TurnWriter, turns_of
from swift_ext.errors import SetupError
from swift_ext.families.registry import FAMILIES
from swift_ext.families.spec import ChatFormat, Family

logger = logging.getLogger("swift_ext")

T = TypeVar("T", bound="TextTemplate")


class TextTemplate(FamilyTemplate):
    """Writes turns, reasoning, tool calls and boxes as the model reads them."""

    chat_format: ChatFormat
    asked_style: ReplyStyle
    """What the user's flags and variables say."""
    style: ReplyStyle
    """The same, and what the checkpoint remembers where they say nothing."""
    tool_difference = ""
    """Where the checkpoint's chat template writes tools otherwise than we would."""

    def __init__(
        self,
        processor: PreTrainedTokenizerBase | None,
        template_meta: TemplateMeta,
        default_system: str | None = None,
        *arguments: object,
        **keywords: Any,
    ) -> None:
        self._has_own_system = default_system is not None
        self.asked_style = ReplyStyle(keywords.get("enable_thinking"), keywords.get("preserve_thinking"))
        super().__init__(processor, template_meta, default_system, *arguments, **keywords)

    def init_processor(self, processor: PreTrainedTokenizerBase | None) -> None:
        if processor is None or self._processor_inited:
            return
        family, folder = FAMILIES[self.template_meta.template_type], Path(processor.model_info.model_dir)
        self.chat_format = family.chat_format
        if self.use_chat_template:
            self.chat_format = chat_templates.chat_format_of(family, folder)
            for name, value in thinking_fields(self.chat_format).items():
                setattr(self.template_meta, name, value)
            if not self._has_own_system:
                self.template_meta.default_system = chat_templates.default_system(family, self.chat_format)
        super().init_processor(processor)
        published = chat_templates.PublishedTemplate.of(folder, self.tokenizer.special_tokens_map)
        if published and self._writes_chat and family.task == "causal_lm":
            self._compare_with(published)

    def _follow_training(self, folder: str) -> None:
        super()._follow_training(folder)
        formats = self.family.box_formats
        boxes = self.settings.text("QWENVL_BBOX_FORMAT") if len(formats) > 1 else None
        asked = self.asked_style.or_else(ReplyStyle(box_format=boxes or None))
        style = asked.or_else(ReplyStyle.saved(folder)).or_else(ReplyStyle.saved(self.model_info.model_dir))
        if style.box_format not in (None, *formats):
            raise SetupError(f"QWENVL_BBOX_FORMAT must be {' or '.join(formats)}, but is {style.box_format!r}.")
        if remembered := style.chosen().items() - asked.chosen().items():
            logger.info("As in training: %s.", ", ".join(f"{name} is {value}" for name, value in sorted(remembered)))
        self._take_style(style)

    def _take_style(self, style: ReplyStyle) -> None:
        self.style = style
        self.box_format = self.family.box_formats[style.box_format or next(iter(self.family.box_formats))]
        self.preserve_thinking = style.preserve_thinking
        self.enable_thinking = style.enable_thinking
        if style.enable_thinking is None:
            self.enable_thinking = self.chat_format.reasons_by_default
        notes = saving.export_notes(self.processor)
        notes.style, notes.chat_format = style, self.chat_format
        if self.use_chat_template and self.family.task == "causal_lm":
            notes.system = self.template_meta.default_system

    def for_rows(self: T, rows: Dataset | IterableDataset, resumes: bool = False) -> T:
        """A template that reasons if these training rows do, unless a flag or the run that it `resumes` has decided."""
        decided = self.style.enable_thinking if resumes else self.asked_style.enable_thinking
        if decided is not None or not self.chat_format.has_switch or not self._writes_chat:
            return self
        template = copy.copy(self)
        template.asked_style = ReplyStyle(rows_reason(rows)).or_else(self.asked_style)
        template._take_style(template.asked_style.or_else(self.style))
        return template

    def for_packs(self: T) -> T:
        """A new template that collates packs, which the sequences of a row's turns are even without `--packing`."""
        template = copy.copy(self)
        template.packing = template.padding_free = True
        return template

    def _compare_with(self, published: chat_templates.PublishedTemplate) -> None:
        """Stop if plain conversations differ from the template's. If only tools do, stop at the first row with any."""
        write = partial(_sample_text, self)
        if difference := published.plain_difference(write, self.family, self.chat_format.has_switch):
            raise SetupError(_other_format(self.family, difference))
        if self._agent_template == self.family.prompt.agent_template:
            self.tool_difference = published.tool_difference(write)
        if self.tool_difference:
            logger.warning("Rows with tools will be refused. %s", self.tool_difference)

    @property
    def _writes_chat(self) -> bool:
        return bool(self.use_chat_template) and self.template_backend == "swift"

    @property
    def _spaces_turns(self) -> bool:
        return self.family.spaces_turns and self._writes_chat

    @property
    def reply_opening(self) -> str:
        return " " if self._spaces_turns else ""

    @property
    def reply_prefix(self) -> str:
        """What a prompt gives of the reply, such as an empty `<think>` block."""
        return str(self._get_response_prefix())

    @property
    def reply_closing(self) -> str:
        pieces = self.template_meta.suffix
        return "".join(piece if isinstance(piece, str) else self.tokenizer.decode(piece) for piece in pieces)

    @property
    def agent_notation(self) -> str | None:
        """The name of the agent template, which writes tool calls."""
        return self._agent_template

    def turn_writer(self, row_options: Record) -> TurnWriter:
        """What writes the replies of a row with these `chat_template_kwargs`."""
        if not self._writes_chat:
            return TurnWriter(ChatFormat())
        preserve = row_options.get("preserve_thinking")
        preserve = self.preserve_thinking if preserve is None else preserve
        own_calls = self._agent_template == self.family.prompt.agent_template
        chat_format = self.chat_format if own_calls else self.chat_format.with_other_calls()
        return TurnWriter(chat_format, preserve, self.add_non_thinking_prefix)

    def splits_turns(self, rows: Dataset) -> bool:
        """Whether the turns of any of `rows` may need sequences of their own, from their text alone."""
        columns = [name for name in ("messages", "chat_template_kwargs") if name in rows.column_names]
        if self.mode != "train" or not (self.turn_writer({}).rewrites_turns or "chat_template_kwargs" in columns):
            return False
        for row in rows.select_columns(columns):
            options = row.get("chat_template_kwargs")
            writer = self.turn_writer(options if isinstance(options, dict) else {})
            if writer.rewrites_turns and len(turns_of(row.get("messages") or ())) > 1:
                return True
        return False

    def trim(self, inputs: StdTemplateInputs) -> None:
        """Strip the space around each message, where the chat format does."""
        if self.chat_format.trims_turns:
            inputs.system = inputs.system and inputs.system.strip()
            for message in inputs.messages:
                if isinstance(message["content"], str):
                    message["content"] = message["content"].strip()

    def _swift_prepare_inputs(self, inputs: StdTemplateInputs) -> None:
        if self.tool_difference and (inputs.tools or any(each["role"].startswith("tool") for each in inputs.messages)):
            remedy = " If one of ms-swift's formats for tools is the right one, name it with --agent_template."
            raise SetupError(_other_format(self.family, self.tool_difference) + remedy)
        self.trim(inputs)
        inputs.messages = self.turn_writer(inputs.chat_template_kwargs).write(inputs.messages)
        if self._writes_chat:
            self._keep_questions_apart(inputs.messages)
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

    def _keep_questions_apart(self, messages: list[Message]) -> None:
        """ms-swift joins a user's messages in a row into one, where a chat template gives each a turn."""
        prompt = self.family.prompt
        between = "".join([*(prompt.chat_sep or ()), *prompt.prompt]).partition("{{QUERY}}")[0]
        for before, message in zip(messages, messages[1:], strict=False):
            text = message["content"]
            if before["role"] == message["role"] == "user" and isinstance(text, str):
                message["content"] = between + (_spaced(text) if self._spaces_turns else text)

    def _add_non_thinking_prefix(self, inputs: StdTemplateInputs) -> None:
        """`TurnWriter` has done it."""

    def _remove_history_thinking(self, inputs: StdTemplateInputs) -> None:
        """`TurnWriter` has done it."""

    def replace_ref(self, ref: str, index: int, inputs: StdTemplateInputs) -> list[str]:
        return [self.box_format.write_name(ref)]

    def replace_bbox(self, bbox: list[int], index: int, inputs: StdTemplateInputs) -> list[str]:
        return [self.box_format.write_box(bbox)]

    def _get_system(self, inputs: StdTemplateInputs) -> str | None:
        if inputs.system is None and self.chat_format.trims_turns and self.template_meta.default_system:
            inputs = copy.copy(inputs)
            inputs.system = self.template_meta.default_system.strip()
        system: str | None = super()._get_system(inputs)
        has_own_text = self.template_meta.default_system if inputs.system is None else inputs.system
        if system and self.family.trims_tools and not has_own_text:
            system = system.removeprefix("\n\n")
        return _spaced(system) if system and self._spaces_turns else system

    def decode_generate_ids(self, generate_ids: list[int], **keywords: Any) -> str:
        """The reply as it stands in a dataset: without the space that the chat format puts before it."""
        reply: str = super().decode_generate_ids(generate_ids, **keywords)
        inputs = keywords.get("template_inputs")
        continued = inputs is not None and inputs.messages[-1]["role"] == "assistant" and inputs.messages[-1]["content"]
        opens_turn = keywords.get("first_token", True) and not continued
        return reply.removeprefix(" ") if opens_turn and self._spaces_turns else reply


def thinking_fields(chat_format: ChatFormat) -> dict[str, object]:
    """What ms-swift's `TemplateMeta` must say about a format's reasoning."""
    return {
        "is_thinking": chat_format.thinks,
        "thinking_prefix": chat_format.thinking_prefix,
        "non_thinking_prefix": "<think>\n\n</think>\n\n" if chat_format.thinks else "",
    }


def _sample_text(
    built: TextTemplate, messages: list[Message], tools: list[Record] | None, enable_thinking: bool | None
) -> str:
    """A conversation as `built` would write it if no flag had been given."""
    template = copy.copy(built)
    template.template_meta = copy.copy(built.template_meta)
    template.template_meta.default_system = built.chat_format.server_system
    template.response_prefix = template.preserve_thinking = None
    template.enable_thinking = built.chat_format.reasons_by_default if enable_thinking is None else enable_thinking
    template.add_non_thinking_prefix, template._loss_scale, template._agent_template_cache = True, "default", {}
    template.mode = "train" if messages[-1]["role"] == "assistant" else "transformers"
    inputs = StdTemplateInputs.from_dict({"messages": messages, "tools": tools})
    template._preprocess_tools(inputs)
    template._swift_prepare_inputs(inputs)
    return "".join(template._swift_encode(inputs)[0])


def _other_format(family: Family, difference: str) -> str:
    others = f", or leave out --model_type to use ms-swift's own {family.builtin_type}" if family.builtin_type else ""
    return (
        f"This checkpoint has a chat format that {family.name} does not write, so it would be trained on other text "
        f"than it is served with. {difference} Replace that template with the one of {family.hub_id}{others}. "
        "For inference alone, --template_backend jinja uses the template as it is."
    )


def _spaced(turn: str) -> str:
    return turn if turn.startswith("<image>") else f" {turn}"
