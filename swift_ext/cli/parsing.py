"""Parses a command that has arguments without a flag, and hands the flags that are not its own on to `swift infer`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence


def parse_with_infer_flags(
    parser: argparse.ArgumentParser, argv: Sequence[str]
) -> tuple[argparse.Namespace, list[str]]:
    """The command's own arguments, and the other flags with their values, which argparse might take for its own."""
    own: list[str] = []
    others: list[str] = []
    current = own
    for word in argv:
        flag, equals, _ = word.partition("=")
        if word.startswith("--") or word in ("-h", "-o"):
            current = own if flag in parser._option_string_actions else others
        current.append(word)
        if equals and word.startswith("--"):
            current = own
    return parser.parse_intermixed_args(own), others
