"""What a job needs of the machine, checked before the libraries fail on it in words of their own."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from swift_ext.errors import SetupError
from swift_ext.launch import CACHE_REMEDY, read_config, read_options


def job_environment(arguments: Sequence[str]) -> dict[str, str]:
    """The variables that the job will see: the shell's, and beneath them the config's `ENV`."""
    configured = read_config(arguments).get("ENV") or {}
    if not isinstance(configured, dict):
        raise SetupError(f"ENV in the config {arguments[0]} must hold `VARIABLE: value` lines.")
    return {**{str(name): str(value) for name, value in configured.items()}, **os.environ}


def require_cache(arguments: Sequence[str]) -> None:
    """Refuse a job that reads a dataset if ms-swift has nowhere to keep it, as under a read-only home folder."""
    options = read_options(arguments)
    if not options["dataset"] and not options["val_dataset"]:
        return
    folder = Path(os.path.expanduser(job_environment(arguments).get("MODELSCOPE_CACHE", "~/.cache/modelscope/hub")))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SetupError(
            f"Datasets and downloads are cached in {folder}, which cannot be written ({error.strerror}). {CACHE_REMEDY}"
        ) from error
