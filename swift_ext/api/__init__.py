"""The commands as functions, for scripts and notebooks. docs/python.md is their manual.

Each call runs its `swift-ext` command in a process of its own, so it gives the command's result and leaves nothing
behind in this one. Keywords are the command's flags, and its environment variables in lower case without `SWIFT_EXT_`.
"""

from swift_ext.api.commands import audit, check, convert, export, infer, label, pt, rlhf, score, sft, split
from swift_ext.api.results import Labels, Report, Run

__all__ = [
    "Labels",
    "Report",
    "Run",
    "audit",
    "check",
    "convert",
    "export",
    "infer",
    "label",
    "pt",
    "rlhf",
    "score",
    "sft",
    "split",
]
