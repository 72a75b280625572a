"""Keeps each reply on disk as it comes, so that a stopped run goes on where it was."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from swift_ext.bridge.serving.batches import Output
from swift_ext.bridge.serving.checkpoints import CheckpointSettings, SharedModel
from swift_ext.settings import Settings

PACKAGES = ("ms-swift", "transformers", "peft", "torch", "llguidance")

logger = logging.getLogger("swift_ext")


class Journal:
    """Outputs by their prompts' keys, in an SQLite file. Each `identity`, all that else decides them, has its own."""

    def __init__(self, identity: object, settings: Settings) -> None:
        self.path = settings.cache_home / "score" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()}.sqlite"
        self._is_usable = True

    @classmethod
    def of_checkpoint(cls, shared: SharedModel, member: CheckpointSettings, request: object) -> Journal:
        """Other weights, settings or code have another file."""
        folders = [shared.template.model_info.model_dir, member.adapter]
        files = [path for folder in folders if folder for path in Path(folder).rglob("*") if _is_part(path, folder)]
        code = [*Path(__file__).parents[1].rglob("*.py"), *map(Path, member.args.external_plugins)]
        stamps = [
            (os.path.abspath(path), path.stat().st_size, path.stat().st_ctime_ns) for path in sorted(files + code)
        ]
        running = member.args.infer_backend, member.job.seed, list(map(version, PACKAGES))
        return cls((stamps, member.model_key, request, running), member.job.settings)

    def get(self, keys: Iterable[str]) -> dict[str, Output]:
        """The outputs that are kept for any of `keys`."""
        found = {}
        with self._open() as table:
            for key in keys:
                for (stored,) in table.execute("SELECT output FROM outputs WHERE key = ?", [key]):
                    found[key] = Output(**json.loads(stored))
        return found

    def add(self, outputs: Mapping[str, Output]) -> None:
        with self._open() as table:
            rows = [(key, json.dumps(asdict(output))) for key, output in outputs.items()]
            table.executemany("INSERT OR REPLACE INTO outputs VALUES (?, ?)", rows)

    def clear(self) -> None:
        with suppress(OSError):
            self.path.unlink()

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        """A file that is damaged, or a disk that cannot be written, costs only the means to resume."""
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            table = _connect(self.path if self._is_usable else ":memory:")
        except sqlite3.Error as error:
            self._give_up(error)
            table = _connect(":memory:")
        try:
            with closing(table), table:
                yield table
        except sqlite3.Error as error:
            self._give_up(error)

    def _give_up(self, error: sqlite3.Error) -> None:
        self._is_usable = False
        # Any other error says that the file is damaged.
        if not isinstance(error, sqlite3.OperationalError):
            self.clear()
        logger.warning("Replies cannot be kept in %s (%s), so this run cannot be resumed.", self.path, error)


def _connect(path: Path | str) -> sqlite3.Connection:
    table = sqlite3.connect(path)
    table.execute("PRAGMA synchronous = OFF")
    table.execute("CREATE TABLE IF NOT EXISTS outputs (key TEXT PRIMARY KEY, output TEXT)")
    return table


def _is_part(path: Path, folder: str) -> bool:
    """Whether a file can decide the model. Results that people write into a checkpoint's folder cannot."""
    if path.parent != Path(folder) and path.parent.name != "default":
        return False
    return path.is_file() and (path.suffix in (".safetensors", ".bin") or "config" in path.name or "token" in path.name)
