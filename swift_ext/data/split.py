"""Divides a dataset into training and validation rows, with nothing in common."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from random import Random

from swift_ext.data import layouts, readers
from swift_ext.data.groups import Groups, hold_out
from swift_ext.data.inputs import files_of_rows
from swift_ext.data.media_files import MediaFiles
from swift_ext.data.records import FORMATS, Record, is_supported, own_columns
from swift_ext.data.writing import split_path, write_rows
from swift_ext.errors import Origin, RowError, SetupError
from swift_ext.outputs import OutputFile
from swift_ext.settings import Settings

MOST_NAMED = 5
FAR_OFF = 1.5
"""A validation set this many times larger or smaller than was asked for is explained."""


def split(source: Path, share: float, columns: Sequence[str], seed: int, overwrite: bool) -> None:
    """Write the two files beside the dataset, where its relative paths still hold. `share` is validation's."""
    if not 0 < share < 1:
        raise SetupError(f"--val is {share:g}. Give the share of rows for validation, such as 0.1.")
    if not os.path.isfile(source) or not is_supported(source.name):
        raise SetupError(f"{source} is no file of rows. Give {FORMATS}. `swift-ext convert` makes rows of labels.")
    training, validation = (
        OutputFile.claim(split_path(source, side), [source], overwrite=overwrite) for side in ("train", "val")
    )
    root = Settings.current().media_root
    groups = _groups(source, columns, MediaFiles(root, decode=True))
    total = sum(map(len, groups))
    wanted = max(1, round(total * share))
    held_out = set(hold_out(groups, wanted, Random(seed)))
    for output in (training, validation):
        output.spare(files_of_rows(_rows(source), root))

    def side(is_validation: bool) -> Iterator[Record]:
        return (
            own_columns(layouts.parse_table_cells(row))
            for number, row in enumerate(_rows(source))
            if (number in held_out) == is_validation
        )

    write_rows({training: side(False), validation: side(True)})
    print(f"Wrote {total - len(held_out):,} rows to {training.path}, and {len(held_out):,} to {validation.path}.")
    if not 1 / FAR_OFF < len(held_out) / wanted < FAR_OFF:
        _say(f"{wanted:,} rows were asked for, but groups stay whole, and the largest has {max(map(len, groups)):,}.")


def _rows(source: Path) -> Iterator[Record]:
    """Every row must be in one of the files, so one that cannot be read stops the split."""
    for row in readers.read(str(source)):
        if isinstance(row, RowError):
            raise row
        yield row


def _groups(source: Path, columns: Sequence[str], files: MediaFiles) -> list[list[int]]:
    groups, unused, names = Groups(), set(columns), dict[str, None]()
    blanks = 0
    for record in _rows(source):
        try:
            row = layouts.parse_cells(record)
        except RowError as error:
            raise error.at(Origin.of(record)) from None
        values = {column: value for column in columns if (value := _value(row, column))}
        # A row with no media is about its own text, so its repeats go with it.
        keys: list[Hashable] = [*files.keys(row)] or [hashlib.sha256(ascii(own_columns(row)).encode()).digest()]
        groups.add([*keys, *values.items()])
        names |= dict.fromkeys(own_columns(row))
        unused -= set(values)
        blanks += len(values) < len(set(columns))
    if not names:
        raise SetupError(f"{source} has no rows.")
    if unused:
        raise SetupError(f"No row of {source} has a value for --by {min(unused)}. The columns are {', '.join(names)}.")
    if blanks:
        _say(f"{blanks:,} rows have no value for --by, and are kept together only by their media.")
    if joined := groups.join_copies(files):
        _say(f"{joined:,} files are resized or re-encoded copies of others, and stay with them.")
    if files.unread:
        _say(f"{len(files.unread):,} files cannot be read, so no copies of them are found:")
        for message in sorted(error.message for error in files.unread)[:MOST_NAMED]:
            print(f"  {message}", file=sys.stderr)
    found = groups.rows()
    if len(found) < 2:
        shared = "media or a value of --by" if columns else "media"
        raise SetupError(
            f"All rows of {source} are linked by {shared}, so any split would leak. Add rows about others."
        )
    return found


def _value(row: Record, column: str) -> str:
    """The column's value as text, so that 7 and "7" are one group. Empty where the row has none."""
    value: object = row
    for key in [column] if column in row else column.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or isinstance(value, str):
        return (value or "").strip()
    return json.dumps(value, sort_keys=True, default=repr)


def _say(text: str) -> None:
    print(f"swift-ext: {text}", file=sys.stderr)
