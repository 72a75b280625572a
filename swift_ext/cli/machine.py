"""What a job needs of the machine, checked before the libraries fail on it in words of their own."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from swift_ext.config import Config
from swift_ext.errors import SetupError
from swift_ext.launch import CACHE_REMEDY


def require_cache(config: Config) -> None:
    """Refuse a job that reads a dataset if ms-swift has nowhere to keep it, as under a read-only home folder."""
    if not config.values("dataset") and not config.values("val_dataset"):
        return
    folder = Path(os.path.expanduser(config.job_environment().get("MODELSCOPE_CACHE", "~/.cache/modelscope/hub")))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SetupError(
            f"Datasets and downloads are cached in {folder}, which cannot be written ({error.strerror}). {CACHE_REMEDY}"
        ) from error
