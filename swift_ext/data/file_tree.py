"""Lists the files that people keep in folders."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from swift_ext.data.entries import EXTENSIONS
from swift_ext.errors import SetupError

SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")


def kind_of(name: Path | str) -> str | None:
    """Whether a file's name is that of an "image", a "video" or an "audio" file."""
    ending = os.path.splitext(name)[1][1:].lower()
    return next((kind for kind, endings in EXTENSIONS.items() if ending in endings), None)


def is_hidden(name: str) -> bool:
    """Whether a file or folder is one that a system adds by itself."""
    return name.startswith(".") or name.lower() in SYSTEM_FILES


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The files below `folder`, in order. Links are followed, except back into a folder `above`."""
    if (real := folder.resolve()) in above:
        return
    for path in map(folder.joinpath, _names_in(folder)):
        if path.is_dir():
            yield from walk(path, above | {real})
        else:
            yield path


def children(folder: Path) -> list[Path]:
    """What is in `folder` and not hidden, in order."""
    return [folder / name for name in _names_in(folder)]


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not is_hidden(name))
    except OSError as error:
        raise SetupError(f"{folder} cannot be read as a folder: {error.strerror}.") from error
