"""Reads and writes a checkpoint's JSON files."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from swift_ext.errors import SetupError
from swift_ext.outputs import whole_file

JsonObject = dict[str, Any]


def read_json(path: Path) -> JsonObject:
    """The object that `path` holds, or a `SetupError` that names the file."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SetupError(f"{path} cannot be read ({error}). Restore it from the original checkpoint.") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} holds no JSON object. Restore it from the original checkpoint.")
    return content


def optional_json(path: Path) -> JsonObject:
    """Like `read_json`, but empty where there is no such file."""
    return read_json(path) if path.is_file() else {}


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with whole_file(path) as partial:
        partial.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
