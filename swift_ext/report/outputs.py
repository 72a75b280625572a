"""What a command that reports does first: check its output files, and quieten the libraries."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from swift_ext.errors import SetupError


def prepare_output(path: Path, words: Sequence[str]) -> None:
    """Make sure that `path` can be written, and is none of the files that `words` name, before the work starts."""
    try:
        if path.exists() and any(os.path.isfile(word) and path.samefile(word) for word in words):
            raise SetupError(f"{path} is an input, and would be overwritten. Name another file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise SetupError(f"{path} cannot be written. Name another file.")
    except OSError as error:
        raise SetupError(f"{path} cannot be written: {error}") from error


def quieten(*, keep_warnings: bool = False) -> None:
    """The libraries' start-up messages would bury the results. `LOG_LEVEL=INFO` brings them back.

    Our own warnings go too, for a command that lists them itself, unless `keep_warnings`.
    """
    os.environ.setdefault("LOG_LEVEL", "WARNING")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    # ms-swift warns that a checkpoint's code will run, and for these models none does.
    logging.getLogger("swift").addFilter(lambda record: "trust_remote_code=True" not in str(record.msg))
    if not (logger := logging.getLogger("swift_ext")).handlers:
        logger.addHandler(logging.StreamHandler() if keep_warnings else logging.NullHandler())
