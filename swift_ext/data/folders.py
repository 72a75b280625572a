"""Refuses a folder or a text file that holds labels in a form of their own, which `datasets` would misread as rows."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import islice

from swift_ext.data.entries import names_media
from swift_ext.data.records import FileError
from swift_ext.errors import Origin

MOST_LOOKED_AT = 200
"""How many of a folder's text files, and of the files in each of its folders, are looked at."""
_YOLO_LINE = re.compile(r"\d+(\s+([012](\.\d+)?|\d(\.\d+)?e-\d+)){4,}")
"""A class, and a box, a polygon or key points from 0 to 1. A 2 marks a visible point."""


def refuse_labels_as_text(name: str, texts: Sequence[str]) -> None:
    """Raise a `FileError` if the text files `texts` of the dataset `name` are labels or captions of images."""
    for path in texts[:MOST_LOOKED_AT]:
        if _holds_yolo_labels(path):
            raise _yolo(name if os.path.isdir(name) else "DIR", name)
    if os.path.isdir(name) and (image := next(_captioned(texts), None)):
        detail = f"The folder would be read as lines of text, without its images, such as {image}."
        remedy = 'Write a row for each, as {"image": ..., "text": ...}, or pack them into a WebDataset .tar.'
        raise FileError("unconverted_dataset", detail, remedy, Origin(name, 1))


def refuse_bare_media(folder: str) -> None:
    """Raise a `FileError` for a folder of images or clips that has no metadata file, and so no rows."""
    if any(map(_holds_yolo_labels, islice(_text_files(folder), MOST_LOOKED_AT))):
        raise _yolo(folder, folder)
    command = shlex.join(["swift-ext", "convert", "folders", folder])
    detail = "The folder holds media, and no metadata.jsonl with questions and replies."
    remedy = f"If its folders are the classes, make rows of it with `{command}`. That command reads other labels too."
    raise FileError("unconverted_dataset", detail, remedy, Origin(folder, 1))


def _yolo(folder: str, name: str) -> FileError:
    remedy = f"Make rows of it with `{shlex.join(['swift-ext', 'convert', 'yolo', folder])}`."
    return FileError("unconverted_dataset", "These are YOLO labels, and no rows of text.", remedy, Origin(name, 1))


def _holds_yolo_labels(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        line = file.readline(100_000).strip()
    return "." in line and bool(_YOLO_LINE.fullmatch(line))


def _captioned(texts: Sequence[str]) -> Iterator[str]:
    """The images and clips that have the name of one of `texts`, and lie beside it."""
    stems = {os.path.splitext(path)[0] for path in texts}
    for folder in islice(dict.fromkeys(map(os.path.dirname, texts)), MOST_LOOKED_AT):
        for name in islice(os.listdir(folder), MOST_LOOKED_AT):
            path = os.path.join(folder, name)
            if names_media(name) and not name.lower().endswith(".pdf") and os.path.splitext(path)[0] in stems:
                yield path


def _text_files(folder: str) -> Iterator[str]:
    for parent, _, names in os.walk(folder):
        yield from (os.path.join(parent, name) for name in names if name.endswith(".txt"))
