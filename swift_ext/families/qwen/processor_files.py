"""Where a checkpoint keeps its image processor's settings."""

from __future__ import annotations

from pathlib import Path

from swift_ext.errors import SetupError
from swift_ext.json_files import JsonObject, optional_json

NESTED_FILE = "processor_config.json"
"""transformers 5 saves all of a processor's parts in this file, and reads it in preference to the publisher's."""


def nested_settings(folder: Path) -> JsonObject:
    """The settings in `NESTED_FILE`. Empty for a checkpoint as published."""
    return optional_json(folder / NESTED_FILE).get("image_processor") or {}


def image_settings(folder: Path) -> JsonObject:
    """The settings that transformers and vLLM would read."""
    settings = nested_settings(folder) or optional_json(folder / "preprocessor_config.json")
    if not settings:
        raise SetupError(
            f"{folder} has no preprocessor_config.json, so its image sizes and colour scaling are unknown. "
            "Copy that file from the original checkpoint."
        )
    return settings
