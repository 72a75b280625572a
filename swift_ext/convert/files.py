"""Reads label files, and finds the images that they name."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from swift_ext.convert.labels import Remarks
from swift_ext.errors import RowError, SetupError
from swift_ext.nesting import parse_nested

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
"""Our name for each split, by its folder's."""
SAMPLE = 200
"""How many of the named images decide which folder holds them."""


def read_text(path: Path) -> str:
    """The file's text. Raises `OSError` or `UnicodeError`."""
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data))


def parse(path: Path, parser: Callable[[str], object], form: str) -> object:
    """What `parser` makes of the file's text, or a `SetupError` that says why it is not in `form`."""
    try:
        return parse_nested(parser, read_text(path))
    except RowError as error:
        raise SetupError(f"{path}: {error.message}") from error
    except UnicodeError as error:
        raise SetupError(f"{path} is not UTF-8 text ({error}). Unpack it, or save it as UTF-8.") from error
    except (OSError, ValueError) as error:
        raise SetupError(f"{path} cannot be read as {form}: {error}") from error


def tails(name: str) -> list[str]:
    """A path from any machine, and then ever shorter ends of it: a/b/c.jpg, b/c.jpg, c.jpg."""
    parts = name.replace("\\", "/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def find_images(
    names: Iterable[str], folders: Sequence[Path], remarks: Remarks, spellings: Callable[[str], list[str]] = tails
) -> dict[str, Path]:
    """The file for each name that has one, in whichever of `folders` holds most of them.

    `spellings` gives the paths to try for a name, the likeliest first.
    """

    def search(folder: Path, name: str) -> tuple[int, Path] | None:
        for rank, spelling in enumerate(spellings(name)):
            if os.path.isfile(folder / spelling):
                return rank, folder / spelling
        return None

    def merit(folder: Path) -> tuple[int, int]:
        ranks = [found[0] for name in sample if (found := search(folder, name))]
        return len(ranks), -sum(ranks)

    distinct = list(dict.fromkeys(names))
    sample = distinct[:: len(distinct) // SAMPLE + 1]
    folder = max(filter(os.path.isdir, folders), key=merit)
    claims: dict[Path, list[tuple[int, str]]] = defaultdict(list)
    for name in distinct:
        if found := search(folder, name):
            claims[found[1]].append((found[0], name))
        else:
            remarks.add(f"images not found in {folder} (name their folder with --images), left out", name)
    files = {}
    for path, claimants in claims.items():
        for rank, name in claimants:
            # With their folders cut off, day1/a.jpg and day2/a.jpg would both take a.jpg.
            if rank and len(claimants) > 1:
                remarks.add("images that only share their file's name with another, left out", name)
            else:
                files[name] = path
    return files


def folders_near(source: Path, split: str = "") -> list[Path]:
    """Where tools put the images that the file `source` labels."""
    here = Path(os.path.abspath(source)).parent
    names = [split, f"images/{split}", f"{split}/images", "", "images", "data", "JPEGImages"]
    return [base / name.strip("/") for base in (here, here.parent) for name in names]
