"""Lists the files that a command may read, so that no output is written over one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from urllib.parse import unquote

from swift_ext.config import Config, flags_in
from swift_ext.data.entries import COLUMNS
from swift_ext.data.records import Record, folder_of
from swift_ext.errors import Origin

WRITTEN = ("output_dir", "logging_dir", "result_path")
"""Flags whose value is no input."""


def named_files(words: Sequence[str]) -> Iterator[str]:
    """Whatever may be a path in a command's words, and in the config that they start with."""
    config = Config.of(words)
    if config.path:
        yield str(config.path)
    for flags in (config.flags, flags_in(config.typed)):
        yield from paths_in([values for name, values in flags.items() if name not in WRITTEN])


def paths_in(values: Sequence[object]) -> Iterator[str]:
    """Whatever may be a path in flags' values."""
    for text in _texts(values):
        yield text
        # `FILE#100` takes 100 rows, and `FOLDER:SUBSET` a subset.
        yield text.rpartition("#")[0]
        yield text.rpartition(":")[0]


def files_of_rows(rows: Iterable[Record], root: str | None) -> Iterator[str]:
    """Each row's dataset file, and every place where its media may be. `root` is `ROOT_IMAGE_DIR`."""
    for row in rows:
        origin = Origin.of(row)
        if origin:
            yield origin.file
        folders = ("", root or "", folder_of(row) or "")
        for name in _texts([row.get(column) for column in COLUMNS]):
            if name.startswith("file://"):
                name = unquote(name.removeprefix("file://").removeprefix("localhost"))
            for folder in folders:
                yield os.path.join(folder, os.path.expanduser(name.strip()))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _texts(list(value.values()))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _texts(each)
