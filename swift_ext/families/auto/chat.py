"""Writes a conversation with the checkpoint's own chat template, and finds the characters of each reply."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from swift_ext.errors import RowError, SetupError
from swift_ext.json_files import JsonObject

SENTINEL = "Zq7sentinel7qZ"
IMAGE, VIDEO = "\ufdd1", "\ufdd2"
MARKS = {"image": IMAGE, "video": VIDEO}
"""What stands for each kind of media in a turn's text. These characters are reserved for such private use."""
ANY_MARK = re.compile(f"([{IMAGE}{VIDEO}])")
PREFIX_TEMPLATE = (
    "{% if messages | map(attribute='role') | list not in (['user'], ['user', 'assistant']) %}"
    "{{ raise_exception('This model takes one question and its reply, with no system prompt') }}{% endif %}"
    "{% for part in messages[0].content if part.type == 'image' %}<image>{% endfor %}"
    "{% for part in messages[0].content if part.type == 'text' %}{{ part.text }}{% endfor %}{{ '\\n' }}"
    "{% for reply in messages[1:] %}{{ reply.content }}{{ eos_token }}{% endfor %}"
)
"""For a processor that has no chat template, and takes the reply as a `suffix`."""


@dataclass(frozen=True)
class Turn:
    role: str
    text: str
    taught: bool = False
    calls: tuple[JsonObject, ...] = ()
    """The `name` and `arguments` of each tool that a reply calls after its text."""


class ChatWriter:
    """Asks a chat template how it opens and ends a reply. No template has to mark its replies."""

    def __init__(
        self,
        source: str,
        tokenizer: PreTrainedTokenizerBase,
        apply: Callable[..., object] | None = None,
        asked: str = "Why?",
    ) -> None:
        """`apply` stands in for the tokenizer's `apply_chat_template`. `asked` is the question to probe it with."""
        self.source, self.tokenizer = source, tokenizer
        self._apply = apply or partial(tokenizer.apply_chat_template, chat_template=source)
        question, reply = Turn("user", asked), Turn("assistant", SENTINEL)
        self._as_parts = {"user"}
        for role, sample in (("assistant", [question, reply]), ("system", [Turn("system", SENTINEL), question])):
            if not self._shows_sentinel(sample):
                self._as_parts.add(role)
        if not self._shows_sentinel([question, reply]):
            raise SetupError(f"The chat template in {tokenizer.name_or_path} does not write replies. Replace it.")

        before, _, after = self.render([question, reply]).partition(SENTINEL)
        prompt = self.render([question], prompt=True)
        self.opening = before.removeprefix(prompt) if before.startswith(prompt) else ""
        """What the model writes before a reply's own text, such as a space."""
        if not self._closing_in(after) and self._shows_sentinel([question, reply, question]):
            after = self.render([question, reply, question]).partition(SENTINEL)[2]
        self.closing = self._closing_in(after) or str(tokenizer.eos_token)
        """What it writes after that text, up to the token at which generation stops."""

    def _shows_sentinel(self, turns: Sequence[Turn]) -> bool:
        try:
            text = self.render(turns)
        except RowError:
            return False
        return SENTINEL in text and f"'{SENTINEL}'" not in text

    def _closing_in(self, text: str) -> str:
        """The start of `text` up to its first special token, if only space comes before that."""
        tokens = [token for token in self.tokenizer.get_added_vocab() if token.strip()]
        found = [token for token in tokens if text.lstrip().startswith(token)]
        if not found:
            return ""
        token = max(found, key=len)
        return text[: text.index(token)] + token

    def render(self, turns: Sequence[Turn], prompt: bool = False, options: Mapping[str, object] | None = None) -> str:
        """The template's text. `options` are its own variables, such as `tools` or `enable_thinking`."""
        try:
            text = self._apply(self._messages(turns), tokenize=False, add_generation_prompt=prompt, **(options or {}))
        except (TemplateError, TypeError) as error:
            detail = f"The checkpoint's chat template refuses the row: {str(error)[:200]}."
            raise RowError("malformed_row", detail, "Write the conversation as that template expects it.") from error
        return str(text)

    def _messages(self, turns: Sequence[Turn]) -> list[JsonObject]:
        """The turns in transformers' layout. A tool's responses follow the order of the calls."""
        messages, unanswered = [], []
        for place, turn in enumerate(turns):
            as_parts = turn.role in self._as_parts or ANY_MARK.search(turn.text)
            message: JsonObject = {"role": turn.role, "content": _parts(turn.text) if as_parts else turn.text}
            if turn.calls:
                # Mistral's templates want ids of nine characters.
                ids = [f"call{place:03}{number:02}" for number in range(len(turn.calls))]
                unanswered = list(zip(ids, turn.calls, strict=True))
                message["tool_calls"] = [{"id": id_, "type": "function", "function": call} for id_, call in unanswered]
            elif turn.role == "tool" and unanswered:
                id_, call = unanswered.pop(0)
                message.update(tool_call_id=id_, name=call["name"])
            messages.append(message)
        return messages

    def write(
        self, turns: Sequence[Turn], finished: bool, options: Mapping[str, object] | None = None
    ) -> tuple[str, list[range]]:
        """The text, and the characters of each taught reply with its closing.

        Unless the conversation is `finished`, the model is to go on from the text.
        """
        text = self.render(turns, prompt=not finished and turns[-1].role != "assistant", options=options)
        whole, taught = text, []
        for place, turn in enumerate(turns):
            is_last = place == len(turns) - 1
            if turn.role != "assistant":
                _require_kept(turn, whole)
                continue
            if not (is_last or (turn.taught and finished)):
                continue
            if turn.calls:
                answered, characters = self._with_calls(turns, place, options)
                if is_last:
                    text = answered[: characters.stop]
                if turn.taught:
                    taught.append(characters)
                continue
            marked = [*turns[:place], Turn("assistant", SENTINEL), *turns[place + 1 :]]
            before, found, after = self.render(marked, options=options).rpartition(SENTINEL)
            start, end = len(os.path.commonprefix([before, whole])), len(whole) - len(after)
            if not found or not whole.endswith(after):
                raise _dropped(turn)
            prompt = self.render(turns[:place], prompt=True, options=options)
            _require_kept(turn, whole[:end])
            if is_last:
                text = whole[:end] + self.closing * finished
            if whole.startswith(prompt):
                start = min(start, len(prompt))
            elif is_last and start == len(before) and prompt.startswith(before):
                # The prompt opens the reply with more than the template writes into a finished conversation.
                text = prompt + text[start:]
                start, end = len(prompt), end + len(prompt) - start
            if text.startswith(self.closing, end):
                end += len(self.closing)
            if turn.taught:
                taught.append(range(start, end))
        return text, taught

    def _with_calls(self, turns: Sequence[Turn], place: int, options: Mapping[str, object] | None) -> tuple[str, range]:
        """The text, and the characters of a reply that calls tools, through the token that hands over to them."""
        turn, following = turns[place], turns[place + 1 :] or [Turn("tool", SENTINEL)]
        whole = self.render([*turns[: place + 1], *following], options=options)
        prompt = self.render(turns[:place], prompt=True, options=options)
        start = len(os.path.commonprefix([prompt, whole]))
        written = self.render(turns[: place + 1], options=options).rstrip()
        if not whole.startswith(written):
            # The template opens the last reply otherwise than an earlier one, and ends both alike.
            first = whole.find(turn.calls[0]["name"], start)
            written = whole[: max(whole.find(self.closing, first), 0)]
        if not written.endswith(self.closing):
            written += self._closing_in(whole[len(written) :])
        _require_kept(turn, written[start:])
        if any(call["name"] not in written[start:] for call in turn.calls):
            detail = "The checkpoint's chat template does not write tool calls."
            raise RowError("malformed_row", detail, "Write the calls into the replies as text.")
        return whole, range(start, len(written))


def _parts(text: str) -> list[dict[str, str]]:
    kinds = {mark: kind for kind, mark in MARKS.items()}
    parts = []
    for piece in filter(None, ANY_MARK.split(text)):
        parts.append({"type": kinds[piece]} if piece in kinds else {"type": "text", "text": piece})
    return parts or [{"type": "text", "text": ""}]


def _require_kept(turn: Turn, written: str) -> None:
    """A template may change the space in a turn, or quote a tool's response as JSON, and nothing else."""
    written = "".join(written.split())
    for piece in ANY_MARK.split(turn.text)[::2]:
        spellings = [piece, json.dumps(piece, ensure_ascii=False)] if turn.role == "tool" else [piece]
        if all("".join(spelling.split()) not in written for spelling in spellings):
            raise _dropped(turn)


def _dropped(turn: Turn) -> RowError:
    detail = f"The checkpoint's chat template leaves out some of a {turn.role} message: {turn.text[:60]!r}."
    remedy = "Remove that part. If it is the reasoning of an earlier reply, give each turn a row of its own."
    return RowError("malformed_row", detail, remedy)
