"""Errors that tell the user where the fault is, what it is and how to mend it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from swift_ext.redaction import redact

ORIGIN_KEY = "swift_ext_origin"
"""The dataset column that holds each row's `Origin`, as text."""
SOURCE_KEY = "swift_ext_source"
"""The dataset column that holds, under their own names, the columns from which a row's messages were made."""
NOT_BROKEN = ("too_long", "no_supervised_tokens")
"""Causes for which a row is left out and counted even under `--strict true`: it is sound, but does not fit."""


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


class RowError(ValueError):
    """A row that cannot be trained on or answered.

    `cause` is a short, stable name that reports count by, such as `missing_file`. `detail` says what was
    found and `remedy` what to do. The code that knows the row fills in `origin` as the error passes.
    """

    def __init__(
        self, cause: str = "", detail: str = "", remedy: str = "", origin: Origin | None = None, *, message: str = ""
    ) -> None:
        """`message` is an error's whole text. torch's DataLoader rebuilds a worker's error from that alone."""
        self.detail = redact(detail or message)
        super().__init__(cause, self.detail, remedy, origin)
        self.cause = cause
        self.remedy = remedy
        self.origin = origin

    @property
    def message(self) -> str:
        return redact(f"{self.detail} {self.remedy}".strip())

    def __str__(self) -> str:
        if not self.cause:
            return self.detail
        where = f"{self.origin}: " if self.origin else ""
        return f"{where}[{self.cause}] {self.message}"

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.cause, self.detail, self.remedy, self.origin)


class SetupError(ValueError):
    """A flag, environment variable or checkpoint that the job cannot run with."""

    def __str__(self) -> str:
        return redact(super().__str__())
