"""Finds the checkpoints that the command's folders stand for, and names them."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open

from swift_ext.bridge.serving.checkpoints import Checkpoint
from swift_ext.errors import SetupError
from swift_ext.json_files import optional_json
from swift_ext.limits import SAVED_FILE
from swift_ext.outputs import BEST_LINK
from swift_ext.score.labels import BASE, CHECKPOINT, checkpoint_names

logger = logging.getLogger("swift_ext")

SAVED_LAST = ("args.json", SAVED_FILE, "trainer_state.json")
"""A checkpoint that lacks one of these where its neighbours have it was not saved to the end."""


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
        for name, folder in zip(checkpoint_names(folders), folders, strict=True)
    ]
    if against == BASE:
        checkpoints.append(Checkpoint(BASE, checkpoints[0].model, checkpoints[0].adapter, untuned=True))
    return checkpoints


def one_checkpoint(tuned: str | None, model: str | None, best: bool = False) -> Checkpoint:
    """The checkpoint that a folder stands for: of a run's, the last, or with `best` its best on validation."""

    def numbers(checkpoint: Checkpoint) -> list[int]:
        """The version of its run, if the output folder holds several, and then its step."""
        return list(map(int, re.findall(r"\d+", str(checkpoint.adapter or checkpoint.model))))

    found = find_checkpoints([tuned] if tuned else [], [model] if model else [], None)
    last = max(found, key=numbers)
    link = Path(str(last.adapter or last.model)).parent / BEST_LINK
    linked = [each for each in found if os.path.realpath(str(each.adapter or each.model)) == os.path.realpath(link)]
    return linked[0] if best and linked else last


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
    if CHECKPOINT.fullmatch(folder.name) and (fault := _unfinished(folder, ())):
        raise SetupError(f"{os.path.abspath(given)} was not saved to the end: {fault}. Score an earlier checkpoint.")
    if _is_checkpoint(folder):
        return [given]
    # ms-swift puts each run in a folder such as v0-20250101-120000.
    for pattern in ("checkpoint-*", "v*/checkpoint-*"):
        steps = [each for each in folder.glob(pattern) if CHECKPOINT.fullmatch(each.name) and each.is_dir()]
        if whole := _whole(sorted(steps, key=lambda each: (each.parent, int(each.name.rpartition("-")[2])))):
            return whole
    raise SetupError(f"{os.path.abspath(given)} is no checkpoint, and holds no checkpoint-N folder that is whole.")


def _whole(checkpoints: Sequence[Path]) -> list[str]:
    """Pass over those that a killed run left half-written, and name them."""
    whole = []
    for checkpoint in checkpoints:
        run = checkpoint.parent
        expected = [name for name in SAVED_LAST if any(run.glob(f"checkpoint-*/{name}"))]
        if (run / "args.json").is_file():
            expected.append("args.json")
        if fault := _unfinished(checkpoint, expected):
            logger.warning("%s is passed over, since it was not saved to the end: %s.", checkpoint, fault)
        else:
            whole.append(str(checkpoint))
    return whole


def _unfinished(checkpoint: Path, expected: Sequence[str]) -> str:
    """Return what shows that a checkpoint is half-written, if anything does."""
    if not _is_checkpoint(checkpoint):
        return "it has no config"
    weights = [*checkpoint.glob("*.safetensors"), *checkpoint.glob("default/*.safetensors")]
    if not weights and not any(checkpoint.rglob("*model*.bin")):
        return "it has no weights"
    try:
        shards = optional_json(checkpoint / "model.safetensors.index.json").get("weight_map", {}).values()
        if any("-of-" in path.name for path in weights) and not shards:
            return "it has no index of its weights"
        for name in dict.fromkeys([*expected, *shards]):
            if not (checkpoint / name).is_file():
                return f"it has no {name}"
        for name in (*SAVED_LAST, "config.json", "adapter_config.json"):
            optional_json(checkpoint / name)
    except SetupError:
        return "one of its JSON files is cut short"
    for path in weights:
        try:
            safe_open(path, framework="numpy")
        except SafetensorError:
            return f"{path.name} is cut short"
    return ""
