"""Tells a flag that the user gave from one that has its default."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

from swift.arguments import BaseArguments
from swift.utils import parse_args


def was_given(args: BaseArguments, name: str) -> bool:
    """Whether the command line or its config holds the flag `name`. Call it while `args` is being parsed.

    Arguments that are built in Python count as given in full.
    """
    words = _words_being_parsed()
    if words is None:
        return True
    flags = [word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--")]
    # argparse also takes the start of a name.
    return any(flag == name or (flag and name.startswith(flag) and not hasattr(args, flag)) for flag in flags)


def _words_being_parsed() -> Sequence[str] | None:
    """ms-swift imports the plugin only once parsing is under way, and keeps the words nowhere but in that call."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not parse_args.__code__:
        frame = frame.f_back
    return list(map(str, frame.f_locals["argv"])) if frame else None
