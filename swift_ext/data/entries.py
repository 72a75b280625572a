"""An entry is one item of `images` or `videos`, or one media part of a message: a file, and perhaps options for it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from swift_ext.data.records import Record, folder_of

KINDS = ("image", "video", "audio")
COLUMNS = tuple(f"{side}{kind}s" for side in ("", "rejected_", "positive_", "negative_") for kind in KINDS)

EXTENSIONS = {
    "image": (
        "jpg",
        "jpeg",
        "jfif",
        "png",
        "gif",
        "webp",
        "tif",
        "tiff",
        "bmp",
        "avif",
        "heic",
        "heif",
        "ppm",
        "jp2",
        "pdf",
    ),
    "video": ("mp4", "m4v", "mov", "mkv", "webm", "avi", "flv", "wmv", "ogv", "mpg", "mpeg"),
    "audio": ("wav", "mp3", "flac", "m4a", "ogg"),
}
_MEDIA_NAME = re.compile(rf"[^\n]+\.({'|'.join(map('|'.join, EXTENSIONS.values()))})(\?\S*)?", re.IGNORECASE)
LONGEST_PATH = 2000

_FILE_KEYS = (
    *KINDS,
    *(f"{kind}_url" for kind in KINDS),
    "input_audio",
    "url",
    "path",
    "base64",
    "value",
    "source",
    "data",
)
"""The keys under which tools give the file. The first that is set holds."""
_LABELS = ("type", "index", "bytes", "media_type", "mime_type", "format", "cache_control")
"""Keys that ask for nothing."""


@dataclass(frozen=True)
class MediaEntry:
    file: object
    """What `media.resolve` takes, or a list of frames. None for a part that only marks a place."""
    options: Record = field(default_factory=dict)

    @classmethod
    def of(cls, value: object) -> MediaEntry:
        """Read an entry in any tool's spelling. Objects may be nested, as in `{"image_url": {"url": ...}}`."""
        if not isinstance(value, Mapping):
            return cls(value)
        given = {key: each for key, each in value.items() if each is not None and not _is_blank(each)}
        key = next((key for key in _FILE_KEYS if key in given), "")
        if given.get("bytes") or ("bytes" in given and not key):
            key, inner = "path", cls({"bytes": given["bytes"], "path": given.get("path")})
        else:
            inner = cls.of(given.get(key))
        options = {name: each for name, each in given.items() if name != key and name not in _LABELS}
        if options.get("detail") == "auto":
            del options["detail"]
        file = inner.file
        if "page" in options and file is not None and not isinstance(file, list | tuple):
            # A page is not an option for a model: it says which image is meant.
            file = {**(file if isinstance(file, dict) else {"path": file}), "page": options.pop("page")}
        return cls(file, {**options, **inner.options})

    @property
    def name(self) -> object:
        """The file's path, even where its bytes came along."""
        return (self.file["path"] or self.file.get("bytes")) if isinstance(self.file, dict) else self.file

    def stored(self) -> object:
        """The entry as a column holds it."""
        if not self.options:
            return self.file
        return {**(self.file if isinstance(self.file, dict) else {"path": self.file}), **self.options}


def _is_blank(value: object) -> bool:
    return isinstance(value, str) and not value


def as_list(column: object) -> list[object]:
    """A media column may hold one entry by itself."""
    if column is None or _is_blank(column):
        return []
    return list(column) if isinstance(column, list | tuple) else [column]


def names_media(text: str) -> bool:
    """Whether `text` is the path, URL or data URI of an image, a video or a sound, by its look alone."""
    if text.startswith(tuple(f"data:{kind}/" for kind in KINDS)):
        return True
    return len(text) <= LONGEST_PATH and bool(_MEDIA_NAME.fullmatch(text.strip()))


def anchored(row: Record, root: str | None) -> Record:
    """The row, with an absolute path for each file that is found only beside its dataset file.

    For a row that goes on without its origin. `root` is `ROOT_IMAGE_DIR`.
    """
    beside = folder_of(row)

    def anchor(value: object) -> object:
        if isinstance(value, list):
            return [anchor(each) for each in value]
        if isinstance(value, dict) and not value.get("bytes"):
            return {key: anchor(each) if key in _FILE_KEYS else each for key, each in value.items()}
        if beside and isinstance(value, str) and len(value) <= LONGEST_PATH:
            *earlier, last = (os.path.join(os.path.expanduser(base or ""), value) for base in ("", root, beside))
            if os.path.isfile(last) and not any(map(os.path.exists, earlier)):
                return last
        return value

    return {name: anchor(value) if name in COLUMNS else value for name, value in row.items()}
