"""Reads reasoning and tool calls in the forms that people write, so that no text of a message is lost.

Afterwards reasoning opens its reply as `<think>...</think>`, and each call is a `tool_call` message of its own.
"""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from swift_ext.data import entries
from swift_ext.data.options import CLIP_OPTIONS, OTHER_OPTIONS, SIZE_OPTIONS
from swift_ext.data.records import Message, Record, describe
from swift_ext.errors import RowError
from swift_ext.nesting import parse_nested

OPEN, CLOSE = "<think>", "</think>"
REPLY_ROLES = ("assistant", "tool_call")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_CONVERSATIONS = ("messages", "rejected_messages", "rejected_response")
_READ_KEYS = ("role", "content", "tool_calls", "loss", "loss_scale", "weight", "loss_weight")
_METADATA = re.compile(
    r"(.*_)?(u?u?id|name|type|index|time|timestamp|date|url|meta|metadata|signature)s?|_.*|.*_at|.*(?-i:Id)"
    r"|created|model|lang|language|locale|status|source|author|recipient|object|usage|logprobs|cache_control"
    r"|country|state|hashed_ip|header|(finish|stop)_reason",
    re.IGNORECASE,
)
"""Keys that say something about a message, and are no part of what it says."""
_MEDIA_KEY = re.compile(r".*(img|image|video|audio|frame|photo|picture|screenshot).*", re.IGNORECASE)
_BARE_TAG = re.compile(r"(?<=[:,\[])\s*(<bbox>|<ref-object>)(?=\s*[,\]}])")
_CALL_REMEDY = 'Write it as {"name": "zoom", "arguments": {"times": 2}}, or as a list of those.'


def with_reasoning(reasoning: str, answer: str) -> str:
    """A reply that opens with `reasoning`."""
    return "{}\n{}\n{}\n\n{}".format(OPEN, reasoning.strip("\n"), CLOSE, answer.lstrip("\n"))


def before_swift(row: Record) -> Record:
    """Read the replies that ms-swift would rebuild without their other keys: those with calls or parts."""

    def read(message: Message) -> Iterator[Message]:
        is_rebuilt = message.get("tool_calls") or isinstance(message.get("content"), list)
        if message.get("role") == "assistant" and is_rebuilt:
            yield from _read(message)
        else:
            yield message

    return _in_conversations(row, read)


def standard_messages(row: Record) -> Record:
    """The row with its reasoning and calls in the standard form. Doing this again changes nothing."""
    return _in_conversations(row, _read)


def _in_conversations(row: Record, read: Callable[[Message], Iterator[Message]]) -> Record:
    result = dict(row)
    for name in _CONVERSATIONS:
        messages = row.get(name)
        if isinstance(messages, list) and all(isinstance(each, dict) and "role" in each for each in messages):
            result[name] = [standard for message in messages for standard in read(message)]
    return result


def _read(given: Message) -> Iterator[Message]:
    message = dict(given)
    if message["role"] not in REPLY_ROLES:
        _refuse_unread_text(message)
        yield message
        return
    reasoning = _take_reasoning(message)
    # OpenAI's and LLaMA-Factory's ways to say that a reply takes no loss.
    if 0 in (message.get("weight"), message.get("loss_weight")):
        message.setdefault("loss", False)
    if not message.get("content") and isinstance(message.get("refusal"), str):
        message["content"] = message.pop("refusal")
    legacy_call = message.pop("function_call", None)
    _refuse_unread_text(message)
    said: object
    if message["role"] == "tool_call":
        said, calls = _split_calls(message.get("content"))
    else:
        said, calls = message.get("content"), [parse_call(legacy_call)] if legacy_call else []
    said = _opened(said, reasoning)
    if said or not calls:
        yield {**message, "role": "assistant", "content": said}
    for call in calls:
        yield {**message, "role": "tool_call", "content": call}


def _take_reasoning(message: Message) -> str:
    """Remove the keys that hold the reply's reasoning, and return that. Servers send the same text under two."""
    texts = {message.pop(key).strip("\n") for key in REASONING_KEYS if isinstance(message.get(key), str)}
    texts.discard("")
    if len(texts) > 1:
        raise RowError("bad_reasoning", "A reply has two different texts as its reasoning.", "Keep one of them.")
    return texts.pop().removeprefix(OPEN).removesuffix(CLOSE) if texts else ""


def _opened(content: object, reasoning: str) -> object:
    """A reply's content with its reasoning in front."""
    if isinstance(content, list) and all(isinstance(part, dict | str) for part in content):
        parts = [_thinking_as_text(part) for part in content]
        return [{"type": "text", "text": with_reasoning(reasoning, "")}, *parts] if reasoning else parts
    if not reasoning:
        # A model whose prompt opens the block writes only the closing tag.
        if isinstance(content, str) and f"\n{CLOSE}" in content and OPEN not in content:
            return f"{OPEN}\n" + content.lstrip("\n")
        return content
    text = content if isinstance(content, str) else "" if content is None else json.dumps(content)
    inline, closed, answer = text.partition(CLOSE)
    if closed and inline.strip().removeprefix(OPEN).strip() in ("", reasoning.strip()):
        text = answer
    return with_reasoning(reasoning, text)


def _thinking_as_text(part: Record | str) -> Record | str:
    """Anthropic's block of reasoning."""
    if isinstance(part, dict) and part.get("type") == "thinking" and isinstance(part.get("thinking"), str):
        return {"type": "text", "text": with_reasoning(part["thinking"], "")}
    return part


def _refuse_unread_text(message: Message) -> None:
    """Keys for media and its options are left to `unused`, which knows their remedies."""
    for key, value in message.items():
        if key in _READ_KEYS or key in (*CLIP_OPTIONS, *SIZE_OPTIONS, *OTHER_OPTIONS):
            continue
        text = _text_in(key, value)
        if len(text.split()) > (1 if _MEDIA_KEY.fullmatch(str(key)) else 0):
            detail = f"The key {key} of a message with the role {message['role']} holds text that nothing reads: "
            remedy = 'Move it into "content", or a reply\'s reasoning into "reasoning_content", or remove the key.'
            raise RowError("unread_text", f"{detail}{text[:60]!r}.", remedy)


def _text_in(key: object, value: object) -> str:
    """The first text in `value` that is neither metadata nor a file's name."""
    if _METADATA.fullmatch(str(key)):
        return ""
    if isinstance(value, str):
        return "" if entries.names_media(value) else value.strip()
    if isinstance(value, list):
        return next(filter(None, (_text_in(key, each) for each in value)), "")
    if isinstance(value, dict):
        return next(filter(None, (_text_in(*item) for item in value.items())), "")
    return ""


def _split_calls(content: object) -> tuple[str, list[object]]:
    """What a `tool_call` message says before its calls, and each call. A single standard call stays as it is."""
    said, written = "", [content]
    if isinstance(content, str) and not content.lstrip().startswith(("{", "[")):
        rest = content.rpartition(CLOSE)[2].lstrip()
        said, written = content.removesuffix(rest), [rest]
        if "<tool_call>" in rest:
            text, *blocks = (piece.strip().removesuffix("</tool_call>") for piece in rest.split("<tool_call>"))
            said, written = said + text, [*blocks]
    calls: list[object] = []
    for each in written:
        value = _parsed(each)
        calls += map(parse_call, value if isinstance(value, list) and value else [each])
    with suppress(ValueError):
        if not said and calls == [json.loads(content) if isinstance(content, str) else content]:
            return "", [content]
    return said, [json.dumps(call, ensure_ascii=False) for call in calls]


def parse_call(written: object) -> Record:
    """The `name` and `arguments` of a call, which may be spelled as JSON or Python, or wrapped as by OpenAI."""
    call = _parsed(written)
    if isinstance(call, dict) and isinstance(call.get("function"), dict):
        call = call["function"]
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        found = repr(written[:80]) if isinstance(written, str) else describe(written)
        raise RowError("bad_tool_call", f"A tool call is {found}.", _CALL_REMEDY)
    keys = [key for key, value in call.items() if key != "name" and value is not None and not _METADATA.fullmatch(key)]
    if keys not in ([], ["arguments"], ["parameters"]):
        raise RowError("bad_tool_call", f"The call of {call['name']:.60} has {', '.join(keys):.80}.", _CALL_REMEDY)
    given = call[keys[0]] if keys else ""
    arguments = {} if given == "" else _parsed(given)
    if arguments is None:
        raise RowError(
            "bad_tool_call", f"The arguments of {call['name']:.60} are not JSON: {given!r:.80}.", _CALL_REMEDY
        )
    return {"name": call["name"], "arguments": arguments}


def _parsed(value: object) -> object:
    """What a text spells, or None. A `<bbox>` may stand where a value goes, without quotes."""
    if not isinstance(value, str):
        return value
    for text in (value.strip(), _BARE_TAG.sub(r'"\1"', value.strip())):
        for parse in (json.loads, ast.literal_eval):
            try:
                # A Python set or the like is no JSON.
                return json.loads(json.dumps(parse_nested(parse, text)))
            except RowError:
                raise
            except (ValueError, SyntaxError, TypeError):
                continue
    return None
