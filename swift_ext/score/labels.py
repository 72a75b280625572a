"""Names checkpoints and files for the results: by the settings in which their runs differ, or else by their paths."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from swift_ext.json_files import optional_json
from swift_ext.limits import SAVED_FILE

BASE = "base"
CHECKPOINT = re.compile(r"checkpoint-\d+")
MOST_SETTINGS = 3
MOST_CHARACTERS = 30

_NO_SETTING = re.compile(r"_.*|.*_dir|.*run_name|.*exp_name|training_args|model_(info|meta|suffix)|resume_from_.*")
"""What differs between any two runs, or only repeats a setting."""
_TIMESTAMP = re.compile(r"-\d{8}-\d{6}")


def checkpoint_names(folders: Sequence[str]) -> list[str]:
    """Return a name for each folder, such as `learning_rate=0.0001/checkpoint-60` where there are several runs."""
    names = short_names(folders)
    paths = [Path(os.path.realpath(folder)) for folder in folders]
    runs = {path.parent: _settings(path) for path in paths if CHECKPOINT.fullmatch(path.name)}
    if len(runs) < 2:
        return names
    labels = _run_labels(runs)
    return [
        f"{labels[path.parent]}/{path.name}" if CHECKPOINT.fullmatch(path.name) else name
        for name, path in zip(names, paths, strict=True)
    ]


def short_names(paths: Sequence[str]) -> list[str]:
    """The ends of `paths`, as short as they can be and still tell each from the others, and from the base."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    for count in range(1, max(map(len, parts)) + 1):
        names = [str(Path(*each[-count:])) for each in parts]
        if len({BASE, *names}) == len(set(parts)) + 1:
            break
    return names


def _settings(checkpoint: Path) -> dict[str, object]:
    """The flags that it was trained with, and what it remembers besides, such as its media limits."""
    settings = dict(optional_json(checkpoint / "args.json"))
    for name, value in optional_json(checkpoint / SAVED_FILE).items():
        settings |= value if isinstance(value, dict) else {name: value}
    return {name: value for name, value in settings.items() if not _NO_SETTING.fullmatch(name)}


def _run_labels(runs: dict[Path, dict[str, object]]) -> dict[Path, str]:
    """Name the first few settings that differ. Runs that those do not tell apart also get their folders' names."""
    shown: dict[str, list[str]] = {}
    names = list(dict.fromkeys(name for settings in runs.values() for name in settings))
    if len({_brief(settings.get("adapters") or []) for settings in runs.values()}) > 1:
        names = []  # An update differs from its origin in more than settings, so only the folders name them.
    for name in names:
        values = [_brief(settings.get(name)) for settings in runs.values()]
        if len(set(values)) > 1 and len(shown) < MOST_SETTINGS:
            shown[name] = values
    labels = [",".join(f"{name}={values[run]}" for name, values in shown.items()) for run in range(len(runs))]
    folders = short_names([_TIMESTAMP.sub("", str(run)) for run in runs])
    if len(set(folders)) < len(runs):
        folders = short_names(list(map(str, runs)))
    named = {}
    for run, label, folder in zip(runs, labels, folders, strict=True):
        named[run] = label if labels.count(label) == 1 else f"{folder} {label}".strip()
    return named


def _brief(value: object) -> str:
    if isinstance(value, list):
        text = "+".join(map(_brief, value))
    elif isinstance(value, str):
        text = os.path.basename(value) if os.path.isabs(value) else " ".join(value.split())
    else:
        text = json.dumps(value)
    return text if len(text) <= MOST_CHARACTERS else f"{text[: MOST_CHARACTERS - 1]}…"
