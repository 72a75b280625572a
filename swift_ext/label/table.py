"""The labelled lines, kept on disk until they are written, least sure first."""

from __future__ import annotations

import csv
import json
import logging
import sqlite3
from collections.abc import Iterator
from typing import TextIO

from swift_ext.data.cells import as_cell
from swift_ext.data.records import Record
from swift_ext.data.reviewed import COLUMNS, CONFIDENCE, OPTIONAL_COLUMNS
from swift_ext.data.writing import as_text
from swift_ext.errors import SetupError
from swift_ext.outputs import OutputFile

logger = logging.getLogger("swift_ext")

MOST_FIELDS = 200
LONGEST_CELL = 32_767
"""Excel would cut a longer one."""


class Table:
    """Its memory does not grow with its lines: SQLite sorts them in a temporary file."""

    def __init__(self) -> None:
        self._lines = sqlite3.connect("")
        self._lines.execute("CREATE TABLE lines (confidence REAL, line TEXT)")
        self._optional: set[str] = set()
        self._fields: dict[str, None] = {}
        self._has_more_fields = False

    def add(self, line: Record) -> None:
        self._optional.update(line.keys() & set(OPTIONAL_COLUMNS))
        for name in (name for name in line if name + CONFIDENCE in line and name not in self._fields):
            if len(self._fields) < MOST_FIELDS:
                self._fields[name] = None
            else:
                self._has_more_fields = True
        self._lines.execute("INSERT INTO lines VALUES (?, ?)", [line["confidence"], json.dumps(line, default=as_text)])

    def __iter__(self) -> Iterator[Record]:
        """Lines that have failed come first."""
        return (
            json.loads(line) for (line,) in self._lines.execute("SELECT line FROM lines ORDER BY confidence, rowid")
        )

    def write(self, output: OutputFile) -> None:
        """As CSV or JSONL, by the file's name."""
        if self._has_more_fields:
            logger.warning("Only the first %d fields get columns. The column answer has them all.", MOST_FIELDS)
        fields = [column for name in self._fields for column in (name, name + CONFIDENCE)]
        optional = [name for name in OPTIONAL_COLUMNS if name in self._optional]
        columns = sorted([*COLUMNS, *optional, *fields], key=lambda name: name == "model_answer")
        with output.open() as file:
            if output.path.suffix.lower() == ".csv":
                self._write_csv(file, [name for name in columns if name != "probabilities"])
                return
            for line in self:
                file.write(
                    json.dumps({name: line[name] for name in columns if name in line}, ensure_ascii=False) + "\n"
                )

    def _write_csv(self, file: TextIO, columns: list[str]) -> None:
        # Without a byte-order mark, Excel would read the file in the machine's own encoding.
        file.write("\ufeff")
        writer = csv.writer(file)
        writer.writerow(map(as_cell, columns))
        confidences = {"confidence", *(name + CONFIDENCE for name in self._fields)}
        for line in self:
            cells = [_cell(line.get(name), name in confidences) for name in columns]
            if max(map(len, cells)) > LONGEST_CELL:
                raise SetupError(
                    f"The line for {line['file'] or line.get('source')} is too long for a spreadsheet's cell. Run this "
                    "again with an --output that ends in .jsonl. The answers are kept, so that is quick."
                )
            writer.writerow(cells)


def _cell(value: object, is_confidence: bool) -> str:
    if value is None:
        return ""
    if is_confidence:
        return str(value)
    return as_cell(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
