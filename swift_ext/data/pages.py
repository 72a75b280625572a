"""Reads a table's `page` column as the page of the PDF or TIFF beside it."""

from __future__ import annotations

import json
import re
from contextlib import suppress

from swift_ext.data.entries import MediaEntry, as_list
from swift_ext.data.records import Record
from swift_ext.errors import RowError
from swift_ext.media.formats import HEAD_BYTES, sniff

PATH_COLUMNS = ("path", "pdf")
"""In a table with no images, these hold the document."""
_DOCUMENT_NAME = re.compile(r"\.(pdf|tiff?)(\?\S*)?\s*$", re.IGNORECASE)


def take_page_column(row: Record) -> None:
    """Move the row's page into its images. Beside any other kind of image, `page` is only a remark."""
    columns = {name.lower(): name for name in row}
    if not row.get("images") and "messages" not in row:
        for name in filter(None, map(columns.get, PATH_COLUMNS)):
            if _is_document(row[name]):
                row["images"] = row.pop(name)
    pages = _listed(row.get(columns.get("page", "")))
    entries = [MediaEntry.of(each) for each in as_list(row.get("images"))]
    waiting = [number for number, entry in enumerate(entries) if _lacks_a_page(entry)]
    if not pages or not waiting:
        return
    if len(entries) == 1:
        entries, waiting = entries * len(pages), list(range(len(pages)))
    if len(pages) != len(waiting):
        detail = f"The row has {len(waiting)} documents, and its column page names {len(pages)}."
        raise RowError("bad_page", detail, 'Give each its own: {"path": "a.pdf", "page": 2}.')
    images = [entry.stored() for entry in entries]
    for number, page in zip(waiting, pages, strict=True):
        images[number] = MediaEntry.of({"path": images[number], "page": page}).stored()
    row["images"] = images


def _listed(cell: object) -> list[object]:
    """The cell's pages. A CSV cell may spell a list of them."""
    if isinstance(cell, str) and re.fullmatch(r"\s*\[[\d\s,]*\]\s*", cell):
        with suppress(ValueError):
            return as_list(json.loads(cell))
    return as_list(cell.strip() if isinstance(cell, str) else cell)


def _lacks_a_page(entry: MediaEntry) -> bool:
    if isinstance(entry.file, dict):
        return "page" not in entry.file and _is_document(entry.file.get("bytes"))
    return _is_document(entry.file)


def _is_document(file: object) -> bool:
    if isinstance(file, bytes):
        return sniff(file[:HEAD_BYTES]) in ("PDF", "TIFF")
    if not isinstance(file, str):
        return False
    return bool(_DOCUMENT_NAME.search(file[-2000:])) or file.startswith(("data:application/pdf", "data:image/tif"))
