"""What happens to a row that cannot be used: it stops the job, or it is left out and named."""

from __future__ import annotations

import json
import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from swift_ext.data.summary import likely_fix, sum_up
from swift_ext.errors import FILTERED, NOT_BROKEN, Facts, Origin, RowError, SetupError
from swift_ext.logs import dispensable

FILE = "skipped_rows.jsonl"
MOST_LOGGED = 200
MOST_UNFIT_PERCENT = 5
"""Under `--strict`, how much of a split may be too long or teach nothing."""

logger = logging.getLogger("swift_ext")

_unwritten: dict[Path, list[RowError]] = {}
"""The rows that this process could not add to each file. They still count."""


def is_fatal(error: RowError, strict: bool) -> bool:
    """Whether the row stops the job. `--strict` stops at a broken row. For those that do not fit, see `check_share`."""
    return strict and error.cause not in (*NOT_BROKEN, FILTERED)


class SkippedRows:
    """The rows that a job has left out. The record is a file in `folder`, so that workers and ranks all add to it.

    Without a folder, rows are named only in the log. Where every rank meets the same rows, all but one are `quiet`.
    `split` is "training" or "validation", for the rows of one of them.
    """

    def __init__(
        self, folder: str | os.PathLike[str] | None, strict: bool = False, quiet: bool = False, split: str = ""
    ) -> None:
        self.path = Path(folder, FILE) if folder else None
        self.strict, self.quiet, self.split = strict, quiet, split
        self._unfit: dict[object, RowError] = {}
        self._named: set[tuple[Origin | None, str]] = set()
        self._logged = self._bytes_read = 0

    def skip(self, error: RowError, action: str = "skipped") -> None:
        """Raise `error` if it is fatal. Otherwise name its row, once however many epochs come back to it.

        `action` says what became of the row, as a past participle.
        """
        if is_fatal(error, self.strict):
            raise error
        self._count(error)
        if not self.record(error, action):
            return
        self._logged += 1
        if self._logged <= MOST_LOGGED or self.path is None or self.path in _unwritten:
            logger.warning("Row %s: %s", action, error)
        if self._logged == MOST_LOGGED and self.path:
            logger.warning("Further rows are named only in %s.", self.path)

    def check_share(self, rows: int) -> None:
        """Under `--strict`, stop the job if too many of the split's `rows` have been left out as unfit."""
        if not self.strict or 100 * len(self._unfit) <= MOST_UNFIT_PERCENT * rows:
            return
        errors = list(self._unfit.values())
        first = errors[0]
        fix = likely_fix([error for error in errors if error.cause == first.cause])
        share = f"{len(errors):,} of {rows:,} {self.split or 'dataset'} rows are too long or teach nothing"
        sentences = [f"{share}, which is over {MOST_UNFIT_PERCENT}%.", f"The first is {first}", fix]
        raise SetupError(" ".join(filter(None, [*sentences, "--strict false goes on without them."])))

    def _count(self, error: RowError) -> None:
        if self.strict and error.cause in NOT_BROKEN:
            self._unfit.setdefault(error.origin or object(), error)

    def record(self, error: RowError, action: str = "skipped") -> bool:
        """Add the row to the file, without a word in the log. Returns whether it is new."""
        if self.quiet or self._is_named(error):
            return False
        origin = error.origin
        self._named.add((origin, error.cause))
        if self.path:
            entry = {"file": origin and origin.file, "line": origin and origin.line, "cause": error.cause}
            known = {name: fact for name, fact in vars(error.facts).items() if fact and name != "public_detail"}
            line = json.dumps({**entry, "message": error.message, "action": action, "split": self.split, **known})
            if not _append(self.path, line):
                _unwritten.setdefault(self.path, []).append(error)
        return True

    def _is_named(self, error: RowError) -> bool:
        """Whether this process or another has named the row for this cause."""
        lines = self._lines(self._bytes_read)
        self._bytes_read += sum(map(len, lines))
        for known, split in _entries(lines):
            if known.origin and split == self.split:
                self._count(known)
            self._named.add((known.origin, known.cause))
        return error.origin is not None and (error.origin, error.cause) in self._named

    def _lines(self, offset: int = 0) -> list[bytes]:
        """The record's lines from `offset` on, but not one that another process is still writing."""
        if self.path is None or not self.path.is_file():
            return []
        with self.path.open("rb") as file:
            file.seek(offset)
            return [line for line in file if line.endswith(b"\n")]

    def clear(self) -> None:
        """Forget an earlier job's rows."""
        if self.path:
            self.path.unlink(missing_ok=True)
            _unwritten.pop(self.path, None)

    def errors(self) -> list[RowError]:
        """The recorded errors. One that two processes wrote at the same moment is listed once."""
        recorded = [error for error, _ in _entries(self._lines())]
        errors = enumerate([*recorded, *_unwritten.get(self.path or Path(), ())])
        return list({(error.origin or number, error.cause): error for number, error in errors}.values())

    def counts(self) -> Counter[str]:
        """The number of rows for each cause."""
        return Counter(error.cause for error in self.errors())

    def explain(self) -> None:
        """Log each cause that several rows share, with its likely fix."""
        for paragraph in sum_up(self.errors()):
            logger.warning("%s", paragraph)

    def summarise(self) -> None:
        """Log how many rows were left out, by cause."""
        self.explain()
        if counts := self.counts():
            causes = ", ".join(f"{cause}: {count}" for cause, count in sorted(counts.items()))
            logger.warning("Rows not trained on: %d (%s). %s names each.", counts.total(), causes, self.path)
        else:
            logger.info("Rows not trained on: 0.")


def _append(path: Path, line: str) -> bool:
    """Returns whether it could."""
    with dispensable(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab") as file:
            file.write(f"{line}\n".encode())
        return True
    return False


def _entries(lines: list[bytes]) -> Iterator[tuple[RowError, str]]:
    """Each line's error and split. A disk that was full for a while may have left half a line."""
    for line in lines:
        with suppress(json.JSONDecodeError):
            entry = json.loads(line)
            origin = entry["file"] and Origin(entry["file"], entry["line"])
            facts = Facts(path=entry.get("path"), tokens=entry.get("tokens"))
            yield RowError(entry["cause"], entry["message"], "", origin, facts=facts), entry.get("split", "")
