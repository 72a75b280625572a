"""A source's bytes, and what identifies them."""

from __future__ import annotations

import hashlib
import io
import os
import stat
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from cachetools import LRUCache, cached

from swift_ext.errors import RowError
from swift_ext.media import cache, errors, formats
from swift_ext.media.source import Source

_READ = os.O_RDONLY | os.O_NONBLOCK
# Linux can step through a folder that it may not list.
_STEP = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY
_SAMPLE_BYTES = 8192
_UNCOMPRESSED = ("BMP", "TIFF", "PPM", "PDF")


@contextmanager
def open_source(source: Source) -> Iterator[BinaryIO]:
    """Open a regular, non-empty file. A failure of the disk inside the block becomes a `RowError` too."""
    if source.path is None:
        if not source.data:
            raise errors.empty(source.name)
        yield io.BytesIO(source.data)
        return
    _status(source.name, source.path)
    try:
        # By descriptor, so that no library sees a file name and trusts its extension.
        descriptor = os.open(source.path, _READ) if source.follows_links else _open_without_links(source.path)
        with open(descriptor, "rb") as file:
            yield file
    except OSError as error:
        raise errors.unreadable(source.name, error) from error


def _open_without_links(path: str) -> int:
    """Open an absolute path one step at a time, since `O_NOFOLLOW` covers only the last."""
    *folders, name = Path(path).parts
    with ExitStack() as stack:
        inside = None
        for folder in folders:
            inside = os.open(folder, _STEP | os.O_NOFOLLOW, dir_fd=inside)
            stack.callback(os.close, inside)
        return os.open(name, _READ | os.O_NOFOLLOW, dir_fd=inside)


def content_key(source: Source) -> Hashable:
    """A cheap cache key for the whole file, which changes when the content does."""
    if source.path is None:
        return source.data_digest
    status = _status(source.name, source.path)
    return source.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def change_stamp(source: Source) -> int:
    """A signed 64-bit number that stays the same, in any process, for as long as the file is left alone.

    It costs one `stat`. It also differs for a touched file and for another machine's copy: `digest` tells those apart.
    """
    return int.from_bytes(hashlib.sha256(ascii(content_key(source)).encode()).digest()[:8], "big", signed=True)


def digest(source: Source) -> str:
    """The SHA-256 of the content, in hex, or of that and its span or page. A file is read again only if it changes."""
    content = source.data_digest if source.path is None else _file_digest(source)
    if source.page:
        return hashlib.sha256(f"{content} page {source.page}".encode()).hexdigest()
    if source.is_whole:
        return content
    return hashlib.sha256(f"{content} from {source.start} to {source.end}".encode()).hexdigest()


def fingerprint(source: Source) -> str:
    """Tells whole files apart, as `digest` does, but mostly by their size, start, middle and end alone.

    That is enough where the content is compressed, since a change then moves all that follows it.
    """
    with open_source(source) as file:
        size, samples = length_of(file), b""
        for place in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
            file.seek(place)
            samples += file.read(_SAMPLE_BYTES)
    if formats.sniff(samples[: formats.HEAD_BYTES]) in _UNCOMPRESSED:
        return source.data_digest if source.path is None else _file_digest(source)
    return hashlib.sha256(samples + str(size).encode()).hexdigest()


def _short_key(source: Source) -> bytes:
    """`content_key` in a fraction of its memory, for a cache with an entry for each file of a dataset."""
    return hashlib.blake2b(ascii(content_key(source)).encode(), digest_size=15).digest()


@cached(LRUCache(100_000), key=_short_key, lock=cache.lock)
def _file_digest(source: Source) -> str:
    state = hashlib.sha256()
    with open_source(source) as file:
        while block := file.read(1 << 20):
            state.update(block)
    return state.hexdigest()


def read_at(file: BinaryIO, offset: int, count: int) -> bytes:
    """Exactly `count` bytes from `offset`, or `EOFError`."""
    file.seek(offset)
    data = file.read(count)
    if len(data) < count:
        raise EOFError
    return data


def length_of(file: BinaryIO) -> int:
    return file.seek(0, os.SEEK_END)


def _status(name: str, path: str) -> os.stat_result:
    try:
        status = os.stat(path)
    except OSError as error:
        raise errors.unreadable(name, error) from error
    if not stat.S_ISREG(status.st_mode):
        kind = "a directory" if stat.S_ISDIR(status.st_mode) else "a pipe, socket or device"
        raise RowError("not_a_file", f"The path {name} is {kind}, not a regular file.", "Give the path of a file.")
    if status.st_size == 0:
        raise errors.empty(name)
    return status
