"""Keeps each reply on disk as it comes, so that a stopped run goes on where it was."""

from __future__ import annotations

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from swift_ext.bridge.serving.batches import Output
from swift_ext.bridge.serving.checkpoints import CheckpointSettings, SharedModel

PACKAGES = ("ms-swift", "transformers", "peft", "torch")

logger = logging.getLogger("swift_ext")


class Journal:
    """One checkpoint's outputs by their prompts' keys. Other weights, settings or code have another file."""

    def __init__(self, shared: SharedModel, member: CheckpointSettings, request: object, fresh: bool) -> None:
        folders = [shared.template.model_info.model_dir, member.adapter]
        files = [path for folder in folders if folder for path in Path(folder).rglob("*") if _is_part(path, folder)]
        code = [*Path(__file__).parents[1].rglob("*.py"), *map(Path, member.args.external_plugins)]
        stamps = [
            (os.path.abspath(path), path.stat().st_size, path.stat().st_ctime_ns) for path in sorted(files + code)
        ]
        identity = (stamps, member.model_key, request, member.job.seed, list(map(version, PACKAGES)))
        self.path = (
            member.job.settings.cache_home / "score" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()}.jsonl"
        )
        self.outputs: dict[str, Output] = {}
        self._writing = True
        if not fresh and os.path.isfile(self.path):
            self._read()

    def _read(self) -> None:
        with self.path.open("rb") as file:
            for line in file:
                # A run that was killed may have left half a line. That prompt is simply asked again.
                with suppress(ValueError, TypeError):
                    key, text, cut = json.loads(line)
                    self.outputs[key] = Output(text, cut)

    def add(self, outputs: Mapping[str, Output]) -> None:
        """A disk that cannot be written costs only the means to resume."""
        self.outputs.update(outputs)
        if not self._writing:
            return
        lines = "".join("\n" + json.dumps([key, output.text, output.cut]) for key, output in outputs.items())
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab", buffering=0) as file:
                file.write(lines.encode())
        except OSError as error:
            self._writing = False
            logger.warning("Replies cannot be kept (%s), so this run cannot be resumed.", error)


def _is_part(path: Path, folder: str) -> bool:
    """Whether a file can decide the model. Results that people write into a checkpoint's folder cannot."""
    if path.parent != Path(folder) and path.parent.name != "default":
        return False
    return path.is_file() and (path.suffix in (".safetensors", ".bin") or "config" in path.name or "token" in path.name)
