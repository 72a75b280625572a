"""A TIFF's pages. Each has a directory of tags, which ends with the place of the next."""

from __future__ import annotations

import io
import struct
from typing import BinaryIO

from cachetools import LRUCache, cached

from swift_ext.media import cache, errors, limits
from swift_ext.media.files import content_key, open_source, read_at
from swift_ext.media.source import Source

_SUBFILE_TYPE = 254
_THUMBNAIL_OR_MASK = 0b101
_SHORT = 3


def _formats(head: bytes) -> tuple[str, str, str]:
    """How the file packs an offset, a directory's count of tags, and a tag with a small value. BigTIFF's are wider."""
    order = "<" if head.startswith(b"II") else ">"
    offset, count, tag = ("Q", "Q", "HHQ8s") if b"+" in head[2:4] else ("I", "H", "HHI4s")
    return order + offset, order + count, order + tag


@cached(LRUCache(1_000_000, getsizeof=len), key=content_key, lock=cache.lock)
def directories(source: Source) -> list[int]:
    """Where each page's directory starts. A thumbnail or a mask is no page. Raises `EOFError` if one is cut off."""
    with open_source(source) as file:
        offset, count, tag = map(struct.Struct, _formats(read_at(file, 0, 4)))
        (start,) = offset.unpack(read_at(file, offset.size, offset.size))
        is_page: dict[int, bool] = {}
        while start and start not in is_page:
            if len(is_page) == limits.MAX_PAGES:
                raise errors.too_many_pages(source.name, limits.MAX_PAGES)
            (tags,) = count.unpack(read_at(file, start, count.size))
            # Tags are in order, and none comes before the subfile type.
            name, kind, _, value = tag.unpack(read_at(file, start + count.size, tag.size))
            (flags,) = struct.unpack_from(tag.format[0] + ("H" if kind == _SHORT else "I"), value)
            is_page[start] = name != _SUBFILE_TYPE or not flags & _THUMBNAIL_OR_MASK
            file.seek(start + count.size + tags * tag.size)
            (start,) = offset.unpack(file.read(offset.size).ljust(offset.size, b"\0"))
    if not is_page:
        raise errors.damaged(source.name, "it has no page")
    return [start for start in is_page if is_page[start]] or list(is_page)[:1]


class StartingAt(io.RawIOBase):
    """The file, with a header that names another directory as the first. So every decoder reads that page."""

    def __init__(self, file: BinaryIO, directory: int) -> None:
        self._file = file
        offset = struct.Struct(_formats(read_at(file, 0, 4))[0])
        self._header = read_at(file, 0, offset.size) + offset.pack(directory)

    def read(self, size: int = -1) -> bytes:
        start, data = self._file.tell(), self._file.read(size)
        header = self._header[start : start + len(data)]
        return header + data[len(header) :] if header else data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def fileno(self) -> int:
        """For libtiff, which Pillow tells the directory."""
        return self._file.fileno()
