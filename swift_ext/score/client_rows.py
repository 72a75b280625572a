"""Writes a row as the request that an ordinary client of OpenAI's API would send."""

from __future__ import annotations

import base64
import copy
import io
import json
import re
from collections.abc import Iterator, Mapping

from swift_ext import media
from swift_ext.bridge.templates.references import find_media, notation_of
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data import rules
from swift_ext.data.entries import MediaEntry, as_list
from swift_ext.data.records import Message, Record, raise_fault
from swift_ext.errors import RowError
from swift_ext.media.files import open_source
from swift_ext.media.formats import HEAD_BYTES, sniff
from swift_ext.metrics.calls import read_calls
from swift_ext.metrics.objects import Objects
from swift_ext.metrics.reference import reply_text, split_reply

KINDS = ("image", "video")
SENT_AS_STORED = {"JPEG": "image/jpeg", "PNG": "image/png", "WEBP": "image/webp", "GIF": "image/gif"}
"""The image formats that OpenAI's API takes. Any other, such as a PDF's page, is sent as PNG."""
MOST_BYTES = 200_000_000


def request_for(row: Record, template: MediaTemplate | None) -> Record:
    """The body's `messages`, `tools` and `chat_template_kwargs`. `template` only gives the notation of boxes."""
    raise_fault(row)
    messages = copy.deepcopy(split_reply(row["messages"])[0])
    if not messages:
        raise RowError("no_question", "The row asks nothing, and a server needs a message.", "Add a question.")
    uris = {}
    for kind in KINDS:
        entries = as_list(row.get(f"{kind}s"))
        rules.settle_tags(messages, kind, entries, template.preparer.untagged if template else "{tag}")
        uris[f"<{kind}>"] = iter([_data_uri(kind, row, entry, template) for entry in entries])
    if row.get("objects"):
        _write_objects(messages, row, template)
    request: Record = {"messages": _in_protocol(messages, uris)}
    if tools := row.get("tools"):
        request["tools"] = list(map(_tool, as_list(_parsed(tools))))
    if options := row.get("chat_template_kwargs"):
        request["chat_template_kwargs"] = options
    return request


def _data_uri(kind: str, row: Record, value: object, template: MediaTemplate | None) -> str:
    entry = MediaEntry.of(value)
    if entry.options or isinstance(entry.file, list):
        detail = "A request cannot hold a list of frames, a time span, or other options for one file."
        raise RowError("unsupported_media", detail, "Save that part as a file of its own.")
    source = find_media(template, row, value)
    with open_source(source) as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise RowError("unsupported_media", f"{source.name} has over {MOST_BYTES:,} bytes.", "Send a smaller file.")
    media_type = "video/mp4" if kind == "video" else SENT_AS_STORED.get(sniff(content[:HEAD_BYTES]) or "")
    if media_type is None:
        drawn = io.BytesIO()
        media.read_image(source).save(drawn, "PNG")
        media_type, content = "image/png", drawn.getvalue()
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _write_objects(messages: list[Message], row: Record, template: MediaTemplate | None) -> None:
    notation, before = notation_of(template, row), ""
    for message in messages:
        if isinstance(text := message["content"], str):
            message["content"] = Objects(row, before, notation).fill(text)
            before += text


def _in_protocol(messages: list[Message], uris: Mapping[str, Iterator[str]]) -> list[Message]:
    """A call joins the assistant's message before it, and each response names the earliest call that has none."""
    written: list[Message] = []
    calls = responses = 0
    for message in messages:
        role = message["role"]
        if role == "tool_call":
            if not written or written[-1]["role"] != "assistant":
                written.append({"role": "assistant", "content": ""})
            for call in read_calls(reply_text([message])):
                function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
                entry = {"id": f"call_{calls}", "type": "function", "function": function}
                written[-1].setdefault("tool_calls", []).append(entry)
                calls += 1
        elif role in ("tool", "tool_response"):
            content = _parts(reply_text([message]), uris)
            written.append({"role": "tool", "tool_call_id": f"call_{responses}", "content": content})
            responses += 1
        else:
            written.append({"role": role, "content": _parts(reply_text([message]), uris)})
    return written


def _parts(text: str, uris: Mapping[str, Iterator[str]]) -> str | list[Record]:
    pieces = re.split("(<image>|<video>)", text)
    if len(pieces) == 1:
        return rules.reveal(text)
    parts: list[Record] = []
    for piece in filter(None, pieces):
        if piece in uris:
            kind = f"{piece[1:-1]}_url"
            parts.append({"type": kind, kind: {"url": next(uris[piece])}})
        else:
            parts.append({"type": "text", "text": rules.reveal(piece)})
    return parts


def _tool(given: object) -> object:
    tool = _parsed(given)
    return {"type": "function", "function": tool} if isinstance(tool, dict) and "function" not in tool else tool


def _parsed(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise RowError("bad_json", f"The row's tools are not JSON ({error}).", "Mend them.") from error
