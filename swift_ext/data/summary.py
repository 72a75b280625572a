"""Sums up many errors that have one cause, with the fix that they point to when seen together."""

from __future__ import annotations

import os
import shlex
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from swift_ext.errors import RowError

FEWEST = 3
"""Fewer errors than this are read as quickly as their summary."""
SAMPLED_FILES = 5
MOST_FOLDERS = 300
MOST_ENTRIES = 2000
"""The search for missing files looks into so many folders, and at so many entries of each."""


def sum_up(errors: Iterable[RowError]) -> list[str]:
    """A paragraph for each cause that several rows share, the commonest first."""
    causes: dict[str, list[RowError]] = {}
    for error in errors:
        causes.setdefault(error.cause, []).append(error)
    many = sorted((each for each in causes.values() if len(each) >= FEWEST), key=len, reverse=True)
    return [
        f"{len(each):,} rows have the cause {each[0].cause}{_files(each)}. The first: {each[0].message} "
        f"{likely_fix(each)}".strip()
        for each in many
    ]


def _files(errors: Sequence[RowError]) -> str:
    origins = [error.origin for error in errors if error.origin]
    if not origins:
        return ""
    files = {origin.file for origin in origins}
    if len(files) > 1:
        return f", in {len(files)} files from {origins[0]}"
    lines = [origin.line for origin in origins]
    return f", between {origins[0].file}:{min(lines)} and line {max(lines)}"


def likely_fix(errors: Sequence[RowError]) -> str:
    """What would mend all of `errors`, which share a cause. Empty if they say no more together than each alone."""
    cause = errors[0].cause if errors else ""
    if cause == "missing_file":
        return _find_files(errors)
    lengths = [error.facts.tokens for error in errors if error.facts.tokens]
    if cause == "too_long" and lengths:
        return f"--max_length {max(lengths)} would keep them all."
    return ""


def _find_files(errors: Sequence[RowError]) -> str:
    """Look near the dataset file for a folder that holds a sample of the missing files, perhaps under shorter paths."""
    sample = errors[:: max(1, len(errors) // SAMPLED_FILES)][:SAMPLED_FILES]
    names = [error.facts.path for error in sample if error.facts.path]
    if not names:
        return ""
    paths = [name.replace("\\", "/").split("/") for name in names]
    shared = min(len(os.path.commonprefix(paths)), min(map(len, paths)) - 1)
    home = os.path.dirname(os.path.abspath(errors[0].origin.file)) if errors[0].origin else os.getcwd()
    for folder in islice(_folders([home, os.getcwd(), os.path.dirname(home)]), MOST_FOLDERS):
        for cut in range(shared + 1):
            if all(os.path.isfile(os.path.join(folder, *path[cut:])) for path in paths) and paths[0][cut]:
                return _advice(folder, "/".join(paths[0][:cut]), any("\\" in name for name in names))
    return ""


def _advice(folder: str, prefix: str, backslashes: bool) -> str:
    steps = ["write / for \\ in the paths"] if backslashes else []
    steps.append(
        f"replace {prefix}/ in the paths with {folder}/" if prefix else f"set ROOT_IMAGE_DIR={shlex.quote(folder)}"
    )
    return f"The files seem to be in {folder}: {', and '.join(steps)}."


def _folders(starts: list[str]) -> Iterator[str]:
    """`starts` and the folders under them, the nearest first."""
    waiting, seen = deque(starts), set()
    while waiting:
        if (folder := waiting.popleft()) in seen:
            continue
        seen.add(folder)
        yield folder
        with suppress(OSError), os.scandir(folder) as listing:
            entries = islice(listing, MOST_ENTRIES)
            waiting += sorted(each.path for each in entries if each.is_dir() and not each.name.startswith("."))
