"""Quietens the libraries, for a command that prints a report."""

from __future__ import annotations

import logging
import os
import sys

from swift_ext.terminal import hide_noise


def quieten(*, keep_warnings: bool = False) -> None:
    """The libraries' start-up messages would bury the results. `LOG_LEVEL=INFO` brings them back.

    Our own warnings go too, for a command that lists them itself, unless `keep_warnings`.
    """
    os.environ.setdefault("LOG_LEVEL", "WARNING")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    hide_noise()
    if not (logger := logging.getLogger("swift_ext")).handlers:
        logger.addHandler(logging.StreamHandler() if keep_warnings else logging.NullHandler())
