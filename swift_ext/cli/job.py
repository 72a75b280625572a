"""`swift-ext sft` and the other commands that run `swift` with the plugin."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence

from swift_ext import settings
from swift_ext.cli import machine, process, recipes, usage
from swift_ext.cli.relay import Relay, RelayToPython
from swift_ext.config import Config
from swift_ext.errors import SetupError
from swift_ext.forms import ReplyForm, add_form_flags
from swift_ext.launch import TRAINING_COMMANDS, Mode, remember_secrets, swift_command

OWN_FLAGS = {"--verbose": "SWIFT_EXT_VERBOSE", "--overwrite": "SWIFT_EXT_OVERWRITE"}
"""ms-swift lacks these, so they reach the job as variables. `deploy` has its own --verbose, and replaces nothing."""


def run(command: str, words: Sequence[str], from_python: bool = False) -> int:
    """Run `swift COMMAND`, and return its exit status."""
    training = command in TRAINING_COMMANDS
    own_flags = OWN_FLAGS if command != "deploy" else {}
    switches, words = _take_switches(words, own_flags)
    if command == "infer":
        switches["SWIFT_EXT_FORM_FLAGS"], words = _take_form(words)
    arguments = recipes.resolved(words)
    remember_secrets(arguments)
    config = Config.of(arguments)
    _refuse_wrong_usage(command, config)
    machine.require_cache(config)
    variables = config.job_environment()
    # torchrun adds a traceback of its own to any failure, so several ranks are always relayed.
    relayed = training or (command == "infer" and bool({"NPROC_PER_NODE", "NNODES"} & set(variables)))
    line = swift_command(command, arguments)
    unrelayed = Mode.CALLED if from_python else Mode.DIRECT
    environment = {
        **os.environ,
        **switches,
        "PYTHONUNBUFFERED": "1",
        "SWIFT_EXT_LAUNCH_MODE": (Mode.RELAYED if relayed else unrelayed).value,
    }
    verbose = settings.switch("SWIFT_EXT_VERBOSE", {**variables, **switches}.get("SWIFT_EXT_VERBOSE", ""))
    # A row's text may hold characters that the terminal's encoding lacks.
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    # Only the caller can tell its keywords from its shell's variables.
    for warning in () if from_python else override_warnings(config):
        print(warning, flush=True)
    if not relayed:
        return process.run(line, environment, read=None)
    # Nodes may share the output folder.
    node = variables.get("NODE_RANK", "0")
    kind = RelayToPython if from_python else Relay
    relay = kind(sys.stdout, verbose, "swift-ext.log" if node == "0" else f"swift-ext-node{node}.log")
    if not from_python:
        print(f"Starting `swift {command}`.", flush=True)
    status = None
    try:
        status = process.run(line, environment, relay.read)
        return status
    finally:
        relay.finish(status)


def override_warnings(config: Config, apart_from: Collection[str] = ()) -> Iterator[str]:
    """A warning for each of the config's variables that the shell gives another value."""
    for name, value in config.variables.items():
        if value is not None and os.environ.get(name, value) != value and name not in apart_from:
            yield f"Warning: {name} is set in the shell, which overrides the config."


def _take_switches(words: Sequence[str], flags: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """The variables that stand for those of `flags` that are given, and the other words."""
    switches: dict[str, str] = {}
    rest, waiting = [], list(words)
    while waiting:
        word = waiting.pop(0)
        flag, _, value = word.partition("=")
        if flag not in flags:
            rest.append(word)
            continue
        if not value and waiting and waiting[0].lower() in ("0", "1", *settings.ON_WORDS, *settings.OFF_WORDS):
            value = waiting.pop(0)
        switches[flags[flag]] = str(int(settings.switch(flag, value or "1")))
    return switches, rest


def _take_form(words: Sequence[str]) -> tuple[str, list[str]]:
    """`--choices` and `--schema` as JSON, once they are known to be in order, and the other words."""
    parser = argparse.ArgumentParser("swift-ext infer", add_help=False, allow_abbrev=False)
    add_form_flags(parser)
    given, rest = parser.parse_known_args(words)
    ReplyForm.of_flags(given.choices, given.schema)
    return json.dumps([given.choices, given.schema]), rest


def _refuse_wrong_usage(command: str, config: Config) -> None:
    if not config.path and not config.typed:
        raise SetupError(f"Give a config or flags.\n\n{usage.page(command)}")
    if not config.path and not config.typed[0].startswith("-"):
        recipes.find(config.typed[0])
    if command in ("sft", "pt") and config.flags.get("rlhf_type"):
        raise SetupError(f"This config sets rlhf_type, so run it with `swift-ext rlhf`, not `swift-ext {command}`.")
