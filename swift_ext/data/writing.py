"""Writes rows as JSONL, for the commands that make datasets."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from swift_ext.data.records import SUFFIXES, Record
from swift_ext.outputs import OutputFile


def split_path(whole: Path, split: str) -> Path:
    """rows.train.jsonl for rows.jsonl, or for rows.csv.gz."""
    endings = [ending for ending in SUFFIXES if whole.name.lower().endswith(ending)]
    stem = whole.name[: len(whole.name) - max(map(len, endings), default=0)]
    return whole.with_name(f"{stem}.{split}.jsonl")


def write_rows(rows_by_file: Mapping[OutputFile, Iterable[Record]]) -> None:
    """Write each file's rows. None takes its name before all are written, so that the files always belong together."""
    with ExitStack() as stack:
        for output, rows in rows_by_file.items():
            file = stack.enter_context(output.open())
            for row in rows:
                file.write(json.dumps(row, ensure_ascii=False, default=as_text) + "\n")
            file.flush()


def as_text(value: object) -> str:
    """What Parquet and WebDataset hold and JSON does not: media as base64, and the likes of dates as they print."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
