"""The `swift-ext` command. It imports only what the chosen command needs, so `--help` answers at once."""

from __future__ import annotations

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

from swift_ext import RowError, SetupError, plugin_path
from swift_ext.cli import machine, recipes, usage
from swift_ext.cli.process import Stopped, killing_children_at_signal
from swift_ext.config import Config
from swift_ext.launch import hub_flags, refuse_windows
from swift_ext.logs import tolerate_lost_output

SWIFT_COMMANDS = tuple(usage.PAGES)
OWN_COMMANDS = {
    "check": "swift_ext.cli.check:main",
    "score": "swift_ext.cli.score:main",
    "audit": "swift_ext.cli.audit:main",
    "label": "swift_ext.cli.label:main",
    "convert": "swift_ext.cli.convert:main",
    "split": "swift_ext.cli.split:main",
    "demo": "swift_ext.demo.command:main",
    "recipes": "swift_ext.cli.recipes:list_main",
    "init": "swift_ext.cli.recipes:init_main",
    "miniature": "swift_ext.cli.miniature:main",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    command, *words = (sys.argv[1:] if argv is None else argv) or [""]
    try:
        return dispatch(command, words)
    except (SetupError, RowError) as error:
        print(f"swift-ext: {error}", file=sys.stderr)
        return 2
    except Stopped as stopped:
        return _end_by(stopped.signal)
    except KeyboardInterrupt:
        return _end_by(signal.SIGINT)


def dispatch(command: str, words: list[str], from_python: bool = False) -> int:
    """Run one command, and raise what is wrong with it. For a caller in Python, a job reports by events."""
    wants_help = bool({"-h", "--help"} & set(words))
    if command in ("-h", "--help"):
        print(usage.OVERVIEW)
    elif command in ("-V", "--version"):
        print(usage.versions())
    elif command == "plugin":
        argparse.ArgumentParser("swift-ext plugin", description=plugin_path.__doc__).parse_args(words)
        print(plugin_path())
    elif command in SWIFT_COMMANDS and wants_help:
        print(usage.page(command))
    elif command in SWIFT_COMMANDS and "--help-all" in words:
        print(usage.all_flags(command))
    elif command in (*SWIFT_COMMANDS, *OWN_COMMANDS):
        if not wants_help:
            refuse_windows()
            tolerate_lost_output()
        if command in SWIFT_COMMANDS:
            return _run(command, words, from_python)
        return _run_own(command, words, wants_help)
    elif command == "megatron":
        raise SetupError("Megatron is not supported. Use `swift-ext sft --deepspeed zero3`.")
    else:
        problem = f"There is no command {command!r}." if command else "Give a command."
        raise SetupError(f"{problem}\n\n{usage.OVERVIEW}")
    return 0


def _run(command: str, words: list[str], from_python: bool) -> int:
    from swift_ext.cli import gguf, job

    if command == "export" and gguf.is_asked_for(words):
        with killing_children_at_signal():
            return gguf.main(words)
    return job.run(command, words, from_python)


def _run_own(command: str, words: list[str], wants_help: bool) -> int:
    module, _, function = OWN_COMMANDS[command].partition(":")
    run = getattr(importlib.import_module(module), function)
    if command == "demo":
        with killing_children_at_signal():
            return int(run(words))
    if command not in ("check", "score", "audit", "label") or wants_help:
        return int(run(words))
    if command in ("check", "score"):
        words = recipes.resolved(words)
        words += hub_flags(words)
    machine.require_cache(Config.of(words))
    from swift_ext.media import keeping_downloads

    with keeping_downloads():
        return int(run(words))


def _end_by(number: signal.Signals) -> int:
    """End as a process that the signal killed, so that a shell stops its script and resets the terminal."""
    print(f"\nswift-ext: Stopped by {number.name}.", file=sys.stderr, flush=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    return 128 + number
