"""The flags of ms-swift's commands. Its own `swift sft --help` lists only one."""

from __future__ import annotations

from dataclasses import MISSING, fields

from swift.arguments import (
    DeployArguments,
    ExportArguments,
    InferArguments,
    PretrainArguments,
    RLHFArguments,
    SftArguments,
)

ARGUMENTS = {
    "sft": SftArguments,
    "pt": PretrainArguments,
    "rlhf": RLHFArguments,
    "infer": InferArguments,
    "deploy": DeployArguments,
    "export": ExportArguments,
}


def defaults(command: str) -> dict[str, str]:
    """Each flag of `swift COMMAND`, without its dashes, and its default as text. That is "" where it has none."""
    flags = (flag for flag in fields(ARGUMENTS[command]) if flag.init)
    return {flag.name: "" if flag.default in (MISSING, None) else str(flag.default) for flag in flags}
