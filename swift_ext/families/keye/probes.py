"""Remembers which frames of a clip are fast, since finding out takes decoding it.

Format 1: `$XDG_CACHE_HOME/swift_ext/probes-v1/KK/KEY` holds a 0 (slow) or 1 (fast) for each frame, a space,
and a checksum. The folder may be deleted at any time.
"""

from __future__ import annotations

import logging
import zlib
from collections.abc import Callable
from contextlib import suppress

from swift_ext.outputs import whole_file
from swift_ext.settings import Settings

_unwritten: dict[str, tuple[bool, ...]] = {}
"""What the disk refused. A row is planned again at every epoch, and must not be decoded twice for it."""


def remembered(key: str, frames: int, compute: Callable[[], tuple[bool, ...]]) -> tuple[bool, ...]:
    """The stored flags for `key`, or else those that `compute` finds, which are then stored."""
    path = Settings.current().cache_home / "probes-v1" / key[:2] / key
    with suppress(OSError, ValueError):
        text = path.read_text(encoding="ascii")
        if text == _line(text[:frames]):
            return tuple(flag == "1" for flag in text[:frames])
    if key in _unwritten:
        return _unwritten[key]
    fast = compute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(path) as partial:
            partial.write_text(_line("".join(str(int(flag)) for flag in fast)), encoding="ascii")
    except OSError as error:
        if not _unwritten:
            logging.getLogger("swift_ext").warning(
                "Slow and fast frames cannot be stored (%s), so each run finds them again. "
                "Set XDG_CACHE_HOME to a writable folder.",
                error,
            )
        _unwritten[key] = fast
    return fast


def _line(flags: str) -> str:
    return f"{flags} {zlib.crc32(flags.encode())}"
