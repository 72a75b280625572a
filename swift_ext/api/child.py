"""The process of one call: `swift-ext`, which reports by events, and ends when its caller does."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Sequence
from functools import partial

from swift_ext import cli, redaction, terminal
from swift_ext.cli import convert
from swift_ext.cli.process import Stopped
from swift_ext.launch import Event, Mode


def main(argv: Sequence[str]) -> int:
    """Run one command, and return its exit status."""
    command, *words = argv
    sys.excepthook = partial(terminal.report_failure, Mode.CALLED)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _end_with_caller()
    redaction.remember(os.environ)
    redaction.remember_words(words)
    try:
        status = _run(command, words)
    except (Stopped, KeyboardInterrupt):
        return 128 + signal.SIGINT
    if status == 0 or command in cli.OWN_COMMANDS:
        Event("finished", "").send()
    return status


def _run(command: str, words: list[str]) -> int:
    if command != "convert":
        return cli.dispatch(command, words, from_python=True)
    for path in convert.run(words):
        Event("wrote", str(path)).send()
    return 0


def _end_with_caller() -> None:
    """The caller holds our input open. Were a notebook's kernel restarted, a job would otherwise keep its GPUs."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(os.getpid(), signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
