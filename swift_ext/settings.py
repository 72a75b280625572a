"""Media limits and switches, from flags, the environment and the checkpoint, resolved once."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swift_ext.errors import SetupError

SAVED_FILE = "swift_ext.json"
SAVED_FORMAT = 1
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
    """Each is set by the environment variable of its name in capitals. Those a family does not use are 0."""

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

    def in_force(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value}

    def __str__(self) -> str:
        return ", ".join(f"{name.upper()}={value}" for name, value in self.in_force().items())


def resolve_limits(defaults: Limits, saved: Mapping[str, Any], max_pixels: int | None = None) -> Limits:
    """What the user sets now wins over what training saved, and that over the checkpoint's defaults.

    `max_pixels` is the flag. Given with MAX_PIXELS, the smaller holds, as in ms-swift.
    """
    names = defaults.in_force()
    chosen = {
        name: value for name in names if (value := number_from_env(name.upper(), whole=name != "fps")) is not None
    }
    if max_pixels is not None and "max_pixels" in names:
        flag = _positive("--max_pixels", max_pixels, whole=True)
        chosen["max_pixels"] = min(flag, chosen.get("max_pixels", flag))
    values = {name: chosen.get(name, saved.get(name, default)) for name, default in names.items()}
    for low, high, floor in _RANGES:
        if values.get(low, 0) <= values.get(high, math.inf):
            continue
        if low in chosen:
            raise SetupError(
                f"{low.upper()} ({values[low]}) is above {high.upper()} ({values[high]}). "
                "Lower the first or raise the second."
            )
        values[low] = min(floor, values[high])
    return Limits(**values)


def read_saved(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """The limits that a checkpoint or adapter was trained with. Empty if it has none."""
    path = Path(folder, SAVED_FILE)
    if not path.is_file():
        return {}
    saved = read_json(path)
    if saved.get("format") != SAVED_FORMAT or not isinstance(saved.get("limits"), dict):
        raise SetupError(
            f"{path} is not in format {SAVED_FORMAT}, which this swift_ext reads. "
            "Upgrade swift_ext, or delete the file and set the limits yourself."
        )
    return {name: _positive(f"{name} in {path}", value, name != "fps") for name, value in saved["limits"].items()}


def write_saved(folder: str | os.PathLike[str], limits: Limits) -> None:
    write_json(Path(folder, SAVED_FILE), {"format": SAVED_FORMAT, "limits": limits.in_force()})


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SetupError(f"{path} cannot be read ({error}). Restore it from the original checkpoint.") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} holds no JSON object. Restore it from the original checkpoint.")
    return content


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def vision_buckets(defaults: Sequence[int]) -> tuple[int, ...]:
    """The static shapes that the tower runs at. Empty when they are off."""
    name = "SWIFT_EXT_VISION_BUCKETS" if os.environ.get("SWIFT_EXT_VISION_BUCKETS") else "VLLM_MULTIMODAL_BUCKETS"
    text = os.environ.get(name, "").strip()
    if text.lower() in ("", "none"):
        return ()
    if text.lower() == "auto":
        return tuple(defaults)
    return tuple(sorted({_positive(f"Each bucket in {name}", part, whole=True) for part in text.split(",")}))


def share_prefix() -> int:
    """How many rows may share one prefix. 1 when sharing is off."""
    if os.environ.get("SWIFT_EXT_SHARE_PREFIX", "").strip() == "0":
        return 1
    return number_from_env("SWIFT_EXT_SHARE_PREFIX", whole=True) or 1


def is_on(name: str) -> bool:
    """A switch that is on unless the environment sets it to 0."""
    text = os.environ.get(name, "").strip()
    if text not in ("", "0", "1"):
        raise SetupError(f"{name} must be 0 or 1, but is {text!r}.")
    return text != "0"


def number_from_env(name: str, whole: bool) -> Any:
    """The positive number in an environment variable, or None if it is unset."""
    text = os.environ.get(name, "").strip()
    return _positive(name, text, whole) if text else None


def _positive(name: str, text: Any, whole: bool) -> Any:
    try:
        value = float(text)
    except (TypeError, ValueError):
        value = math.nan
    if not 0 < value < math.inf or (whole and not value.is_integer()):
        raise SetupError(f"{name} must be a {'whole ' if whole else ''}number above 0, but is {text!r}.")
    return int(value) if whole else value
