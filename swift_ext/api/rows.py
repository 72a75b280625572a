"""Stores rows that are in memory as files in the cache, named by their content.

They stay there, since a run's `audit` and its resumption read them again.
"""

from __future__ import annotations

import hashlib
import io
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias
from uuid import UUID

from PIL import Image

from swift_ext import media
from swift_ext.data.records import INDEXED_SUFFIX, is_supported
from swift_ext.errors import Origin, RowError, SetupError
from swift_ext.launch import CACHE_REMEDY
from swift_ext.media import formats
from swift_ext.nesting import too_deep
from swift_ext.outputs import whole_file
from swift_ext.settings import Settings

if TYPE_CHECKING:
    from datasets import Dataset
    from pandas import DataFrame

StrPath: TypeAlias = str | os.PathLike[str]
OneDataset: TypeAlias = "StrPath | Dataset | DataFrame | Iterable[Mapping[str, object]]"
Rows: TypeAlias = "OneDataset | Iterable[OneDataset]"
"""What `--dataset` takes, rows in memory, or a list of several of those."""

DIGITS = 16
"""Of a hash, in the name of a folder of rows."""


def files_of(dataset: object, name: str) -> list[str]:
    """The values for a flag such as `--dataset`. Messages call a row in memory `name:INDEX`."""
    if isinstance(dataset, list | tuple) and dataset and all(map(_is_dataset, dataset)):
        return [_file_of(each, f"{name}{number}") for number, each in enumerate(dataset)]
    return [_file_of(dataset, name)]


def is_stored(path: Path) -> bool:
    """Whether `path` holds rows that came from memory."""
    return path.name.endswith(INDEXED_SUFFIX) and path.is_relative_to(_home())


def with_short_names(text: str) -> str:
    """`text`, with the name that the caller knows in place of each file of stored rows."""
    folders = rf"(?:/[0-9a-f]{{{DIGITS}}})+"
    return re.sub(rf"{re.escape(str(_home()))}{folders}/(\w+){re.escape(INDEXED_SUFFIX)}", r"\1", text)


def store_file(content: bytes, suffix: str) -> str:
    """Store `content`, and return its path."""
    path = _home() / "files" / f"{hashlib.sha256(content).hexdigest()}{suffix}"
    if not path.exists():
        with _new_file(path) as partial:
            partial.write_bytes(content)
    return str(path)


def _home() -> Path:
    return Settings.read().cache_home.absolute() / "rows"


@contextmanager
def _new_file(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(path) as partial:
            yield partial
    except OSError as error:
        raise SetupError(f"The rows cannot be stored in {path.parent} ({error.strerror}). {CACHE_REMEDY}") from error


def _is_dataset(value: object) -> bool:
    return isinstance(value, os.PathLike | Iterable) and not isinstance(value, Mapping)


def _is_a(value: object, module: str, kind: str) -> bool:
    """`isinstance`, without importing a library that the caller has not."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], kind))


def _file_of(dataset: object, name: str) -> str:
    if isinstance(dataset, str | os.PathLike):
        path = os.fspath(dataset)
        if is_supported(path) and not os.path.exists(os.path.expanduser(path)):
            raise SetupError(f"There is no dataset {os.path.abspath(path)}.")
        return path
    return str(_store_rows(_rows_in(dataset, name), name))


def _store_rows(rows: Iterable[object], name: str) -> Path:
    # Media has become paths, so the lines take little memory.
    content = b"".join(_line(row, Origin(name, index)) for index, row in enumerate(rows))
    if not content:
        raise SetupError(f"{name} has no rows.")
    path = _home() / hashlib.sha256(content).hexdigest()[:DIGITS] / f"{name}{INDEXED_SUFFIX}"
    # Written again, it would look changed to the runs that have read it.
    if not path.exists():
        with _new_file(path) as partial:
            partial.write_bytes(content)
    return path


def _rows_in(dataset: object, name: str) -> Iterable[object]:
    if isinstance(dataset, Mapping):
        keys = ", ".join(map(repr, list(dataset)[:8]))
        raise SetupError(
            f'{name} is a {type(dataset).__name__} with the keys {keys}. Give one split, such as rows["train"], '
            "a list of rows, or a pandas.DataFrame of the columns."
        )
    if _is_a(dataset, "pandas", "DataFrame"):
        return _rows_of_frame(dataset, name)
    if _is_a(dataset, "datasets", "Dataset"):
        return _rows_of_dataset(dataset)
    if not isinstance(dataset, Iterable):
        remedy = "Give a path, a datasets.Dataset, a pandas.DataFrame or a list of rows."
        raise SetupError(f"{name} is a {type(dataset).__name__}. {remedy}")
    return dataset


def _rows_of_frame(frame: DataFrame, name: str) -> Iterable[object]:
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise SetupError(f"{name} has the column {repeated!r} twice. Rename or remove one.")
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def _rows_of_dataset(dataset: Dataset) -> Iterable[object]:
    """The rows with their media as stored, which is faster than decoding it, and leaves a JPEG as small as it is."""
    from swift_ext.data.arrow_column import undecoded

    # A transform expects decoded images.
    if dataset.format["type"] == "custom":
        return dataset
    copy = dataset.with_format(None)
    # `cast_column` would write the whole dataset again.
    copy.info.features.update({name: undecoded(feature) for name, feature in copy.features.items()})
    return copy


def _line(row: object, origin: Origin) -> bytes:
    try:
        return json.dumps(_plain(row)).encode() + b"\n"
    except RecursionError:
        raise too_deep(origin) from None
    except RowError as error:
        raise error.at(origin) from None


def _plain(value: object) -> object:
    """`value` as JSON can hold it. An image, or a file's bytes, becomes the path of a stored file."""
    if isinstance(value, float) and math.isnan(value):
        return None
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Image.Image):
        return _store_image(value)
    if isinstance(value, bytes | bytearray | io.BytesIO):
        content = value.getvalue() if isinstance(value, io.BytesIO) else bytes(value)
        return store_file(content, f".{(formats.sniff(content[: formats.HEAD_BYTES]) or 'bin').lower()}")
    if isinstance(value, Mapping):
        return _plain_object(value)
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, date | time | timedelta | Decimal | UUID):
        return str(value)
    # An array of more dimensions is an image, whose channel order and range nothing tells.
    if hasattr(value, "tolist") and getattr(value, "ndim", 0) < 3:
        return _plain(value.tolist())
    remedy = "Give text, numbers, lists and dicts, and an image as a PIL image, its path or its file's bytes."
    raise RowError("malformed_row", f"The row holds a value of the type {type(value).__name__}.", remedy)


def _plain_object(value: Mapping[object, object]) -> object:
    plain = {str(key): _plain(each) for key, each in value.items()}
    # This is how `datasets` holds a file.
    if isinstance(value.get("bytes"), bytes) and value["bytes"]:
        plain["path"] = plain.pop("bytes")
    elif "bytes" in plain and not value["bytes"] and plain.get("path"):
        del plain["bytes"]
    else:
        return plain
    return plain["path"] if len(plain) == 1 else plain


def _store_image(image: Image.Image) -> str:
    """Store the pixels that a model would get for `image`, without loss."""
    pixels = media.resolve(image).data
    path = _home() / "files" / f"{hashlib.sha256(pixels).hexdigest()}.png"
    if not path.exists():
        with _new_file(path) as partial:
            Image.open(io.BytesIO(pixels)).save(partial, "PNG", compress_level=1)
    return str(path)
