"""Reads a checkpoint's chat format from its own chat template, and checks that we write what the template writes."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from swift_ext.data.messages import CLOSE, with_reasoning
from swift_ext.data.records import Message, Record
from swift_ext.errors import SetupError
from swift_ext.families.spec import ChatFormat, Family
from swift_ext.json_files import optional_json, write_json
from swift_ext.outputs import whole_file

FILES = ("chat_template.json", "chat_template.jinja", "processor_config.json", "tokenizer_config.json")
"""Where a chat template may be, in the order in which transformers' processors look."""

Write = Callable[[list[Message], list[Record] | None, bool | None], str]
"""Writes a conversation in our way, given its tools and `enable_thinking`. An image stays `<image>`."""


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _reply(text: str, *calls: Record) -> Message:
    reply: Message = {"role": "assistant", "content": text}
    if calls:
        reply["tool_calls"] = [{"type": "function", "function": {"name": "zoom", "arguments": each}} for each in calls]
    return reply


_SYSTEM = {"role": "system", "content": "Be brief."}
_QUESTION = _user("Which?")
_PLAIN = [
    *(_user(" Which? "), _reply(with_reasoning("Hmm.", "Teal."))),
    *(_user("Sure?"), _reply("Yes. ")),
    *(_user("Why?"), _reply(with_reasoning("Well.", "It is."))),
]
_TOOLS = [
    {"type": "function", "function": {"name": "zoom", "description": "Größer.", "parameters": {"type": "object"}}}
]
_CALLS = [
    _QUESTION,
    _reply(with_reasoning("Hmm.", "Wait."), {"sharp": True, "limit": None}, {"at": [1, 2.5], "on": "Süd"}),
    *({"role": "tool", "content": text} for text in ("One.", "Two.")),
    *(_reply("", {"times": 2}), {"role": "tool", "content": "Three."}, _reply("Teal.")),
    *(_user("Sure?"), _reply("Yes.")),
]


@dataclass(frozen=True)
class PublishedTemplate:
    """A checkpoint's Jinja chat template, from which servers build prompts."""

    path: Path
    source: str
    special_tokens: Mapping[str, object] = field(default_factory=dict)

    @classmethod
    def of(cls, folder: Path, special_tokens: Mapping[str, object] | None = None) -> PublishedTemplate | None:
        """The template in `folder`, if it has one."""
        for path in (folder / name for name in FILES):
            if source := _source_in(path):
                return cls(path, source, special_tokens or {})
        return None

    @property
    def needs_parts(self) -> bool:
        """Whether it reads a message only as a list of parts, as SmolVLM's does."""
        return _QUESTION["content"] not in self._render([_QUESTION], None, {})

    def render(self, messages: Sequence[Message], tools: list[Record] | None = None, **options: bool) -> str:
        """The conversation's text. Unless it ends with a reply, the next one is opened."""
        try:
            if self.needs_parts:
                messages = list(map(_in_parts, messages))
            return self._render(messages, tools, options)
        except (TemplateError, TypeError, ValueError) as error:
            detail = f"The chat template in {self.path} fails on a plain conversation ({error})."
            raise SetupError(f"{detail} Restore it from the original checkpoint.") from error

    def _render(self, messages: Sequence[Message], tools: list[Record] | None, options: Mapping[str, bool]) -> str:
        texts, _ = render_jinja_template(
            [list(messages)],
            tools=tools,
            chat_template=self.source,
            add_generation_prompt=messages[-1]["role"] != "assistant",
            **self.special_tokens,
            **options,
        )
        return str(texts[0])

    def _if_supported(self, messages: Sequence[Message], tools: list[Record] | None = None) -> str:
        """The text of a conversation with tools or parts, or "" where the template refuses such a thing."""
        try:
            return self.render(messages, tools)
        except SetupError:
            return ""

    def chat_format(self, family: Family) -> ChatFormat:
        """The family's format, with all that may differ among its checkpoints as this template has it."""
        thinks = CLOSE in self.render([_QUESTION, _reply("Teal.")])
        default, on, off = (self._opening(family, each) for each in (None, True, False))
        found = replace(
            family.chat_format,
            server_system=self._default_system(family),
            trims_turns="Which? " not in self.render(_PLAIN[:1]),
            thinks=thinks,
            drops_reasoning="Hmm." not in self.render(_PLAIN[:3]),
            has_switch=on != off,
            reasons_by_default=thinks and default == on,
            thinking_prefix=on if thinks else family.chat_format.thinking_prefix,
        )
        if calls := self._with_tools():
            found = replace(
                found,
                blocks_every_step=calls.count(CLOSE) > 2,
                python_literals="\nTrue\n" in calls,
                before_calls="\n" if "Wait.\n<tool_call>" in calls else "",
            )
        return found

    def _with_tools(self) -> str:
        """The text of several calls in answer to one question, or "" if the template knows no tools."""
        text = self._if_supported(_CALLS[:-2], _TOOLS)
        return text if "zoom" in text else ""

    def _opening(self, family: Family, enable_thinking: bool | None) -> str:
        """What a prompt gives of the reply."""
        after_question = "".join(family.prompt.prompt).partition("{{QUERY}}")[2]
        text = self.render([_QUESTION], None, **_switch(enable_thinking))
        return text.partition(_QUESTION["content"] + after_question)[2]

    def _default_system(self, family: Family) -> str | None:
        prompt = family.prompt
        opening, _, closing = "".join(prompt.system_prefix or ()).partition("{{SYSTEM}}")
        rest = self.render([_QUESTION]).partition(opening.removeprefix("".join(prompt.prefix)))[2]
        return rest.partition(closing)[0].removeprefix(" " * family.spaces_turns) or None

    def plain_difference(self, write: Write, family: Family, has_switch: bool) -> str:
        """Where `write` first parts from the template on conversations without tools, in words, or ""."""
        for enable_thinking in (None, True, False) if has_switch else (None,):
            for messages in (*_beginnings(_PLAIN), *_beginnings([_SYSTEM, *_PLAIN[:2]])):
                theirs = self.render(messages, None, **_switch(enable_thinking))
                if difference := self._difference(write(messages, None, enable_thinking), theirs, messages):
                    return difference
        shown = [_user("<image>Which?")]
        theirs = self._if_supported(list(map(_in_parts, shown)))
        if not theirs or "'type'" in theirs:  # It takes only text, in which the tag is written out.
            return ""
        return self._difference(write(shown, None, None).replace("<image>", family.image_text), theirs, shown)

    def tool_difference(self, write: Write) -> str:
        """The same for conversations with tools. A template that knows none leaves their format to us."""
        for messages in (*_beginnings(_CALLS), [_SYSTEM, _QUESTION]) if self._with_tools() else ():
            if difference := self._difference(
                write(messages, _TOOLS, None), self._if_supported(messages, _TOOLS), messages
            ):
                return difference
        return ""

    def _difference(self, ours: str, theirs: str, messages: Sequence[Message]) -> str:
        # Some tokenizers add the first token themselves.
        ours, theirs = (text.removeprefix(str(self.special_tokens.get("bos_token", ""))) for text in (ours, theirs))
        # What follows a reply's end-of-turn token is never generated, so we do not write it.
        if ours == theirs or (messages[-1]["role"] == "assistant" and theirs.startswith(ours)):
            return ""
        same = len(os.path.commonprefix([ours, theirs]))
        return (
            f"After {ours[max(0, same - 60) : same]!r}, the chat template in {self.path} writes "
            f"{theirs[same : same + 80]!r} and swift_ext writes {ours[same : same + 80]!r}."
        )


def chat_format_of(family: Family, folder: Path) -> ChatFormat:
    """The format of the checkpoint in `folder`. One without a chat template has its family's."""
    published = PublishedTemplate.of(folder) if family.task == "causal_lm" else None
    return published.chat_format(family) if published else family.chat_format


def default_system(family: Family, chat_format: ChatFormat) -> str | None:
    """The system prompt of rows that have none: the template's, unless that is the publisher's usual one."""
    is_usual = chat_format.server_system == family.chat_format.server_system
    return family.prompt.default_system if is_usual else chat_format.server_system


def set_default(folder: Path, option: str, value: bool) -> None:
    """Give the templates in `folder` that read `option` this value for it, unless a request says otherwise."""
    _put_first(folder, f"{{%- set {option} = {option} | default({str(value).lower()}) -%}}\n", where=option)


def set_default_system(folder: Path, system: str) -> None:
    """Have the templates in `folder` add this system prompt to a conversation that has none."""
    if published := PublishedTemplate.of(folder):
        message: Message = {"role": "system", "content": system}
        if published.needs_parts:
            message["content"] = [{"type": "text", "text": system}]
        added = f"{{%- set messages = [{json.dumps(message, ensure_ascii=False)}] + messages -%}}"
        _put_first(folder, f"{{%- if messages[0]['role'] != 'system' -%}}{added}{{%- endif -%}}\n", where="messages")


def _put_first(folder: Path, line: str, where: str) -> None:
    """Begin each template in `folder` that holds the text `where` with `line`."""
    for path in (folder / name for name in FILES):
        source = _source_in(path) or ""
        if where not in source or source.startswith(line):
            continue
        if path.suffix == ".json":
            write_json(path, {**optional_json(path), "chat_template": line + source})
        else:
            with whole_file(path) as partial:
                partial.write_text(line + source, encoding="utf-8")


def _source_in(path: Path) -> str | None:
    if path.suffix == ".jinja":
        return path.read_text(encoding="utf-8-sig") if path.is_file() else None
    source = optional_json(path).get("chat_template")
    if isinstance(source, list):
        return {each["name"]: each["template"] for each in source}.get("default")
    return source


def _switch(enable_thinking: bool | None) -> dict[str, bool]:
    return {} if enable_thinking is None else {"enable_thinking": enable_thinking}


def _in_parts(message: Message) -> Message:
    text = message["content"]
    if not isinstance(text, str):
        return message
    images = [{"type": "image"}] * text.count("<image>")
    return {**message, "content": [*images, {"type": "text", "text": text.replace("<image>", "")}]}


def _beginnings(messages: list[Message]) -> Iterator[list[Message]]:
    """For each reply, its prompt and then the conversation that it ends."""
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            yield messages[:place]
            yield messages[: place + 1]
