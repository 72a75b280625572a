"""Parses the commands that hand the flags which are not their own on to `swift`."""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence

LIST_FLAGS = ("--external_plugins", "--stop_words", "--custom_dataset_info", "--new_special_tokens")
"""Those of `swift infer` that take several values."""


def command_parser(command: str, usage: str, description: str, epilog: str) -> argparse.ArgumentParser:
    """A parser that keeps its help's line breaks, and takes no flag of `swift` for the start of one of its own."""
    layout = argparse.RawDescriptionHelpFormatter
    name = f"swift-ext {command}"
    return argparse.ArgumentParser(name, usage, description, epilog, formatter_class=layout, allow_abbrev=False)


def parse_with_infer_flags(
    parser: argparse.ArgumentParser, argv: Sequence[str]
) -> tuple[argparse.Namespace, list[str]]:
    """The command's own arguments, and the other flags with their values, which argparse might take for its own."""
    own: list[str] = []
    others: list[str] = []
    values_left = 0.0
    for word in argv:
        flag, equals, _ = word.partition("=")
        if word.startswith("--") or word in ("-h", "-o"):
            is_own = flag in parser._option_string_actions
            values_left = 0 if is_own or equals else math.inf if flag in LIST_FLAGS else 1
            (own if is_own else others).append(word)
        else:
            (others if values_left else own).append(word)
            values_left = max(0, values_left - 1)
    return parser.parse_intermixed_args(own), others
