"""The `swift-ext` command. It imports only what the chosen command needs, so `--help` answers at once."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence

from swift_ext import SetupError, plugin_path
from swift_ext.launch import swift_command

SWIFT_COMMANDS = ("sft", "pt", "rlhf", "infer", "deploy", "export")
OWN_COMMANDS = {name: f"swift_ext.{name}.command" for name in ("check", "score", "convert", "demo")}

HELP = """\
usage: swift-ext COMMAND [CONFIG.yaml] [FLAGS]

Fine-tune Keye-VL and Nemotron VL with ms-swift.

commands:
  sft, pt, rlhf, infer, deploy, export
            run that swift command with the plugin added; takes its YAML configs and flags
  check     read a dataset as training will, and report every bad row
  demo      train a miniature Keye-VL on handwritten digits, with no download
  plugin    print the path to give to swift's --external_plugins

`swift-ext COMMAND --help` lists a command's flags."""


def main(argv: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if command in ("-h", "--help"):
        print(HELP)
        return 0
    if command == "plugin":
        print(plugin_path())
        return 0
    try:
        if command in OWN_COMMANDS:
            return int(importlib.import_module(OWN_COMMANDS[command]).main(rest))
        if command == "megatron":
            raise SetupError("Megatron is not supported. Use `swift-ext sft --deepspeed zero3`.")
        if command not in SWIFT_COMMANDS:
            raise SetupError(f"{f'There is no command {command!r}.' if command else 'Give a command.'}\n\n{HELP}")
        os.execv(sys.executable, swift_command(command, rest))
    except SetupError as error:
        print(f"swift-ext: {error}", file=sys.stderr)
        return 2
