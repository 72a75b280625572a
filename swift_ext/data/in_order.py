"""A dataset's rows together with those that could not be read, for commands that owe a result for every row."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from datasets import Dataset

from swift_ext.data.records import Record
from swift_ext.errors import FILTERED, ORIGIN_KEY, Origin, RowError


@dataclass(frozen=True)
class RowOrError:
    """A row's columns, or the reason why it has none."""

    origin: Origin | None
    record: Record = field(default_factory=dict)
    error: RowError | None = None


class RowsWithErrors:
    """The loaded `rows` in their order, with each of `errors` before the first later line of its file.

    A row that the user chose to filter out has no place.
    """

    def __init__(self, rows: Dataset, errors: Iterable[RowError]) -> None:
        self._rows = rows
        once_each: dict[Origin | RowError, RowError] = {}
        for error in errors:
            if error.cause != FILTERED:
                once_each.setdefault(error.origin or error, error)
        self._errors = sorted(once_each.values(), key=_line)

    def __len__(self) -> int:
        return len(self._rows) + len(self._errors)

    def __iter__(self) -> Iterator[RowOrError]:
        waiting: defaultdict[str | None, deque[RowError]] = defaultdict(deque)
        for error in self._errors:
            waiting[error.origin.file if error.origin else None].append(error)
        rows_to_come = self._rows_in_each_file()
        for record in self._rows:
            origin = Origin.of(record)
            if origin is None:
                yield RowOrError(None, record)
                continue
            errors = waiting[origin.file]
            while errors and _line(errors[0]) < origin.line:
                yield _broken(errors.popleft())
            yield RowOrError(origin, record)
            rows_to_come[origin.file] -= 1
            if not rows_to_come[origin.file]:
                yield from map(_broken, waiting.pop(origin.file))
        for errors in waiting.values():
            yield from map(_broken, errors)

    def _rows_in_each_file(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        if self._errors and ORIGIN_KEY in self._rows.column_names:
            for record in self._rows.select_columns(ORIGIN_KEY):
                if origin := Origin.of(record):
                    counts[origin.file] += 1
        return counts


def _line(error: RowError) -> int:
    return error.origin.line if error.origin else 0


def _broken(error: RowError) -> RowOrError:
    return RowOrError(error.origin, error=error)
