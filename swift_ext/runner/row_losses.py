"""The record, in each checkpoint, of every row's loss in each epoch so far."""

from __future__ import annotations

import hashlib
import json
import os
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from swift_ext.errors import SetupError
from swift_ext.outputs import whole_file

LOSSES_FILE = "swift_ext_losses.npz"
LOSSES_FORMAT = 1
MOST_HASHED_BYTES = 2**26

VISIT = np.dtype(
    [
        ("file", "<u4"),  # An index into `RowLosses.files`.
        ("line", "<u4"),
        ("epoch", "<u4"),  # Counted from 1.
        ("step", "<u4"),
        ("tokens", "<u4"),  # How many are supervised.
        ("total", "<f4"),  # The sum of their losses.
        ("worst", "<f4"),  # The highest of them.
    ]
)
"""One pass of the model over a row, or over one piece of a row that is split."""


@dataclass(frozen=True)
class RowLosses:
    """The visits of a run. They name rows by file and line, so they hold for any ranks, batch size and packs."""

    files: dict[str, str] = field(default_factory=dict)
    """The `stamp` of each dataset file, by its name."""
    visits: np.ndarray = field(default_factory=lambda: np.zeros(0, VISIT))

    @classmethod
    def joined(cls, parts: Sequence[RowLosses]) -> RowLosses:
        """The visits of all `parts`, in the order of their steps."""
        files: dict[str, str] = {}
        for part in parts:
            files.update(part.files)
        numbers = {name: number for number, name in enumerate(files)}
        tables = []
        for part in parts:
            table = part.visits.copy()
            table["file"] = np.array([numbers[name] for name in part.files], int)[table["file"]]
            tables.append(table)
        visits = np.concatenate(tables)
        return cls(files, visits[np.argsort(visits["step"], kind="stable")])

    def changed_files(self) -> list[str]:
        """The files that are gone, or whose lines may no longer be the rows that were trained."""
        return [name for name, then in self.files.items() if stamp(name) != then]

    def without(self, names: Sequence[str]) -> RowLosses:
        """The visits to the rows of all other files."""
        is_kept = np.array([name not in names for name in self.files], bool)
        visits = self.visits[is_kept[self.visits["file"]]]
        visits["file"] = (is_kept.cumsum() - 1)[visits["file"]]
        return RowLosses({name: then for name, then in self.files.items() if name not in names}, visits)

    def save(self, checkpoint: str | os.PathLike[str]) -> None:
        Path(checkpoint).mkdir(parents=True, exist_ok=True)
        with whole_file(Path(checkpoint, LOSSES_FILE)) as partial, partial.open("wb") as file:
            np.savez(file, format=LOSSES_FORMAT, files=json.dumps(self.files), visits=self.visits)

    @classmethod
    def load(cls, checkpoint: str | os.PathLike[str]) -> RowLosses | None:
        """What `save` wrote, or None if the checkpoint has no such record."""
        path = Path(checkpoint, LOSSES_FILE)
        if not path.is_file():
            return None
        try:
            with path.open("rb") as file, np.load(file) as saved:
                if saved["format"] == LOSSES_FORMAT:
                    return cls(json.loads(saved["files"].item()), saved["visits"])
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise SetupError(f"{path} is damaged, or cannot be read.") from error
        raise SetupError(f"{path} is not in format {LOSSES_FORMAT}, which this swift_ext reads.")


def stamp(name: str) -> str:
    """A file's size and a hash of its start. It is empty for a name that is no file, such as a dataset on the hub."""
    try:
        with open(name, "rb") as file:
            return f"{os.path.getsize(name)}:{hashlib.sha256(file.read(MOST_HASHED_BYTES)).hexdigest()}"
    except OSError:
        return ""


def visits_of(rows: np.ndarray, losses: np.ndarray, count: int) -> np.ndarray:
    """A visit for each of `count` rows, with only its losses filled in. `rows` says whose each token's loss is."""
    visits = np.zeros(count, VISIT)
    visits["tokens"] = np.bincount(rows, minlength=count)
    visits["total"] = np.bincount(rows, losses, minlength=count)
    np.maximum.at(visits["worst"], rows, losses)
    return visits
