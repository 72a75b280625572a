"""Media limits: how large an image may be, and how a clip is sampled. A checkpoint remembers those it trained with."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swift_ext.errors import RowError, SetupError
from swift_ext.json_files import optional_json, read_json, write_json
from swift_ext.nesting import parse_nested
from swift_ext.settings import Settings, positive, positive_integer, switch

SAVED_FILE = "swift_ext.json"
SAVED_FORMAT = 1
ROOT_KEY = "root_image_dir"
SMALLEST_PIXELS = 4 * 28 * 28

_RANGES = (
    ("min_pixels", "max_pixels", SMALLEST_PIXELS),
    ("video_min_pixels", "video_max_pixels", SMALLEST_PIXELS),
    ("fps_min_frames", "fps_max_frames", 1),
    ("min_num", "max_num", 1),
)
"""Lower limit, upper limit, and where the lower one goes when the user sets the upper one beneath it."""


@dataclass(frozen=True)
class Limits:
    """The value of each limit variable, under its name in lower case. Those that a family does not use are 0."""

    min_pixels: int = 0
    max_pixels: int = 0
    video_min_pixels: int = 0
    video_max_pixels: int = 0
    video_total_pixels: int = 0
    fps: float = 0.0
    fps_min_frames: int = 0
    fps_max_frames: int = 0
    min_num: int = 0
    max_num: int = 0
    llama_cpp_layout: int = 0
    """1 where an image of one tile follows a blank line, as llama.cpp writes SmolVLM's. It has no default."""
    processor_options: str = ""
    """For `auto_ext`: what is set in the checkpoint's image processor, as JSON with sorted keys."""
    resized: tuple[int, int] | None = None
    """The width and height that a row asks for. Like the next, it holds for one image or clip and has no variable."""
    listed_fps: float = 0.0
    """The rate at which a list of frames was sampled, where its row says."""
    given: frozenset[str] = field(default=frozenset(), compare=False)
    """The names of those that the user set, now or in training. A value may be given and equal its default."""

    def in_force(self) -> dict[str, float]:
        """The limits that the family uses, by name."""
        return {name: value for name, value in vars(self).items() if value and name != "given"}

    def __str__(self) -> str:
        return ", ".join(f"{name.upper()}={value}" for name, value in self.in_force().items())


def chosen_limits(defaults: Limits, settings: Settings, max_pixels: int | None) -> dict[str, float]:
    """The limits that the user sets now, of those that `defaults` has.

    `max_pixels` is the flag. Given with MAX_PIXELS, the smaller holds, as in ms-swift.
    """
    texts = {name: settings.text(name.upper()) for name in defaults.in_force()}
    if settings.text("PROCESSOR_OPTIONS") and not defaults.processor_options:
        raise SetupError("PROCESSOR_OPTIONS is only for --model_type auto_ext. This model has limits of its own.")
    chosen = {name: _parse(name, name.upper(), text) for name, text in texts.items() if text}
    if layout := settings.text("LLAMA_CPP_LAYOUT"):
        chosen["llama_cpp_layout"] = int(switch("LLAMA_CPP_LAYOUT", layout))
    if max_pixels is not None:
        if not defaults.max_pixels:
            raise SetupError("--max_pixels would do nothing for this model, which cuts tiles. Set MAX_NUM instead.")
        flag = positive_integer("--max_pixels", max_pixels)
        chosen["max_pixels"] = min(flag, chosen.get("max_pixels", flag))
    return chosen


def resolve_limits(defaults: Limits, saved: Limits | None, chosen: Mapping[str, float]) -> Limits:
    """The limits in force: what the user has chosen, else what training saved, else the checkpoint's defaults."""
    saved = saved or Limits()
    values = {name: chosen.get(name, getattr(saved, name) or default) for name, default in defaults.in_force().items()}
    values["llama_cpp_layout"] = chosen.get("llama_cpp_layout", saved.llama_cpp_layout)
    for low, high, floor in _RANGES:
        if values.get(low, 0) <= values.get(high, math.inf):
            continue
        if low in chosen:
            raise SetupError(
                f"{low.upper()} ({values[low]}) is above {high.upper()} ({values[high]}). "
                "Lower the first or raise the second."
            )
        values[low] = min(floor, values[high])
    return Limits(**values, given=saved.given.union(chosen))  # type: ignore[arg-type]


def read_saved(folder: str | os.PathLike[str]) -> Limits | None:
    """The limits that a checkpoint or adapter was trained with. None if it has none."""
    path = Path(folder, SAVED_FILE)
    if not path.is_file():
        return None
    saved = read_json(path)
    if saved.get("format") != SAVED_FORMAT or not isinstance(saved.get("limits"), dict):
        raise SetupError(
            f"{path} is not in format {SAVED_FORMAT}, which this swift_ext reads. "
            "Upgrade swift_ext, or delete the file and set the limits yourself."
        )
    values = {name: _parse(name, f"{name} in {path}", value) for name, value in saved["limits"].items()}
    known = {name: value for name, value in values.items() if name in vars(Limits())}
    # Older files lack "given".
    return Limits(**known, given=frozenset(saved.get("given") or ()))


def read_saved_root(folder: str | os.PathLike[str]) -> str | None:
    """The `ROOT_IMAGE_DIR` that a checkpoint or adapter was trained with, if there was one."""
    return optional_json(Path(folder, SAVED_FILE)).get(ROOT_KEY)


def with_saved_file(folders: Iterable[str]) -> list[str]:
    """Those of `folders` that remember how they were trained."""
    return [folder for folder in folders if Path(folder, SAVED_FILE).is_file()]


def write_saved(folder: str | os.PathLike[str], limits: Limits) -> None:
    """Record `limits` beside a checkpoint's weights."""
    saved = {"format": SAVED_FORMAT, "limits": limits.in_force(), "given": sorted(limits.given)}
    write_json(Path(folder, SAVED_FILE), saved)


def _json_object(label: str, text: str) -> str:
    try:
        options = parse_nested(json.loads, text)
    except (ValueError, RowError):
        options = None
    if not isinstance(options, dict):
        raise SetupError(f"""{label} must be a JSON object, such as '{{"max_patches": 4}}', but is {text[:200]!r}.""")
    return json.dumps(options, sort_keys=True)


def _parse(name: str, label: str, value: object) -> Any:
    if name == "processor_options":
        return _json_object(label, str(value))
    return positive(label, value) if name == "fps" else positive_integer(label, value)
