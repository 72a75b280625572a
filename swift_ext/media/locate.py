"""Turn whatever a dataset holds in a media column into a `Source`."""

from __future__ import annotations

import base64
import filecmp
import io
import os
import re
from collections.abc import Mapping
from urllib.parse import unquote, unquote_to_bytes

from PIL import Image

from swift_ext.errors import Facts, RowError
from swift_ext.media import errors, formats
from swift_ext.media.guard import Guard, in_force
from swift_ext.media.image.read import snapshot
from swift_ext.media.source import Source

# ms-swift takes any longer string for base64.
_MAX_PATH_LENGTH = 2000
_FILE_URL = re.compile(r"file://(?:localhost(?=/))?", re.IGNORECASE)


def resolve(value: object, root: str | None = None, *, beside: str | None = None) -> Source:
    """Find a path, fetch a URL, or take bytes, base64, a PIL image or a `datasets` dict, which may name a page.

    A relative path is tried in the working directory, then under `root`, which is `ROOT_IMAGE_DIR`, and then under
    `beside`, the folder of the dataset file that names it.
    """
    if isinstance(value, Source):
        return value
    if isinstance(value, str):
        return _from_text(value, root, beside)
    if isinstance(value, os.PathLike):
        return _from_text(os.fsdecode(value), root, beside)
    if isinstance(value, io.BytesIO):
        return _from_bytes(value.getvalue())
    if isinstance(value, bytes | bytearray | memoryview):
        return _from_bytes(bytes(value))
    if isinstance(value, Image.Image):
        name = os.fsdecode(getattr(value, "filename", "")) or f"<{value.width} x {value.height} image>"
        return Source(_printable(name), data=snapshot(value, name))
    if isinstance(value, Mapping) and value.get("page") is not None:
        return resolve({**value, "page": None}, root, beside=beside).at_page(value["page"])
    if isinstance(value, Mapping):
        data, path = value.get("bytes"), value.get("path")
        if isinstance(data, bytes) and (data or not path):
            return _from_bytes(data, path)
        if data or path:
            return resolve(data or path, root, beside=beside)
    raise _bad_value(f"A media entry is {value!r:.80}, which names no file and holds no data.")


def ambiguity(source: Source) -> RowError | None:
    """The error to raise if a later place in the search for a relative path holds a different file of that name."""
    for other in source.passed_over:
        if source.path and _differ(source.path, other):
            return RowError(
                "ambiguous_path",
                f"One relative path leads to two different files, {source.name} and {_printable(other)}.",
                "Give absolute paths, or choose a working folder and a ROOT_IMAGE_DIR that hold no such other file.",
            )
    return None


def _differ(path: str, other: str) -> bool:
    try:
        return not os.path.samefile(path, other) and not filecmp.cmp(path, other, shallow=False)
    except OSError:
        return False


def _from_bytes(data: bytes, label: object = None) -> Source:
    return Source(_printable(f"<{len(data)} bytes of {label}>" if label else f"<{len(data)} bytes>"), data=data)


def _from_text(value: str, root: str | None, beside: str | None) -> Source:
    text = value.strip()
    if not text:
        raise _bad_value("A media entry is an empty string.")
    if text[:8].lower().startswith(("http://", "https://")):
        # requests takes a while to import, and every decoding process imports this package.
        from swift_ext.media.download import download

        return download(text)
    could_be_path = len(text) <= _MAX_PATH_LENGTH
    places = _places(value, root, beside) if could_be_path else []
    if (guard := in_force.get()) is not None:
        # A place that is not allowed is not looked at, so that no error tells what is there.
        places = [] if _FILE_URL.match(text) else _allowed(places, guard)
    for number, place in enumerate(places, 1):
        if _exists(place):
            others = tuple(filter(os.path.isfile, places[number:]))
            return Source(_printable(place), place, passed_over=others, follows_links=guard is None)
    if text[:5].lower() == "data:":
        return _from_data_uri(text)
    data = _from_base64(text)
    # Many a mistyped path is valid base64, so a short string must decode to media to count as that.
    if data is not None and (not could_be_path or formats.sniff(data[: formats.HEAD_BYTES])):
        return _from_bytes(data)
    if not could_be_path:
        raise _bad_value(f"The media entry {text[:40]!r}... is too long for a path, and is not valid base64.")
    raise _missing(text, places, root) if places else _forbidden(text)


def _allowed(places: list[str], guard: Guard) -> list[str]:
    real_paths = (os.path.realpath(place) for place in places if "\0" not in place)
    return list(filter(guard.allows_path, real_paths))


def _places(value: str, root: str | None, beside: str | None) -> list[str]:
    text = value.strip()
    if scheme := _FILE_URL.match(text):
        spellings = [unquote(text[scheme.end() :]), text[scheme.end() :]]
    else:
        spellings = [text, value]
    bases = ["", *(os.path.expanduser(folder) for folder in (root, beside) if folder)]
    paths = (os.path.join(base, os.path.expanduser(path)) for path in dict.fromkeys(spellings) for base in bases)
    return list(dict.fromkeys(map(os.path.abspath, paths)))


def _exists(path: str) -> bool:
    try:
        os.stat(path)
    except PermissionError as error:
        raise errors.unreadable(_printable(path), error) from error
    except (OSError, ValueError):
        return False
    return True


def _from_data_uri(text: str) -> Source:
    heading, comma, body = text.partition(",")
    data = _from_base64(unquote(body)) if heading.lower().endswith(";base64") else unquote_to_bytes(body)
    if data is None or not comma:
        raise _bad_value(f"The data URI {text[:40]!r}... does not hold valid base64.")
    return _from_bytes(data)


def _from_base64(text: str) -> bytes | None:
    """Line breaks, missing padding and the URL-safe alphabet are all accepted."""
    digits = "".join(text.split()).rstrip("=").replace("-", "+").replace("_", "/")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        return None


def _printable(name: str) -> str:
    """Escape control characters, and the surrogates that stand for a file name's undecodable bytes."""
    return name if name.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)


def _missing(text: str, places: list[str], root: str | None) -> RowError:
    remedy = "Correct the path."
    if not os.path.isabs(os.path.expanduser(text)) and not _FILE_URL.match(text):
        now = f"it is {root}" if root else "it is not set"
        remedy = f"Correct the path, or set ROOT_IMAGE_DIR to the directory that it is relative to ({now})."
    detail = f"The file {text} was not found. Looked for {' and '.join(places)}."
    return RowError("missing_file", _printable(detail), remedy, facts=Facts(path=text))


def _forbidden(text: str) -> RowError:
    return RowError(
        "forbidden_path",
        f"This server may not read {_printable(text)}.",
        "Give a plain path inside the folders in its SWIFT_MEDIA_ALLOWED_DIRS, or send the media as a data: URI.",
    )


def _bad_value(detail: str) -> RowError:
    return RowError("bad_media_value", detail, "Give a path, an http(s) URL, base64, bytes or a PIL image.")
