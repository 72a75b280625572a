"""Finds the checkpoints that the command's folders stand for, and names them."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from swift_ext.bridge.serving.checkpoints import Checkpoint
from swift_ext.errors import SetupError

BASE = "base"


def find_checkpoints(adapters: Sequence[str], models: Sequence[str], against: str | None) -> list[Checkpoint]:
    """Those to score, and last the one to compare them with. With `adapters`, `models` names their base model."""
    if adapters and len(models) > 1:
        raise SetupError("With --adapters, --model names their one base model. List all checkpoints under --adapters.")
    base = models[0] if adapters and models else None
    found = [folder for given in adapters or models for folder in _expand(given)]
    folders = list({os.path.realpath(folder): folder for folder in found}.values())
    if against not in (None, BASE):
        others = _expand(str(against))
        if len(others) > 1:
            raise SetupError(f"--against takes one checkpoint, and {against} holds {len(others)}.")
        folders = [each for each in folders if os.path.realpath(each) != os.path.realpath(others[0])] + others
        if len(folders) == 1:
            raise SetupError(f"--against {against} is the only checkpoint, so there is nothing to compare it with.")
    checkpoints = [
        Checkpoint(name, base, folder) if _is_adapter(folder, folder in adapters) else Checkpoint(name, folder)
        for name, folder in zip(short_names(folders), folders, strict=True)
    ]
    if against == BASE:
        checkpoints.append(Checkpoint(BASE, checkpoints[0].model, checkpoints[0].adapter, untuned=True))
    return checkpoints


def short_names(paths: Sequence[str]) -> list[str]:
    """The ends of `paths`, as short as they can be and still tell each from the others, and from the base."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    for count in range(1, max(map(len, parts)) + 1):
        names = [str(Path(*each[-count:])) for each in parts]
        if len({BASE, *names}) == len(set(parts)) + 1:
            break
    return names


def _is_adapter(folder: str, given_as_one: bool) -> bool:
    """A folder tells by its files. For a hub id, the flag must."""
    return not Path(folder, "config.json").is_file() if os.path.isdir(folder) else given_as_one


def _is_checkpoint(folder: Path) -> bool:
    return any(
        (folder / name).is_file() for name in ("config.json", "adapter_config.json", "default/adapter_config.json")
    )


def _expand(given: str) -> list[str]:
    """A run's output folder stands for its checkpoints, in the order of their steps."""
    folder = Path(given)
    if not folder.is_dir():
        if folder.exists() or folder.is_absolute() or folder.parent.is_dir() or given.count("/") != 1:
            raise SetupError(f"There is no checkpoint folder {os.path.abspath(given)}.")
        return [given]
    if _is_checkpoint(folder):
        return [given]
    # ms-swift puts each run in a folder such as v0-20250101-120000.
    for pattern in ("checkpoint-*", "v*/checkpoint-*"):
        steps = [each for each in folder.glob(pattern) if re.fullmatch(r"checkpoint-\d+", each.name)]
        if steps := [each for each in steps if _is_checkpoint(each)]:
            return [str(each) for each in sorted(steps, key=lambda each: (each.parent, int(each.name[11:])))]
    raise SetupError(f"{os.path.abspath(given)} is no checkpoint, and holds no checkpoint-N folder.")
