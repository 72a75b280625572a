"""Completes each checkpoint and export, so that it is served as it was trained."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from swift_ext.bridge.patches import family_of
from swift_ext.errors import SetupError
from swift_ext.families.spec import Preparer
from swift_ext.json_files import optional_json, write_json
from swift_ext.limits import write_saved
from swift_ext.modeling import checkpoint


@dataclass
class ExportNotes:
    """What saving must know about a tokenizer. An export is handed the tokenizer, but not the template."""

    stored_tokens: int = 0
    """Its size before any `--new_special_tokens`, which tells whether the original files still fit."""
    preparer: Preparer | None = None
    """The latest template's, with the limits in force."""


_notes: WeakKeyDictionary[PreTrainedTokenizerBase, ExportNotes] = WeakKeyDictionary()


def export_notes(tokenizer: PreTrainedTokenizerBase) -> ExportNotes:
    """The notes on `tokenizer`, for the loader and the template to fill in."""
    return _notes.setdefault(tokenizer, ExportNotes())


def complete(folder: str, processor: PreTrainedTokenizerBase) -> None:
    """Add the media limits. Beside whole weights, also set them where servers read them."""
    target, source = Path(folder), Path(processor.model_info.model_dir)
    notes = export_notes(processor)
    if notes.preparer is None:
        raise SetupError(f"{folder} cannot be completed: no template was built for its tokenizer.")
    write_saved(target, notes.preparer.limits)
    if not (target / "config.json").is_file():
        return
    # transformers 5 writes tokenizer files that version 4, on which the publishers' code runs, cannot read.
    if len(processor) == notes.stored_tokens:
        checkpoint.copy_files(source, target, checkpoint.TOKENIZER_FILES)
    for name, limits in notes.preparer.server_settings().items():
        stored = optional_json(target / name)
        if any(stored.get(key) != value for key, value in limits.items()):
            write_json(target / name, {**stored, **limits})


def complete_export(
    original: Callable[..., Any],
    model: PreTrainedModel | None,
    processor: PreTrainedTokenizerBase,
    output_dir: str,
    **keywords: object,
) -> None:
    """Complete what `swift export` has saved."""
    original(model, processor, output_dir, **keywords)
    if family_of(processor):
        complete(output_dir, processor)
