"""An ms-swift plugin that fine-tunes vision-language models on exactly what they will be served.

It covers Qwen2.5-VL, Qwen3-VL, Qwen3.5, Keye-VL, Nemotron VL and SmolVLM: it checks a dataset, trains on replies,
preferences or rewards, scores the result and serves it.

The public surface is `__all__`, the `swift-ext` command and the environment variables in docs/reference.md.
Importing this package loads nothing heavy.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from swift_ext.errors import RowError, SetupError

if TYPE_CHECKING:
    from swift_ext.chat import Chat

__all__ = ["Chat", "RowError", "SetupError", "build_miniature", "plugin_path", "register"]


def register() -> None:
    """Register the model types and templates with ms-swift. Calling it again changes nothing."""
    from swift_ext.launch import refuse_windows

    refuse_windows()
    from swift_ext.bridge.register import register_all

    register_all()


def plugin_path() -> str:
    """The file to give to ms-swift's `--external_plugins`."""
    return str(Path(__file__).resolve().parent / "plugin" / "swift_ext_plugin.py")


def build_miniature(model_type: str, folder: str | Path) -> Path:
    """Write a tiny model of one of our model types, with random weights, for dry runs. Returns its folder."""
    from swift_ext.demo.miniature import build

    return build(model_type, Path(folder))


def __getattr__(name: str) -> Any:
    if name != "Chat":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from swift_ext.chat import Chat

    return Chat
