"""A record is one row as its file holds it, with its origin. `readers` makes them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from swift_ext.errors import RowError

Record = dict[str, Any]
Outcomes = Iterator[Record | RowError]

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


class FileError(RowError):
    """A file of which nothing more can be read. It stops a run whatever `--strict` says."""


def is_supported(path: str) -> bool:
    """Whether `readers.read` takes a file of this name."""
    return path.lower().endswith(SUFFIXES)
