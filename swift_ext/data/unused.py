"""Finds what a row holds that nothing reads, and without which it would teach something else than was meant.

A column whose name starts with an underscore is one that the user has set aside.
"""

from __future__ import annotations

import base64
import json
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from PIL import Image

from swift_ext.data import entries
from swift_ext.data.answers import listed_in_cell
from swift_ext.data.entries import MediaEntry, as_list
from swift_ext.data.options import CLIP_OPTIONS, OTHER_OPTIONS, SIZE_OPTIONS, SPAN_COLUMNS
from swift_ext.data.parts import IMG
from swift_ext.data.records import KEPT_SOLUTION, Record, folder_of, notes_of, own_columns
from swift_ext.errors import ORIGIN_KEY, RowError
from swift_ext.media.formats import HEAD_BYTES, sniff
from swift_ext.settings import Settings

NO_REPLY = "unused_reply"
"""The cause of a note that is no warning, since many rows need no reply. It explains `no_supervised_tokens`."""

_CONTENT = "its content"
_MEDIA_COLUMN = re.compile(
    r"(\w+_)?(img|image|video|audio|frame|photo|picture|screenshot)s?(_?(path|file|filename|name|url|uri)s?)?(_?\d+)?",
    re.IGNORECASE,
)
_START = "start|begin|from"
_TIME_COLUMN = re.compile(
    rf"(\w+_|clip|video|time)?({_START}|end|stop|to)(_?(time|s|sec|second|ms|frame)s?)?",
    re.IGNORECASE,
)
_RANGE_COLUMN = re.compile(r"(\w+_)?(timestamp|segment|span|range|interval|window)s?", re.IGNORECASE)
_TIME = re.compile(r"[\[(\s]*\d[\d\s.,:()\[\]-]*s?")
_NO_NAME = re.compile(r"true|false|yes|no|none|null|nan|[\d.]+", re.IGNORECASE)
_OPTIONS_COLUMN = re.compile(r"(answer_|multiple_)?(option|choice|candidate)s", re.IGNORECASE)
_ONE_OPTION_COLUMN = re.compile(r"(?i:(option|choice)[ _]?[a-j\d])|[A-J]")
_INDEX = re.compile(r"\(?([A-Ja-j]|\d{1,2})[).]?(\.0)?")
_QUESTION_COLUMN = re.compile(r"question|prompt|query|instruction|^(q|user|human)$", re.IGNORECASE)
_READ_AS_TEXT = (
    *("query", "question", "prompt", "problem", "instruction", "input", "system_prompt"),
    *("answer", "answers", "response", "solution", "output", "target", "targets", "text", "completion", "content"),
    *("dataset", "data_dict"),
)
"""ms-swift's names for a question and a reply, and what it adds to a row itself."""


def columns_flag(mapping: Mapping[str, str]) -> str:
    """The flag that renames these columns, as a shell takes it."""
    return shlex.join(["--columns", json.dumps(mapping, ensure_ascii=False)])


def _set_aside(*names: str) -> str:
    return columns_flag({name: f"_{name}" for name in names})


def _unread(row: Record, known: Collection[str]) -> Record:
    columns = {name: value for name, value in own_columns(row).items() if name not in known and name[:1] != "_"}
    return {name: value for name, value in columns.items() if not _is_blank(value)}


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def faults(row: Record, known: Collection[str]) -> Iterator[RowError]:
    """An error for each thing that matters and is not read: in a column outside `known`, or in a message."""
    for name, value in _unread(row, [*known, *_READ_AS_TEXT, *SPAN_COLUMNS]).items():
        yield from _in_column(row, name, value)
    for message in row["messages"]:
        for name, value in _unread(message, ("role", "content", "name", "loss", "loss_scale")).items():
            yield from _in_message(row, name, value)
        if message["role"] == "user" and isinstance(message.get("content"), str) and ORIGIN_KEY in row:
            yield from _in_text(row, message["content"])
    yield from _unread_choices(row)


def _in_column(row: Record, name: str, value: object) -> Iterator[RowError]:
    otherwise = f"If not, give {_set_aside(name)}."
    if found := _unread_media(row, name, value):
        column = _column_for(name, found)
        step = f'add it to "{column}"' if row.get(column) else f"give {columns_flag({name: column})}"
        detail = f"The column {name} points at media ({found[:80]}), and is not read."
        yield RowError("unused_media", detail, f"If the model should see it, {step}. {otherwise}")
    elif times := _time_columns(row, name):
        spans = {each: "video_start" if re.search(_START, each, re.IGNORECASE) else "video_end" for each in times}
        remedy = f"If the model should see only that part, in seconds, give {columns_flag(spans)}."
        detail = f"The column {name} is not read as a time span, so the whole clip would be used."
        yield RowError("unused_option", detail, f"{remedy} If not, give {_set_aside(*times)}.")
    elif _is_option(row, name, value):
        remedy = 'If it is meant as one, put it beside the file: "videos": [{"path": ..., "start": 2, "fps": 1}].'
        detail = f"The column {name} is not read as an option for the row's media."
        yield RowError("unused_option", detail, f"{remedy} {otherwise}")


def _in_message(row: Record, name: str, value: object) -> Iterator[RowError]:
    """ms-swift drops a message's other keys."""
    if found := _unread_media(row, name, value):
        detail = f"The key {name} of a message points at media ({found[:80]}), and is not read."
        yield RowError("unused_media", detail, f'Move it to the row\'s "{_column_for(name, found)}", or remove it.')
    elif _is_option(row, name, value):
        remedy = 'Put it beside the file, as in "videos": [{"path": ..., "start": 2}], or remove it.'
        yield RowError("unused_option", f"The key {name} of a message is not read as an option for media.", remedy)


def _in_text(row: Record, text: str) -> Iterator[RowError]:
    """`<img>path</img>` stays text in a row that has `images`."""
    for tag in IMG.finditer(text):
        if entries.names_media(tag[1]) and ("://" in tag[1] or _may_exist(row, tag[1])):
            remedy = 'Write <image> in its place, and add the file to "images".'
            yield RowError("unused_media", f'{tag[0][:100]} is not read in a row that has "images".', remedy)


def _column_for(name: str, pointer: str) -> str:
    is_video = "video" in name.lower() or pointer.lower().endswith(entries.EXTENSIONS["video"])
    return "videos" if is_video else "images"


def _time_columns(row: Record, name: str) -> list[str]:
    """All the columns that look like the start or the end of the row's clip, provided that `name` is one."""
    if not row.get("videos") or not _TIME_COLUMN.fullmatch(name):
        return []
    times = [each for each, value in _unread(row, ()).items() if _TIME_COLUMN.fullmatch(each) and _is_time(value)]
    return times if name in times else []


def _is_time(value: object) -> bool:
    return bool(_TIME.fullmatch(str(value)[:100]))


def _is_option(row: Record, name: str, value: object) -> bool:
    if name in (*SIZE_OPTIONS, "mm_processor_kwargs"):
        return bool(row.get("images") or row.get("videos"))
    is_range = bool(_RANGE_COLUMN.fullmatch(name)) and _is_time(value) and "," in str(value)
    return bool(row.get("videos")) and (is_range or (name in (*CLIP_OPTIONS, *OTHER_OPTIONS) and _is_time(value)))


def _unread_media(row: Record, name: str, value: object) -> str | None:
    """The first media in `value` that the row does not use, unless it only says where the row came from."""
    pointers = list(_pointers(value, by_name=bool(_MEDIA_COLUMN.fullmatch(name))))
    if not pointers:
        return None
    used = [each for column in entries.COLUMNS for each in _names(row.get(column))]
    paths: dict[str, set[str]] = {}
    for path in used:
        if isinstance(path, str) and not is_content(path):
            paths.setdefault(_stem(path), set()).add(path)
    for pointer in pointers:
        namesakes = paths.get(_stem(pointer), set()) | paths.get(os.path.basename(pointer), set())
        if any(_is_same_file(pointer, path) for path in namesakes):
            continue
        if pointer == _CONTENT or _may_exist(row, pointer):
            return pointer
        # What is left may be a remark, such as the address that a photo came from.
        is_other_file = entries.names_media(pointer) and bool(paths) and not namesakes
        if _MEDIA_COLUMN.fullmatch(name):
            if not used or is_other_file or name[-1].isdigit():
                return pointer
        elif not used and " " not in pointer.strip() and not pointer.lower().endswith(".pdf"):
            return pointer
    return None


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _may_exist(row: Record, path: str) -> bool:
    """A request, which has no origin, must not learn which files exist."""
    if ORIGIN_KEY not in row:
        return True
    folders = ["", Settings.current().media_root, folder_of(row)]
    return any(os.path.isfile(os.path.join(os.path.expanduser(each or ""), path)) for each in folders)


def _is_same_file(pointer: str, path: str) -> bool:
    """Whether one of the two ends as the other does. `pointer` may leave out the extension."""
    wanted, name = f"/{pointer}", f"/{path}"
    return wanted.endswith(name) or name.endswith(wanted) or os.path.splitext(name)[0].endswith(wanted)


def _names(column: object) -> Iterator[object]:
    """Each file in a media column: its path, or else its content."""
    for each in as_list(column):
        name = MediaEntry.of(each).name
        if isinstance(name, list):
            yield from _names(name)
        else:
            yield name


def _pointers(value: object, by_name: bool) -> Iterator[str]:
    """Whatever in `value` is media or names some. With `by_name`, any one word does but a number or a yes or no."""
    if isinstance(value, Image.Image) or (isinstance(value, bytes) and sniff(value[:HEAD_BYTES])):
        yield _CONTENT
    elif isinstance(value, str):
        if is_content(value):
            yield _CONTENT
        elif entries.names_media(value) or (by_name and len(value.split()) == 1 and not _NO_NAME.fullmatch(value)):
            yield value
        elif isinstance(listed := listed_in_cell(value, json_too=True), list):
            yield from _pointers(listed, by_name)
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _pointers(each, by_name)


def is_content(text: str) -> bool:
    """Whether `text` is media itself, as a data URI or as base64."""
    if text.startswith("data:"):
        return entries.names_media(text)
    with suppress(ValueError):
        return len(text) >= 64 and bool(sniff(base64.b64decode(text[:64], validate=True)))
    return False


def _unread_choices(row: Record) -> Iterator[RowError]:
    """An answer such as "2" or "C" means nothing without the options, and a row does not say how it counts them."""
    texts = dict.fromkeys(("user", "assistant"), "")
    for message in row["messages"]:
        if message["role"] == "assistant":
            texts["assistant"] = str(message.get("content"))
        else:
            texts["user"] += str(message.get("content"))
    answer = (texts["assistant"] or str(row.get(KEPT_SOLUTION, row.get("solution", row.get("answer", ""))))).strip()
    if not _INDEX.fullmatch(answer):
        return
    names, options = _choices(_unread(row, ()))
    if len(options) > 1 and not all(option.strip() in texts["user"] for option in options):
        detail = f"The answer {answer} picks one of the options in {', '.join(names)}, which the model never sees."
        remedy = "Write the options into the question, as they will be asked when the model is served."
        yield RowError("unused_choices", detail, f"{remedy} If they are no part of it, give {_set_aside(*names)}.")


def _choices(columns: Record) -> tuple[list[str], list[str]]:
    """The columns that hold a question's options, and the options."""
    for name in filter(_OPTIONS_COLUMN.fullmatch, columns):
        options = listed_in_cell(columns[name], json_too=True)
        if isinstance(options, dict):
            options = options.get("text") or list(options.values())
        if isinstance(options, str):
            options = re.split(r"[|;,\n]", options)
        if isinstance(options, list):
            return [name], [str(each.get("text", each) if isinstance(each, dict) else each) for each in options]
    names = list(filter(_ONE_OPTION_COLUMN.fullmatch, columns))
    return names, [str(columns[name]) for name in names]


def missing_question(row: Record, known: Collection[str], is_caption: bool) -> Iterator[RowError]:
    """For a row of columns with a reply and no question. A caption has none, but then no column looks like one."""
    reply = row["response"]
    texts = {name: value for name, value in _unread(row, [*known, *_READ_AS_TEXT]).items() if isinstance(value, str)}
    likely = [name for name in texts if _QUESTION_COLUMN.search(name) and not name.lower().endswith(("id", "type"))]
    if not is_caption:
        likely += [name for name, text in texts.items() if text.rstrip().endswith(("?", "\uff1f"))]
        likely += [name for name, text in texts.items() if _is_sentence(text) and text != reply]
    if likely:
        detail = f"The row has a reply and no question, and its column {likely[0]} is not read."
        remedy = f"If that is the question, give {columns_flag({likely[0]: 'query'})}."
        yield RowError("no_question", detail, f"{remedy} If not, give {_set_aside(*dict.fromkeys(likely))}.")
    elif isinstance(reply, int) and (row.get("images") or row.get("videos")):
        remedy = (
            'Add a "question", and give the class by its name. For class folders, `swift-ext convert folders` does.'
        )
        yield RowError("no_question", f"The row has the number {reply} for a reply, and no question.", remedy)


def _is_sentence(text: str) -> bool:
    return (" " in text.strip() or not text.isascii()) and not entries.names_media(text)


def missing_reply(row: Record, known: Collection[str]) -> Iterator[RowError]:
    """A note for a row that has no reply, and columns that might hold one."""
    others = [name for name in _unread(row, known) if name != "dataset"]
    if others and not any(message["role"] in ("assistant", "tool_call") for message in row["messages"]):
        remedy = f'Map the one that holds it with {columns_flag({"COLUMN": "response"})}, or move it into "messages".'
        yield RowError(NO_REPLY, f"None of the columns {', '.join(others)[:200]} is read as the reply.", remedy)


def explained(error: RowError, row: Record) -> str:
    """The error's remedy, with what the row's notes add: the reply that it lacks may be in a column."""
    notes = [note.message for note in notes_of(row) if note.cause == NO_REPLY and note.message not in error.remedy]
    return " ".join([error.remedy, *notes[:1]]) if error.cause == "no_supervised_tokens" else error.remedy
