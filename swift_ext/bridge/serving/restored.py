"""The flags that `deploy` takes from its adapters' args.json. ms-swift takes them all from the first."""

from __future__ import annotations

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from swift.arguments import DeployArguments

from swift_ext.bridge.given import given_words, was_given
from swift_ext.bridge.patches import family_of
from swift_ext.errors import SetupError
from swift_ext.json_files import optional_json

TEMPLATE_FLAGS = {
    "system": None,
    "response_prefix": None,
    "agent_template": None,
    "norm_bbox": None,
    "use_chat_template": True,
    "truncation_strategy": "delete",
}
"""Those that each adapter has for itself, with their defaults."""
MODEL_FLAGS = ("model", "model_type", "rope_scaling", "new_special_tokens")
"""Those that hold for the one model under all adapters."""


def note_restored_flags(original: Callable[[DeployArguments], None], args: DeployArguments) -> None:
    """While the flags are parsed, note which came from a checkpoint, and refuse adapters that need different models."""
    original(args)
    args.restored_flags = []
    if not (family_of(args) and args.load_args and args.ckpt_dir):
        return

    def is_restored(name: str) -> bool:
        if given_words() is None:
            return bool(getattr(args, name) == _saved_flags(args.ckpt_dir).get(name))
        return not was_given(args, name)

    args.restored_flags = list(filter(is_restored, TEMPLATE_FLAGS))
    first = _saved_flags(args.ckpt_dir)
    for folder in args.adapter_mapping.values():
        saved = _saved_flags(folder)
        for name in filter(is_restored, MODEL_FLAGS):
            if saved and (saved.get(name) or None) != (first.get(name) or None):
                raise SetupError(
                    f"{folder} was trained with --{name} {saved.get(name)}, and {args.ckpt_dir} with "
                    f"{first.get(name)}, but one server has one model. Serve them apart, or give --{name} for both."
                )


def flags_alone(args: DeployArguments, folder: str, model_folder: str) -> DeployArguments:
    """A copy of `args` as they would be if the model or adapter in `folder` were served alone."""
    own = copy.copy(args)
    saved = _saved_flags(folder) or _saved_flags(model_folder)
    for name in args.restored_flags:
        value = saved.get(name)
        setattr(own, name, TEMPLATE_FLAGS[name] if value is None else value)
    return own


def _saved_flags(folder: str) -> dict[str, Any]:
    return optional_json(Path(folder, "args.json"))
