"""Holds ms-swift's parsed flags to the config and the command line that they came from."""

from __future__ import annotations

import os
from dataclasses import MISSING, fields
from pathlib import Path

from swift.arguments import BaseArguments, SftArguments
from swift.arguments.rlhf_args import GRPOArguments

from swift_ext.bridge.flags import ARGUMENTS
from swift_ext.bridge.given import given_words
from swift_ext.config import FILE_VARIABLE, Config, flags_in
from swift_ext.idle_flags import refuse_idle_flags
from swift_ext.json_files import optional_json

FROM_CHECKPOINT = ("system", "response_prefix", "agent_template")
"""ms-swift takes these from a checkpoint where they are unset, and has passed them over by now."""
SHARED_WITH_DPO = ("sync_ref_model", "ref_model_sync_steps", "ref_model_mixup_alpha")


def unset_blank_keys(args: BaseArguments) -> None:
    """Unset what the config leaves blank. Bare `swift` has read it by now, and turned each blank into "None"."""
    config = _running_config()
    for name, text in config.variables.items():
        if text is None and os.environ.get(name) == "None":
            del os.environ[name]
    for field in fields(args):
        if config.flags.get(field.name) != () or getattr(args, field.name) not in ("None", ["None"]):
            continue
        value = field.default if field.default_factory is MISSING else field.default_factory()
        if field.name in FROM_CHECKPOINT and args.ckpt_dir and args.load_args:
            value = optional_json(Path(args.ckpt_dir, "args.json")).get(field.name, value)
        setattr(args, field.name, value)


def check_given_flags(args: BaseArguments) -> None:
    """Refuse the flags that would do nothing. Arguments that are built in Python name none."""
    command = next((name for name in ("rlhf", "sft", "deploy", "infer", "export") if _is_for(name, args)), None)
    if command is None:
        return
    given, config = flags_in(given_words() or ()), _running_config()
    for name, values in config.flags.items():
        if not values and given.get(name) == ("None",):
            del given[name]
    grpo_flags = _names(GRPOArguments) - _names(SftArguments) - set(SHARED_WITH_DPO)
    refuse_idle_flags(command, args, given, config.flags, sorted(grpo_flags))


def _is_for(command: str, args: BaseArguments) -> bool:
    return isinstance(args, ARGUMENTS[command])


def _names(kind: type) -> set[str]:
    return {field.name for field in fields(kind)}


def _running_config() -> Config:
    path = os.environ.get(FILE_VARIABLE, "")
    return Config.of([path]) if os.path.isfile(path) else Config()
