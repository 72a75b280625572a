"""A `datasets` column that gives back exactly what was put in.

Arrow wants one type for a column, and `datasets.Json` reads the text "007" as a number. Here text is stored as
itself, and anything else as marked JSON, so rows of any shape can share a file.
"""

from __future__ import annotations

import base64
import json
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import datasets
import pyarrow as pa
from datasets import Features
from datasets.features.features import register_feature
from datasets.features.image import encode_pil_image
from PIL import Image

MARK = "\ufdd1"
"""A code point that Unicode reserves for private use within a program."""


def encode(value: Any) -> str | None:
    if value is None or (isinstance(value, str) and _is_unicode(value)):
        return value
    return MARK + json.dumps(value, default=_plain)


def decode(cell: Any) -> Any:
    if not (isinstance(cell, str) and cell.startswith(MARK)):
        return cell
    return json.loads(cell[1:], object_hook=lambda value: base64.b64decode(value[MARK]) if MARK in value else value)


def _is_unicode(text: str) -> bool:
    """JSON can spell half of a surrogate pair, which Arrow refuses."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _plain(value: Any) -> Any:
    if isinstance(value, bytes | bytearray):
        return {MARK: base64.b64encode(value).decode()}
    if isinstance(value, Image.Image):
        return encode_pil_image(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


@dataclass
class Verbatim:
    decode: bool = True
    id: str | None = field(default=None, repr=False)
    pa_type: ClassVar[Any] = pa.large_string()
    _type: str = field(default="SwiftExtVerbatim", init=False, repr=False)

    def __call__(self) -> Any:
        return self.pa_type

    def encode_example(self, value: Any) -> str | None:
        return encode(value)

    def decode_example(self, cell: Any, token_per_repo_id: Any = None) -> Any:
        return decode(cell)


with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "'register_feature' is experimental")
    register_feature(Verbatim, Verbatim()._type)


def features(columns: Iterable[str]) -> Features:
    return Features({name: Verbatim() for name in columns})


def undecoded(feature: Any) -> Any:
    """A column's type, with its images and videos as the files that it holds or names."""
    if isinstance(feature, datasets.Image | datasets.Video):
        return type(feature)(decode=False)
    if isinstance(feature, dict):
        return {name: undecoded(each) for name, each in feature.items()}
    return replace(feature, feature=undecoded(feature.feature)) if isinstance(feature, datasets.List) else feature
