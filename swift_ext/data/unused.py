"""Finds what a row holds for its media that nothing reads, so that it can be named."""

from __future__ import annotations

import base64
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from os.path import splitext

from PIL import Image

from swift_ext.data import entries
from swift_ext.data.entries import Entry, as_list
from swift_ext.data.options import CLIP_OPTIONS, OTHER_OPTIONS
from swift_ext.data.parts import IMG
from swift_ext.data.records import KEPT_SOLUTION, Message, Record, notes_of, own_columns
from swift_ext.errors import RowError
from swift_ext.media.formats import HEAD_BYTES, sniff

NO_REPLY = "unused_reply"
"""The cause of a note that is no warning, since many rows need no reply. It explains `no_supervised_tokens`."""

_MEDIA_COLUMN = re.compile(
    r"(\w+_)?(img|image|video|audio|frame|photo|picture|screenshot)s?(_?(path|file|filename|name|url|uri)s?)?(_?\d+)?",
    re.IGNORECASE,
)
_TEXT_COLUMNS = ("query", "question", "prompt", "answer", "answers", "response", "solution", KEPT_SOLUTION, "dataset")


def in_columns(row: Record, known: Collection[str]) -> Iterator[RowError]:
    """Warnings about the columns outside `known`, and about the keys of messages, which ms-swift drops."""
    others = {name: value for name, value in own_columns(row).items() if value is not None and name not in known}
    for name, value in others.items():
        if name not in _TEXT_COLUMNS:
            yield from _in_place(row, name, value, is_column=True)
    for message in row["messages"]:
        for name in (name for name in message if name not in ("role", "content", "name")):
            yield from _in_place(row, name, message[name], is_column=False)
    if others and not any(message["role"] in ("assistant", "tool_call") for message in row["messages"]):
        names = ", ".join(name for name in others if name != KEPT_SOLUTION)[:200]
        remedy = 'Map the one that holds it with --columns \'{"COLUMN": "response"}\', or move it into "messages".'
        yield RowError(NO_REPLY, f"None of the columns {names} is read as the reply.", remedy)


def _in_place(row: Record, name: str, value: object, is_column: bool) -> Iterator[RowError]:
    place = f"The column {name}" if is_column else f"The key {name} of a message"
    pointers = _pointers(value, by_name=bool(_MEDIA_COLUMN.fullmatch(name)))
    if found := next((each for each in pointers if not _is_used(each, row)), None):
        is_video = "video" in name.lower() or found.lower().endswith(entries.EXTENSIONS["video"])
        column = "videos" if is_video else "images"
        mapping = f', or give --columns \'{{"{name}": "{column}"}}\'' if is_column else ""
        remedy = f'If the model should see it, move it to the row\'s "{column}"{mapping}.'
        yield RowError("unused_media", f"{place} points at media ({found[:80]}), and is not used.", remedy)
    elif _is_option(name, row):
        remedy = 'Put start, end, fps, nframes or max_frames beside the clip: "videos": [{"path": ..., "start": 2}].'
        yield RowError("unused_option", f"{place} is not read as an option for the row's media.", remedy)


def _is_option(name: str, row: Record) -> bool:
    if name in ("max_pixels", "min_pixels", "mm_processor_kwargs"):
        return bool(row.get("images") or row.get("videos"))
    return name in (*CLIP_OPTIONS, *OTHER_OPTIONS) and bool(row.get("videos"))


def _is_used(pointer: str, row: Record) -> bool:
    """Whether the row uses a file whose path ends as `pointer` does, or the reverse. The extension may be left out."""
    wanted = f"/{pointer}"
    used = (f"/{name}" for column in entries.COLUMNS for name in _names(row.get(column)))
    return any(wanted.endswith(name) or name.endswith(wanted) or splitext(name)[0].endswith(wanted) for name in used)


def _names(column: object) -> Iterator[str]:
    for each in as_list(column):
        name = Entry.of(each).name
        if isinstance(name, list):
            yield from _names(name)
        elif isinstance(name, str):
            yield name


def _pointers(value: object, by_name: bool) -> Iterator[str]:
    """Whatever in `value` is media or names some. With `by_name`, any text without a space does."""
    if isinstance(value, Image.Image) or (isinstance(value, bytes) and sniff(value[:HEAD_BYTES])):
        yield "its content"
    elif isinstance(value, str):
        if entries.names_media(value) or _is_base64_media(value) or (by_name and len(value.split()) == 1):
            yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _pointers(each, by_name)


def _is_base64_media(text: str) -> bool:
    with suppress(ValueError):
        return len(text) >= 64 and bool(sniff(base64.b64decode(text[:64], validate=True)))
    return False


def explained(error: RowError, row: Record) -> str:
    """The error's remedy, with what the row's notes add: the image or the reply that it lacks may be in a column."""
    related = {"more_tags_than_media": "unused_media", "no_supervised_tokens": NO_REPLY}.get(error.cause)
    notes = [note.message for note in notes_of(row) if note.cause == related and note.message not in error.remedy]
    return " ".join([error.remedy, *notes[:1]])


def in_text(messages: list[Message]) -> Iterator[RowError]:
    """A warning for an `<img>path</img>` that stayed text."""
    texts = (message["content"] for message in messages if isinstance(message.get("content"), str))
    if found := next(filter(None, map(IMG.search, texts)), None):
        remedy = 'If it stands for an image, write <image> in its place, and add the file to "images".'
        yield RowError("unused_media", f"{found[0][:100]} is taken as text.", remedy)
