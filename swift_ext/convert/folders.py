"""Reads class folders: DIR/cat/1.jpg, or DIR/train/cat/1.jpg."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator
from pathlib import Path

from swift_ext.convert import files
from swift_ext.convert.labels import Labelled, Remarks
from swift_ext.data import file_tree
from swift_ext.errors import SetupError

MOST_OFFERED = 20
"""With more classes than this, the question does not list them."""


def read(source: Path, images_folder: Path | None, remarks: Remarks) -> list[Labelled]:
    """Each image or clip, with its class as the answer. Folders within a class belong to it."""
    if images_folder and images_folder.resolve() != source.resolve():
        raise SetupError("Class folders hold their own images. Remove --images.")
    tops = _subfolders(source, remarks)
    splits = [top for top in tops if top.name.lower() in files.SPLITS]
    images: list[Labelled] = []
    if any(top.name.lower().startswith("train") for top in splits) or splits == tops:
        for top in tops:
            if top in splits:
                images += _classes(_subfolders(top, remarks), files.SPLITS[top.name.lower()], remarks)
            else:
                remarks.add("folders beside the splits, left out", top)
    else:
        images += _classes(tops, "", remarks)
    classes = sorted({str(image.answers["class"]) for image in images})
    if len(classes) < 2:
        found = f"only the class {classes[0]!r}" if classes else "no class folder with images"
        raise SetupError(f"{source} has {found}. Name the folder that holds one folder for each class.")
    offer = f" Answer with one of: {', '.join(classes)}." if len(classes) <= MOST_OFFERED else ""
    for image in images:
        image.question = f"Which class is this?{offer}"
    return images


def _subfolders(folder: Path, remarks: Remarks) -> list[Path]:
    found = []
    for path in file_tree.children(folder):
        if path.is_dir():
            found.append(path)
        else:
            remarks.add("files in no class folder, left out", path)
    return found


def _classes(folders: list[Path], split: str, remarks: Remarks) -> Iterator[Labelled]:
    for folder in folders:
        # macOS stores an accent apart from its letter, which is not how anyone types the answer.
        name = unicodedata.normalize("NFC", folder.name).strip()
        paths = list(file_tree.walk(folder))
        if not paths:
            remarks.add("empty class folders", folder)
        for path in paths:
            if file_tree.kind_of(path) in ("image", "video"):
                yield Labelled(path, split, answers={"class": name})
            else:
                remarks.add("files that are not named as images or videos, left out", path)
