"""Builds a `swift` command line with the plugin added, and defines what the job can tell the launcher."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Literal

from swift_ext import SetupError, plugin_path, redaction
from swift_ext.config import Config
from swift_ext.json_files import JsonObject, read_json
from swift_ext.settings import ON_WORDS

RESTORING_COMMANDS = ("infer", "deploy", "export")
"""These take the flags in a checkpoint's args.json by default."""
CACHE_REMEDY = (
    "If your home folder is read-only, set HOME to a folder that you can write, "
    "or set MODELSCOPE_CACHE, HF_HOME and XDG_CACHE_HOME to such folders."
)
TRAINING_COMMANDS = ("sft", "pt", "rlhf")
PYTHON_MODULE = (sys.executable, "-Pm" if sys.version_info >= (3, 11) else "-m")
"""With -P, Python imports nothing from the working directory, which may be a downloaded checkpoint."""
EVENT_MARK = "\x1eswift-ext "


class Mode(str, Enum):
    """How `swift-ext` shows a job's output."""

    RELAYED = "relayed"
    """The launcher reads the output, and shows a part of it or all."""
    DIRECT = "direct"
    """The job writes to the terminal itself, as an interactive one must."""
    CALLED = "called"
    """`swift_ext.api` shows all of the output, and takes a failure as an event."""


@dataclass(frozen=True)
class Event:
    """A message from a relayed job to the launcher.

    It travels as a marked line of the job's output, the one channel that ms-swift and torchrun both pass on.
    `error` is a fault whose message says all, and `crash` one whose traceback may matter. `step` has the figures
    of one step as its data, `checkpoint` the result's path, and the `error` of a row that error's fields.
    """

    kind: Literal["say", "output_dir", "step", "checkpoint", "wrote", "finished", "error", "crash"]
    text: str
    data: JsonObject = field(default_factory=dict)

    def send(self) -> None:
        text = self.text if self.kind in ("output_dir", "wrote") else redaction.redact(self.text)
        payload = json.dumps({"kind": self.kind, "text": text, "data": self.data})
        with suppress(OSError):
            os.write(2, f"{EVENT_MARK}{payload}\n".encode())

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
    config = Config.of(arguments)
    restoring = (config.values("load_args") or [str(command in RESTORING_COMMANDS)])[0].lower() in ("true", "1")
    theirs = [plugin for plugin in config.values("external_plugins") if not is_our_plugin(plugin)]
    words = [*arguments, *hub_flags(arguments)] if restoring else arguments
    _refuse_token_of_other_hub(Config.of(words))
    return [*PYTHON_MODULE, "swift_ext.bridge.launcher", command, *words, "--external_plugins", plugin_path(), *theirs]


def _refuse_token_of_other_hub(config: Config) -> None:
    """ms-swift would send it along when it downloads an adapter, before it has loaded the plugin."""
    chosen = [*config.values("use_hf"), config.job_environment().get("USE_HF", "")]
    is_hugging_face = any(each.lower() in ("1", *ON_WORDS) for each in chosen)
    if any(token.startswith("hf_") for token in config.values("hub_token")) and not is_hugging_face:
        raise SetupError("--hub_token is a Hugging Face token, and would be sent to ModelScope. Add --use_hf true.")


def remember_secrets(arguments: Sequence[str]) -> None:
    """Note the secrets in a command's flags, its config and the environment, so that no output shows them."""
    redaction.remember(os.environ)
    config = Config.of(arguments)
    redaction.remember_words(config.words)
    redaction.remember(config.variables)


def is_our_plugin(path: str) -> bool:
    """True for the plugin file of any install, on any machine."""
    return path.replace("\\", "/").rpartition("/")[2] == Path(plugin_path()).name


def as_argument(path: str | Path) -> str:
    """A path as a printed command gives it: short, and not to be mistaken for a flag. It still needs `shlex`."""
    text = str(path).removeprefix(os.getcwd() + os.sep)
    return os.path.join(os.curdir, text) if text.startswith("-") else text


def hub_flags(arguments: Sequence[str]) -> list[str]:
    """`--use_hf true` if the checkpoint in `arguments` was trained so, and the user names no hub now.

    ms-swift restores the base model's hub id but not its hub, and would download it again from ModelScope.
    """
    config = Config.of(arguments)
    saved = _saved_arguments([*config.values("adapters"), *config.values("model")])
    if config.values("use_hf") or "USE_HF" in config.job_environment() or not saved:
        return []
    return ["--use_hf", "true"] if read_json(saved).get("use_hf") else []


def _saved_arguments(checkpoints: Sequence[str]) -> Path | None:
    """The args.json of the first checkpoint that has one. `swift deploy` also takes an adapter as NAME=PATH."""
    folders = (folder for each in checkpoints for folder in (each, each.partition("=")[2] or each))
    return next((path for folder in folders if (path := Path(folder, "args.json")).is_file()), None)
