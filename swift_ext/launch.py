"""Builds a `swift` command line with the plugin added, and defines what the job can tell the launcher."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Literal

import yaml

from swift_ext import SetupError, plugin_path, redaction
from swift_ext.json_files import read_json

CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
RESTORING_COMMANDS = ("infer", "deploy", "export")
"""These take the flags in a checkpoint's args.json by default."""
FLAGS_READ = ("external_plugins", "load_args", "adapters", "model", "use_hf", "dataset", "val_dataset")
CACHE_REMEDY = (
    "If your home folder is read-only, set HOME to a folder that you can write, "
    "or set MODELSCOPE_CACHE, HF_HOME and XDG_CACHE_HOME to such folders."
)
EVENT_MARK = "\x1eswift-ext "


class Mode(str, Enum):
    """How `swift-ext` shows a job's output."""

    RELAYED = "relayed"
    """The launcher reads the output, and shows a part of it or all."""
    DIRECT = "direct"
    """The job writes to the terminal itself, as an interactive one must."""


@dataclass(frozen=True)
class Event:
    """A message from a relayed job to the launcher.

    It travels as a marked line of the job's output, the one channel that ms-swift and torchrun both pass on.
    `error` is a fault whose message says all, and `crash` one whose traceback may matter.
    """

    kind: Literal["say", "output_dir", "error", "crash"]
    text: str

    def send(self) -> None:
        text = self.text if self.kind == "output_dir" else redaction.redact(self.text)
        os.write(2, f"{EVENT_MARK}{json.dumps({'kind': self.kind, 'text': text})}\n".encode())

    @classmethod
    def split(cls, line: str) -> tuple[str, Event | None]:
        """What precedes the event in a line of output, and the event. A line without one is returned whole."""
        before, _, payload = line.partition(EVENT_MARK)
        try:
            return before, cls(**json.loads(payload))
        except (TypeError, ValueError):
            return line, None


def refuse_windows() -> None:
    """Raise a `SetupError` on Windows, before an import fails there."""
    if sys.platform == "win32":
        raise SetupError(
            "swift_ext does not run on Windows itself, as it needs POSIX processes and file locks. "
            "Install it inside WSL 2 (`wsl --install`), or on Linux or macOS."
        )


def swift_command(command: str, arguments: Sequence[str]) -> list[str]:
    """The `swift` command line for `swift-ext COMMAND ARGUMENTS`.

    The last `--external_plugins` wins, so ours repeats the user's. A checkpoint's own plugins are never added.
    """
    options = read_options(arguments)
    restoring = (options["load_args"] or [str(command in RESTORING_COMMANDS)])[0].lower() in ("true", "1")
    theirs = [plugin for plugin in options["external_plugins"] if not is_our_plugin(plugin)]
    words = [*arguments, *hub_flags(arguments)] if restoring else arguments
    # With -P, Python imports nothing from the working directory, which may be a downloaded checkpoint.
    python = [sys.executable, "-Pm" if sys.version_info >= (3, 11) else "-m"]
    return [*python, "swift_ext.bridge.launcher", command, *words, "--external_plugins", plugin_path(), *theirs]


def remember_secrets(arguments: Sequence[str]) -> None:
    """Note the secrets in a command's flags, its config and the environment, so that no output shows them."""
    redaction.remember(os.environ)
    redaction.remember_words(arguments)
    redaction.remember(read_config(arguments))


def is_our_plugin(path: str) -> bool:
    """True for the plugin file of any install, on any machine."""
    return path.replace("\\", "/").rpartition("/")[2] == Path(plugin_path()).name


def read_config(arguments: Sequence[str]) -> dict[str, object]:
    """The config file that `arguments` start with. Empty if they start with none."""
    if not arguments or arguments[0].startswith("-") or not arguments[0].endswith(CONFIG_SUFFIXES):
        return {}
    try:
        text = Path(arguments[0]).read_text(encoding="utf-8")
        config = json.loads(text) if arguments[0].endswith(".json") else yaml.safe_load(text)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise SetupError(f"The config {arguments[0]} cannot be read: {error}") from error
    if not isinstance(config, dict):
        raise SetupError(f"The config {arguments[0]} must hold `flag: value` lines.")
    return config


def read_options(arguments: Sequence[str]) -> dict[str, list[str]]:
    """The values of each of `FLAGS_READ`, from the command line or else from its config."""
    config = read_config(arguments)
    parser = argparse.ArgumentParser("swift-ext", add_help=False)
    for name in FLAGS_READ:
        value = config.get(name)
        default = [str(each) for each in (value if isinstance(value, list) else [value]) if each is not None]
        spellings = dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}"))
        parser.add_argument(*spellings, nargs="*", default=default)
    return vars(parser.parse_known_args(arguments)[0])


def hub_flags(arguments: Sequence[str]) -> list[str]:
    """`--use_hf true` if the checkpoint in `arguments` was trained so, and the user names no hub now.

    ms-swift restores the base model's hub id but not its hub, and would download it again from ModelScope.
    """
    options = read_options(arguments)
    saved = _saved_arguments([*options["adapters"], *options["model"]])
    if options["use_hf"] or "USE_HF" in os.environ or not saved:
        return []
    return ["--use_hf", "true"] if read_json(saved).get("use_hf") else []


def _saved_arguments(checkpoints: Sequence[str]) -> Path | None:
    """The args.json of the first checkpoint that has one. `swift deploy` also takes an adapter as NAME=PATH."""
    folders = (folder for each in checkpoints for folder in (each, each.partition("=")[2] or each))
    return next((path for folder in folders if (path := Path(folder, "args.json")).is_file()), None)
