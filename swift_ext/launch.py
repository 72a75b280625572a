"""Builds a `swift` command line with the plugin added to the user's own."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from swift_ext import SetupError, plugin_path
from swift_ext.json_files import read_json

CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
RESTORING_COMMANDS = ("infer", "deploy", "export")
"""These take the plugins in a checkpoint's args.json when none are given."""


def swift_command(command: str, arguments: Sequence[str]) -> list[str]:
    """The last `--external_plugins` wins, so ours repeats the user's."""
    options = {**_config_options(arguments), **_flag_options(arguments)}
    plugins = options.get("external_plugins") or []
    restoring = (options.get("load_args") or [str(command in RESTORING_COMMANDS)])[0].lower() in ("true", "1")
    if not plugins and restoring:
        plugins = _saved_plugins([*options.get("adapters", []), *options.get("model", [])])
    theirs = [plugin for plugin in plugins if not is_our_plugin(plugin)]
    return [sys.executable, "-m", "swift.cli.main", command, *arguments, "--external_plugins", plugin_path(), *theirs]


def is_our_plugin(path: str) -> bool:
    """True for the plugin file of any install, on any machine."""
    return path.replace("\\", "/").rpartition("/")[2] == Path(plugin_path()).name


def _config_options(arguments: Sequence[str]) -> dict[str, list[str]]:
    if not arguments or not arguments[0].endswith(CONFIG_SUFFIXES):
        return {}
    try:
        text = Path(arguments[0]).read_text(encoding="utf-8")
        config: Any = json.loads(text) if arguments[0].endswith(".json") else yaml.safe_load(text)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise SetupError(f"The config {arguments[0]} cannot be read: {error}") from error
    if not isinstance(config, dict):
        raise SetupError(f"The config {arguments[0]} must hold `flag: value` lines.")
    return {
        key: [str(each) for each in (value if isinstance(value, list) else [value]) if each is not None]
        for key, value in config.items()
    }


def _flag_options(arguments: Sequence[str]) -> dict[str, list[str]]:
    options: dict[str, list[str]] = {}
    values: list[str] = []
    for argument in arguments:
        if argument.startswith("--"):
            name, equals, value = argument[2:].partition("=")
            values = options[name.replace("-", "_")] = [value] if equals else []
        else:
            values.append(argument)
    return options


def _saved_plugins(checkpoints: Sequence[str]) -> list[str]:
    for checkpoint in checkpoints:
        # `swift deploy` also takes an adapter as NAME=PATH.
        for path in (Path(checkpoint, "args.json"), Path(checkpoint.partition("=")[2] or checkpoint, "args.json")):
            if path.is_file():
                saved = [each for each in read_json(path).get("external_plugins") or [] if not is_our_plugin(each)]
                if gone := [each for each in saved if not Path(each).expanduser().is_file()]:
                    print(
                        f"swift-ext: {path} names plugins that are not here, so they are not loaded: "
                        f"{', '.join(gone)}. Give their new paths with --external_plugins.",
                        file=sys.stderr,
                    )
                return [each for each in saved if each not in gone]
    return []
