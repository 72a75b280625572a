"""Turns a call's keywords into a command's flags and environment variables."""

from __future__ import annotations

import argparse
import difflib
import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from numbers import Real
from pathlib import Path
from typing import TypeAlias

import yaml

from swift_ext import settings
from swift_ext.api.rows import StrPath, files_of, store_file
from swift_ext.cli import OWN_COMMANDS, gguf, job, recipes, usage
from swift_ext.config import SUFFIXES, Config
from swift_ext.errors import SetupError
from swift_ext.launch import TRAINING_COMMANDS

Value: TypeAlias = StrPath | float | Sequence[StrPath | float] | Mapping[str, object] | None
"""A flag's value. A list gives several, a dict becomes JSON, and None leaves the flag out."""

SWIFT_FLAGS = Path(__file__).with_name("swift_flags.yaml")
"""ms-swift takes seconds to import, so its flags are listed here. A test compares."""
ROW_FLAGS = ("dataset", "val_dataset", "calibrate", "corpus", "predictions")
PASSED_ON = {"check": ("sft", "rlhf"), **dict.fromkeys(("score", "audit", "label"), ("infer", "sft", "rlhf"))}
"""The commands of ms-swift whose flags one of ours takes too."""
LAUNCH_VARIABLES = ("NPROC_PER_NODE", "NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT")
WITHOUT_KEYWORD = (
    *("SWIFT_EXT_MAX_IMAGE_PIXELS", "SWIFT_EXT_MAX_REQUEST", "SWIFT_EXT_NO_API_KEY", "SWIFT_MEDIA_ALLOWED_DIRS"),
    *("VLLM_MULTIMODAL_BUCKETS", "XDG_CACHE_HOME"),
)
"""How the variables start that only `deploy` reads, or that other programs own."""


@dataclass
class CommandLine:
    """What to run for one call."""

    command: str
    arguments: list[str] = field(default_factory=list)
    """The words before the flags, such as a config."""
    flags: dict[str, tuple[str, ...]] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, command: str, keywords: Mapping[str, object], config: StrPath | None = None) -> CommandLine:
        """Raises a `SetupError` for a keyword that the command does not take. Rows in memory are stored."""
        flags, variables = flags_of(command), variables_of(command)
        for name in sorted(keywords.keys() - flags - variables.keys() - {"env"}):
            raise SetupError(f"{command}() takes no keyword {name!r}. Did you mean {_nearest(name, command)!r}?")
        line = cls(command).after(config)
        if line.arguments and not line.arguments[0].lower().endswith(SUFFIXES):
            recipes.find(line.arguments[0])
        given = {name: value for name, value in keywords.items() if value is not None}
        line.variables = _environment(given.pop("env", {}))
        for name, value in given.items():
            if name in variables:
                line.variables[variables[name]] = ",".join(_words(name, value))
            if name in ROW_FLAGS:
                line.flags[name] = tuple(files_of(value, name))
            elif name == "schema" and isinstance(value, Mapping):
                line.flags[name] = (store_file(json.dumps(value).encode(), ".json"),)
            elif name in flags:
                line.flags[name] = _words(name, value)
        return line

    def after(self, *arguments: StrPath | None) -> CommandLine:
        """Put `arguments` before the flags, and return the line."""
        for argument in filter(lambda each: each is not None, arguments):
            if not isinstance(argument, str | os.PathLike):
                kind = type(argument).__name__
                raise SetupError(f"{self.command}() takes a name or a path first, not a {kind}. Give rows by keyword.")
            word = os.fspath(argument)
            self.arguments.append(os.path.join(os.curdir, word) if word.startswith("-") else word)
        return self

    @property
    def words(self) -> list[str]:
        """All that follows the command."""
        flags, switches = dict(self.flags), []
        for name, action in _own_flags(self.command).items():
            if action.nargs == 0 and name in flags and settings.switch(name, " ".join(flags.pop(name))):
                switches.append(f"--{name}")
        return [*self.arguments, *Config(flags=flags).words, *switches]

    def config(self) -> Config:
        """The line as the command will read it, for one whose first argument is a config."""
        return Config.of(recipes.resolved(self.words))

    def file_for(self, flag: str, default: Path) -> Path:
        """The file that the command will write for `flag`. If the call names none, that is now `default`."""
        return Path(self.flags.setdefault(flag, (str(default),))[0]).expanduser()


def flags_of(command: str) -> set[str]:
    """The names of a command's flags."""
    names = set(_own_flags(command))
    if command in usage.PAGES:
        names.update(flag.removeprefix("--") for flag in job.OWN_FLAGS)
        names.update({"infer": ("choices", "schema"), "export": gguf.OWN_FLAGS}.get(command, ()))
    for commands, listed in _swift_flags().items():
        if set(commands.split()) & set(PASSED_ON.get(command, [command])):
            names.update(listed.split())
    return names


def variables_of(command: str) -> dict[str, str]:
    """The environment variables that a command takes as keywords, by keyword."""
    if command in ("convert", "split"):
        return {"root_image_dir": "ROOT_IMAGE_DIR"} if command == "split" else {}
    names = [name for name in settings.VARIABLES if not name.startswith(WITHOUT_KEYWORD)]
    names.append("CUDA_VISIBLE_DEVICES")
    if command in (*TRAINING_COMMANDS, "infer", "check"):
        names += LAUNCH_VARIABLES
    return {name.removeprefix("SWIFT_EXT_").lower(): name for name in names}


@cache
def _swift_flags() -> dict[str, str]:
    return yaml.safe_load(SWIFT_FLAGS.read_bytes())


def _own_flags(command: str) -> dict[str, argparse.Action]:
    if command not in OWN_COMMANDS:
        return {}
    parser = import_module(OWN_COMMANDS[command].partition(":")[0]).make_parser()
    return {action.dest: action for action in parser._actions if action.option_strings and action.dest != "help"}


def _nearest(name: str, command: str) -> str:
    """The keyword that was probably meant. Unless one is very near, the common ones come first."""
    every = sorted({*flags_of(command), *variables_of(command), "env"})
    common = [word for word in every if f"--{word} " in " ".join([*usage.TRAINING, *usage.GENERATION])]
    choices: list[tuple[Collection[str], float]] = [(every, 0.8), ([*common, *_own_flags(command)], 0.5), (every, 0)]
    matches = (difflib.get_close_matches(name.lower(), words, 1, cutoff) for words, cutoff in choices)
    return next(filter(None, matches))[0]


def _environment(env: object) -> dict[str, str]:
    if not isinstance(env, Mapping):
        raise SetupError('env takes a dict of environment variables, such as {"WANDB_PROJECT": "receipts"}.')
    return {str(name): ",".join(_words(name, value)) for name, value in env.items()}


def _words(name: str, value: object) -> tuple[str, ...]:
    if isinstance(value, str | bytes | Mapping | set) or not isinstance(value, Iterable):
        return (_word(name, value),)
    words = tuple(_word(name, each) for each in value)
    if not words:
        raise SetupError(f"{name} is empty. Give a value, or leave it out.")
    return words


def _word(name: str, value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Real):
        return str(value)
    if isinstance(value, Mapping):
        return json.dumps(dict(value), ensure_ascii=False, default=lambda each: _word(name, each))
    remedy = "Give text, a number, a path, or a list or dict of those."
    if callable(value):
        remedy = "The job runs in another process: register it in a file, and give that as external_plugins."
    raise SetupError(f"{name} cannot be a {type(value).__name__}. {remedy}")
