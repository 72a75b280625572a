"""Keeps the rows' signatures on disk, since each takes up to 8 KB and a dataset may have millions."""

from __future__ import annotations

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Sequence

from swift_ext.geometry.packing import Signature


class SignatureFile(Sequence[Signature]):
    """A list of signatures that takes 8 bytes of memory for each. Its temporary file goes when it does."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = array("q", [0])
        weakref.finalize(self, self._file.close)

    def append(self, signature: Signature) -> None:
        self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps((signature.symbols, signature.spans))))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, row: int) -> Signature:  # type: ignore[override]
        start, end = self._offsets[row], self._offsets[row + 1]
        self._file.flush()
        return Signature(*pickle.loads(os.pread(self._file.fileno(), end - start, start)))
