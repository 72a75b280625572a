"""A PDF's pages: their sizes in points, and their pixels at any size.

PDFium runs in the decoding process, as FFmpeg does: it is not safe in threads, and a page can take for ever to draw.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from cachetools import LRUCache, cached
from PIL import Image

from swift_ext.errors import RowError
from swift_ext.media import cache, errors, limits
from swift_ext.media.files import content_key, length_of, open_source
from swift_ext.media.source import Source
from swift_ext.media.video import pool

if TYPE_CHECKING:
    from pypdfium2 import PdfDocument

PIXELS_PER_POINT = 2
"""144 dots an inch: a model's limits take a page for a scan of that many, which shows the smallest print."""
_END_BYTES = 4096
"""How far before the file's end its end mark may be."""


@cached(LRUCache(1_000_000, getsizeof=len), key=content_key, lock=cache.lock)
def page_sizes(source: Source) -> list[tuple[int, int]]:
    """The width and height of each page as a viewer shows it, cropped and turned."""
    (sizes,) = pool.run("pdf_sizes", source, (limits.MAX_PAGES,), 1)
    return list(sizes)


def render(source: Source, index: int, size: tuple[int, int]) -> Image.Image:
    """The page drawn on white to fill `size`, with its annotations and the values of its form fields."""
    (pixels,) = pool.run("pdf_page", source, (index, size), 1)
    return Image.fromarray(pixels)


def sizes_job(source: Source, most_pages: int) -> Iterator[list[tuple[int, int]]]:
    """`page_sizes`, within the decoding process."""
    with _opened(source) as document:
        if len(document) > most_pages:
            raise errors.too_many_pages(source.name, most_pages)
        sizes = [document.get_page_size(index) for index in range(len(document))]
    yield [(max(1, round(width)), max(1, round(height))) for width, height in sizes]


def page_job(source: Source, index: int, size: tuple[int, int]) -> Iterator[np.ndarray]:
    """`render`, within the decoding process. pypdfium2's own `render` cannot fill a size of another shape."""
    from pypdfium2 import PdfBitmap, raw

    with _opened(source) as document:
        document.init_forms()
        page = document[index]
        bitmap = PdfBitmap.new_native(*size, raw.FPDFBitmap_BGR)
        bitmap.fill_rect((255, 255, 255, 255), 0, 0, *size)
        drawing = (bitmap, page, 0, 0, *size, 0, raw.FPDF_ANNOT)
        raw.FPDF_RenderPageBitmap(*drawing)
        if document.formenv:
            raw.FPDF_FFLDraw(document.formenv, *drawing)
        pixels = bitmap.to_numpy()[..., ::-1].copy()
    yield pixels


@contextmanager
def _opened(source: Source) -> Iterator[PdfDocument]:
    from pypdfium2 import PdfDocument, PdfiumError, raw

    with open_source(source) as file:
        # PDFium would piece a file that is cut short together, and draw what is missing as blank.
        file.seek(max(0, length_of(file) - _END_BYTES))
        _, mark, rest = file.read().rpartition(b"%%EOF")
        if not mark or b" obj" in rest:
            raise errors.truncated(source.name)
        file.seek(0)
        try:
            with PdfDocument(file) as document:
                yield document
        except PdfiumError as error:
            if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                detail = f"The PDF {source.name} is locked with a password."
                raise RowError("locked_file", detail, "Save a copy without one, as `qpdf --decrypt` does.") from error
            raise errors.damaged(source.name, error) from error
