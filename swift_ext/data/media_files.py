"""Tells which files rows are about, by content, and which of those files are copies of each other."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from random import Random
from typing import TypeVar

import numpy as np
from PIL import Image
from tqdm import tqdm

from swift_ext import media
from swift_ext.data import entries
from swift_ext.data.layouts import parse_cells
from swift_ext.data.parts import IMG
from swift_ext.data.records import Record, folder_of, own_columns
from swift_ext.data.unused import is_content
from swift_ext.errors import RowError
from swift_ext.media import copies
from swift_ext.media.files import fingerprint

MEDIA_KEYS = (*entries.COLUMNS, *entries.KINDS, *(f"{kind}_url" for kind in entries.KINDS))
"""What a row holds under these is media, whatever it looks like."""
TEXT_KEYS = ("content", "value", "text", "query", "question", "prompt", "instruction", "response", "answer", "output")
"""A question or a reply may end in logo.png, and still name no file."""
MOST_THREADS, BATCH = 8, 64
FEW_LOOK_ALIKES = 4
"""Up to this many are all compared with each other."""

Item = TypeVar("Item")
Result = TypeVar("Result")


class MediaFiles:
    """The files that rows name. Each gets a key: equal for equal content, and the same for all its pages and spans."""

    def __init__(self, root: str | None, decode: bool = False) -> None:
        """`root` is `ROOT_IMAGE_DIR`. Without `decode`, nothing is downloaded, and `copies` finds nothing."""
        self._root, self._decode = root, decode
        self._keys: dict[tuple[str, str | None], str] = {}
        self._sources: dict[str, media.Source] = {}
        self._sketches: dict[str, np.ndarray | None] = {}
        self.names: dict[str, str] = {}
        """The first file's name for each key."""
        self.unread: list[RowError] = []
        """Why files could be told apart only by name, or not be searched for copies."""

    def keys(self, row: Record) -> list[str]:
        """The keys of the row's media. The row may be in any layout."""
        folder = folder_of(row)
        found = (self._key(file, folder, is_media) for file, is_media in _named(own_columns(row), False))
        return list(dict.fromkeys(filter(None, found)))

    def _key(self, file: object, folder: str | None, is_media: bool) -> str | None:
        name = file if isinstance(file, str) and len(file) <= entries.LONGEST_PATH else None
        if name and (name, folder) in self._keys:
            return self._keys[name, folder]
        key = label = name or ""
        is_url = key.lower().startswith(("http://", "https://"))
        try:
            # A URL outside the media columns may be a mere credit, which is not ours to fetch.
            if not is_url or (self._decode and is_media):
                source = media.resolve(file, self._root, beside=folder)
                key, label = fingerprint(source), source.name
                self._keep(key, source)
        except RowError as error:
            if not is_media and error.cause != "missing_file":
                return None
            self.unread.append(error)
        if not key:
            return None
        if name:
            self._keys[name, folder] = key
        self.names.setdefault(key, label)
        return key

    @cached_property
    def _spool(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="swift-ext-media-")

    def _keep(self, key: str, source: media.Source) -> None:
        """Media from within a dataset waits on disk, since all of it may not fit in memory."""
        if not self._decode or key in self._sources:
            return
        if source.path is None:
            path = Path(self._spool.name, key)
            path.write_bytes(source.data)
            source = replace(source, path=str(path), data=b"")
        self._sources[key] = source

    def copies(self, groups: Mapping[str, Hashable]) -> list[tuple[str, str]]:
        """Pairs of keys, from different `groups`, whose files are resized or re-encoded copies of each other."""
        new = [key for key in groups if key in self._sources and key not in self._sketches]
        self._sketches.update(zip(new, _in_threads(self._sketch, new, "Sketching"), strict=True))
        sketches = {key: found for key in groups if (found := self._sketches.get(key)) is not None}
        if len(sketches) < 2:
            return []
        keys, pairs = list(sketches), []
        for members in copies.look_alikes(np.stack(list(sketches.values()))):
            pairs += self._likely_pairs([keys[number] for number in members], groups)
        verdicts = _in_threads(self._are_copies, pairs, "Comparing")
        return [pair for pair, is_copy in zip(pairs, verdicts, strict=True) if is_copy]

    def _picture(self, key: str) -> Image.Image:
        return copies.overview(self._sources[key])

    def _sketch(self, key: str) -> np.ndarray | None:
        try:
            return copies.sketch(self._picture(key))
        except RowError as error:
            self.unread.append(error)
            return None

    def _likely_pairs(self, keys: list[str], groups: Mapping[str, Hashable]) -> list[tuple[str, str]]:
        if len(keys) <= FEW_LOOK_ALIKES:
            return [(first, second) for first, second in combinations(keys, 2) if groups[first] != groups[second]]
        # The first of them show where all vary, so they must be a fair sample.
        keys = Random(0).sample(keys, len(keys))
        numbers: dict[Hashable, int] = {}
        labels = np.array([numbers.setdefault(groups[key], len(numbers)) for key in keys])
        if len(numbers) == 1:
            return []
        thumbnails = _in_threads(lambda key: copies.thumbnail(self._picture(key)), keys, "Sorting look-alikes")
        pairs = copies.near_pairs(copies.telling_details(thumbnails), labels)
        return [(keys[first], keys[second]) for first, second in sorted(pairs)]

    def _are_copies(self, pair: tuple[str, str]) -> bool:
        return copies.is_copy(*map(self._picture, pair))


def _in_threads(work: Callable[[Item], Result], items: Sequence[Item], title: str) -> Iterator[Result]:
    """`map`, on several cores, with few results waiting. Pillow decodes and resizes without Python's lock."""
    with (
        ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as pool,
        tqdm(desc=title, total=len(items), leave=False, disable=None, delay=1) as bar,
    ):
        for start in range(0, len(items), BATCH):
            for result in pool.map(work, items[start : start + BATCH]):
                bar.update()
                yield result


def _listed(cell: str) -> object:
    """The files that a table's cell lists. A name may also just begin with a bracket."""
    with suppress(RowError):
        if (parsed := parse_cells({"images": cell})["images"]) != cell.strip():
            return parsed
    return Path(cell)


def _named(value: object, is_media: bool) -> Iterator[tuple[object, bool]]:
    """Each file that `value` holds or names, and whether its place says that it is media."""
    if isinstance(value, list | tuple):
        for each in value:
            yield from _named(each, is_media)
    elif isinstance(value, Mapping) and (is_media or value.get("bytes") or value.get("type") in MEDIA_KEYS):
        file = entries.MediaEntry.of(value).file
        yield from _named((file.get("bytes") or file.get("path")) if isinstance(file, Mapping) else file, True)
    elif isinstance(value, Mapping):
        for key, each in value.items():
            if key in TEXT_KEYS and isinstance(each, str):
                yield from ((name, False) for name in IMG.findall(each))
            else:
                yield from _named(each, str(key).lower() in MEDIA_KEYS)
    elif isinstance(value, str) and is_media and value.lstrip().startswith("["):
        yield from _named(_listed(value), is_media)
    elif isinstance(value, str) and (tagged := IMG.findall(value)):
        yield from ((name, False) for name in tagged)
    elif isinstance(value, str):
        if value.strip() and (is_media or entries.names_media(value) or is_content(value)):
            yield value, is_media
    elif isinstance(value, bytes | Path | Image.Image):
        yield value, is_media
