"""Turns content that is a list of parts into text with tags, and moves its media to the row's columns.

A slot is a place for media in a conversation: a media part, or a tag such as `<image>` in text.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from swift_ext.data.entries import KINDS, MediaEntry, as_list, names_media
from swift_ext.data.messages import standard_messages
from swift_ext.data.records import Message, Record, describe
from swift_ext.errors import ORIGIN_KEY, RowError

IMG = re.compile(r"<img>([^<\n]+)</img>")
"""Qwen-VL's way to name an image in text."""
SHARED_BY_A_PAIR = ("objects", "tools", "chat_template_kwargs")
"""What the rejected side takes from the chosen one besides media, unless it has its own."""

_TAG = re.compile(f"<({'|'.join(KINDS)})>")
_PART_TYPES = {
    name: kind
    for kind in ("text", *KINDS)
    for name in (kind, f"{kind}_url", f"input_{kind}", f"output_{kind}")
} | {"refusal": "text", "reasoning": "reasoning", "tool_call": "tool_call"}  # fmt: skip
_PARTS_REMEDY = (
    'Write it as text, or as parts such as {"type": "text", "text": ...} and {"type": "image", "path": ...}.'
)


@dataclass(frozen=True)
class _Slot:
    kind: str
    entry: MediaEntry
    is_part: bool = True
    index: object = None
    """Which entry of the column a part asks for, if it says."""


def flatten(row: Record) -> Record:
    """The row with text in every message of every conversation. Flattening it again changes nothing."""
    flat = {**row, **_rejected_as_messages(row)}
    if flat.get("rejected_messages") is not None:
        flat.pop("rejected_response", None)
    flat.update(_conversation(row, row["messages"], {kind: row.get(f"{kind}s") for kind in KINDS}))
    if flat.get("rejected_messages") is not None:
        flat.update(_rejected(row, flat))
    elif _is_number(flat.get("rejected_response")):
        flat["rejected_response"] = json.dumps(flat["rejected_response"])
    for side in ("positive", "negative"):
        if flat.get(f"{side}_messages"):
            flat.update(_passages(row, side))
    return standard_messages(flat)


def _rejected_as_messages(row: Record) -> Record:
    """A rejected reply with parts becomes a whole conversation, since its media then differs from the chosen one's."""
    reply = row.get("rejected_response")
    if not isinstance(reply, list) or row.get("rejected_messages") is not None:
        return {}
    if not is_conversation(reply):
        reply = [{"role": "assistant", "content": reply}]
    if not any(isinstance(message.get("content"), list) for message in reply):
        return {}
    messages = row["messages"]
    last_question = max((n for n, message in enumerate(messages) if message["role"] == "user"), default=-1)
    return {"rejected_messages": [*messages[: last_question + 1], *reply]}


def _rejected(row: Record, flat: Record) -> Record:
    """ms-swift gives `rejected_messages` nothing of the chosen side, so the pair would differ in its image."""
    columns = {kind: row.get(f"rejected_{kind}s") for kind in KINDS}
    chosen = {kind: row.get(f"{kind}s") or flat.get(f"{kind}s") for kind in KINDS}
    inline = not row.get("images") and not columns["image"]
    messages, slots = _read(flat["rejected_messages"], inline, ORIGIN_KEY in row)
    for kind in KINDS:
        own = [slot.entry.file is not None for slot in slots if slot.kind == kind]
        if columns[kind] is None and not (own and all(own)):
            columns[kind] = chosen[kind]
    side = {"messages": messages, **_columns(slots, columns)}
    side.update({name: row[name] for name in SHARED_BY_A_PAIR if row.get(name) and f"rejected_{name}" not in row})
    return {f"rejected_{name}": value for name, value in side.items()}


def _passages(row: Record, side: str) -> Record:
    """An embedding row has a list of conversations on each side, and a list of media for each."""
    conversations = row[f"{side}_messages"]
    lists = {kind: row.get(f"{side}_{kind}s") or [None] * len(conversations) for kind in KINDS}
    flat = [
        _conversation(row, messages, {kind: lists[kind][number] for kind in KINDS})
        for number, messages in enumerate(conversations)
    ]
    names = dict.fromkeys(name for each in flat for name in each)
    return {f"{side}_{name}": [each.get(name, []) for each in flat] for name in names}


def _conversation(row: Record, messages: list[Message], columns: Mapping[str, object]) -> Record:
    flat, slots = _read(messages, not columns["image"], ORIGIN_KEY in row)
    return {"messages": flat, **_columns(slots, columns)}


def _columns(slots: list[_Slot], columns: Mapping[str, object]) -> Record:
    kinds = [kind for kind in KINDS if columns[kind] is not None or any(slot.kind == kind for slot in slots)]
    filled = {
        kind: _fill(kind, [slot for slot in slots if slot.kind == kind], as_list(columns[kind])) for kind in kinds
    }
    return {f"{kind}s": entries for kind, entries in filled.items() if entries or columns[kind] is not None}


def is_conversation(value: object) -> bool:
    """Whether `value` is a list of messages, with ms-swift's keys or ShareGPT's."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(each, dict) and ("role" in each or "from" in each) for each in value)


def _read(messages: list[Message], inline: bool, from_dataset: bool) -> tuple[list[Message], list[_Slot]]:
    """The messages as text, and their slots in order. With `inline`, `<img>path</img>` is an image, as in ms-swift."""
    flat: list[Message] = []
    slots: list[_Slot] = []
    for message in messages:
        content = message.get("content")
        parts = None if isinstance(content, str) and "<" not in content else _parts(message)
        if parts is None:
            flat.append(message)
            continue
        pieces: list[str] = []
        calls = [part for part in parts if _kind(part) == "tool_call"]
        for part in (part for part in parts if _kind(part) != "tool_call"):
            for piece in _pieces(part, message["role"], inline, from_dataset):
                if isinstance(piece, _Slot):
                    slots.append(piece)
                    pieces.append(f"<{piece.kind}>")
                else:
                    slots += [_Slot(kind, MediaEntry(None), is_part=False) for kind in _TAG.findall(piece)]
                    pieces.append(piece)
        if pieces or not calls:
            flat.append({**message, "content": "".join(pieces)})
        flat += [{**message, "role": "tool_call", "content": call.get("value")} for call in calls]
    return flat, slots


def _parts(message: Message) -> list[Any] | None:
    """None for content that stays as it is: token ids, a tool call, or a tool's data."""
    content, role = message.get("content"), message["role"]
    if content is None or role == "tool_call":
        return None
    if isinstance(content, str):
        return [content]
    parts = content if isinstance(content, list) else [content]
    if role in ("tool", "tool_response"):
        kinds = {_kind(part) if isinstance(part, dict) and "type" in part else None for part in parts}
        is_text = kinds == {"text"} and all(isinstance(_text(part), str) for part in parts)
        return parts if is_text or kinds & set(KINDS) else None
    if _is_number(content):
        return [json.dumps(content)]
    if parts and (isinstance(parts[0], int) or (isinstance(content, dict) and "token_ids" in content)):
        return None
    return parts


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _kind(part: object) -> str | None:
    if not isinstance(part, dict):
        return "text" if isinstance(part, str) else None
    if part.get("type") is not None:
        return _PART_TYPES.get(str(part["type"]))
    return next((kind for name, kind in _PART_TYPES.items() if part.get(name) is not None), None)


def _text(part: str | Record) -> object:
    if isinstance(part, str):
        return part
    text = next((part[key] for key in ("text", "value", "content", "refusal") if part.get(key) is not None), None)
    return json.dumps(text) if _is_number(text) else text


def _pieces(part: Any, role: str, inline: bool, from_dataset: bool) -> Iterator[str | _Slot]:
    kind = _kind(part)
    if kind in KINDS:
        yield _Slot(kind, MediaEntry.of(part), index=part.get("index"))
        return
    text = _text(part) if kind else None
    if not isinstance(text, str):
        what = (
            f"a part of type {part['type']!r} with no text or media that can be used"
            if _is_typed(part)
            else describe(part)
        )
        raise RowError("malformed_row", f"The content of a {role} message holds {what}.", _PARTS_REMEDY)
    if kind == "reasoning":
        text = f"<think>\n{text}\n</think>\n\n"
    done = 0
    for found in IMG.finditer(text) if inline else ():
        # A request must not learn which files exist.
        if names_media(found[1]) or (from_dataset and os.path.isfile(found[1])):
            yield text[done : found.start()]
            yield _Slot("image", MediaEntry(found[1]))
            done = found.end()
    yield text[done:]


def _is_typed(part: object) -> bool:
    return isinstance(part, dict) and "type" in part


def _fill(kind: str, slots: list[_Slot], column: list[object]) -> list[object]:
    """The entry for each slot, from its part or else from the column. Tags alone are left to `rules.settle_tags`."""
    parts = [slot for slot in slots if slot.is_part]
    if not parts:
        return column
    entries = [MediaEntry.of(each) for each in column]
    named = [slot for slot in parts if slot.entry.file is not None]
    if [slot.entry.name for slot in parts] == [entry.name for entry in entries]:
        return [_joined(slot, entry) for slot, entry in zip(parts, entries, strict=True)]
    if len(slots) - len(named) != len(entries):
        slots = parts
    empty = [slot for slot in slots if slot.entry.file is None]
    indices = [slot.index for slot in empty if isinstance(slot.index, int)]
    if len(indices) == len(empty) and set(indices) == set(range(len(entries))):
        entries = [entries[index] for index in indices]
    if len(empty) != len(entries):
        raise _miscounted(kind, len(named), len(empty), len(entries))
    waiting = iter(entries)
    return [_joined(slot, next(waiting) if slot.entry.file is None else slot.entry) for slot in slots]


def _joined(slot: _Slot, entry: MediaEntry) -> object:
    return MediaEntry(entry.file, {**entry.options, **slot.entry.options}).stored()


def _miscounted(kind: str, named: int, empty: int, listed: int) -> RowError:
    detail = f'The messages have {named} {kind} parts with a file and {empty} without, and "{kind}s" lists {listed}.'
    if empty > listed:
        return RowError("more_tags_than_media", detail, f'Give each part a "path", or an entry in "{kind}s".')
    return RowError("more_media_than_tags", detail, f'Give each {kind} once: in its part, or in "{kind}s".')
