"""Reads a file of stored replies, and finds each row's."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from swift_ext.data import readers
from swift_ext.data.in_order import RowOrError
from swift_ext.data.records import FileError, Record
from swift_ext.errors import Origin, RowError, SetupError
from swift_ext.metrics.reference import named_columns, reply_text, split_reply, truth_column

ID_COLUMNS = ("question_id", "questionid", "id")

StoredLine = Record | RowError
"""A record of the file, with its columns' names in lower case."""


@dataclass(frozen=True)
class StoredReply:
    """A reply, or the reason why there is none."""

    text: str | None = None
    error: RowError | None = None
    labels: str | None = None
    """The right reply in the notation of the model that answered, which `infer` writes beside its own."""
    cut: bool = False


def stored_replies(path: str, rows: Sequence[RowOrError]) -> list[StoredReply]:
    """Return each row's reply. Replies that name their rows are matched by that, and others by their order."""
    entries = _read(path)
    _refuse_own_references(path, rows, entries)
    matched = _by_origin(path, rows, entries) or _by_id(rows, entries) or _by_order(path, rows, entries)
    from_infer = any(isinstance(each, dict) and _named_origin(each) for each in entries)
    if from_infer and (misfit := _first_misfit(rows, matched)):
        raise SetupError(f"{path} answers another question than {misfit.origin} asks. Give the dataset that it is for.")
    return list(map(_reply, matched))


def _read(path: str) -> list[StoredLine]:
    if not os.path.isfile(path):
        raise SetupError(f"There is no file of predictions {os.path.abspath(path)}.")
    try:
        records = list(readers.read(path))
    except FileError as error:
        raise SetupError(str(error)) from error
    entries: list[StoredLine] = []
    for record in records:
        if isinstance(record, dict):
            record = {name.strip().lower(): value for name, value in record.items()} | record
        entries.append(record)
    if not any(isinstance(each, dict) and "response" in each for each in entries):
        raise SetupError(f'No line of {path} has a "response". Write each as {{"response": "the reply"}}.')
    return entries


def _refuse_own_references(path: str, rows: Sequence[RowOrError], entries: Sequence[StoredLine]) -> None:
    """A file that is its own dataset needs the right answers beside its replies."""
    replies = {Origin.of(each): _reply(each).text for each in entries if isinstance(each, dict)}
    alike = []
    for row in rows:
        if row.origin and not row.error and os.path.realpath(row.origin.file) == os.path.realpath(path):
            own = reply_text(split_reply(row.record["messages"])[1])
            alike.append(not truth_column(row.record) and own == replies.get(Origin(path, row.origin.line)))
    if alike and all(alike):
        raise SetupError(
            f'The replies in {path} would be compared with themselves. Give the right answers in a column "answer", '
            "or in another --dataset."
        )


def _named_origin(columns: Record) -> Origin | None:
    """The row that a line of `infer`'s results is about."""
    file, line = columns.get("file"), str(columns.get("line")).removesuffix(".0")
    return Origin(file, int(line)) if file and isinstance(file, str) and line.isdecimal() else None


def _by_origin(path: str, rows: Sequence[RowOrError], entries: Sequence[StoredLine]) -> list[StoredLine] | None:
    named: dict[Origin, Record] = {}
    for entry in entries:
        origin = _named_origin(entry) if isinstance(entry, dict) else None
        if (
            origin
            and isinstance(entry, dict)
            and named.setdefault(origin, entry).get("response") != entry.get("response")
        ):
            raise SetupError(f"{path} has different replies to {origin}, as if from two runs. Keep those of one.")
    if not named:
        return None
    # The rows may be `infer`'s results too.
    origins = [_named_origin(row.record) if truth_column(row.record) else None for row in rows]
    origins = [origin or row.origin for origin, row in zip(origins, rows, strict=True)]
    ours, theirs = {origin.file for origin in origins if origin}, {origin.file for origin in named}
    files = {file: _same_file(file, theirs) for file in ours}
    renamed = not any(files.values())
    if renamed and len(ours) == len(theirs) == 1:
        files = dict(zip(ours, theirs, strict=True))
    matched = [named.get(Origin(files[origin.file] or "", origin.line)) if origin else None for origin in origins]
    lacking = [row for row, entry in zip(rows, matched, strict=True) if entry is None and not row.error]
    filled: list[StoredLine] = [
        entry or RowError("no_response", f"No line of {path} names this row.") for entry in matched
    ]
    if renamed and (lacking or _first_misfit(rows, filled)):
        return None
    if len(lacking) > sum(isinstance(each, RowError) for each in entries):
        raise SetupError(
            f"{path} has no reply to {len(lacking):,} of the {len(rows):,} rows, such as {lacking[0].origin}. "
            "Answer those too, or give a --dataset without them."
        )
    return filled


def _same_file(file: str, others: set[str]) -> str | None:
    """Return the one of `others` whose path ends most like `file`. `infer` may have run in another folder."""
    parts = Path(os.path.abspath(file)).parts[::-1]
    shared = {other: len(os.path.commonprefix([parts, Path(os.path.abspath(other)).parts[::-1]])) for other in others}
    most = max(shared.values())
    nearest = [other for other in others if shared[other] == most]
    return nearest[0] if most and len(nearest) == 1 else None


def _by_id(rows: Sequence[RowOrError], entries: Sequence[StoredLine]) -> list[StoredLine] | None:
    """Match by a column whose values tell the replies apart, and that every row has a reply under."""
    for column in ID_COLUMNS:
        named = {str(each[column]): each for each in entries if isinstance(each, dict) and column in each}
        ids = [str(named_columns(row.record).get(column)) for row in rows]
        sound = [name for name, row in zip(ids, rows, strict=True) if not row.error]
        if len(named) == len(entries) and len(set(sound)) == len(sound) and named.keys() >= set(sound):
            return [named.get(name, {}) for name in ids]
    return None


def _by_order(path: str, rows: Sequence[RowOrError], entries: list[StoredLine]) -> list[StoredLine]:
    if len(entries) != len(rows):
        raise SetupError(
            f"{path} has {len(entries):,} replies, and the dataset has {len(rows):,} rows. Give one line with a "
            '"response" for each row, in the same order. A blank line is no reply: write an empty one as "".'
        )
    return entries


def _first_misfit(rows: Sequence[RowOrError], entries: Sequence[StoredLine]) -> RowOrError | None:
    """Return the first row whose question is not the one that is stored with its reply."""
    for row, entry in zip(rows, entries, strict=True):
        asked, answered = _question(row.record), _question(entry) if isinstance(entry, dict) else None
        if None not in (asked, answered) and asked != answered:
            return row
    return None


def _question(record: Record) -> str | None:
    messages = record.get("messages")
    for message in reversed(messages) if isinstance(messages, list) else ():
        if isinstance(message, dict) and message.get("role") == "user":
            content = message.get("content")
            return re.sub(r"<image>|<video>|\s", "", content) if isinstance(content, str) else None
    return None


def _reply(entry: StoredLine) -> StoredReply:
    if isinstance(entry, RowError):
        return StoredReply(error=entry)
    reply, labels = entry.get("response"), entry.get("labels")
    if reply is None:
        detail = f'There is no "response": {entry["error"]}' if entry.get("error") else 'There is no "response".'
        return StoredReply(error=RowError("no_response", detail, 'Write an empty reply as "".', Origin.of(entry)))
    text = reply if isinstance(reply, str) else json.dumps(reply, ensure_ascii=False, default=str)
    return StoredReply(text, labels=labels if isinstance(labels, str) else None)
