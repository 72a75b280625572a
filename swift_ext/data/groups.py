"""Splits rows into training and validation so that nothing they are about is on both sides, and finds such leaks.

`swift-ext split`, `--split_dataset_ratio` and `swift-ext check` all decide here.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from random import Random

from swift_ext.data.media_files import MediaFiles
from swift_ext.data.records import Record
from swift_ext.errors import Origin, RowError

MOST_SEARCHES = 4
"""A search joins each file to its nearest copies. Only a file with very many needs another."""


class Groups:
    """Rows that share a key are one group, and so are groups that share a row."""

    def __init__(self) -> None:
        self._parents: list[int] = []
        self._first_rows: dict[Hashable, int] = {}

    def add(self, keys: Iterable[Hashable]) -> None:
        """Add the next row."""
        row = len(self._parents)
        self._parents.append(row)
        for key in keys:
            self._join(self._first_rows.setdefault(key, row), row)

    def join_copies(self, files: MediaFiles) -> int:
        """Join the groups whose files are copies of each other. Returns how many fewer groups there are."""
        joined, keys = 0, list(files.names)
        for _ in range(MOST_SEARCHES):
            pairs = files.copies({key: self._root(self._first_rows[key]) for key in keys})
            joined += sum(self._join(self._first_rows[first], self._first_rows[second]) for first, second in pairs)
            keys = list(dict.fromkeys(key for pair in pairs for key in pair))
        return joined

    def rows(self) -> list[list[int]]:
        """Each group's rows, by number and in order."""
        groups: dict[int, list[int]] = {}
        for row in range(len(self._parents)):
            groups.setdefault(self._root(row), []).append(row)
        return list(groups.values())

    def _root(self, row: int) -> int:
        while self._parents[row] != row:
            self._parents[row] = self._parents[self._parents[row]]
            row = self._parents[row]
        return row

    def _join(self, first: int, second: int) -> bool:
        first, second = sorted((self._root(first), self._root(second)))
        self._parents[second] = first
        return first != second


def hold_out(groups: Sequence[list[int]], wanted: int, random: Random | None) -> list[int]:
    """The rows of some groups, but never of all, as near to `wanted` rows as one pass over them comes.

    The groups are taken in a random order, or else from the end.
    """
    order = random.sample(groups, len(groups)) if random else groups[::-1]
    chosen: list[int] = []
    taken = 0
    for group in order:
        missing = wanted - len(chosen)
        if abs(missing - len(group)) < missing and taken + 1 < len(groups):
            chosen += group
            taken += 1
    if not chosen and wanted > 0 and len(groups) > 1:
        chosen = min(order, key=len)
    return sorted(chosen)


class Splitter:
    """Splits a job's datasets one after another. A file keeps the side that it took in an earlier one."""

    def __init__(self) -> None:
        self._is_held_out: dict[str, bool] = {}
        self.wanted = 0
        """How many rows have been asked for in all."""

    def hold_out(self, keys_by_row: Sequence[Sequence[str]], wanted: int, random: Random | None) -> list[int]:
        """The numbers of about `wanted` rows for validation, given the keys of each row's files."""
        self.wanted += wanted
        groups = Groups()
        for keys in keys_by_row:
            groups.add(keys)
        free, held_out = [], []
        for group in groups.rows():
            sides = {self._is_held_out.get(key) for row in group for key in keys_by_row[row]} - {None}
            if not sides:
                free.append(group)
            elif sides == {True}:
                held_out += group
        held_out += hold_out(free, wanted - len(held_out), random)
        chosen = set(held_out)
        for row, keys in enumerate(keys_by_row):
            for key in keys:
                self._is_held_out.setdefault(key, row in chosen)
        return sorted(held_out)


def leaks(training: Iterable[Record], validation: Iterable[Record], files: MediaFiles) -> Iterator[RowError]:
    """A warning for each validation row whose media, or a copy of it, is in training too."""
    held_out = [(Origin.of(row), keys) for row in validation if (keys := files.keys(row))]
    if not held_out:
        return
    trained: dict[str, Origin | None] = {}
    for row in training:
        for key in files.keys(row):
            if key not in trained:
                trained[key] = Origin.of(row)
    originals = {}
    for first, second in files.copies({key: key in trained for key in files.names}):
        copy, original = (second, first) if first in trained else (first, second)
        originals[copy] = original
    for origin, keys in held_out:
        if shared := [key for key in keys if key in trained]:
            yield leak(f"{files.names[shared[0]]} is also in the training set", trained[shared[0]], origin)
        elif copied := [key for key in keys if key in originals]:
            original = originals[copied[0]]
            fact = f"{files.names[copied[0]]} is a resized or re-encoded copy of {files.names[original]} in training"
            yield leak(fact, trained[original], origin)


def leak(fact: str, trained_at: Origin | None, origin: Origin | None) -> RowError:
    """The warning for a validation row that training has seen."""
    remedy = "Validation will flatter the model. Put all rows in one file, and divide it with `swift-ext split`."
    return RowError("shared_with_training", f"{fact}, at {trained_at}." if trained_at else f"{fact}.", remedy, origin)
