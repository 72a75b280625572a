"""Checks that each part of a row has the type that later steps take for granted.

Past this check, a `TypeError` or the like is a bug, and is not blamed on the row.
"""

from __future__ import annotations

import json
from contextlib import suppress
from numbers import Real

from swift_ext.data.entries import KINDS, as_list
from swift_ext.data.records import Message, Record, describe
from swift_ext.data.rules import ROLES
from swift_ext.errors import RowError
from swift_ext.nesting import parse_nested

KNOWN_ROLES = ("system", "user", "assistant", "tool_call", "tool_response", "tool")
PASSAGE_SIDES = ("positive_", "negative_")
OF_EACH_PASSAGE = ("tools", "objects", "chat_template_kwargs", *(f"{kind}s" for kind in KINDS))


def check_form(row: Record) -> None:
    """Raise `malformed_row` for the first part of a row in the standard layout that has the wrong type."""
    _check_conversation(row["messages"])
    _check_extras(row, "")
    _check_rejected(row)
    for side in PASSAGE_SIDES:
        _check_passages(row, side)


def _check_conversation(messages: object) -> None:
    if not isinstance(messages, list) or not all(isinstance(each, dict) and "role" in each for each in messages):
        remedy = 'Write it as [{"role": "user", "content": ...}, ...]. Passages are a list of such lists.'
        raise RowError("malformed_row", f"A conversation is {describe(messages)}.", remedy)
    for index, message in enumerate(messages):
        if message["role"] not in KNOWN_ROLES:
            detail = f"A message has the unknown role {message['role']!r:.40}."
            raise RowError("malformed_row", detail, f"Use the roles {ROLES}.")
        calls_next = any(each["role"] == "tool_call" for each in messages[index + 1 : index + 2])
        _check_content(message, calls=calls_next or bool(message.get("tool_calls")))
        _require("A message's loss", message.get("loss"), Real, "true or false")
        _require("A message's loss_scale", message.get("loss_scale"), Real, "a number")
        _require("A message's tool_call_id", message.get("tool_call_id"), (str, int), "text")
        _check_calls(message.get("tool_calls") or [])


def _check_content(message: Message, calls: bool) -> None:
    role, content = message["role"], message.get("content")
    if "content" not in message and role != "assistant":
        raise RowError("malformed_row", f"A {role} message has no content.", 'Give it text as "content".')
    if role == "tool_call":
        _check_json_text(content)
    if role not in ("system", "user", "assistant") or not isinstance(content, list):
        return
    # A reply that calls no tool may be given as the ids of its tokens.
    is_ids = role == "assistant" and not calls and all(type(each) is int for each in content)
    if content and isinstance(content[0], int) and not is_ids:
        raise RowError("malformed_row", f"The content of a {role} message is {describe(content)}.", "Give text.")


def _check_calls(calls: object) -> None:
    remedy = 'Write it as [{"id": "1", "function": {"name": "zoom", "arguments": {"times": 2}}}].'
    for call in calls if isinstance(calls, list) else [None]:
        call = call if isinstance(call, dict) else {}
        function = call.get("function", call)
        if not isinstance(function, dict) or "name" not in function:
            raise RowError("bad_tool_call", f"A message's tool_calls is {describe(calls)}.", remedy)
        _require("A tool call's id", call.get("id"), (str, int), "text")


def _check_json_text(value: object) -> None:
    """A tool or a call may be JSON in a text, to which the limit on nesting applies as well."""
    if isinstance(value, str):
        with suppress(json.JSONDecodeError):
            parse_nested(json.loads, value)


def _check_extras(row: Record, side: str) -> None:
    for tool in as_list(row.get(f"{side}tools")):
        _check_json_text(tool)
    _require(f"{side}chat_template_kwargs", row.get(f"{side}chat_template_kwargs") or None, dict, "an object")
    for name in ("enable_thinking", "preserve_thinking"):
        _require(name, (row.get(f"{side}chat_template_kwargs") or {}).get(name), Real, "true or false")
    objects = row.get(f"{side}objects")
    if isinstance(objects, dict):
        for key in ("ref", "image_id"):
            if not isinstance(objects.get(key) or [], list | tuple | str):
                detail = f"{side}objects.{key} is {describe(objects[key])}."
                raise RowError("bad_objects", detail, "Give a list.")


def _check_rejected(row: Record) -> None:
    if row.get("rejected_messages") is not None:
        _check_conversation(row["rejected_messages"])
    reply = row.get("rejected_response")
    _require("rejected_response", reply, (str, Real, list), "text, or a list of messages")
    if isinstance(reply, list) and any(isinstance(each, dict) and "role" in each for each in reply):
        _check_conversation(reply)
    if row.get("rejected_messages") is None:
        for kind in KINDS:
            name = f"rejected_{kind}s"
            _require(name, row.get(name) or None, (str, list, dict), "a list of files")
    _check_extras(row, "rejected_")
    _require("margin", row.get("margin"), (Real, str), "a number")


def _check_passages(row: Record, side: str) -> None:
    """ms-swift takes every column whose name starts with `side` for a part of the passages."""
    passages = row.get(f"{side}messages")
    if passages is None:
        return
    _require(f"{side}messages", passages, list, "a list of conversations")
    for passage in passages:
        _check_conversation(passage)
    _require("label", row.get("label"), (Real, str), "a number")
    for name in (side + each for each in OF_EACH_PASSAGE):
        values = row.get(name)
        if values is not None and (not isinstance(values, list) or len(values) != len(passages)):
            detail = f"{name} does not have one entry for each of the {len(passages)} in {side}messages."
            raise RowError("malformed_row", detail, 'Write it as [["a.png"], []], with [] where there is none.')


def check_columns(row: Record) -> None:
    """Refuse a column that ms-swift would take for a part of passages which the row does not have."""
    for side in PASSAGE_SIDES:
        names = [name for name in row if name.startswith(side)]
        if names and f"{side}messages" not in row:
            detail = f"The row has {names[0]}, but no {side}messages."
            raise RowError("malformed_row", detail, "Add the passages, or rename that column with --columns.")


def _require(name: str, value: object, kind: type | tuple[type, ...], wanted: str) -> None:
    """A part that is absent has no wrong type."""
    if value is not None and not isinstance(value, kind):
        raise RowError("malformed_row", f"{name} is {describe(value)}.", f"Give {wanted}.")
