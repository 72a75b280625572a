"""The time limits that the environment sets."""

from __future__ import annotations

import math
import os

from swift_ext.errors import SetupError


def decode_timeout() -> float | None:
    return _seconds("SWIFT_EXT_DECODE_TIMEOUT", 300)


def network_timeout() -> float | None:
    """ms-swift's own setting, with its default."""
    return _seconds("SWIFT_TIMEOUT", 20)


def _seconds(variable: str, default: float) -> float | None:
    text = os.environ.get(variable, "").strip()
    try:
        seconds = float(text) if text else default
    except ValueError:
        seconds = math.nan
    if math.isnan(seconds):
        raise SetupError(f"{variable} is {text!r}. Set it to a number of seconds, or to 0 for no limit.")
    return seconds if 0 < seconds < 1e9 else None
