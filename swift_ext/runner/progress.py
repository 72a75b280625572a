"""The record of which rows an epoch has trained so far."""

from __future__ import annotations

import base64
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from swift_ext.errors import SetupError
from swift_ext.json_files import read_json, write_json

PROGRESS_FILE = "swift_ext_progress.json"
PROGRESS_FORMAT = 1


@dataclass(frozen=True)
class Progress:
    """Where training stands in its data. It names rows, so it holds for any ranks, batch size and packs."""

    epoch: int
    """Counted from 0."""
    done: np.ndarray
    """For each row, whether this epoch has trained it."""
    data: str
    """A hash of the rows in their order."""
    packing: dict[str, object]
    """The settings that decide the packs, under the names that the user sets them by."""

    def save(self, checkpoint: str | os.PathLike[str]) -> None:
        done = base64.b64encode(zlib.compress(np.packbits(self.done).tobytes())).decode()
        content = {"format": PROGRESS_FORMAT, **vars(self), "rows": len(self.done), "done": done}
        Path(checkpoint).mkdir(parents=True, exist_ok=True)
        write_json(Path(checkpoint, PROGRESS_FILE), content)

    @classmethod
    def load(cls, checkpoint: str | os.PathLike[str]) -> Progress | None:
        """What `save` wrote, or None if the checkpoint has no such record."""
        path = Path(checkpoint, PROGRESS_FILE)
        if not path.is_file():
            return None
        saved = read_json(path)
        if saved.get("format") != PROGRESS_FORMAT:
            raise SetupError(
                f"{path} is not in format {PROGRESS_FORMAT}, which this swift_ext reads. "
                "Upgrade swift_ext, or start the epoch again with --ignore_data_skip true."
            )
        bits = np.frombuffer(zlib.decompress(base64.b64decode(saved["done"])), np.uint8)
        done = np.unpackbits(bits, count=saved["rows"]).astype(bool)
        return cls(saved["epoch"], done, saved["data"], saved["packing"])
