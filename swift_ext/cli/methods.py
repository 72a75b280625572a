"""Methods: the keys that turn any model's recipe into QLoRA, full tuning, ZeRO, DPO or GRPO, as in `NAME+qlora`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import yaml

from swift_ext.config import RECIPES
from swift_ext.errors import SetupError
from swift_ext.json_files import JsonObject

METHODS = {name: RECIPES / "methods" / f"{name}.yaml" for name in ("dpo", "grpo", "qlora", "full", "zero2", "zero3")}
"""Each one's file. They apply in this order however they are written, so a later one's key holds."""


def combine(recipe: Path, methods: Sequence[str]) -> str:
    """The text of a config that is `recipe` with the keys of `methods`. A key that a method leaves blank goes."""
    for method in methods:
        if method not in METHODS:
            raise SetupError(f"There is no method {method!r}. The methods are {', '.join(METHODS)}.")
    name = "+".join([recipe.stem, *methods])
    config, header = _load(recipe), [f"# {name}"]
    for method in filter(methods.__contains__, METHODS):
        changes = _load(METHODS[method])
        if clash := _clash(config, changes):
            raise SetupError(f"{name} cannot be combined: {clash}. Leave {method} out, or take another recipe.")
        changes["ENV"] = _overlaid(config.get("ENV", {}), changes.get("ENV", {}))
        config = _overlaid(config, changes)
        header.append(f"# {method}: {title(METHODS[method])}")
    config["output_dir"] = f"output/{name}"
    return "\n".join([*header, yaml.safe_dump(config, sort_keys=False)])


def title(path: Path) -> str:
    """What a recipe or a method is for: the comment in its first line."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def _load(path: Path) -> JsonObject:
    return yaml.safe_load(path.read_bytes())


def _overlaid(lower: JsonObject, upper: JsonObject) -> JsonObject:
    return {key: value for key, value in {**lower, **upper}.items() if value is not None}


def _clash(config: JsonObject, changes: JsonObject) -> str:
    """Why a method's keys cannot go on top of a config, or "" if they can."""
    for key in ("rlhf_type", "deepspeed"):
        if key in config and key in changes:
            return f"{key} is {config[key]} already"
    both = {**config, **changes}
    if "rlhf_type" in both and both.get("task_type") == "embedding":
        return "an embedder writes no replies to prefer or reward"
    if "quant_method" in both and both.get("tuner_type") == "full":
        return "4-bit weights cannot learn"
    if "quant_method" in both and both.get("deepspeed") == "zero3":
        return "ZeRO-3 cannot shard 4-bit weights"
    return ""
