"""`swift-ext sft` and the other commands that run `swift` with the plugin."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence

from swift_ext import settings
from swift_ext.cli import machine, process, recipes, usage
from swift_ext.cli.relay import Relay
from swift_ext.errors import SetupError
from swift_ext.launch import CONFIG_SUFFIXES, Mode, read_config, remember_secrets, swift_command

TRAINING_COMMANDS = ("sft", "pt", "rlhf")


def run(command: str, words: Sequence[str]) -> int:
    """Run `swift COMMAND`, and return its exit status."""
    training = command in TRAINING_COMMANDS
    # `swift deploy` has a --verbose of its own.
    asked, words = _take_verbose(words) if training else (None, words)
    verbose = settings.verbose() if asked is None else asked
    with recipes.resolved(words) as arguments:
        remember_secrets(arguments)
        _refuse_wrong_usage(command, arguments)
        machine.require_cache(arguments)
        variables = machine.job_environment(arguments)
        # torchrun adds a traceback of its own to any failure, so several ranks are always relayed.
        relayed = training or (command == "infer" and bool({"NPROC_PER_NODE", "NNODES"} & set(variables)))
        line = swift_command(command, arguments)
        environment = {
            **os.environ,
            "PYTHONUNBUFFERED": "1",
            "SWIFT_EXT_LAUNCH_MODE": (Mode.RELAYED if relayed else Mode.DIRECT).value,
            "SWIFT_EXT_VERBOSE": str(int(verbose)),
        }
        if not relayed:
            return process.run(line, environment, read=None)
        # Nodes may share the output folder.
        node = variables.get("NODE_RANK", "0")
        relay = Relay(sys.stdout, verbose, "swift-ext.log" if node == "0" else f"swift-ext-node{node}.log")
        print(f"Starting `swift {command}`.", flush=True)
        # A row's text may hold characters that the terminal's encoding lacks.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        status = None
        try:
            status = process.run(line, environment, relay.read)
            return status
        finally:
            relay.finish(status)


def _take_verbose(words: Sequence[str]) -> tuple[bool | None, list[str]]:
    """What `--verbose` says, if it is given, and the other words."""
    parser = argparse.ArgumentParser("swift-ext", add_help=False, allow_abbrev=False)
    parser.add_argument("--verbose", nargs="?", const="true")
    options, rest = parser.parse_known_args(words)
    if options.verbose is None:
        return None, rest
    if options.verbose.lower() in ("true", "false"):
        return options.verbose.lower() == "true", rest
    # The word after the flag was the config.
    return True, [options.verbose, *rest]


def _refuse_wrong_usage(command: str, arguments: Sequence[str]) -> None:
    if not arguments:
        raise SetupError(f"Give a config or flags.\n\n{usage.page(command)}")
    if not arguments[0].startswith("-") and not arguments[0].endswith(CONFIG_SUFFIXES):
        recipes.find(arguments[0])
    if command in ("sft", "pt") and "rlhf_type" in read_config(arguments):
        raise SetupError(f"This config sets rlhf_type, so run it with `swift-ext rlhf`, not `swift-ext {command}`.")
