"""Errors that tell the user where the fault is, what it is and how to mend it."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

from swift_ext.redaction import redact

ORIGIN_KEY = "swift_ext_origin"
"""The dataset column that holds each row's `Origin`, as text."""
SOURCE_KEY = "swift_ext_source"
"""The dataset column that holds, under their own names, the columns from which a row's messages were made."""
NOT_BROKEN = ("too_long", "no_supervised_tokens")
"""Causes for which a row is left out and counted even under `--strict true`: it is sound, but does not fit."""
FILTERED = "filtered"
"""The cause of a row that the user's own preprocessor, flag or review leaves out. It is never fatal."""


@dataclass(frozen=True)
class Origin:
    """Where a row came from. `line` counts from 1: the file's line for JSONL, the record otherwise."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> Origin | None:
        file, _, line = str(row.get(ORIGIN_KEY) or "").rpartition(":")
        return cls(file, int(line)) if line.isdigit() else None


@dataclass(frozen=True)
class Facts:
    """What an error's text says, for the code that acts on it. Each cause fills in only its own."""

    path: str | None = None
    """The missing file, as the row names it."""
    tokens: int | None = None
    """The length of a row that is too long."""
    public_detail: str | None = None
    """The detail without what was read from a file or a server, for a client that may not see that."""


class RowError(ValueError):
    """A row that cannot be trained on or answered.

    `cause` is a short, stable name that reports count by, such as `missing_file`. `detail` says what was
    found and `remedy` what to do. The code that knows the row fills in `origin` as the error passes.
    """

    def __init__(
        self,
        cause: str = "",
        detail: str = "",
        remedy: str = "",
        origin: Origin | None = None,
        *,
        facts: Facts | None = None,
        message: str = "",
    ) -> None:
        """`message` is an error's whole text. torch's DataLoader rebuilds a worker's error from that alone."""
        self.detail = redact(detail or message)
        super().__init__(cause, self.detail, remedy, origin)
        self.cause = cause
        self.remedy = remedy
        self.origin = origin
        self.facts = facts or Facts()

    def at(self, origin: Origin | None) -> RowError:
        """A copy of the error for one row. Rows that share an image share its error."""
        error = copy(self)
        error.origin = origin
        return error

    @property
    def message(self) -> str:
        return redact(f"{self.detail} {self.remedy}".strip())

    def __str__(self) -> str:
        if not self.cause:
            return self.detail
        where = f"{self.origin}: " if self.origin else ""
        return f"{where}[{self.cause}] {self.message}"

    def __reduce__(self) -> tuple[type, tuple[object, ...], dict[str, Facts]]:
        return type(self), (self.cause, self.detail, self.remedy, self.origin), {"facts": self.facts}


class SetupError(ValueError):
    """A flag, environment variable or checkpoint that the job cannot run with."""

    def __str__(self) -> str:
        return redact(super().__str__())
