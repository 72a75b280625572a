"""Tells a flag that the user gave from one that has its default."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence

from swift.arguments import BaseArguments
from transformers import HfArgumentParser


def was_given(args: BaseArguments, name: str) -> bool:
    """Whether the command line or its config holds the flag `name`. Call it while `args` is being parsed.

    Arguments that are built in Python count as given in full.
    """
    words = given_words()
    if words is None:
        return True
    flags = [word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--")]
    # argparse also takes the start of a name.
    return any(flag == name or (flag and name.startswith(flag) and not hasattr(args, flag)) for flag in flags)


def given_words() -> Sequence[str] | None:
    """The command line that is being parsed, with its config expanded. None for arguments that are built in Python.

    ms-swift imports the plugin only once parsing is under way, and keeps the words nowhere but in that call.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not HfArgumentParser.parse_args_into_dataclasses.__code__:
        frame = frame.f_back
    if frame is None:
        return None
    words = frame.f_locals["args"]
    return sys.argv[1:] if words is None else list(map(str, words))
