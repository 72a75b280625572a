"""The record of rows that a run left out. It is a file, so that loader workers and ranks all add to it."""

from __future__ import annotations

import json
import logging
import os
from collections import Counter
from pathlib import Path

from swift_ext.errors import NOT_BROKEN, RowError

FILE = "skipped_rows.jsonl"
MOST_LOGGED = 200

logger = logging.getLogger("swift_ext")


def is_fatal(error: RowError, strict: bool) -> bool:
    return strict and error.cause not in NOT_BROKEN


class SkippedRows:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.path = Path(folder, FILE)
        self._logged = 0

    def clear(self) -> None:
        self.path.unlink(missing_ok=True)

    def record(self, error: RowError, action: str = "skipped") -> None:
        """`action` says what became of the row, as a past participle."""
        self._logged += 1
        if self._logged <= MOST_LOGGED:
            logger.warning("Row %s: %s", action, error)
        if self._logged == MOST_LOGGED:
            logger.warning("Further rows are named only in %s.", self.path)
        origin = error.origin
        entry = {"file": origin and origin.file, "line": origin and origin.line, "cause": error.cause}
        line = json.dumps({**entry, "message": error.message, "action": action}) + "\n"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(self.path, "ab", buffering=0) as file:
            file.write(line.encode())

    def counts(self) -> Counter[str]:
        """Rows by cause. A row that fails in every epoch counts once."""
        if not self.path.is_file():
            return Counter()
        entries = [json.loads(line) for line in self.path.read_text().splitlines()]
        rows = {(entry["file"], entry["line"] or index, entry["cause"]) for index, entry in enumerate(entries)}
        return Counter(cause for _, _, cause in rows)

    def summarise(self) -> None:
        if counts := self.counts():
            causes = ", ".join(f"{cause}: {count}" for cause, count in sorted(counts.items()))
            logger.warning("Rows not trained on: %d (%s). %s names each.", counts.total(), causes, self.path)
        else:
            logger.info("Rows not trained on: 0.")
