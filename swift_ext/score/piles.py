"""Rows that have no reply yet: those of a dataset, or some questions about each file of a folder."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from swift_ext import media
from swift_ext.bridge.serving.scored_rows import StoredRows
from swift_ext.data.file_tree import kind_of, walk
from swift_ext.data.in_order import RowOrError
from swift_ext.data.records import is_supported
from swift_ext.errors import RowError, SetupError
from swift_ext.job import Job

logger = logging.getLogger("swift_ext")


def holds_media(source: str) -> bool:
    """Whether `source` is a folder or one media file, and no dataset."""
    return os.path.isdir(source) or (kind_of(source) is not None and not is_supported(source))


def pile_of(job: Job, source: str, questions: Sequence[str]) -> StoredRows | MediaRows:
    """The rows of a dataset, or `questions` about each image, clip and page in a folder."""
    return MediaRows(Path(source), questions) if holds_media(source) else StoredRows(job, source)


class MediaRows:
    """A row for each question about each image, clip or page below `top`. None is held in memory."""

    def __init__(self, top: Path, questions: Sequence[str]) -> None:
        if not top.exists():
            raise SetupError(f"There is no {top.absolute()}.")
        self.top, self.questions = top.absolute(), questions
        self._count = sum(1 for _ in self)
        if not self._count:
            raise SetupError(f"{top} holds no image, clip or PDF.")
        others = (path for path in self._files() if kind_of(path) not in ("image", "video"))
        if first := next(others, None):
            count = 1 + sum(1 for _ in others)
            logger.warning("Left out, as not named like an image, clip or PDF: %d files, such as %s.", count, first)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[RowOrError]:
        for path in self._files():
            if (kind := kind_of(path)) not in ("image", "video"):
                continue
            for entry, error in _pages(path):
                for question in self.questions:
                    row = {"messages": [{"role": "user", "content": question}], f"{kind}s": [entry]}
                    yield RowOrError(None, row, error)

    def _files(self) -> Iterator[Path]:
        return walk(self.top) if self.top.is_dir() else iter([self.top])


def _pages(path: Path) -> Iterator[tuple[object, RowError | None]]:
    """Each page of a document as a row names it, or else the file, with its fault if its pages cannot be counted."""
    try:
        is_document = path.suffix.lower() in (".pdf", ".tif", ".tiff")
        count = media.page_count(media.resolve(str(path))) if is_document else 1
    except RowError as error:
        yield str(path), error
        return
    if count == 1 and path.suffix.lower() != ".pdf":
        yield str(path), None
    else:
        yield from (({"path": str(path), "page": page}, None) for page in range(1, count + 1))
