"""What happens to a row that fails while a dataset is read or streamed."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from swift.utils import is_master

from swift_ext.data.skipped import SkippedRows, is_fatal
from swift_ext.errors import Origin, RowError

logger = logging.getLogger("swift_ext")

Skip = Callable[[RowError], None]

FILTERED = "filtered"
"""The cause of a row that the user's own preprocessor leaves out. That is a choice, so it is never fatal."""


class Skips:
    """Stops at a broken row under `--strict`. Otherwise names it once, however often a stream comes back to it."""

    def __init__(self, args: Any) -> None:
        folder = getattr(args, "output_dir", None)
        self.skipped, self.strict = SkippedRows(folder) if folder else None, args.strict
        self._named: set[tuple[Origin | None, str]] = set()
        self._read = 0

    def __call__(self, error: RowError) -> None:
        if is_fatal(error, self.strict) and error.cause != FILTERED:
            raise error
        # Every rank loads the whole dataset, and only the first reads a stream.
        if not is_master():
            return
        self._learn_from_other_processes()
        if error.origin and (error.origin, error.cause) in self._named:
            return
        self._named.add((error.origin, error.cause))
        if self.skipped:
            self.skipped.record(error)
        else:
            logger.warning("Row skipped: %s", error)

    def _learn_from_other_processes(self) -> None:
        if self.skipped and self.skipped.path.is_file():
            with self.skipped.path.open("rb") as file:
                file.seek(self._read)
                for line in (line for line in file if line.endswith(b"\n")):
                    entry = json.loads(line)
                    self._named.add((Origin(entry["file"], entry["line"]), entry["cause"]))
                    self._read += len(line)


SKIP: ContextVar[Skip | None] = ContextVar("swift_ext_skip", default=None)
"""Set while ms-swift loads datasets for one of our models. Its loaders are not told which model they serve."""


@contextmanager
def reading(skip: Skip) -> Iterator[None]:
    token = SKIP.set(skip)
    try:
        yield
    finally:
        SKIP.reset(token)
