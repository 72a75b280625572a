"""Gives a key that a config leaves blank its default. ms-swift turns the blank into the text "None"."""

from __future__ import annotations

import json
import os
from dataclasses import MISSING, fields
from pathlib import Path

import yaml
from swift.arguments import BaseArguments

from swift_ext.json_files import optional_json

FROM_CHECKPOINT = ("system", "response_prefix", "agent_template")
"""ms-swift takes these from a checkpoint where they are unset, and has passed them over by now."""


def unset_blank_keys(args: BaseArguments) -> None:
    """Call it before the template's arguments are used. The `swift` launcher has read the config by then."""
    config = Path(os.environ.get("SWIFT_CONFIG_FILE", ""))
    spelled = [each for each in fields(args) if getattr(args, each.name, None) in ("None", ["None"])]
    if not spelled or not config.is_file():
        return
    text = config.read_text(encoding="utf-8")
    keys = json.loads(text) if config.suffix == ".json" else yaml.safe_load(text)
    blank = {key.replace("-", "_") for key, value in keys.items() if value is None}
    saved = optional_json(Path(args.ckpt_dir, "args.json")) if args.ckpt_dir and args.load_args else {}
    for field in (each for each in spelled if each.name in blank):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        setattr(args, field.name, saved.get(field.name, default) if field.name in FROM_CHECKPOINT else default)
