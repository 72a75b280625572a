"""A log that cannot be written, to a full disk or a closed pipe, must not end the job."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

logger = logging.getLogger("swift_ext")

_reported: set[str] = set()


@contextmanager
def dispensable(log: object) -> Iterator[None]:
    """Go on if the block cannot write `log`, and say so once."""
    try:
        yield
    except OSError as error:
        if str(log) not in _reported:
            _reported.add(str(log))
            logger.warning("%s cannot be written (%s), so it will lack lines. The job goes on.", log, error.strerror)


def tolerate_lost_output() -> None:
    """From now on, drop what cannot be printed."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream and not isinstance(stream, _TolerantStream) and not stream.isatty():
            setattr(sys, name, _TolerantStream(stream))


class _TolerantStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
