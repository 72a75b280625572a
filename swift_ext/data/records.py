"""A record is one row as its file holds it, with its origin. `readers` makes them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from swift_ext.errors import ORIGIN_KEY, SOURCE_KEY, Origin, RowError

Record = dict[str, Any]
Message = dict[str, Any]
Outcomes = Iterator[Record | RowError]

NOTES_KEY = "swift_ext_notes"
"""The dataset column that carries warnings and faults from loading to planning, where they are reported."""
_FAULT = "fault"
"""Follows a note's cause, detail and remedy where the row must not reach a model."""

KEPT_SOLUTION = "__#solution"
"""ms-swift's copy of the column `solution`, which outlives the original's becoming the reply."""

TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
INDEXED_SUFFIX = ".indexed.jsonl"
"""Ends a file of rows that came from memory. They count from 0, as they did there."""
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
SUFFIXES = (*TEXT_SUFFIXES, *(f"{each}.gz" for each in TEXT_SUFFIXES), ".parquet", *TAR_SUFFIXES)
FORMATS = "JSONL, JSON, CSV or TSV (each also as .gz), Parquet, or a WebDataset .tar"


class FileError(RowError):
    """A file of which nothing more can be read. It stops a run whatever `--strict` says."""


def is_supported(path: str) -> bool:
    """Whether `readers.read` takes a file of this name."""
    return path.lower().endswith(SUFFIXES)


def without_nulls(row: Mapping[str, Any]) -> Record:
    """A dataset gives every row the columns of all the others, as nulls."""
    return {name: value for name, value in row.items() if value is not None}


def own_columns(row: Mapping[str, Any]) -> Record:
    """The row without the columns that swift_ext adds."""
    return {name: value for name, value in row.items() if name not in (ORIGIN_KEY, NOTES_KEY, SOURCE_KEY)}


def folder_of(row: Mapping[str, Any]) -> str | None:
    """The folder of the row's dataset file, if it came from one on this machine."""
    origin = Origin.of(row)
    if origin and os.path.isfile(origin.file):
        return os.path.dirname(os.path.abspath(origin.file))
    return os.path.abspath(origin.file) if origin and os.path.isdir(origin.file) else None


def notes_of(row: Mapping[str, Any]) -> list[RowError]:
    """The warnings that the row carries."""
    return [RowError(*note) for note in row.get(NOTES_KEY) or () if note[3:] != [_FAULT]]


def raise_fault(row: Mapping[str, Any]) -> None:
    """Raise the first error that the row carries. Stored replies can be scored against the row all the same."""
    for note in row.get(NOTES_KEY) or ():
        if note[3:] == [_FAULT]:
            raise RowError(*note[:3])


def add_fault(row: Record, faults: Iterable[RowError]) -> None:
    """Let the row carry the first of `faults`, if there is one."""
    if fault := next(iter(faults), None):
        row[NOTES_KEY] = [*(row.get(NOTES_KEY) or []), [fault.cause, fault.detail, fault.remedy, _FAULT]]


def add_notes(row: Record, notes: Iterable[RowError]) -> None:
    """Let the row carry `notes` too."""
    for note in notes:
        entry, carried = [note.cause, note.detail, note.remedy], row.get(NOTES_KEY) or []
        if entry not in carried:
            row[NOTES_KEY] = [*carried, entry]


def renamed(record: Record, columns: Mapping[str, str]) -> Record:
    """Apply `--columns`, in any letter case. Where two values claim a name, the second stays under another."""
    targets = {old.lower(): new for old, new in columns.items()}
    moved = {name: targets[name.lower()] for name in record if name.lower() in targets}
    result: Record = {}
    for name in sorted(record, key=lambda name: name not in moved):
        new = moved.get(name, name)
        if result.get(new) is None:
            result[new] = record[name]
        elif record[name] is not None:
            result[f"{name} (replaced)" if name == new else name] = record[name]
    return result


def describe(value: object, depth: int = 2) -> str:
    """A value's shape in a few words, for an error about a layout."""
    if isinstance(value, Mapping):
        return f"an object with {', '.join(map(str, list(value)[:8])) or 'nothing in it'}"
    if isinstance(value, list | tuple):
        if not value:
            return "an empty list"
        return f"a list that starts with {describe(value[0], depth - 1)}" if depth else "a list"
    names = {str: "text", bytes: "bytes", bool: "true or false", int: "a number", float: "a number", type(None): "null"}
    return names.get(type(value), type(value).__name__)
